"""What an EM step takes and returns, on every backend."""

from typing import NamedTuple

from torch import Tensor

MASS_EPSILON = 1e-8


class Gaussians(NamedTuple):
    """Parents as an E-step sees them: a vote V scores bias − Σ_h precision_h (V_h − mean_h)² / 2."""

    mean: Tensor  # [N, Y, X, parent types, P * P]
    precision: Tensor  # [N, Y, X, parent types, P * P]
    bias: Tensor  # [N, Y, X, parent types]


class Moments(NamedTuple):
    """The M-step's sums under weights w = assignment × activation. Both divide by mass + MASS_EPSILON."""

    mass: Tensor  # [N, Y, X, parent types]: Σ w
    mean: Tensor  # [N, Y, X, parent types, P * P]: Σ w V / mass
    variance: Tensor  # [N, Y, X, parent types, P * P]: Σ w (V − mean)² / mass, with no floor
