"""What a routing rule for matrix capsules is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from capsulate.ops import Votes
from capsulate.validation import require_between


@dataclass(frozen=True)
class Routing(ABC):
    """A rule's settings and its iteration. The fields are saved with a model, so keep them plain values."""

    weigh_children: bool = True  # if not, every child counts as fully active
    batch_norm: Literal["none", "plain", "affine"] = "affine"  # on each pose entry and logit, after routing
    initial_weight_std: float = 0.3
    loss: Literal["spread", "cross-entropy"] = "cross-entropy"
    logit_scale: float = 3.0  # on class logits, before cross-entropy

    def __post_init__(self) -> None:
        require_between(self, 1e-6, 1e6, "initial_weight_std", "logit_scale")

    @property
    def biases(self) -> tuple[str, ...]:
        """Names of the numbers that the layer learns for each parent type. They start at 0."""
        return ()

    @abstractmethod
    def route(self, votes: Votes, iterations: int, biases: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Parents' poses [N, Y, X, types, entries] and activation logits [N, Y, X, types]."""
