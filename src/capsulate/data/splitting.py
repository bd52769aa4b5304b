"""Seeded, stratified choices of the images that train and those that validate."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from capsulate import console
from capsulate.data.catalog import Catalog, Part, SplitName
from capsulate.data.options import DataOptions
from capsulate.errors import CapsulateError

_LEAST_VALIDATION_CAP = 200


def choose_parts(catalog: Catalog, options: DataOptions) -> dict[SplitName, Part]:
    """Validation is drawn first, so that no limit moves an image to the other side."""
    parts = dict(catalog.parts)
    random = np.random.default_rng(options.seed)
    if options.group is not None:
        if not catalog.grouped_by_column:
            parts = {split: _grouped(part, options.group) for split, part in parts.items()}
        if not options.val_fraction and len(parts) == 1:
            raise CapsulateError("--group has no effect with --val-fraction 0. Leave one of them out.")
        _warn_of_shared_groups(parts)

    if "val" in parts and options.val_fraction != DataOptions.val_fraction:
        raise CapsulateError("--val-fraction has no effect on data with its own validation split. Leave it out.")
    if "val" not in parts and options.val_fraction:
        whole = parts["train"]
        draw = _draw_images if whole.groups is None else _draw_groups
        validates = draw(whole, options.val_fraction, random)
        if validates.any():
            parts["train"], parts["val"] = _where(whole, ~validates), _where(whole, validates)
        else:
            console.warn("There is no validation split, since every class needs all its images or groups to train.")

    classes, available = len(set(parts["train"].labels)), len(parts["train"])
    if options.per_class is not None:
        parts["train"] = _where(parts["train"], _shuffled_ranks(parts["train"], random)[0] < options.per_class)
    if options.limit is not None:
        if options.limit < classes:
            raise CapsulateError(f"--limit {options.limit} leaves classes without an image. Give at least {classes}.")
        parts["train"] = _at_most(parts["train"], options.limit, random)
    if "val" in parts and len(parts["train"]) < available:
        parts["val"] = _at_most(parts["val"], max(len(parts["train"]) // 4, classes, _LEAST_VALIDATION_CAP), random)
    return parts


def _where(part: Part, mask: NDArray[np.bool_]) -> Part:
    return part.take(np.flatnonzero(mask).tolist())


def _shuffled_ranks(part: Part, random: np.random.Generator) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each image, its place in a random order of its class, and the size of that class."""
    members = defaultdict(list)
    for index, label in enumerate(part.labels):
        members[label].append(index)
    ranks, sizes = np.empty(len(part), np.intp), np.empty(len(part), np.intp)
    for indices in members.values():
        ranks[indices], sizes[indices] = random.permutation(len(indices)), len(indices)
    return ranks, sizes


def _at_most(part: Part, count: int, random: np.random.Generator) -> Part:
    """Classes keep their proportions, and each keeps an image."""
    ranks, sizes = _shuffled_ranks(part, random)
    return part.take(sorted(np.argsort(ranks / sizes, kind="stable")[:count].tolist()))


def _draw_images(part: Part, fraction: float, random: np.random.Generator) -> NDArray[np.bool_]:
    ranks, sizes = _shuffled_ranks(part, random)
    return np.less(ranks, np.minimum(np.maximum(np.round(sizes * fraction), 1), sizes - 1))


def _draw_groups(part: Part, fraction: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """Take whole groups while they bring the classes nearer their share, and leave each class something to train."""
    assert part.groups is not None
    members: dict[str, Counter[str]] = defaultdict(Counter)
    for group, label in zip(part.groups, part.labels, strict=True):
        members[group][label] += 1
    groups = list(members)
    random.shuffle(groups)
    sizes = Counter(part.labels)
    taken: Counter[str] = Counter()
    chosen = set()

    def comes_nearer(counts: Counter[str]) -> bool:
        lacking = {label: fraction * sizes[label] - taken[label] for label in counts}
        return sum(abs(lacking[label] - count) - abs(lacking[label]) for label, count in counts.items()) < 0

    def adds_class(counts: Counter[str]) -> bool:
        return any(not taken[label] for label in counts)

    for wanted, order in ((comes_nearer, groups), (adds_class, sorted(groups, key=lambda g: members[g].total()))):
        for group in order:
            counts = members[group]
            if group not in chosen and wanted(counts) and all(taken[c] + counts[c] < sizes[c] for c in counts):
                chosen.add(group)
                taken.update(counts)
    return np.array([group in chosen for group in part.groups])


def _grouped(part: Part, expression: str) -> Part:
    if isinstance(part.images, np.ndarray):
        raise CapsulateError("--group needs file names or a CSV column, and this data is arrays. Leave it out.")
    remedy = r"Give a CSV column, or a regular expression with the group in brackets, such as 'patient(\d+)'."
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise CapsulateError(f"--group {expression} is no regular expression: {error}. {remedy}") from error
    if not pattern.groups:
        raise CapsulateError(f"--group {expression} names no column and has no brackets. {remedy}")
    groups = []
    for name in part.names:
        match = pattern.search(name)
        if not match or not match[1]:
            raise CapsulateError(f"--group {expression} finds nothing in {name}. It must match every image's path.")
        groups.append(match[1])
    return replace(part, groups=groups)


def _warn_of_shared_groups(parts: dict[SplitName, Part]) -> None:
    trained = set(parts["train"].groups or ())
    for split, part in parts.items():
        if split != "train" and (shared := sorted(trained.intersection(part.groups or ()))):
            console.warn(
                f"The data's own train and {split} splits share {len(shared)} of the groups, such as {shared[0]}, "
                f"so {split} accuracy will look too good."
            )
