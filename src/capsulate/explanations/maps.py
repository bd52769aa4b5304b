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
from capsulate.inference.sources import decode_sources, single_images
from capsulate.models import Model
from capsulate.models.base import TrunkAndHead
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
    """Return an explanation of the likeliest class for each of the images that `predict` takes."""
    require(isinstance(classifier, Classifier), "Explanations look at one model, as `capsulate.load(RUN)` gives it.")
    sources = list(single_images(images, classifier.preprocessing))
    decoded, _ = decode_sources(sources, classifier.preprocessings)
    return list(explain_decoded(classifier, decoded[classifier.preprocessing]))


def explain_decoded(classifier: Classifier, pixels: Tensor) -> Iterator[Explanation]:
    """Yield an explanation for each of N decoded images."""
    model, preprocessing = classifier.model.eval(), classifier.preprocessing
    if not len(pixels):
        return
    for batch in pixels.split(batch_to_watch(preprocessing)):
        with torch.no_grad():
            features = model.forward_features(preprocessing.to_input(batch).to(next(model.parameters())))
        logits, cams, grid = _grad_cam(model, features)
        probabilities, chosen = classifier.calibration.probabilities(logits.double()).max(1)
        routed = _routed(model, features, chosen, grid)
        cam_maps = None if cams is None else _over_input(model, cams)[:, 0].cpu().numpy()
        part_maps = None if routed is None else _over_input(model, routed).cpu().numpy()
        for index, label in enumerate(chosen.tolist()):
            yield Explanation(
                label=classifier.classes[label],
                probability=probabilities[index].item(),
                grad_cam=None if cam_maps is None else cam_maps[index],
                parts=None if part_maps is None else part_maps[index],
            )


def _grad_cam(model: Model, features: Tensor) -> tuple[Tensor, Tensor | None, tuple[int, ...] | None]:
    """Return the logits, maps [N, 1, rows, columns] on the trunk's features (Selvaraju et al. 2017), and its grid.

    Where the features are still the images, the maps are those of the last module that gives a grid.
    """
    features = features.detach().requires_grad_()
    trunk = getattr(model, "trunk", None)
    has_trunk = isinstance(trunk, nn.Module)
    outputs = [features] if has_trunk and isinstance(model, TrunkAndHead) else []
    watched = (
        [trunk] if isinstance(trunk, nn.Module) else [layer for layer in model.modules() if type(layer) is nn.Conv2d]
    )
    with ExitStack() as stack, torch.enable_grad(), use_backend("reference"):  # whose gradient needs no compiling
        for module in watched:
            stack.enter_context(module.register_forward_hook(lambda _, __, output: outputs.append(output)))
        logits = model.forward_head(features).logits
        grids = [output for output in outputs if _is_grid(model, output)]
        if not grids:
            return logits.detach(), None, None
        [gradient] = torch.autograd.grad((logits.amax(1) - logits.mean(1)).sum(), grids[-1], materialize_grads=True)
    maps, slopes = grids[-1].detach(), gradient
    if isinstance(model, LinearProbe):  # whose heads read tokens, centred and scaled
        maps = model.centring.tokens(maps).mT.unflatten(2, model.trunk.grid)
        slopes = (slopes[:, 1:] / model.centring.scale).mT.unflatten(2, model.trunk.grid)
    cams = (slopes.mean((2, 3), keepdim=True) * maps).sum(1, keepdim=True).relu()
    return logits.detach(), cams, tuple(maps.shape[2:]) if has_trunk else None


def _is_grid(model: Model, output: Tensor) -> bool:
    return isinstance(model, LinearProbe) or (output.ndim == 4 and output[0, 0].numel() > 1)


