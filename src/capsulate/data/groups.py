"""The groups of images, such as those of one patient or one clip, that a split keeps whole.

`with_groups` needs no image. `with_found_groups` follows once they are decoded, and looks at the files and the pixels.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capsulate.data.clips import find_clips
from capsulate.data.draws import numbered
from capsulate.data.manifest import Indices, Manifest, picked
from capsulate.data.subjects import (
    Subjects,
    fill_blanks,
    patients_in_headers,
    subjects_in_columns,
    subjects_in_paths,
)
from capsulate.options.data import UnfitOptionError

_REMEDY = r"Give a CSV column, or a regular expression with the group in brackets, such as 'patient(\d+)'."


def is_grouping_off(manifest: Manifest, group: str | None) -> bool:
    """Return whether `group` is the word `none`, which earlier formats took for the name of a column."""
    return manifest.reading.rules.finds_groups and group is not None and group.strip().casefold() == "none"


def with_groups(manifest: Manifest, group: str | None) -> Manifest:
    """Group the images as `group` says. Without it, group them by a column or a path that plainly names subjects."""
    if is_grouping_off(manifest, group):
        return replace(manifest, groups=[None] * len(manifest), grouped_by=None)
    if group is not None:
        return manifest if manifest.grouped_by == group else _grouped_by_expression(manifest, group)
    if not _may_find_groups(manifest):
        return manifest
    used = manifest.indices()
    labels = manifest.labels_at(used)
    columns = {heading: picked(cells, used) for heading, cells in manifest.columns.items()}
    subjects = subjects_in_columns(columns, labels) or subjects_in_paths(picked(manifest.names, used), labels)
    return _grouped(manifest, used, subjects)


def with_found_groups(
    manifest: Manifest, group: str | None, pixels: NDArray[np.uint8], rows: Indices, copies: Indices | None = None
) -> Manifest:
    """Group DICOM files by their patient, and other files by their clip. If there is neither, return `manifest` itself.

    Args:
        manifest: From `with_groups`.
        group: What the user has asked for. If that is any grouping or none, nothing is looked for.
        pixels: The decoded images, [M, C, H, W].
        rows: [N], the row of `pixels` for each image of the manifest.
        copies: [N], a number that each image shares with its copies.
    """
    is_chosen = group is not None and (is_grouping_off(manifest, group) or manifest.grouped_by == group)
    has_files = not all(isinstance(store, np.ndarray) for store in manifest.stores)
    if is_chosen or not has_files or not _may_find_groups(manifest):
        return manifest
    used = manifest.indices()
    files = [image if isinstance(image, Path) else None for image in map(manifest.image, used.tolist())]
    patients = patients_in_headers(files, manifest.labels_at(used))
    if manifest.grouped_by is not None:
        return _with_patients_too(manifest, used, patients)
    if patients is not None:
        return _grouped(manifest, used, patients)

    # Rivals come from an image's own split, or a test split that looks unlike training would pass for a clip.
    splits = ["train" if manifest.val_is_drawn and split == "val" else split for split in picked(manifest.splits, used)]
    kinds = numbered(zip(splits, manifest.strata(used), strict=True))
    names = picked(manifest.names, used)
    clips = find_clips(names, kinds, pixels, rows[used], None if copies is None else copies[used])
    return _grouped(manifest, used, Subjects(clips, "file names whose images look alike") if any(clips) else None)


def _may_find_groups(manifest: Manifest) -> bool:
    """A well-known dataset is split as its makers and its reader say."""
    return manifest.reading.rules.finds_groups and manifest.usual is None


def _with_patients_too(manifest: Manifest, used: Indices, patients: Subjects | None) -> Manifest:
    """Group by patients where each known group, such as a study, lies within one."""
    if patients is None:
        return manifest
    known = picked(manifest.groups, used)
    pairs = {pair for pair in zip(known, patients.ids, strict=True) if None not in pair}
    if len({group for group, _ in pairs}) < len(pairs):
        return manifest
    return _grouped(manifest, used, patients._replace(ids=fill_blanks(patients.ids, known)))


def _grouped(manifest: Manifest, indices: Indices, subjects: Subjects | None) -> Manifest:
    if subjects is None:
        return manifest
    groups: list[str | None] = [None] * len(manifest)
    for index, group in zip(indices.tolist(), subjects.ids, strict=True):
        groups[index] = group
    return replace(manifest, groups=groups, grouped_by=subjects.source)


def _grouped_by_expression(manifest: Manifest, expression: str) -> Manifest:
    used = manifest.indices()
    if not all(isinstance(manifest.image(index), Path) for index in used.tolist()):
        raise _unfit("--group needs file names or a CSV column, and this data is arrays. Leave it out.")
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise _unfit(f"--group {expression} is no regular expression: {error}. {_REMEDY}") from error
    if not pattern.groups:
        raise _unfit(f"--group {expression} names no column and has no brackets. {_REMEDY}")
    groups: list[str | None] = []
    for name in picked(manifest.names, used):
        match = pattern.search(name)
        if not match or not match[1]:
            raise _unfit(f"--group {expression} finds nothing in {name}. It must match every image's path.")
        groups.append(match[1])
    return _grouped(manifest, used, Subjects(groups, expression))


def _unfit(message: str) -> UnfitOptionError:
    return UnfitOptionError(message, "group")
