"""The control: `matrix` with an ordinary convolution in place of each capsule layer, at about the same size."""

from torch import Tensor, nn

from capsulate.models.base import ModelOutput, Shape, Targets
from capsulate.models.blocks import activated, in_full_precision
from capsulate.models.trunks import OnAnyTrunk, Trunk
from capsulate.options.matrix import TrunkOptions


def _matching_width(channels: int, classes: int, options: TrunkOptions) -> int:
    """Return the width at which the convolutions have as many weights as capsule layers of these types."""
    budget = options.capsule_weights(channels, classes)
    first_area, *other_areas = [window**2 for window in options.windows] or [1]

    def weights(width: int) -> int:
        return width * (first_area * channels + sum(other_areas) * width + classes)

    return min(range(1, 4097), key=lambda width: abs(weights(width) - budget))


class ConvolutionalNetwork(OnAnyTrunk):
    name = "cnn"
    options: TrunkOptions

    def __init__(self, input_shape: Shape, classes: int, options: TrunkOptions, trunk: Trunk) -> None:
        super().__init__(input_shape, classes, options, trunk)
        width = _matching_width(trunk.channels, options.sized_for or classes, options)
        self.convolutional, channels = nn.Sequential(), trunk.channels
        for window, stride, padding in options.geometry() or [(1, 1, 0)]:
            self.convolutional.append(activated(channels, width, window, stride, padding))
            channels = width
        self.head = nn.Linear(width, classes)

    def forward_head(self, features: Tensor) -> ModelOutput:
        means = self.convolutional(features).mean((2, 3))
        return ModelOutput(in_full_precision(self.head(means), self.head), means)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def head_loss(self, output: ModelOutput, targets: Targets) -> Tensor:
        return targets.cross_entropy(output.logits, self.options.label_smoothing)
