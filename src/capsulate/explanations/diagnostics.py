"""A look inside routing, and accuracy under changes of viewpoint."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from capsulate import console
from capsulate.data import Data, Preprocessing, Split, SplitName, warp
from capsulate.inference import Classifier
from capsulate.inference.scoring import infer_from_features
from capsulate.nn import Capsules, VectorClassCapsules
from capsulate.nn.matrix import RoutedCapsules
from capsulate.ops import length, observe_assignments
from capsulate.tasks import is_correct
from capsulate.validation import require

DEAD_BELOW = 0.01
_PIXELS_PER_BATCH = 8_000  # the reference stores every vote
_PIXELS_PER_WARP = 1_000_000

Routed = RoutedCapsules | VectorClassCapsules


@dataclass(frozen=True, eq=False)
class LayerInspection:
    name: str
    assignments: tuple[Tensor, ...]
    """For each iteration, of the first few images: [images, ..., children, parents]. `...` is the parents' grid."""
    entropy: tuple[float, ...]
    """For each iteration, of a child's assignments over parent types: 1 if they are even, 0 if one takes all."""
    dead: float
    """The share of the layer's children whose activation stays below 0.01 on every image."""


@dataclass(frozen=True, eq=False)
class RoutingInspection:
    images: int
    layers: tuple[LayerInspection, ...]
    changed: int
    """The predictions that change when every layer runs one iteration, which is no routing."""
    accuracy: float
    accuracy_without_routing: float


@dataclass(frozen=True)
class Robustness:
    """Accuracy on the images as they are, and by the amount of each change."""

    images: int
    clean: float
    rotation: dict[float, float]
    """By degrees anticlockwise."""
    shift: dict[float, float]
    """By the fraction of the side, to the right and down at once."""
    scale: dict[float, float]
    """By the factor of enlargement."""


class _Recorder:
    """The running sums of one routed layer."""

    def __init__(self, keep: int) -> None:
        self.keep, self.iteration = keep, 0
        # By step, of which a rule may take more or fewer than its layer has iterations.
        self.assignments: dict[int, list[Tensor]] = defaultdict(list)
        self.entropy: dict[int, float] = defaultdict(float)
        self.weight: dict[int, float] = defaultdict(float)
        self.highest_activation = torch.zeros(())

    def note_children(self, children: Capsules | Tensor, earlier: Tensor | None = None, *_: object) -> None:
        activations = children.activations if isinstance(children, Capsules) else length(children)
        self.highest_activation = self.highest_activation.maximum(activations.amax(0).cpu())
        if earlier is None:  # or else the layer goes on from its last call
            self.iteration = 0

    def note_assignments(self, assignments: Tensor) -> None:
        index = self.iteration
        self.iteration += 1
        missing = self.keep - sum(map(len, self.assignments[index]))
        if missing > 0:
            self.assignments[index].append(assignments[:missing].to("cpu", copy=True))
        # Where positions compete, one holds only part of a child, and counts for that part.
        share = assignments.sum(-1)
        entropy = torch.special.entr(assignments).sum() - torch.special.entr(share).sum()
        self.entropy[index] += entropy.item() / math.log(max(assignments.shape[-1], 2))
        self.weight[index] += share.sum().item()

    def result(self, name: str) -> LayerInspection:
        return LayerInspection(
            name,
            tuple(torch.cat(parts) for parts in self.assignments.values()),
            tuple(entropy / self.weight[index] for index, entropy in self.entropy.items()),
            (self.highest_activation < DEAD_BELOW).float().mean().item(),
        )


def batch_to_watch(preprocessing: Preprocessing) -> int:
    return _PIXELS_PER_BATCH // (preprocessing.height * preprocessing.width) + 1


def routed_layers(model: nn.Module) -> dict[str, Routed]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Routed)}


