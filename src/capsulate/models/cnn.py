"""The control: `matrix` with an ordinary convolution in place of each capsule layer, at about the same size."""

from torch import Tensor, nn

from capsulate.models.base import Shape, SoftmaxModel
from capsulate.models.blocks import activated
from capsulate.models.trunks import TrunkOptions, build_trunk
from capsulate.nn import class_loss


def _matching_width(channels: int, classes: int, options: TrunkOptions) -> int:
    """The width at which the convolutions have as many weights as capsule layers of these types."""
    budget = options.capsule_weights(channels, classes)
    first, *others = [window**2 for window in options.windows] or [1]
    return min(
        range(1, 4097), key=lambda width: abs(width * (first * channels + sum(others) * width + classes) - budget)
    )


class ConvolutionalNetwork(SoftmaxModel):
    name, options_type = "cnn", TrunkOptions
    options: TrunkOptions

    def __init__(self, input_shape: Shape, classes: int, options: TrunkOptions) -> None:
        trunk, channels, smallest_side = build_trunk(input_shape, options)
        super().__init__(input_shape, classes, options, smallest_side)
        width = _matching_width(channels, options.sized_for or classes, options)
        layers = enumerate(options.geometry() or [(1, 1, 0)])
        self.trunk = trunk
        self.convolutional = nn.Sequential(*(activated(width if i else channels, width, *layer) for i, layer in layers))
        self.head = nn.Linear(width, classes)

    def logits(self, images: Tensor) -> Tensor:
        return ConvolutionalNetwork._with_features(self, images)[0]

    def _with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        means = self.convolutional(self.trunk(self.prepare(images))).mean((2, 3))
        return self.head.forward(means).to(images.dtype), means

    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        return class_loss(self.logits(images), labels, self.options.label_smoothing)
