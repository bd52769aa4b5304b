"""The control for the capsule head: attention pools the grid in place of routing, with as many weights."""

from torch import Tensor, nn

from capsulate.models.backbone import Backbone
from capsulate.models.base import Shape, Targets
from capsulate.models.linear_probe import RefinedProbe
from capsulate.options.matrix import AttentionPoolingOptions

_POSE_ENTRIES = 16


class AttentionPooling(RefinedProbe):
    name = "attention-pooling"
    options: AttentionPoolingOptions

    def __init__(self, input_shape: Shape, classes: int, options: AttentionPoolingOptions, trunk: Backbone) -> None:
        super().__init__(input_shape, classes, options, trunk)
        width, sized_for = trunk.width, options.sized_for or classes
        weights_per_query = width + _POSE_ENTRIES * (width + sized_for)
        queries = max(1, round(options.capsule_weights(width, sized_for) / weights_per_query))
        self.attention = nn.Linear(width, queries)
        self.values = nn.Linear(width, queries * _POSE_ENTRIES)
        self.head = nn.Linear(queries * _POSE_ENTRIES, classes)

    def grid_logits(self, tokens: Tensor) -> Tensor:
        values = self.values(tokens).unflatten(-1, (-1, _POSE_ENTRIES))
        pooled = (self.attention(tokens).softmax(1)[..., None] * values).sum(1)
        logits: Tensor = self.head(pooled.flatten(1))
        return logits

    def grid_loss(self, logits: Tensor, targets: Targets) -> Tensor:
        return targets.cross_entropy(logits, self.options.label_smoothing)
