"""The groups of images, such as those of one patient, that a split keeps whole."""

import re
from dataclasses import replace
from pathlib import Path

from capsulate.data.manifest import Manifest
from capsulate.data.notices import Notice, warning
from capsulate.options.data import UnfitOptionError

_REMEDY = r"Give a CSV column, or a regular expression with the group in brackets, such as 'patient(\d+)'."


def with_groups(manifest: Manifest, group: str | None) -> Manifest:
    """Group the images by a regular expression on their names, unless the scan found a column called `group`."""
    if group is None or manifest.grouped_by == group:
        return manifest
    used = manifest.indices().tolist()
    if not all(isinstance(manifest.image(index), Path) for index in used):
        raise _unfit("--group needs file names or a CSV column, and this data is arrays. Leave it out.")
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise _unfit(f"--group {group} is no regular expression: {error}. {_REMEDY}") from error
    if not pattern.groups:
        raise _unfit(f"--group {group} names no column and has no brackets. {_REMEDY}")
    groups: list[str | None] = [None] * len(manifest)
    for index in used:
        match = pattern.search(manifest.names[index])
        if not match or not match[1]:
            raise _unfit(f"--group {group} finds nothing in {manifest.names[index]}. It must match every image's path.")
        groups[index] = match[1]
    return replace(manifest, groups=groups, grouped_by=group)


def warnings_of_shared_groups(manifest: Manifest) -> list[Notice]:
    """Return a warning for each of the data's own splits that has groups in common with training."""
    groups = {split: set(manifest.groups_at(indices) or ()) for split, indices in manifest.parts().items()}
    trained = groups.pop("train")
    notices = []
    for split, own in groups.items():
        if shared := sorted(trained & own):
            text = (
                f"The data's own train and {split} splits share {len(shared)} of the groups, such as {shared[0]}, "
                f"so {split} accuracy will look too good."
            )
            notices.append(warning(text))
    return notices


def _unfit(message: str) -> UnfitOptionError:
    return UnfitOptionError(message, "group")
