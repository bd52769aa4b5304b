"""Matrix capsules on the grid of a pretrained backbone."""

from torch import Tensor

from capsulate.models.backbone import Backbone
from capsulate.models.base import Shape, Targets
from capsulate.models.layers import routed_layers, routing_loss, with_rule
from capsulate.models.linear_probe import RefinedProbe
from capsulate.nn import Capsules, PrimaryCapsules
from capsulate.options.matrix import CapsuleHeadOptions


class CapsuleHead(RefinedProbe):
    name = "capsule-head"
    options: CapsuleHeadOptions

    def __init__(self, input_shape: Shape, classes: int, options: CapsuleHeadOptions, trunk: Backbone) -> None:
        super().__init__(input_shape, classes, options.fitted_to(min(trunk.grid)), trunk)
        self.primary = PrimaryCapsules(trunk.width, options.types[0], options.pose_size)
        self.convolutional, self.head = routed_layers(self.options, classes)
        self.grid_logit_scale = self.head.routing.logit_scale

    @classmethod
    def complete_options(cls, options: CapsuleHeadOptions) -> CapsuleHeadOptions:
        return with_rule(options)

    def _last_children(self, tokens: Tensor) -> Capsules:
        children: Capsules = self.convolutional(self.primary(tokens.mT.unflatten(2, self.trunk.grid)))
        return children

    def grid_logits(self, tokens: Tensor) -> Tensor:
        return self.head.logits(self._last_children(tokens))

    def grid_loss(self, logits: Tensor, targets: Targets) -> Tensor:
        return routing_loss(self.options, self.head.routing, logits, targets)

    def forward_capsules(self, features: Tensor) -> Capsules:
        """Return the capsules' own answer, without the probe's."""
        classes: Capsules = self.head(self._last_children(self.tokens(features)))
        return classes