@torch.no_grad()
def _routed(model: Model, features: Tensor, chosen: Tensor, trunk_grid: tuple[int, ...] | None) -> Tensor | None:
    """Return [N, primary types, rows, columns]: what was routed to the `chosen` classes more than to the others."""
    children, assignments = _watch_routing(model, features)
    if not children:
        return None
    *lower, top = children
    is_one_chain = all(isinstance(layer, RoutedCapsules) for layer in lower) and len(assignments) == len(children)
    if not is_one_chain or assignments[top].shape[-1] < model.classes:
        return None

    shares = assignments[top].flatten(1, -2)
    preference = (shares[torch.arange(len(chosen)), :, chosen] - shares.mean(-1)).relu()
    if preference.max() < _LEAST_PREFERENCE:
        return None
    relevance = preference * _activations(children[top]).flatten(1)
    for layer in reversed(lower):
        relevance = _passed_down(layer, children[layer], assignments[layer], relevance)
    grid = tuple(_activations(next(iter(children.values()))).shape[1:-1])
    if grid in ((), (1, 1)):
        # The layer sees its grid as one list, which lies as the trunk's or its primary layer's does.
        primary = getattr(model, "primary", None)
        is_vector = not isinstance(top, RoutedCapsules)
        if trunk_grid is None or is_vector != isinstance(primary, VectorPrimaryCapsules):
            return None
        grid = primary.grid(*trunk_grid) if isinstance(primary, VectorPrimaryCapsules) else trunk_grid
    if relevance[0].numel() % np.prod(grid):
        return None
    parts = relevance.reshape(len(chosen), *grid, -1).movedim(3, 1)
    if lower:  # where windows overlap a child is counted more often, which would show as a lattice
        bell = parts.new_tensor([1, 2, 1])
        parts = F.conv2d(parts, bell.outer(bell).expand(parts.shape[1], 1, 3, 3), padding=1, groups=parts.shape[1])
    return parts


def _watch_routing(
    model: Model, features: Tensor
) -> tuple[dict[nn.Module, Capsules | Tensor], dict[nn.Module, Tensor]]:
    """Return each routed layer's children, and the assignments of its last step, in the order in which they ran."""
    children: dict[nn.Module, Capsules | Tensor] = {}
    assignments: dict[nn.Module, Tensor] = {}
    entered: list[nn.Module] = []

    def enter(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        children[layer] = inputs[0]
        entered.append(layer)

    if layers := routed_layers(model).values():
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(enter))
            stack.enter_context(observe_assignments(lambda step: assignments.update({entered[-1]: step})))
            model.forward_capsules(features)
    return children, assignments


def _activations(children: Capsules | Tensor) -> Tensor:
    return length(children) if isinstance(children, Tensor) else children.activations


def _passed_down(layer: Any, children: Any, assignments: Tensor, relevance: Tensor) -> Tensor:
    """Pass each parent's relevance to its children [N, H, W, types], by what their votes add to its pose."""
    padding, votes = layer.padding, layer.cast_votes(children)
    padded, dense, weights = votes.activations, votes.dense(), assignments * votes.children()[1][..., None]
    count, height, width, types = padded.shape
    seen = layer.window.positions(height, width, padded.device)
    support = (weights * (dense * (weights[..., None] * dense).sum(3, keepdim=True)).sum(-1)).relu()
    of_parents = relevance.reshape(count, *seen.shape[:2], 1, -1)
    received = (support / support.sum(3, keepdim=True).clamp_min(1e-30) * of_parents).sum(-1).reshape(count, -1, types)
    total = torch.zeros_like(padded).flatten(1, 2).index_add_(1, seen.flatten(), received).view_as(padded)
    return total[:, padding : height - padding, padding : width - padding]


def _over_input(model: Model, maps: Tensor) -> Tensor:
    """Return maps [N, kinds, rows, columns] at the input's size, with each cell at the middle of what it sees."""
    options = model.options.to_dict()
    knows_its_windows = "backbone" not in options and options.get("trunk") != "backbone"
    axes = []
    for side, cells in zip(model.input_shape[1:], maps.shape[2:], strict=True):
        size, first, step = side, 0.0, 1.0
        for window, stride in model.options.reductions():
            if size > cells:
                size, first, step = (size - window) // stride + 1, first + step * (window - 1) / 2, step * stride
        if size != cells or not knows_its_windows:
            first, step = (side / cells - 1) / 2, side / cells
        places = ((torch.arange(side) - first) / step).clamp(0, cells - 1)
        axes.append((1 - (places[:, None] - torch.arange(cells)).abs()).relu().to(maps))
    spread = axes[0] @ maps @ axes[1].T
    return (spread / spread.sum(1, keepdim=True).amax((2, 3), keepdim=True).clamp_min(1e-30)).float()
