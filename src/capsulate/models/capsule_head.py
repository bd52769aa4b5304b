"""Matrix capsules on the grid of a pretrained backbone."""

from dataclasses import dataclass, replace

from torch import Tensor

from capsulate.models.base import Shape
from capsulate.models.layers import RoutingOptions
from capsulate.models.linear_probe import BackboneOptions, RefinedProbe
from capsulate.nn import Capsules, PrimaryCapsules


@dataclass(frozen=True)
class CapsuleHeadOptions(RoutingOptions, BackboneOptions):
    types: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        layers = len(self.iterations) if isinstance(self.iterations, tuple | list) else 1
        self.set_defaults(types=(16,) * layers if layers > 1 else (32,))
        super().__post_init__()
        self.set_default_windows(1)

    def fitted_to(self, side: int) -> "CapsuleHeadOptions":
        """With no window larger than the grid below it."""
        windows = []
        for window, stride, padding in self.geometry():
            windows.append(min(window, side + 2 * padding))
            side = (side + 2 * padding - windows[-1]) // stride + 1
        return replace(self, windows=tuple(windows))


class CapsuleHead(RefinedProbe):
    name, options_type = "capsule-head", CapsuleHeadOptions
    options: CapsuleHeadOptions

    def __init__(self, input_shape: Shape, classes: int, options: CapsuleHeadOptions) -> None:
        super().__init__(input_shape, classes, options)
        self.options = self.options.fitted_to(min(self.trunk.grid))
        self.primary = PrimaryCapsules(self.trunk.width, options.types[0], options.pose_size)
        self.convolutional, self.head = self.options.routed_layers(classes)

    def _last_children(self, tokens: Tensor) -> Capsules:
        children: Capsules = self.convolutional(self.primary(tokens.mT.unflatten(2, self.trunk.grid)))
        return children

    def head_logits(self, tokens: Tensor) -> Tensor:
        return self.head.routing.logit_scale * self.head.logits(self._last_children(tokens))

    def head_loss(self, tokens: Tensor, labels: Tensor, epoch: int | Tensor) -> Tensor:
        return self.options.loss(self.head.routing, self.head.logits(self._last_children(tokens)), labels, epoch)

    def capsules(self, images: Tensor) -> Capsules:
        """The capsules' own answer, without the probe's."""
        classes: Capsules = self.head(self._last_children(self.tokens(self.encode(images))))
        return classes
