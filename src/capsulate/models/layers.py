"""The matrix capsule layers above a trunk or a backbone: their options, how they stack, and their loss."""

from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from capsulate.models.base import Options
from capsulate.nn import ClassCapsules, ConvCapsules, Routing, class_loss, spread_loss
from capsulate.nn.routing import routing_for
from capsulate.options.declaration import option
from capsulate.validation import require


@dataclass(frozen=True)
class LayerOptions(Options):
    """The sizes that a capsule model shares with its controls."""

    types: tuple[int, ...] = option(
        "Architecture", "Capsule types in each layer below the classes", (8, 16, 16), within=(1, 4096)
    )
    windows: tuple[int, ...] = option(
        "Architecture", "The window of each convolutional capsule layer", (), within=(1, 16)
    )
    strides: tuple[int, ...] = option("Architecture", "The stride of each", (), within=(1, 16))
    padding: tuple[int, ...] = option("Architecture", "The padding of each, or one for all", (), within=(0, 15))
    label_smoothing: float = option("Architecture", "For cross-entropy", 0.0, within=(0, 0.9))
    sized_for: int | None = option(
        "Architecture", "Size a control as for so many classes, as --from does", within=(1, 1_000_000)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= len(self.types) <= 32, "types takes 1 to 32 values: the primary layer's, then each next layer's.")

    def capsule_weights(self, channels: int, classes: int) -> int:
        """Of capsule layers of these sizes, on features of so many channels."""
        layers = zip([*self.windows, 1], pairwise([*self.types, classes]), strict=True)
        return 17 * channels * self.types[0] + 16 * sum(window**2 * a * b for window, (a, b) in layers)

    def set_default_windows(self, later: int) -> None:
        """A first window of 3 that halves the grid, and `later` for the others."""
        layers = len(self.types) - 1
        self.set_defaults(windows=(3, *[later] * layers)[:layers], strides=(2, *[1] * layers)[:layers])
        require(len(self.windows) == len(self.strides) == layers, f"windows and strides take {layers} values each.")
        if len(self.padding) == 1 and layers > 1:  # a window of 1 has no use for it
            object.__setattr__(self, "padding", tuple(min(*self.padding, window - 1) for window in self.windows))
        fits = len(self.padding) in (0, layers) and all(map(int.__lt__, self.padding, self.windows))
        require(fits, f"padding takes 1 or {layers} values, each below its window.")

    def geometry(self) -> list[tuple[int, int, int]]:
        """Each convolutional layer's window, stride and padding."""
        return list(zip(self.windows, self.strides, self.padding or [0] * len(self.windows), strict=True))


@dataclass(frozen=True)
class RoutingOptions(LayerOptions):
    iterations: tuple[int, ...] = option(
        "Architecture", "Routing iterations per layer, as 2,1,2 or 212", (), within=(1, 100)
    )
    variant: str = option(
        "Architecture", "normalized, hasani, hinton, variational, self-routing or inverted-attention", "normalized"
    )
    routing: dict[str, Any] = option("Architecture", "Changes to the variant, as variance_floor=0.001,...", {})
    spread_margins: tuple[float, ...] = option(
        "Architecture", "The spread loss's first margin, rise and limit", (), within=(0, 1)
    )
    pose_size: int = option("Architecture", "The side of a pose matrix; the kernels cover 4", 4, within=(2, 16))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.sized_for is None, "sized_for has no effect on capsules. Leave it out.")
        layers, spread = len(self.types), self.rule.loss == "spread"
        require(spread or not self.spread_margins, "spread_margins has no effect on cross-entropy. Leave it out.")
        require(not (spread and self.label_smoothing), "label_smoothing has no effect on the spread loss. Set it to 0.")
        most = 2 if self.rule.takes_iterations else 1
        require(most > 1 or set(self.iterations) <= {1}, f"{self.variant} does not iterate. Leave out iterations.")
        self.set_defaults(
            iterations=tuple(most if layer in (0, layers - 1) else 1 for layer in range(layers)),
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

    def routed_layers(self, classes: int) -> tuple[nn.Sequential, ClassCapsules]:
        """The convolutional capsule layers, and the class layer."""
        rule, size, types = self.rule, self.pose_size, self.types
        convolutional = nn.Sequential()
        for pair, (window, stride, padding), count in zip(
            pairwise(types), self.geometry(), self.iterations, strict=False
        ):
            layer = ConvCapsules(*pair, window, stride, padding=padding, iterations=count, variant=rule, pose_size=size)
            convolutional.append(layer)
        return convolutional, ClassCapsules(
            types[-1], classes, iterations=self.iterations[-1], variant=rule, pose_size=size
        )

    def loss(self, rule: Routing, logits: Tensor, labels: Tensor, epoch: int | Tensor) -> Tensor:
        """Of the class layer's logits [N, classes]."""
        if rule.loss == "cross-entropy":
            return class_loss(rule.logit_scale * logits, labels, self.label_smoothing)
        first, rise, last = self.spread_margins
        margin = torch.as_tensor(first + rise * epoch, dtype=logits.dtype).clamp_max(last)
        return spread_loss(logits.sigmoid(), labels, margin)
