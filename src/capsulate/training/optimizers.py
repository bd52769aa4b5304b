"""The optimisers that a recipe names, each with its share of the parameters."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from capsulate.models import Model
from capsulate.options.recipe import Recipe

ParameterGroup = dict[str, Any]

_MOMENTUM = 0.9
_QUINTIC, _QUINTIC_STEPS = (3.4445, -4.775, 2.0315), 5
_ADAM_STEP_SIZE = 0.2  # the root mean square of its update, so that both can share a rate and a decay


def optimizers_for(recipe: Recipe, model: Model) -> list[Optimizer]:
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    trunk = set(model.trunk_parameters())

    def groups(members: list[nn.Parameter], decay: float = recipe.weight_decay) -> list[ParameterGroup]:
        """Return a group for the trunk and one for the head. `factor` multiplies the learning rate."""
        of_trunk = [weight for weight in members if weight in trunk]
        of_head = [weight for weight in members if weight not in trunk]
        return [
            {"params": of_trunk, "weight_decay": decay, "factor": recipe.trunk_rate_factor},
            {"params": of_head, "weight_decay": decay, "factor": 1.0},
        ]

    if recipe.optimizer == "adam":
        return [Adam(groups(parameters), fused=True)]
    if recipe.optimizer == "sgd":
        return [SGD(groups(parameters), momentum=_MOMENTUM)]
    filters = _hidden_filters(model) if recipe.optimizer == "muon" else set()
    matrices = [weight for weight in parameters if weight.ndim > 1 and weight not in filters]
    biases_and_scales = [weight for weight in parameters if weight.ndim <= 1]
    return [
        AdamW(groups(matrices) + groups(biases_and_scales, decay=0.0), fused=True),
        Muon(groups([weight for weight in parameters if weight in filters]), recipe.weight_decay),
    ]


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["factor"]


def _hidden_filters(model: nn.Module) -> set[Tensor]:
    """Return the filters, but not those that read the image or one map each: they have too few directions."""
    return {layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.weight.shape[1] > 3}


class Muon(Optimizer):
    """Muon (Jordan et al. 2024). PyTorch's takes no filters, and needs bfloat16, which many CPUs only emulate."""

    def __init__(self, filters: Iterable[Tensor] | Iterable[ParameterGroup], weight_decay: float) -> None:
        super().__init__(filters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            self._update(group)

    def _update(self, group: ParameterGroup) -> None:
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            update = orthogonalize(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
            size = group["lr"] * _ADAM_STEP_SIZE * math.sqrt(max(update.shape))
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape_as(weight), alpha=size)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return [rows, columns] with the same singular vectors, and singular values near 1.

    The Newton-Schulz iteration runs on the small Gram matrix, so only two products have the full size.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    gram, (linear, cubic, quintic) = matrix @ matrix.T, _QUINTIC
    product = None
    for left in reversed(range(_QUINTIC_STEPS)):
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ matrix
