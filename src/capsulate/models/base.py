"""The face that every model has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from capsulate.errors import CapsulateError
from capsulate.models.blocks import in_fastest_layout
from capsulate.models.standardize import Standardization, Standardize
from capsulate.nn import Capsules
from capsulate.options.declaration import Settings, option

Shape = tuple[int, int, int]
Reduction = tuple[int, int]  # a convolution's window less its padding, and its stride

MODELS: dict[str, type["Model"]] = {}  # a subclass that has a name enters itself


@dataclass(frozen=True)
class Options(Settings):
    """An architecture's options. Once built, none is left to a preset, so they can be stored."""

    standardize: Standardization = option("Architecture", "By each image, by the dataset, or none", "none")

    def reductions(self) -> Iterable[Reduction]:
        """For each layer that shrinks the grid, in order: its window less twice its padding, and its stride."""
        return []

    def smallest_side(self) -> int:
        side = 1
        for window, stride in reversed(list(self.reductions())):
            side = max(1, (side - 1) * stride + window)
        return side

    def capsule_sizes(self) -> dict[str, int]:
        """Those on which it depends whether a kernel covers the model."""
        return {}

    def given(self) -> dict[str, Any]:
        """Without those that have no meaning for this architecture."""
        return {name: value for name, value in asdict(self).items() if value not in (None, ())}

    def set_defaults(self, **defaults: object) -> None:
        """For `__post_init__`: fill the fields that were left empty."""
        for name, value in defaults.items():
            if getattr(self, name) in (None, ()):
                object.__setattr__(self, name, value)


def too_small(input_shape: tuple[int, ...], side: int) -> CapsulateError:
    return CapsulateError(
        f"Images of {input_shape[-2]}×{input_shape[-1]} are too small for this model. "
        f"The smallest size that works is {side}×{side}."
    )


class Model(nn.Module, ABC):
    """Images [N, channels, height, width] in [0, 1] to scores [N, classes]. It standardises them itself."""

    name: ClassVar[str]
    options_type: ClassVar[type[Options]]
    # Whether it reads only images of `input_shape`, or any that are large enough.
    fixed_size: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            MODELS.setdefault(cls.name, cls)

    def __init__(self, input_shape: Shape, classes: int, options: Options, smallest_side: int | None = None) -> None:
        super().__init__()
        self.input_shape, self.classes, self.options = input_shape, classes, options
        self.smallest_side = smallest_side or options.smallest_side()
        if min(input_shape[1:]) < self.smallest_side:
            raise too_small(input_shape, self.smallest_side)
        self.standardize = Standardize(options.standardize, input_shape[0])

    def prepare(self, images: Tensor) -> Tensor:
        """Checked, standardised, and in the layout in which convolutions are fastest."""
        checked = 3 if self.fixed_size else 1
        if images.ndim != 4 or images.shape[1 : 1 + checked] != self.input_shape[:checked]:
            raise CapsulateError(
                f"This model takes images [N, {', '.join(map(str, self.input_shape))}], not {list(images.shape)}."
            )
        if min(images.shape[2:]) < self.smallest_side:
            raise too_small(images.shape, self.smallest_side)
        if not images.is_floating_point():
            raise CapsulateError(f"Images must be floats in [0, 1], not {images.dtype}. Divide bytes by 255.")
        return in_fastest_layout(self.standardize(images))

    def encode(self, images: Tensor) -> Tensor:
        """What a frozen backbone makes of images. The other methods take that in their place, and skip its work."""
        return images

    def forward(self, images: Tensor) -> Tensor:
        return self.scores(self.logits(images))

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """[N, classes]: evidence whose softmax, at a fitted temperature, gives probabilities."""

    def _evidence(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the features [N, width] by which to tell an unfamiliar image."""
        owner = next(each for each in (self, *type(self).__mro__) if {"logits", "_with_features"} & vars(each).keys())
        is_replaced = "_with_features" not in vars(owner)  # `logits` is, by a subclass or a user, and has to run
        return Model._with_features(self, images) if is_replaced else self._with_features(images)

    def _with_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(images)
        return logits, logits

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """[N, classes]: class activations or capsule lengths. They need not sum to 1."""

    @abstractmethod
    def capsules(self, images: Tensor) -> Capsules:
        """The class capsules: poses [N, classes, entries] and activations [N, classes]."""

    @abstractmethod
    def loss(self, images: Tensor, labels: Tensor, epoch: int | Tensor = 0) -> Tensor:
        """The mean training loss for labels [N]. `epoch` counts from 0, and moves the margin of the spread loss."""

    def trunk_parameters(self) -> Iterator[nn.Parameter]:
        """Those of the ordinary layers that feed the primary capsules."""
        return trunk.parameters() if isinstance(trunk := getattr(self, "trunk", None), nn.Module) else iter(())

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


class SoftmaxModel(Model):
    """An ordinary classifier, with the face of a capsule model."""

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def capsules(self, images: Tensor) -> Capsules:
        """There are none here, so each pose is just the class's logit."""
        logits = self.logits(images)
        return Capsules(logits[..., None], self.scores(logits))
