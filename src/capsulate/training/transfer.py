"""Starting a model from another's weights, with what that one knew of the classes that remain."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from capsulate.inference import Classifier
from capsulate.models import Model
from capsulate.validation import require

_OF_THE_CLASSES = "head.", "decoder.", "probe."  # where no class remains, not even their shared parts are of use


class _ClassAxis(NamedTuple):
    """The axis along which a tensor grows with the classes, and by how many entries for each."""

    axis: int
    entries: int


def transfer(start: Classifier, model: Model, classes: Sequence[str], build: Callable[[int], Model]) -> None:
    """Copy the weights of `start` into `model`. `build` returns a model like it for any number of classes."""
    old_weights, new_weights = start.model.state_dict(), model.state_dict()
    kept = _remaining(start.classes, classes)
    axes = {} if tuple(classes) == start.classes else _class_axes(model, build(model.classes + 1))
    for name, fresh in new_weights.items():
        if not kept and (name in axes or name.startswith(_OF_THE_CLASSES)):
            continue
        shape = list(fresh.shape)
        if name in axes:
            shape[axes[name].axis] += axes[name].entries * (len(start.classes) - len(classes))
        require(
            name in old_weights and list(old_weights[name].shape) == shape,
            f"The model to start from has no {name} of shape {shape}. "
            "Fine-tuning keeps the architecture: leave out the options that change it.",
        )
        old = old_weights[name]
        fresh.copy_(_rearranged(old, fresh, axes[name], kept, len(classes)) if name in axes else old)
    model.load_state_dict(new_weights)


def _remaining(old_classes: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
    """Return the old place of each class that both have, by its new place. Letter case counts only to break a tie."""
    exact = {name: place for place, name in enumerate(old_classes)}
    folded = {name.casefold(): place for name, place in exact.items()}
    return {
        place: exact.get(name, folded[name.casefold()])
        for place, name in enumerate(classes)
        if name.casefold() in folded
    }


def _class_axes(model: Model, with_one_more: Model) -> dict[str, _ClassAxis]:
    larger = with_one_more.state_dict()
    axes = {}
    for name, tensor in model.state_dict().items():
        for axis, (length, longer) in enumerate(zip(tensor.shape, larger[name].shape, strict=True)):
            if longer != length:
                axes[name] = _ClassAxis(axis, longer - length)
    return axes


def _rearranged(old: Tensor, fresh: Tensor, where: _ClassAxis, kept: dict[int, int], classes: int) -> Tensor:
    """Return the tensor for the new classes. A spare class, which follows them, stays.

    A new class gets the old ones' mean bias and statistics, and fresh weights of their size.
    """
    old = old.movedim(where.axis, 0).unflatten(0, (-1, where.entries))
    fresh = fresh.clone().movedim(where.axis, 0).unflatten(0, (-1, where.entries))
    if old.ndim == 2:
        fresh[:] = old.mean(0)
    elif fresh.any():
        fresh *= old.square().mean().sqrt() / fresh.square().mean().sqrt()
    fresh[list(kept)] = old[list(kept.values())]
    spare = len(fresh) - classes
    fresh[classes:] = old[len(old) - spare :]
    return fresh.flatten(0, 1).movedim(0, where.axis)
