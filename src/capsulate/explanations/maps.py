"""Where in an image a model found its answer: by following the routing back, or by Grad-CAM. See docs/papers.md."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.data import ImageSource
from capsulate.explanations.diagnostics import batch_to_watch, routed_layers
from capsulate.inference import Classifier
from capsulate.models import Model
from capsulate.models.linear_probe import LinearProbe
from capsulate.nn import Capsules, VectorPrimaryCapsules
from capsulate.nn.matrix import RoutedCapsules
from capsulate.ops import length, observe_assignments, use_backend
from capsulate.validation import require

_LEAST_PREFERENCE = 1e-6  # below it, the assignments are even but for rounding


@dataclass(frozen=True, eq=False)
class Explanation:
    """Each map is [height, width] over the network's input, and at most 1."""

    label: str
    probability: float
    grad_cam: NDArray[np.float32] | None
    """None for a network without a feature map."""
    parts: NDArray[np.float32] | None
    """[primary types, height, width], which sum to `routed`."""

    @property
    def routed(self) -> NDArray[np.float32] | None:
        """What was routed to `label` more than to other classes. None where no routing chooses among them."""
        return None if self.parts is None else self.parts.sum(0)

    @property
    def map(self) -> NDArray[np.float32] | None:
        """`routed`, or else `grad_cam`."""
        return self.grad_cam if self.parts is None else self.routed


def explain(classifier: Classifier, images: ImageSource | Iterable[ImageSource]) -> list[Explanation]:
    """Of the likeliest class, for the images that `predict` takes."""
    require(isinstance(classifier, Classifier), "Explanations look at one model, as `capsulate.load(RUN)` gives it.")
    held, _ = classifier._decoded(list(classifier._sources(images)), 0, None)
    return list(explain_held(classifier, held[classifier.preprocessing]))


def explain_held(classifier: Classifier, held: Tensor) -> Iterator[Explanation]:
    """For uint8 [N, *held_shape]."""
    model, preprocessing = classifier.model.eval(), classifier.preprocessing
    for batch in held.split(batch_to_watch(preprocessing)) if len(held) else ():
        with torch.no_grad():
            inputs = model.encode(preprocessing.to_input(batch).to(next(model.parameters())))
        logits, cams = _grad_cam(model, inputs)
        probabilities, chosen = classifier._task.probabilities(logits.double(), classifier.temperature).max(1)
        maps = [None if each is None else _over_input(model, each) for each in (cams, _routed(model, inputs, chosen))]
        for index, (label, probability) in enumerate(zip(chosen.tolist(), probabilities.tolist(), strict=True)):
            cam, parts = (None if each is None else each[index].cpu().numpy() for each in maps)
            yield Explanation(classifier.classes[label], probability, None if cam is None else cam[0], parts)


