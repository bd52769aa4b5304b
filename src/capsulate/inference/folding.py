"""A quicker copy of a model, with BatchNorm folded in, that stands in for it only while the model is unchanged."""

from functools import cached_property

import torch

from capsulate.lowered import Program, lower, why_not_lowered
from capsulate.models import Model
from capsulate.models.vector import VectorModel


def is_worth_folding(model: Model) -> bool:
    """The vector models have little to fold, and a quicker convolution of their own."""
    like = next(model.parameters())
    is_plain = like.is_cpu and like.dtype == torch.float32
    return is_plain and not isinstance(model, VectorModel) and not why_not_lowered(model)


class FoldedCopy:
    """It notices a changed weight, layer, attribute or hook, however the change was made.

    PyTorch's version counters would miss a write through `.data`, so this compares the values themselves.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._modules = list(model.modules())
        # The dictionaries among a module's attributes hold its parameters, its children and its hooks.
        self._attributes = [
            {name: value.copy() if isinstance(value, dict) else value for name, value in vars(module).items()}
            for module in self._modules
        ]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._views = [tensor.detach().numpy() for tensor in self._tensors]
        self._values = [view.tobytes() for view in self._views]

    @cached_property
    def program(self) -> Program:
        return lower(self.model)

    def stands_for(self, model: Model) -> bool:
        """Return whether `model` is still what this copy was made of."""
        if model is not self.model or [tensor.data_ptr() for tensor in self._tensors] != self._addresses:
            return False
        try:
            is_same_structure = [vars(module) for module in self._modules] == self._attributes
        except RuntimeError:  # a tensor was replaced, and comparing two gives no single answer
            return False
        return is_same_structure and [view.tobytes() for view in self._views] == self._values
