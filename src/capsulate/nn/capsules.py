"""What passes from one capsule layer to the next."""

from typing import NamedTuple

from torch import Tensor


class Capsules(NamedTuple):
    """A grid of capsules has axes [N, H, W, types], and class capsules [N, classes]."""

    poses: Tensor  # [..., entries]: a matrix in row order, or a vector
    activations: Tensor  # [...]: how present each capsule is; for a vector, its length
