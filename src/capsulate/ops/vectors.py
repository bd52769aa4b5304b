"""Length and squash of vector capsules, finite with finite gradients at zero."""

import torch
from torch import Tensor

from capsulate.ops.precision import at_least_float32


def length(vectors: Tensor) -> Tensor:
    """Return the lengths [...] of vectors [..., D]."""
    return torch.linalg.vector_norm(vectors, dim=-1)  # type: ignore[no-any-return]


def squash(vectors: Tensor) -> Tensor:
    """Shrink vectors [..., D] to length |s|² / (1 + |s|²), keeping their direction."""
    # The clamp keeps |s|² inside float32. Lengths reach 1 long before it acts.
    vectors = at_least_float32(vectors).clamp(-1e18, 1e18)
    squared = (vectors * vectors).sum(-1, keepdim=True)
    return vectors * (squared / (1 + squared) * (squared + 1e-7).rsqrt())
