"""Matrix capsules with their own number of EM iterations in each layer (Hasani, Saravi and Khotanlou 2020)."""

from torch import Tensor

from capsulate.models.base import ModelOutput, Shape, Targets
from capsulate.models.layers import routed_layers, routing_loss, with_rule
from capsulate.models.trunks import OnAnyTrunk, Trunk
from capsulate.nn import Capsules, PrimaryCapsules
from capsulate.options.matrix import MatrixOptions


class MatrixCapsuleNetwork(OnAnyTrunk):
    name = "matrix"
    options: MatrixOptions

    def __init__(self, input_shape: Shape, classes: int, options: MatrixOptions, trunk: Trunk) -> None:
        super().__init__(input_shape, classes, options, trunk)
        self.primary = PrimaryCapsules(trunk.channels, options.types[0], options.pose_size)
        self.convolutional, self.head = routed_layers(options, classes)

    @classmethod
    def complete_options(cls, options: MatrixOptions) -> MatrixOptions:
        return with_rule(options)

    def forward_head(self, features: Tensor) -> ModelOutput:
        """The embeddings are the mean poses of the layer below the classes."""
        children = self.convolutional(self.primary(features))
        return ModelOutput(self.head.logits(children), children.poses.flatten(3).mean((1, 2)))

    def forward_capsules(self, features: Tensor) -> Capsules:
        classes: Capsules = self.head(self.convolutional(self.primary(features)))
        return classes

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def head_loss(self, output: ModelOutput, targets: Targets) -> Tensor:
        return routing_loss(self.options, self.head.routing, output.logits, targets)
