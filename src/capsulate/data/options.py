"""A user's choices about how data is read and split."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from capsulate.data.preprocessing import Fit
from capsulate.options import Settings, option


@dataclass(frozen=True)
class DataOptions(Settings):
    """Where `size` or `fit` is None, or `color` is "auto", the data decides."""

    data: str = option("Data", "A dataset's name, a folder, a CSV file or an .npz file", "sample")
    size: tuple[int, int] | None = option(
        "Data", "The network's input, as 40 or HEIGHTxWIDTH; default from the data", within=(1, inf)
    )
    color: Literal["auto", "grey", "rgb"] = option("Data", "auto, grey or rgb", "auto")
    fit: Fit | None = option("Data", "stretch to the input's shape, or crop the centre")
    margin: int = option("Data", "Pixels held round the input, for random crops", 0, within=(0, inf))
    val_fraction: float = option("Data", "The share of training images that validates; default 0.1", 0.1, fraction=True)
    group: str | None = option("Data", "A CSV column or a regular expression whose groups the split keeps whole")
    limit: int | None = option("Data", "The most training images", within=(1, inf))
    per_class: int | None = option("Data", "The most training images of a class", within=(1, inf))
    seed: int = option("Data", "Of the split, the weights and the batches; default 0", 0, within=(0, 2**32))
