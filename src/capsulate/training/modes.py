"""What a step of training may change besides the weights: BatchNorm's statistics, and which modules train."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def norms_of(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


def pretrained_norms(model: nn.Module) -> list[str]:
    """Return the names of the BatchNorms that already have statistics."""
    return [name for name, norm in norms_of(model).items() if _has_statistics(norm)]


def _has_statistics(norm: _BatchNorm) -> bool:
    mean, variance = norm.running_mean, norm.running_var
    return mean is not None and variance is not None and bool(mean.any() or (variance != 1).any())


def frozen_modules(model: nn.Module, resting: Iterable[nn.Parameter]) -> list[nn.Module]:
    """Return the modules whose parameters all need no gradient, or are `resting` at a rate of 0."""
    learning = {weight for weight in model.parameters() if weight.requires_grad}.difference(resting)
    parameters = {module: set(module.parameters()) for module in model.modules()}
    return [module for module, own in parameters.items() if own and own.isdisjoint(learning)]
