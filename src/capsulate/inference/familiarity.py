"""How like its training images a model finds an image.

An image is strange by its squared distance from the mean features of the class that it is given, in units of their
spread, over that class's probability. For capsules the features are poses. docs/deploying.md has the scores that lost.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

THRESHOLD = 0.5
_KEPT = 0.95
_LEAST_VARIANCE = 1e-3  # of the mean one, so that a feature that never moved cannot decide alone


class Familiarity(NamedTuple):
    means: Tensor  # [classes, width]
    precisions: Tensor  # [width], scaled so that a strangeness of 1 keeps 95% of the validation images

    def __call__(self, probabilities: Tensor, features: Tensor) -> Tensor:
        """[N] from 0 to 1, of [N, classes] and [N, width]."""
        return self._strangeness(probabilities, features).add(1).reciprocal()

    def _strangeness(self, probabilities: Tensor, features: Tensor) -> Tensor:
        sureness, labels = probabilities.max(1)
        return (features - self.means.index_select(0, labels)).square() @ self.precisions / sureness

    @classmethod
    def fitted(cls, features: Tensor, labels: Tensor, validation: tuple[Tensor, Tensor]) -> Self:
        """To training images of every class, and to the `validation` images' probabilities and features."""
        sums = features.new_zeros(validation[0].shape[1], features.shape[1]).index_add_(0, labels, features)
        means = sums / labels.bincount()[:, None]
        variances = (features - means[labels]).square().mean(0)
        unscaled = cls(means, 1 / (variances + _LEAST_VARIANCE * variances.mean() + 1e-12))
        limit = torch.quantile(unscaled._strangeness(*validation), _KEPT, interpolation="higher")
        return cls(means, unscaled.precisions / (1.001 * limit + 1e-12).float())  # rounding must not lose that image
