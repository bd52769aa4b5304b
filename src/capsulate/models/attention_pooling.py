"""The control for the capsule head: attention pools the grid in place of routing, with as many weights."""

from dataclasses import dataclass

from torch import Tensor, nn

from capsulate.models.base import Shape
from capsulate.models.layers import LayerOptions
from capsulate.models.linear_probe import BackboneOptions, RefinedProbe
from capsulate.nn import class_loss

_POSE_ENTRIES = 16


@dataclass(frozen=True)
class AttentionPoolingOptions(LayerOptions, BackboneOptions):
    types: tuple[int, ...] = (32,)  # of the capsule head whose size it takes

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_default_windows(1)


class AttentionPooling(RefinedProbe):
    name, options_type = "attention-pooling", AttentionPoolingOptions
    options: AttentionPoolingOptions

    def __init__(self, input_shape: Shape, classes: int, options: AttentionPoolingOptions) -> None:
        super().__init__(input_shape, classes, options)
        width, count = self.trunk.width, options.sized_for or classes
        queries = round(options.capsule_weights(width, count) / (width + _POSE_ENTRIES * (width + count))) or 1
        self.attention, self.values = nn.Linear(width, queries), nn.Linear(width, queries * _POSE_ENTRIES)
        self.head = nn.Linear(queries * _POSE_ENTRIES, classes)

    def head_logits(self, tokens: Tensor) -> Tensor:
        values = self.values(tokens).unflatten(-1, (-1, _POSE_ENTRIES))
        return self.head.forward((self.attention(tokens).softmax(1)[..., None] * values).sum(1).flatten(1))

    def head_loss(self, tokens: Tensor, labels: Tensor, epoch: int | Tensor) -> Tensor:
        return class_loss(self.head_logits(tokens), labels, self.options.label_smoothing)
