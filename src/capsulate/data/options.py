"""A user's choices about how data is read and split."""

from dataclasses import dataclass
from typing import Literal

from capsulate.data.limits import check_choice, check_fraction, check_whole
from capsulate.data.preprocessing import Fit
from capsulate.errors import CapsulateError


@dataclass(frozen=True)
class DataOptions:
    """Where `size` or `fit` is None, or `color` is "auto", the data decides."""

    size: tuple[int, int] | None = None
    """Height and width of the network's input."""
    color: Literal["auto", "grey", "rgb"] = "auto"
    fit: Fit | None = None
    margin: int = 0
    """Pixels held on every side beyond `size`, for random crops."""
    min_side: int = 1
    """The least side of an automatic size."""
    val_fraction: float = 0.1
    """The share of the training images that validates, where the data has no validation split."""
    group: str | None = None
    """A CSV column, or a regular expression on the relative path whose first group names the patient or sign."""
    limit: int | None = None
    """The most training images."""
    per_class: int | None = None
    """The most training images of one class."""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.size is not None:
            if not isinstance(self.size, tuple | list) or len(self.size) != 2:
                raise CapsulateError(f"size must be a height and a width, such as (40, 40), not {self.size!r}.")
            for side in self.size:
                check_whole("Each side of size", side, 1)
        check_choice("color", self.color, "auto", "grey", "rgb")
        if self.fit is not None:
            check_choice("fit", self.fit, "stretch", "crop")
        check_fraction("val_fraction", self.val_fraction)
        check_whole("margin", self.margin, 0)
        check_whole("min_side", self.min_side, 1)
        check_whole("seed", self.seed, 0)
        for name, most in (("limit", self.limit), ("per_class", self.per_class)):
            if most is not None:
                check_whole(name, most, 1)
