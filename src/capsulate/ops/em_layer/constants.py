"""What the kernel of a whole EM layer knows of its rule."""

from collections.abc import Sequence
from typing import NamedTuple

RECORD = 34  # numbers kept of a parent in an iteration: its mass, 16 means, 16 variances and Σ log σ


class EM(NamedTuple):
    """A parent's logit is temperature × (β_a − fixed_cost × Σ log σ − cost_of_mass × mass × (16 β_u + Σ log σ))."""

    variance_floor: float
    likelihood_weight: float
    fixed_cost: float
    cost_of_mass: float
    temperatures: Sequence[float]  # one for each iteration
