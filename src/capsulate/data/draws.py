"""Seeded, stratified draws on plain lists. A stratum is what a draw keeps in proportion, which is usually a class.

A unit is a set of images that a draw never parts. These are not scikit-learn's draws, which may change between its
releases, and with them what a stored run was tested on.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import Indices

Mask: TypeAlias = NDArray[np.bool_]

_MOST_DRAWS = 20


def numbered(values: Iterable[Hashable]) -> Indices:
    """Return a number for each value, from 0 in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.intp)


def shuffled_ranks(strata: list[str], random: np.random.Generator) -> tuple[Indices, Indices]:
    """Return for each image its place in a random order of its stratum, and the size of that stratum."""
    members = defaultdict(list)
    for index, stratum in enumerate(strata):
        members[stratum].append(index)
    ranks, sizes = np.empty(len(strata), np.intp), np.empty(len(strata), np.intp)
    for indices in members.values():
        ranks[indices] = random.permutation(len(indices))
        sizes[indices] = len(indices)
    return ranks, sizes


def draw_at_most(strata: list[str], count: int, random: np.random.Generator) -> Indices:
    """Return `count` positions, in their order. Strata keep their proportions, and each keeps an image."""
    ranks, sizes = shuffled_ranks(strata, random)
    return np.sort(np.argsort(ranks / sizes, kind="stable")[:count])


def draw_images(strata: list[str], fraction: float, random: np.random.Generator) -> Mask:
    """Take that share of each stratum, with at least one image taken and one left."""
    ranks, sizes = shuffled_ranks(strata, random)
    return np.less(ranks, np.minimum(np.maximum(np.round(sizes * fraction), 1), sizes - 1))


def draw_units(
    strata: list[str],
    units: Sequence[Hashable],
    fraction: float,
    random: np.random.Generator,
    reserved: Mapping[str, int] = {},
) -> Mask:
    """Take whole units while they bring the strata nearer their share, and leave each stratum something.

    A stratum is left at least its `reserved` images, unless nothing of it could be taken then.
    """
    members: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for unit, stratum in zip(units, strata, strict=True):
        members[unit][stratum] += 1
    shuffled = list(members)
    random.shuffle(shuffled)
    sizes = Counter(strata)
    taken: Counter[str] = Counter()
    chosen = set()

    def comes_nearer(counts: Counter[str]) -> bool:
        lacking = {stratum: fraction * sizes[stratum] - taken[stratum] for stratum in counts}
        return sum(abs(lacking[stratum] - count) - abs(lacking[stratum]) for stratum, count in counts.items()) < 0

    def adds_stratum(counts: Counter[str]) -> bool:
        return any(not taken[stratum] for stratum in counts)

    def leaves(counts: Counter[str], least: Mapping[str, int]) -> bool:
        return all(sizes[key] - taken[key] - count >= least.get(key, 1) for key, count in counts.items())

    smallest_first = sorted(shuffled, key=lambda unit: members[unit].total())
    for is_wanted, order, least in (comes_nearer, shuffled, reserved), (adds_stratum, smallest_first, {}):
        for unit in order:
            counts = members[unit]
            if unit not in chosen and leaves(counts, least) and is_wanted(counts):
                chosen.add(unit)
                taken.update(counts)
    return np.array([unit in chosen for unit in units])


def draw_units_of_all_strata(
    strata: list[str],
    units: Sequence[Hashable],
    fraction: float,
    random: np.random.Generator,
    reserved: Mapping[str, int] = {},
) -> Mask:
    """Do `draw_units`, and again if units of several strata have left one out that another order might take."""
    wanted = divisible_strata(strata, units)
    best, fewest_missing = np.zeros(len(strata), bool), len(wanted) + 1
    for _ in range(_MOST_DRAWS):
        taken = draw_units(strata, units, fraction, random, reserved)
        missing = len(wanted - strata_among(strata, taken))
        if missing < fewest_missing:
            best, fewest_missing = taken, missing
        if not missing:
            break
    return best


def divisible_strata(strata: list[str], units: Sequence[Hashable]) -> set[str]:
    """Return the strata that lie in several units, and so could be on both sides of a split."""
    counts = Counter(stratum for stratum, _ in set(zip(strata, units, strict=True)))
    return {stratum for stratum, count in counts.items() if count > 1}


def strata_among(strata: list[str], chosen: Mask) -> set[str]:
    return {strata[index] for index in np.flatnonzero(chosen).tolist()}


def draw_folds(strata: Indices, units: Indices, folds: int, random: np.random.Generator) -> Indices:
    """Return each image's fold. Each unit, the largest first, joins the fold that has least of its strata."""
    members = np.split(np.argsort(units, kind="stable"), np.unique(units, return_counts=True)[1].cumsum()[:-1])
    shares, sizes = np.zeros((folds, strata.max() + 1)), np.zeros(folds)
    weights = 1 / np.bincount(strata)
    chosen = np.empty(len(units), np.intp)
    for indices in sorted((members[unit] for unit in random.permutation(len(members))), key=len, reverse=True):
        own = strata[indices]
        fold = np.lexsort([sizes, shares[:, own] @ weights[own] ** 2])[0]
        chosen[indices] = fold
        np.add.at(shares[fold], own, 1)
        sizes[fold] += len(indices)
    return chosen


def spread_over_folds(strata: Indices, units: Indices, chosen: Indices) -> Indices:
    """Where one fold has all of a stratum, move a unit to another, so that every fold has that stratum to train on."""

    def in_one_fold(folds: Indices) -> set[int]:
        counts = np.zeros((strata.max() + 1, chosen.max() + 1), np.intp)
        np.add.at(counts, (strata, folds), 1)
        return set(np.flatnonzero(np.count_nonzero(counts, axis=1) == 1).tolist())

    for stratum in sorted(in_one_fold(chosen)):
        own_units = np.unique(units[strata == stratum])
        if len(own_units) < 2:
            continue
        confined = in_one_fold(chosen)
        smallest_first = np.argsort(np.bincount(chosen), kind="stable")
        moves = (np.where(units == unit, fold, chosen) for fold in smallest_first for unit in own_units)
        chosen = next((moved for moved in moves if in_one_fold(moved) < confined), chosen)
    return chosen
