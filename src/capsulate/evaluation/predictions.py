"""What a model said of each image, beside the truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from capsulate.data import Split, rows_of

_ARRAYS = "names", "y_true", "y_pred", "probabilities"


@dataclass(frozen=True, eq=False)
class Predictions:
    classes: tuple[str, ...]
    names: NDArray[Any]  # [N]
    y_true: NDArray[np.bool_]  # [N, classes]
    y_pred: NDArray[np.bool_]  # [N, classes]
    probabilities: NDArray[Any]  # [N, classes], or NaN where they are not known
    multilabel: bool = False  # whether an image may have several labels
    groups: NDArray[Any] | None = None
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, split: Split, classes: Sequence[str], decided: Tensor, probabilities: Tensor) -> Self:
        """`decided` has the shape of the split's labels."""
        truth, said = (rows_of(each.numpy(), len(classes)) for each in (split.labels, decided))
        names, several = np.array(split.names, object), split.labels.ndim == 2
        return cls(tuple(classes), names, truth, said, probabilities.numpy(), several, split.groups, split.columns)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        def whole(name: str) -> NDArray[Any]:
            return np.concatenate([getattr(part, name) for part in parts])

        first = parts[0]
        keys = (key for key in first.columns if all(key in part.columns for part in parts))
        columns = {key: np.concatenate([part.columns[key] for part in parts]) for key in keys}
        groups = None if first.groups is None else whole("groups")
        arrays: dict[str, Any] = {name: whole(name) for name in _ARRAYS}
        return replace(first, **arrays, groups=groups, columns=columns)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def correct(self) -> NDArray[np.bool_]:
        """[N]. With several labels, all of them have to be."""
        return np.asarray((self.y_true == self.y_pred).all(1))

    def units(self) -> NDArray[np.intp]:
        """[N], from 0: what counts as one independent observation."""
        return np.arange(len(self)) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    def taken(self, chosen: NDArray[Any]) -> Self:
        arrays = {name: getattr(self, name)[chosen] for name in _ARRAYS}
        groups = None if self.groups is None else self.groups[chosen]
        return replace(self, **arrays, groups=groups, columns={key: each[chosen] for key, each in self.columns.items()})
