"""The units of a split: the images that stay on one side, since they are of one group, copies or lookalikes."""

from collections import Counter

import numpy as np

from capsulate.data.draws import divisible_strata, numbered
from capsulate.data.manifest import Indices
from capsulate.data.near_duplicates import Matches, components

_LARGEST_SHARE_OF_LOOKALIKES = 1 / 3  # of a class. More of them come from a fixed camera, and show different things.


def joined(sets: Indices, groups: list[str] | None) -> Indices:
    """Return a number for each image, which it shares with its set and its group."""
    if groups is None:
        return sets
    first_group = int(sets.max()) + 1
    numbers = first_group + np.unique(groups, return_inverse=True)[1]
    return components(first_group + len(groups), sets, numbers)[numbers]


def find_units(strata: list[str], groups: list[str] | None, matches: Matches) -> Indices:
    """Return each image's unit. Groups are always whole, and copies unless they would swallow a class."""
    count = len(strata)
    copies, lookalikes = (np.unique(sets, return_inverse=True)[1] for sets in matches)
    sizes = Counter(zip(lookalikes.tolist(), strata, strict=True))
    limits = {stratum: _LARGEST_SHARE_OF_LOOKALIKES * size for stratum, size in Counter(strata).items()}
    crowds = [number for (number, stratum), size in sizes.items() if size > limits[stratum]]
    sets = np.where(np.isin(lookalikes, crowds), count + copies, lookalikes)
    units = joined(sets, groups)
    if len(divisible_strata(strata, units.tolist())) == len(limits):
        return units

    alone = np.arange(count) if groups is None else numbered(groups)
    divisible = divisible_strata(strata, alone.tolist())
    for finer in joined(copies, groups), alone:
        swallowed = divisible - divisible_strata(strata, units.tolist())
        too_large = np.isin(units, units[[stratum in swallowed for stratum in strata]])
        units = np.where(too_large, units.max() + 1 + finer, units)
    return units
