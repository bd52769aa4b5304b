"""What a step of training may change besides the weights: BatchNorm's statistics, and which modules train."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def norms_of(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: each for name, each in model.named_modules() if isinstance(each, _BatchNorm)}


def has_statistics(norm: _BatchNorm) -> bool:
    mean, variance = norm.running_mean, norm.running_var
    return mean is not None and variance is not None and bool(mean.any() or (variance != 1).any())


def frozen_modules(model: nn.Module, resting: Iterable[nn.Parameter]) -> list[nn.Module]:
    """Those whose parameters all need no gradient, or are `resting` at a rate of 0."""
    learning = {each for each in model.parameters() if each.requires_grad}.difference(resting)
    return [each for each in model.modules() if (own := set(each.parameters())) and own.isdisjoint(learning)]
