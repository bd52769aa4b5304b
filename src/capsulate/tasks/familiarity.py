"""How like its training images a model finds an image.

An image is strange by its squared distance from the mean embedding of the class that it is given, in units of the
embeddings' standard deviation, over that class's probability. For capsules the embeddings are poses.
docs/deploying.md has the scores that this one was chosen over.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

THRESHOLD = 0.5
_KEPT = 0.95
_LEAST_VARIANCE = 1e-3  # of the mean variance, so that a feature that never moved cannot decide alone


class Familiarity(NamedTuple):
    means: Tensor  # [classes, width]
    precisions: Tensor  # [width], scaled so that a strangeness of 1 keeps 95% of the validation images

    def __call__(self, probabilities: Tensor, embeddings: Tensor) -> Tensor:
        """Return [N] from 0 to 1, for probabilities [N, classes] and embeddings [N, width]."""
        return self.strangeness(probabilities, embeddings).add(1).reciprocal()

    def strangeness(self, probabilities: Tensor, embeddings: Tensor) -> Tensor:
        confidence, labels = probabilities.max(1)
        return (embeddings - self.means.index_select(0, labels)).square() @ self.precisions / confidence

    @classmethod
    def fit(cls, embeddings: Tensor, labels: Tensor, val_probabilities: Tensor, val_embeddings: Tensor) -> Self:
        """Fit the means to training images, and the scale to validation images.

        A class without a training image, as in a fold that tests its only one, gets the mean of all images.
        """
        classes = val_probabilities.shape[1]
        counts = labels.bincount(minlength=classes)[:, None]
        sums = embeddings.new_zeros(classes, embeddings.shape[1]).index_add_(0, labels, embeddings)
        means = torch.where(counts > 0, sums / counts.clamp_min(1), embeddings.mean(0))
        variances = (embeddings - means[labels]).square().mean(0)
        unscaled = cls(means, 1 / (variances + _LEAST_VARIANCE * variances.mean() + 1e-12))
        limit = torch.quantile(unscaled.strangeness(val_probabilities, val_embeddings), _KEPT, interpolation="higher")
        # A little higher, so that rounding does not lose the image at the limit.
        return cls(means, unscaled.precisions / (1.001 * limit + 1e-12).float())
