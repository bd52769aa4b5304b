"""The optimisers that a recipe names, each with its share of the parameters."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from capsulate.models import Model
from capsulate.nn import EquivariantConv
from capsulate.options.recipe import Recipe
from capsulate.training.muon import Muon

ParameterGroup = dict[str, Any]

_SGD_MOMENTUM = 0.9


def optimizers_for(recipe: Recipe, model: Model, *beside: nn.Module) -> list[Optimizer]:
    """Return the optimisers of the model, and of any modules that train `beside` it."""
    modules = nn.ModuleList([model, *beside])
    parameters = [weight for weight in modules.parameters() if weight.requires_grad]
    trunk = set(model.trunk_parameters())
    is_cuda = parameters[0].is_cuda

    def groups(members: list[nn.Parameter], decay: float = recipe.weight_decay) -> list[ParameterGroup]:
        """Return a group for each `factor`, which multiplies the learning rate."""
        by_factor = defaultdict(list)
        for weight in members:
            by_factor[recipe.trunk_rate_factor if weight in trunk else 1.0].append(weight)
        # A CUDA graph would keep a number as it was when the graph was captured. It reads a tensor anew.
        return [
            {"params": own, "weight_decay": decay, "factor": factor, "lr": own[0].new_zeros(()) if is_cuda else 0.0}
            for factor, own in by_factor.items()
        ]

    if recipe.optimizer == "adam":
        return [Adam(groups(parameters), fused=True)]
    if recipe.optimizer == "sgd":
        return [SGD(groups(parameters), momentum=_SGD_MOMENTUM, fused=is_cuda)]
    for_muon = _filters_for_muon(modules, recipe.optimizer)
    filters = [weight for weight in parameters if weight in for_muon]
    matrices = [weight for weight in parameters if weight.ndim > 1 and weight not in for_muon]
    biases_and_scales = [weight for weight in parameters if weight.ndim <= 1]
    optimizers: list[Optimizer] = []
    if matrices or biases_and_scales:
        optimizers.append(AdamW(groups(matrices) + groups(biases_and_scales, decay=0.0), fused=True))
    if filters:
        optimizers.append(Muon(groups(filters), recipe.weight_decay))
    return optimizers


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate * group["factor"])
        else:
            group["lr"] = rate * group["factor"]


def _filters_for_muon(model: nn.Module, optimizer: str) -> set[Tensor]:
    """Return the filters that Muon updates under this optimiser. AdamW updates the other parameters."""
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | EquivariantConv)]
    if optimizer == "muon-all":
        return {layer.weight for layer in convolutions}
    if optimizer == "muon":
        return {layer.weight for layer in convolutions if _reads_many_maps(layer)}
    return set()


def _reads_many_maps(layer: nn.Conv2d | EquivariantConv) -> bool:
    """Return whether the layer reads many feature maps, and not just the image or one map at a time.

    A small window on so few channels has too few weights to gain from Muon.
    """
    if isinstance(layer, EquivariantConv):
        return not layer.lifting
    return layer.weight.shape[1] > 3
