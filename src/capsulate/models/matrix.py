"""Matrix capsules with their own number of EM iterations in each layer (Hasani, Saravi and Khotanlou 2020)."""

from dataclasses import dataclass

from torch import Tensor

from capsulate.models.base import Model, Shape
from capsulate.models.layers import RoutingOptions
from capsulate.models.trunks import TrunkOptions, build_trunk
from capsulate.nn import Capsules, PrimaryCapsules


@dataclass(frozen=True)
class MatrixOptions(RoutingOptions, TrunkOptions):
    pass


class MatrixCapsuleNetwork(Model):
    name, options_type = "matrix", MatrixOptions
    options: MatrixOptions

    def __init__(self, input_shape: Shape, classes: int, options: MatrixOptions) -> None:
        trunk, channels, smallest_side = build_trunk(input_shape, options)
        super().__init__(input_shape, classes, options, smallest_side)
        self.trunk = trunk
        self.primary = PrimaryCapsules(channels, options.types[0], options.pose_size)
        self.convolutional, self.head = options.routed_layers(classes)

    def _last_children(self, images: Tensor) -> Capsules:
        children: Capsules = self.convolutional(self.primary(self.trunk(self.prepare(images))))
        return children

    def logits(self, images: Tensor) -> Tensor:
        return self.head.logits(self._last_children(images))

    def _with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        children = self._last_children(images)
        return self.head.logits(children), children.poses.flatten(3).mean((1, 2))

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def capsules(self, images: Tensor) -> Capsules:
        classes: Capsules = self.head(self._last_children(images))
        return classes

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        return self.options.loss(self.head.routing, self.logits(images), labels, epoch)
