"""What a model predicted for each image, beside the true labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from capsulate.data import Split

UNCERTAIN = -1  # In a split's labels [N, classes], this marks a cell that is neither a yes nor a no.


@dataclass(frozen=True, eq=False)
class Predictions:
    """The predictions for N images. Two are equal if they hold the same values."""

    classes: tuple[str, ...]
    names: NDArray[Any]
    """[N]: the name of each image."""
    y_true: NDArray[np.bool_]
    """[N, classes]. An uncertain cell is always False."""
    y_pred: NDArray[np.bool_]
    """[N, classes]."""
    probabilities: NDArray[Any]
    """[N, classes]."""
    multilabel: bool = False
    """Whether an image may have several labels."""
    groups: NDArray[Any] | None = None
    """[N]: the patient or other subject of each image, if images are not independent."""
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """What else the data's table says of each image, as [N] for each heading."""
    known: NDArray[np.bool_] | None = None
    """[N, classes]: False where the true label is uncertain. It is None if no label is."""
    folds: int = 0
    """If they were cross-fitted, the number of models that made them."""

    def __post_init__(self) -> None:
        if self.known is None:
            return
        if self.known.all():
            object.__setattr__(self, "known", None)
        else:
            object.__setattr__(self, "y_true", self.y_true & self.known)

    @classmethod
    def of(cls, split: Split, classes: Sequence[str], y_pred: Tensor, probabilities: Tensor) -> Self:
        """Pair a split with its predictions. `y_pred` is [N] or [N, classes], as the split's labels are."""
        labels = split.labels.numpy()
        multilabel = labels.ndim == 2
        return cls(
            classes=tuple(classes),
            names=np.array(split.names, object),
            y_true=_indicators(labels, len(classes)),
            y_pred=_indicators(y_pred.numpy(), len(classes)),
            probabilities=probabilities.numpy(),
            multilabel=multilabel,
            groups=split.groups,
            columns=split.columns,
            known=labels != UNCERTAIN if multilabel else None,
        )

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        """Concatenate predictions of the same classes. Only the columns that every part has are kept."""
        first = parts[0]
        headings = [heading for heading in first.columns if all(heading in part.columns for part in parts)]
        groups = [part.groups for part in parts if part.groups is not None]
        return replace(
            first,
            names=np.concatenate([part.names for part in parts]),
            y_true=np.concatenate([part.y_true for part in parts]),
            y_pred=np.concatenate([part.y_pred for part in parts]),
            probabilities=np.concatenate([part.probabilities for part in parts]),
            groups=np.concatenate(groups) if len(groups) == len(parts) else None,
            columns={heading: np.concatenate([part.columns[heading] for part in parts]) for heading in headings},
            known=np.concatenate([part.known_cells for part in parts]),
        )

    def taken(self, chosen: NDArray[Any]) -> Self:
        """Return the predictions of some images, chosen by indices or by a mask [N]."""
        return replace(
            self,
            names=self.names[chosen],
            y_true=self.y_true[chosen],
            y_pred=self.y_pred[chosen],
            probabilities=self.probabilities[chosen],
            groups=None if self.groups is None else self.groups[chosen],
            columns={heading: cells[chosen] for heading, cells in self.columns.items()},
            known=None if self.known is None else self.known[chosen],
        )

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Predictions):
            return NotImplemented
        arrays = "names", "y_true", "y_pred", "probabilities", "groups", "known"
        return (
            self.classes == other.classes
            and (self.multilabel, self.folds) == (other.multilabel, other.folds)
            and all(np.array_equal(getattr(self, name), getattr(other, name)) for name in arrays)
            and self.columns.keys() == other.columns.keys()
            and all(np.array_equal(cells, other.columns[heading]) for heading, cells in self.columns.items())
        )

    def __hash__(self) -> int:
        return hash((self.classes, self.y_true.tobytes(), self.y_pred.tobytes()))

    @property
    def known_cells(self) -> NDArray[np.bool_]:
        """Return `known` as [N, classes], also where no label is uncertain."""
        return np.broadcast_to(True, self.y_true.shape) if self.known is None else self.known

    @property
    def scored(self) -> NDArray[np.bool_]:
        """Return [N]: whether an image has any known label. The others count in no metric."""
        return np.asarray(self.known_cells.any(axis=1))

    @property
    def correct(self) -> NDArray[np.bool_]:
        """Return [N]: whether none of an image's known labels is predicted wrongly."""
        mistakes = (self.y_true != self.y_pred) & self.known_cells
        return np.asarray(~mistakes.any(axis=1))

    @property
    def label_probabilities(self) -> NDArray[Any]:
        """Return [N]: the probability of each image's own label. Of several, it is the least of any yes or no."""
        if not self.multilabel:
            return np.asarray(self.probabilities[self.y_true])
        of_the_truth = np.where(self.y_true, self.probabilities, 1 - self.probabilities)
        return np.asarray(of_the_truth.min(axis=1, where=self.known_cells, initial=1))

    @property
    def variance_inflation(self) -> float:
        """Return how many times more a metric varies than it would on as many independent answers of one model.

        The models of the folds learn from each other's images, so their mistakes are not independent. This is the
        correction of Nadeau and Bengio (2003).
        """
        return 1 + self.folds / (self.folds - 1) if self.folds > 1 else 1.0

    def names_of(self, rows: NDArray[np.bool_], separator: str) -> list[str]:
        """Return the joined names of the classes in each of the `rows` [M, classes], such as those of `y_true`."""
        return [separator.join(compress(self.classes, row)) for row in rows.tolist()]

    def units(self) -> NDArray[np.intp]:
        """Return [N]: the number, from 0, of the independent observation that each image belongs to."""
        if self.groups is None:
            return np.arange(len(self))
        return np.unique(self.groups, return_inverse=True)[1]

    def confusion_matrix(self) -> NDArray[np.intp]:
        """Return the counts [true class, predicted class]. This needs one label for each image."""
        count = len(self.classes)
        cells = self.y_true.argmax(axis=1) * count + self.y_pred.argmax(axis=1)
        return np.bincount(cells, minlength=count**2).reshape(count, count)


def _indicators(labels: NDArray[Any], classes: int) -> NDArray[np.bool_]:
    """Return [N, classes], from class numbers [N] or from rows [N, classes] in which 1 means yes."""
    if labels.ndim == 2:
        return np.asarray(labels == 1)
    return np.asarray(labels[:, None] == np.arange(classes))
