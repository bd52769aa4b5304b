"""Starting a model from another's weights, with what that one knew of the classes that remain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsulate.inference import Classifier
from capsulate.models import Model
from capsulate.validation import require

_OF_THE_CLASSES = "head.", "decoder.", "probe."  # where no class remains, not even their shared parts are of use


def remaining(start: Classifier, classes: Sequence[str]) -> dict[int, int]:
    """For each class that both have, from its new place to its old."""
    places = {name.casefold(): place for place, name in enumerate(start.classes)}
    exact = {name: place for place, name in enumerate(start.classes)}
    return {
        new: exact.get(name, places[name.casefold()]) for new, name in enumerate(classes) if name.casefold() in places
    }


def transfer(start: Classifier, model: Model, classes: Sequence[str]) -> None:
    old, new, kept = start.model.state_dict(), model.state_dict(), remaining(start, classes)
    axes = {} if tuple(classes) == start.classes else _class_axes(model)
    for name, fresh in new.items():
        if not kept and (name in axes or name.startswith(_OF_THE_CLASSES)):
            continue
        axis, size = axes.get(name, (0, 0))
        shape = [
            side + size * (len(start.classes) - len(classes)) * (each == axis) for each, side in enumerate(fresh.shape)
        ]
        require(
            name in old and list(old[name].shape) == shape,
            f"The model to start from has no {name} of shape {shape}. "
            "Fine-tuning keeps the architecture: leave out the options that change it.",
        )
        fresh.copy_(_rearranged(old[name], fresh, axis, size, kept, len(classes)) if size else old[name])
    model.load_state_dict(new)


def _class_axes(model: Model) -> dict[str, tuple[int, int]]:
    """The tensors that grow with the classes: along which axis, and by how much for each."""
    with torch.random.fork_rng(devices=[]):
        larger = type(model)(model.input_shape, model.classes + 1, model.options).state_dict()
    return {
        name: (axis, more - side)
        for name, tensor in model.state_dict().items()
        for axis, (side, more) in enumerate(zip(tensor.shape, larger[name].shape, strict=True))
        if more != side
    }


def _rearranged(old: Tensor, fresh: Tensor, axis: int, size: int, kept: dict[int, int], classes: int) -> Tensor:
    """A new class gets the old ones' mean bias and statistics, and fresh weights of their size. A spare one stays."""
    old, fresh = (each.movedim(axis, 0).unflatten(0, (-1, size)) for each in (old, fresh.clone()))
    spare = len(fresh) - classes
    if old.ndim == 2:
        fresh[:] = old.mean(0)
    elif fresh.any():
        fresh *= old.square().mean().sqrt() / fresh.square().mean().sqrt()
    fresh[list(kept)], fresh[classes:] = old[list(kept.values())], old[len(old) - spare :]
    return fresh.flatten(0, 1).movedim(0, axis)
