"""Finding the frames of one clip, or the views of one object, by the names of their files and by their pixels.

Names only propose. A way of cutting them, such as `clip07` from `clip07_frame0003.jpg`, is believed where an image's
nearest classmate tends to share its stem. A counter fails that test, and so do unlike images that share a stem.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from capsulate.data.near_duplicates import components
from capsulate.data.thumbnails import Levels, Rows, thumbnails

Stems: TypeAlias = list[str | None]

_FIELD = re.compile(r"[^\W\d_]*\d+|[^\W\d_]+")  # such as clip07, 0003 or left
_CLIP = re.compile(
    r"(?<![a-z])(clip|vid(eo)?|movie|seq(uence)?|scene|take|track|obj(ect)?|case|specimen|slide|scan)[-_ ]?\d+"
)
_OF_A_CLIP = re.compile(r"frame|view|slice|mp4")
# Pictures from one place look alike, and yet a model is meant to learn from every place.
_PLACE = re.compile(
    r"(?<![a-z])(site|hospital|clinic|cent(er|re)|lab|cam(era)?|scanner|device|source|batch|line)[-_ ]?"
    r"(\d+|[a-z]\b|[a-z]_)\D*$"
)
_MOST_LEADING_FIELDS = 3
_MOST_TRAILING_FIELDS = 2
_NAMES_TO_JUDGE_BY = 1000
_LEAST_STEMS = 5  # fewer are sources or kinds, unless the names speak of clips

_THUMBNAIL_SIDE = 8
_SIBLINGS_ON_EACH_SIDE = 4
_MOST_RIVALS = 256
_IMAGES_AT_ONCE = 2048
_STEMS_TO_JUDGE_BY = 200
_CONVINCING_SHARE = 0.5  # of a stem's images beyond chance, and of a cut's stems
_MARGIN_OF_WORDS = 0.6  # a stem without a number may be a breed or a source, so its images must be this much closer
_MOST_RIVALS_OVER_CHANCE = 0.6
_LARGEST_RIVALS_OVER_CHANCE = 3  # so that one odd frame does not outweigh the rest


class _Evidence(NamedTuple):
    """Each field has an entry for each stem that could be judged."""

    stems: Rows
    is_convincing: NDArray[np.bool_]
    """Whether most of its images have a sibling nearer than any other classmate."""
    is_alike: NDArray[np.bool_]
    """Whether its images are clearly more alike than classmates are by chance. A word has to convince as well."""


def find_clips(
    names: Sequence[str], labels: Rows, pixels: NDArray[np.uint8], rows: Rows, copies: Rows | None = None
) -> Stems:
    """Return the clip of each image, or None for an image that belongs to none.

    Args:
        names: The relative paths of N files.
        labels: A number for the class of each, [N].
        pixels: Decoded images, [M, channels, H, W].
        rows: The row of `pixels` for each file, [N].
        copies: A number that each shares with its copies, [N]. Copies are no evidence for the stem that they share.
    """
    clips: Stems = [None] * len(names)
    units = np.arange(len(names)) if copies is None else copies
    points = None
    for stems in _proposals([name.casefold() for name in names]):
        numbers, texts = _numbered(stems)
        if len(np.unique(labels * (len(texts) + 1) + numbers)) == len(np.unique(labels)):  # The stems are the classes.
            continue
        if points is None:
            points = thumbnails(pixels, rows, _THUMBNAIL_SIDE).reshape(len(rows), -1)
        are_numbered = np.array([_is_numbered(text) for text in texts])

        # A coarser cut has to convince by itself, so each clip that is known already counts as one image.
        order = np.random.default_rng(0).permutation(len(names))
        chosen = np.sort(order[np.unique(units[order], return_index=True)[1]])
        believed = _believed_stems(points[chosen], numbers[chosen], labels[chosen], are_numbered)
        members = np.flatnonzero(np.isin(numbers, believed))
        for index in members.tolist():
            clips[index] = stems[index]
        units = components(2 * len(names), units[members], len(names) + numbers[members])[units]
        units = np.unique(units, return_inverse=True)[1]
    return clips


def _proposals(names: list[str]) -> list[Stems]:
    """Return the ways to cut the names that might give clips, the finest first. A stem of one file is None."""
    folders, _, files = zip(*(name.rpartition("/") for name in names), strict=True)
    files = tuple(file.rpartition(".")[0] or file for file in files)
    sample = names[:: len(names) // _NAMES_TO_JUDGE_BY + 1]
    speaks_of_clips = any(_CLIP.search(name) or _OF_A_CLIP.search(name) for name in sample)
    least_stems = 2 if speaks_of_clips else _LEAST_STEMS
    has_namesakes = len(set(files)) < len(files)
    proposals: dict[bytes, Stems] = {}
    for cut in _cuts(names, folders, files, speaks_of_clips):
        repeated = {stem for stem, count in Counter(cut).items() if count > 1 and stem and not _PLACE.search(stem)}
        if len(repeated) < least_stems:
            continue
        stems = [stem if stem in repeated else None for stem in cut]
        if cut is not folders and has_namesakes:
            stems = _apart_where_numbers_restart(stems, folders, files)
        proposals.setdefault(_numbered(stems)[0].tobytes(), stems)
    return sorted(proposals.values(), key=lambda stems: len(set(stems)) + stems.count(None), reverse=True)


def _cuts(
    names: list[str], folders: Sequence[str], files: Sequence[str], speaks_of_clips: bool
) -> Iterator[Sequence[str]]:
    """Yield a stem for each file, in one way after another. It is empty where that way finds none."""
    yield folders
    if speaks_of_clips:
        yield [match[0] if match else "" for match in map(_CLIP.search, names)]
    without_counters = [file.rstrip("0123456789") for file in files]
    yield without_counters
    if len(set(without_counters)) == 1:  # as from a camera, which leaves nothing else to cut
        return
    ends = [[field.end() for field in _FIELD.finditer(file)] for file in files]
    positions = [*range(_MOST_LEADING_FIELDS), *range(-2, -2 - _MOST_TRAILING_FIELDS, -1)]
    for position in positions:
        fields = position + 2 if position >= 0 else -position
        yield [file[: own[position]] if len(own) >= fields else "" for file, own in zip(files, ends, strict=True)]


def _apart_where_numbers_restart(stems: Stems, folders: Sequence[str], files: Sequence[str]) -> Stems:
    """Two folders that both hold `clip01_frame1` have a `clip01` each. Otherwise a clip may lie in several."""
    restarting = {stem for (stem, _), count in Counter(zip(stems, files, strict=True)).items() if stem and count > 1}
    return [f"{folder}/{stem}" if stem in restarting else stem for stem, folder in zip(stems, folders, strict=True)]


def _numbered(stems: Stems) -> tuple[Rows, list[str]]:
    """Return a number for each file's stem, which is -1 for None, and the stems in the order of their numbers."""
    texts = [stem for stem in dict.fromkeys(stems) if stem is not None]
    numbers: dict[str | None, int] = {stem: number for number, stem in enumerate(texts)}
    return np.array([numbers.get(stem, -1) for stem in stems], np.intp), texts