def _grad_cam(model: Model, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """The logits, and maps [N, 1, rows, columns] on the trunk's features (Selvaraju et al. 2017)."""
    outputs: list[Tensor] = []
    trunk = getattr(model, "trunk", None)
    watched = [trunk] if isinstance(trunk, nn.Module) else [each for each in model.modules() if type(each) is nn.Conv2d]
    with ExitStack() as held, torch.enable_grad(), use_backend("reference"):  # whose gradient needs no compiling
        for module in watched:
            held.enter_context(module.register_forward_hook(lambda _, __, output: outputs.append(output)))
        logits = model.logits(inputs := inputs.detach().requires_grad_())
        grids = [each for each in outputs if each.ndim == 4 and each[0, 0].numel() > 1]
        features = inputs if isinstance(model, LinearProbe) else grids[-1] if grids else None
        if features is None:
            return logits.detach(), None
        [gradient] = torch.autograd.grad((logits.amax(1) - logits.mean(1)).sum(), features, materialize_grads=True)
    if isinstance(model, LinearProbe):
        features, gradient = (
            each.mT.unflatten(2, model.trunk.grid)
            for each in (model.centring.tokens(features), gradient[:, 1:] / model.centring.scale)
        )
    return logits.detach(), (gradient.mean((2, 3), keepdim=True) * features.detach()).sum(1, keepdim=True).relu()


@torch.no_grad()
def _routed(model: Model, inputs: Tensor, chosen: Tensor) -> Tensor | None:
    """[N, primary types, rows, columns]."""
    if not (layers := routed_layers(model).values()):
        return None
    children: dict[nn.Module, Capsules | Tensor] = {}
    assignments: dict[int, Tensor] = {}  # of each layer's last step, by its place among those that have run
    order, grids = list[nn.Module](), list[torch.Size]()

    def enter(layer: nn.Module, given: tuple[Any, ...]) -> None:
        children[layer] = given[0]
        order.append(layer)

    with ExitStack() as held:
        for layer in layers:
            held.enter_context(layer.register_forward_pre_hook(enter))
        if isinstance(trunk := getattr(model, "trunk", None), nn.Module):
            held.enter_context(trunk.register_forward_hook(lambda _, __, output: grids.append(output.shape[2:])))
        held.enter_context(observe_assignments(lambda each: assignments.update({id(order[-1]): each})))
        model.capsules(inputs)
    *lower, top = children
    is_one_chain = all(isinstance(each, RoutedCapsules) for each in lower) and len(assignments) == len(children)
    if not is_one_chain or assignments[id(top)].shape[-1] < model.classes:
        return None

    shares = assignments[id(top)].flatten(1, -2)
    preference = (shares[torch.arange(len(chosen)), :, chosen] - shares.mean(-1)).relu()
    if preference.max() < _LEAST_PREFERENCE:
        return None
    relevance = preference * _activations(children[top]).flatten(1)
    for each in reversed(lower):
        relevance = _passed_down(each, children[each], assignments[id(each)], relevance)
    grid = tuple(_activations(children[(*lower, top)[0]]).shape[1:-1])
    if grid in ((), (1, 1)):
        # The layer sees its grid as one list, which lies as the trunk's or its primary layer's does.
        primary = getattr(model, "primary", None)
        is_vector = not isinstance(top, RoutedCapsules)
        if not grids or is_vector != isinstance(primary, VectorPrimaryCapsules):
            return None
        grid = primary.grid(*grids[0]) if isinstance(primary, VectorPrimaryCapsules) else tuple(grids[0])
    if relevance[0].numel() % np.prod(grid):
        return None
    parts = relevance.reshape(len(chosen), *grid, -1).movedim(3, 1)
    if lower:  # where windows overlap a child is counted more often, which would show as a lattice
        bell = parts.new_tensor([1, 2, 1])
        parts = F.conv2d(parts, bell.outer(bell).expand(parts.shape[1], 1, 3, 3), padding=1, groups=parts.shape[1])
    return parts


def _activations(children: Capsules | Tensor) -> Tensor:
    return length(children) if isinstance(children, Tensor) else children.activations


def _passed_down(layer: Any, children: Any, assignments: Tensor, relevance: Tensor) -> Tensor:
    """Each parent's relevance goes to its children [N, H, W, types], by what their votes add to its pose."""
    padding, votes = layer.padding, layer._votes(children)
    padded, dense, weights = votes.activations, votes.dense(), assignments * votes.children()[1][..., None]
    count, height, width, types = padded.shape
    seen = layer.window.positions(height, width, padded.device)
    support = (weights * (dense * (weights[..., None] * dense).sum(3, keepdim=True)).sum(-1)).relu()
    of_parents = relevance.reshape(count, *seen.shape[:2], 1, -1)
    received = (support / support.sum(3, keepdim=True).clamp_min(1e-30) * of_parents).sum(-1).reshape(count, -1, types)
    total = torch.zeros_like(padded).flatten(1, 2).index_add_(1, seen.flatten(), received).view_as(padded)
    return total[:, padding : height - padding, padding : width - padding]


def _over_input(model: Model, maps: Tensor) -> Tensor:
    """[N, kinds, rows, columns] at the input's size, with each cell at the middle of what it sees."""
    axes = []
    for side, cells in zip(model.input_shape[1:], maps.shape[2:], strict=True):
        size, first, step = side, 0.0, 1.0
        for window, stride in model.options.reductions():
            if size > cells:
                size, first, step = (size - window) // stride + 1, first + step * (window - 1) / 2, step * stride
        if size != cells or isinstance(model, LinearProbe) or model.options.given().get("trunk") == "backbone":
            first, step = (side / cells - 1) / 2, side / cells
        places = ((torch.arange(side) - first) / step).clamp(0, cells - 1)
        axes.append((1 - (places[:, None] - torch.arange(cells)).abs()).relu().to(maps))
    spread = axes[0] @ maps @ axes[1].T
    return (spread / spread.sum(1, keepdim=True).amax((2, 3), keepdim=True).clamp_min(1e-30)).float()
