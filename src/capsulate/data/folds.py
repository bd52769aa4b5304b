"""The folds into which cross-fitting divides the training images."""

import numpy as np
from numpy.typing import NDArray

from capsulate.data import draws
from capsulate.data.manifest import Indices, Manifest

NO_FOLD = -1


def training_folds(settled: Manifest, count: int, seed: int, must_train: NDArray[np.bool_] | None = None) -> Indices:
    """Return the fold of each of the N training images, from 0 without a gap. Each unit lies whole in one.

    An image has `NO_FOLD`, and so trains in all, if its class has no other unit to learn from. So has the unit of
    any image in the mask `must_train` [N].
    """
    train = settled.indices("train")
    units, names = settled.units_at(train), settled.strata(train)
    divisible = draws.divisible_strata(names, units.tolist())
    stays = np.array([name not in divisible for name in names])
    if must_train is not None:
        stays |= must_train
    free = ~np.isin(units, units[stays])
    folds = np.full(len(train), NO_FOLD, np.intp)
    if free.any():
        strata = np.unique(np.array(names, object)[free], return_inverse=True)[1]
        drawn = draws.draw_folds(strata, units[free], count, np.random.default_rng(seed))
        folds[free] = np.unique(draws.spread_over_folds(strata, units[free], drawn), return_inverse=True)[1]
    return folds