def _is_numbered(stem: str) -> bool:
    return any(map(str.isdecimal, stem.rpartition("/")[2]))


def _believed_stems(points: Levels, stems: Rows, labels: Rows, are_numbered: NDArray[np.bool_]) -> Rows:
    """Return the stems whose images are alike, if a sample of all stems shows that this cut finds clips."""
    repeated = np.flatnonzero(np.bincount(stems[stems >= 0]) > 1)
    sample = _weigh(points, stems, labels, are_numbered, repeated[:: len(repeated) // _STEMS_TO_JUDGE_BY + 1])
    if len(sample.stems) < 2 or sample.is_convincing.mean() < _CONVINCING_SHARE:
        return repeated[:0]
    evidence = _weigh(points, stems, labels, are_numbered, repeated)
    return evidence.stems[evidence.is_alike]


def _weigh(points: Levels, stems: Rows, labels: Rows, are_numbered: NDArray[np.bool_], wanted: Rows) -> _Evidence:
    """Compare the images of the `wanted` stems with their siblings, and with rivals: classmates of other stems."""
    members = np.flatnonzero(np.isin(stems, wanted))
    members = members[np.argsort(stems[members], kind="stable")]
    own = stems[members]
    nearest, siblings = _nearest_siblings(points[members], own)

    margins = np.where(are_numbered, 1, _MARGIN_OF_WORDS)
    rivals, nearer = np.zeros((2, len(members)))
    wins = np.zeros(len(members), bool)
    for batch, classmates in _batches_by_class(labels, members):
        distances = _distances(points[members[batch]], points[classmates])
        is_rival = own[batch, None] != stems[classmates]
        distances[~is_rival] = np.inf
        rivals[batch] = is_rival.sum(1)
        nearer[batch] = (distances <= nearest[batch, None]).sum(1)
        wins[batch] = nearest[batch] < margins[own[batch]] * distances.min(1)

    has_rivals = rivals > 0
    judged, positions, sizes = np.unique(own[has_rivals], return_inverse=True, return_counts=True)

    def mean_of_stems(values: NDArray[np.generic]) -> NDArray[np.float64]:
        return np.asarray(np.bincount(positions, values[has_rivals].astype(float)) / sizes, np.float64)

    chance = mean_of_stems(siblings / (siblings + rivals))
    is_convincing = mean_of_stems(wins) - chance >= _CONVINCING_SHARE * (1 - chance)
    nearer_over_chance = (nearer * (siblings + 1) / rivals.clip(1)).clip(max=_LARGEST_RIVALS_OVER_CHANCE)
    beats_chance = mean_of_stems(nearer_over_chance) <= _MOST_RIVALS_OVER_CHANCE
    return _Evidence(judged, is_convincing, beats_chance & (is_convincing | are_numbered[judged]))


def _nearest_siblings(points: Levels, stems: Rows) -> tuple[Levels, Rows]:
    """Return each image's distance to its nearest sibling, and the count of those compared. The stems are sorted."""
    nearest = np.full(len(points), np.inf, np.float32)
    counts = np.zeros(len(points), np.intp)
    for offset in range(1, _SIBLINGS_ON_EACH_SIDE + 1):
        are_siblings = stems[offset:] == stems[:-offset]
        distances = np.where(are_siblings, np.linalg.norm(points[offset:] - points[:-offset], axis=1), np.inf)
        for side in slice(offset, None), slice(None, -offset):
            nearest[side] = np.minimum(nearest[side], distances)
            counts[side] += are_siblings
    return nearest, counts


def _batches_by_class(labels: Rows, members: Rows) -> Iterator[tuple[Rows, Rows]]:
    """Yield some positions among `members` that are of one class, with images from all over that class."""
    member_labels = labels[members]
    for label in np.unique(member_labels):
        classmates = np.flatnonzero(labels == label)
        positions = np.flatnonzero(member_labels == label)
        for start in range(0, len(positions), _IMAGES_AT_ONCE):
            yield positions[start : start + _IMAGES_AT_ONCE], classmates[:: len(classmates) // _MOST_RIVALS + 1]


def _distances(first: Levels, second: Levels) -> Levels:
    """Return [N, M] for the points [N, D] and [M, D]."""
    first, second = first - second[0], second - second[0]  # which keeps small distances exact in float32
    squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    distances: Levels = np.sqrt(squares.clip(0))
    return distances
