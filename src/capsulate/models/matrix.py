"""Matrix capsules with their own number of EM iterations in each layer (Hasani, Saravi and Khotanlou 2020)."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.models.base import Model, Shape
from capsulate.models.trunks import TrunkOptions, build_trunk
from capsulate.nn import Capsules, ClassCapsules, ConvCapsules, PrimaryCapsules, Routing, spread_loss
from capsulate.nn.routing import routing_for
from capsulate.options import option
from capsulate.validation import require


@dataclass(frozen=True)
class MatrixOptions(TrunkOptions):
    iterations: tuple[int, ...] = option(
        "Architecture", "Routing iterations per layer, as 2,1,2 or 212", (), within=(1, 100)
    )
    variant: str = option("Architecture", "normalized, hasani, hinton or variational", "normalized")
    routing: dict[str, Any] = option("Architecture", "Changes to the variant, as variance_floor=0.001,...", {})
    spread_margins: tuple[float, ...] = option(
        "Architecture", "The spread loss's first margin, rise and limit", (), within=(0, 1)
    )
    pose_size: int = option("Architecture", "The side of a pose matrix; the kernels cover 4", 4, within=(2, 16))

    def __post_init__(self) -> None:
        super().__post_init__()
        layers, spread = len(self.types), self.rule.loss == "spread"
        require(spread or not self.spread_margins, "spread_margins has no effect on cross-entropy. Leave it out.")
        require(not (spread and self.label_smoothing), "label_smoothing has no effect on the spread loss. Set it to 0.")
        self.settle(
            iterations=tuple(2 if layer in (0, layers - 1) else 1 for layer in range(layers)),
            spread_margins=(0.2, 0.1, 0.9) if spread else (),
        )
        object.__setattr__(self, "routing", asdict(self.rule))
        object.__setattr__(self, "variant", self.variant.lower())
        require(
            len(self.iterations) == layers,
            f"iterations takes {layers} values, one per routed layer, not {len(self.iterations)}. "
            "For another number of layers, give as many types.",
        )
        require(not spread or len(self.spread_margins) == 3, "spread_margins takes 3 values: first, rise and last.")

    def capsule_sizes(self) -> dict[str, int]:
        return {"pose_size": self.pose_size}

    @property
    def rule(self) -> Routing:
        return routing_for(self.variant, self.routing)


class MatrixCapsuleNetwork(Model):
    name, options_type = "matrix", MatrixOptions
    options: MatrixOptions

    def __init__(self, input_shape: Shape, classes: int, options: MatrixOptions) -> None:
        trunk, channels, smallest_side = build_trunk(input_shape, options)
        super().__init__(input_shape, classes, options, smallest_side)
        rule, size, types = options.rule, options.pose_size, options.types
        self.trunk = trunk
        self.primary = PrimaryCapsules(channels, types[0], size)
        layers = zip(types, types[1:], options.windows, options.strides, options.iterations, strict=False)
        self.convolutional = nn.Sequential(
            *(ConvCapsules(a, b, k, s, iterations=n, variant=rule, pose_size=size) for a, b, k, s, n in layers)
        )
        self.head = ClassCapsules(types[-1], classes, iterations=options.iterations[-1], variant=rule, pose_size=size)

    def _last_children(self, images: Tensor) -> Capsules:
        children: Capsules = self.convolutional(self.primary(self.trunk(self.prepare(images))))
        return children

    def logits(self, images: Tensor) -> Tensor:
        return self.head.logits(self._last_children(images))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def capsules(self, images: Tensor) -> Capsules:
        classes: Capsules = self.head(self._last_children(images))
        return classes

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        logits, rule = self.logits(images), self.head.routing
        if rule.loss == "cross-entropy":
            return F.cross_entropy(rule.logit_scale * logits, labels, label_smoothing=self.options.label_smoothing)
        first, rise, last = self.options.spread_margins
        margin = torch.as_tensor(first + rise * epoch, dtype=logits.dtype).clamp_max(last)
        return spread_loss(logits.sigmoid(), labels, margin)