@torch.no_grad()
def inspect_routing(
    classifier: Classifier, data: Data | Split, split: SplitName | None = None, *, limit: int = 200, keep: int = 4
) -> RoutingInspection:
    """Watch the routing of at most `limit` images, which `evaluate` would read, and keep the assignments of `keep`."""
    chosen = _images(classifier, data, split, limit)
    model, preprocessing = classifier.model.eval(), classifier.preprocessing
    layers = routed_layers(model)
    require(layers, f"The {model.name} model has no routing to inspect.")
    require(keep >= 1, f"keep must be at least 1, not {keep}.")
    recorders = {layer: _Recorder(keep) for layer in layers.values()}
    current = next(iter(recorders.values()))

    def enter(layer: Any, inputs: tuple[Any, ...]) -> None:
        nonlocal current
        current = recorders[layer]
        current.note_children(*inputs)

    batches = chosen.batches(batch_to_watch(preprocessing))
    features = [model.forward_features(preprocessing.to_input(batch).to(next(model.parameters()))) for batch in batches]
    with ExitStack() as stack:
        for layer in recorders:
            stack.enter_context(layer.register_forward_pre_hook(enter))
        stack.enter_context(observe_assignments(lambda assignments: current.note_assignments(assignments)))
        for batch in features:
            model.forward_capsules(batch)
    routed = classifier.calibration.labels(infer_from_features(model, features).logits)
    with _without_routing(layers.values()):
        unrouted = classifier.calibration.labels(infer_from_features(model, features).logits)
    return RoutingInspection(
        len(chosen),
        tuple(recorders[layer].result(name) for name, layer in layers.items()),
        int((~is_correct(routed, unrouted)).sum()),
        *(int(is_correct(predicted, chosen.labels).sum()) / len(chosen) for predicted in (routed, unrouted)),
    )


def robustness(
    classifier: Classifier,
    data: Data | Split,
    split: SplitName | None = None,
    *,
    rotations: Iterable[float] = (-45, -30, -15, 15, 30, 45),
    shifts: Iterable[float] = (-0.2, -0.1, 0.1, 0.2),
    scales: Iterable[float] = (0.7, 0.85, 1.15, 1.3),
    limit: int | None = None,
) -> Robustness:
    """Score the images that `evaluate` would read, or `limit` of them, after each change to the network's input."""
    chosen, preprocessing = _images(classifier, data, split, limit), classifier.preprocessing
    rotations, shifts, scales = list(rotations), list(shifts), list(scales)
    with console.progress("Changing the viewpoint", 1 + len(rotations + shifts + scales)) as advance:

        def accuracy(**change: Any) -> float:
            predicted = []
            for batch in chosen.batches(_PIXELS_PER_WARP // (preprocessing.height * preprocessing.width) + 1):
                images = preprocessing.to_input(batch)
                images = warp(images, **change) if change else images
                with console.silenced():
                    predicted.append(classifier.calibration.labels(classifier.infer(images, scaled=True).logits))
            advance(1)
            return int(is_correct(torch.cat(predicted), chosen.labels).sum()) / len(chosen)

        return Robustness(
            len(chosen),
            accuracy(),
            {degrees: accuracy(degrees=degrees) for degrees in rotations},
            {shift: accuracy(shift=(shift, shift)) for shift in shifts},
            {scale: accuracy(scale=scale) for scale in scales},
        )


def _images(classifier: Classifier, data: Data | Split, split: SplitName | None, limit: int | None) -> Split:
    require(isinstance(classifier, Classifier), "Diagnostics look at one model, as `capsulate.load(RUN)` gives it.")
    require(limit is None or limit >= 1, f"limit must be at least 1, not {limit}.")
    if not isinstance(data, Split):
        data = classifier.images_to_score(data, split)[classifier.preprocessing]
    return data if limit is None else data.at_most(limit)


@contextmanager
def _without_routing(layers: Iterable[Routed]) -> Iterator[None]:
    before = {layer: layer.iterations for layer in layers}
    try:
        for layer in before:
            layer.iterations = 1
        yield
    finally:
        for layer, iterations in before.items():
            layer.iterations = iterations
