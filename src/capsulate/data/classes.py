"""From the labels of a manifest, which are names, to the classes of a model and their numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from capsulate.data.manifest import Indices, LeftOut, Manifest, classes_in, picked
from capsulate.data.notices import Notice, warning
from capsulate.data.readers.marks import plain_number, tidy
from capsulate.errors import CapsulateError

UNCERTAIN = -1  # in a row of several labels, where 1 is yes and 0 is no


def label_tensor(manifest: Manifest, indices: Indices) -> Tensor:
    """Return int64 [N] of positions in `manifest.classes`, or with several labels [N, classes] of 1, 0 and -1."""
    labels = manifest.labels_at(indices)
    if not manifest.is_multilabel:
        numbers = {name: number for number, name in enumerate(manifest.classes)}
        return torch.from_numpy(np.array([numbers[str(label)] for label in labels], np.int64))
    pairs = list(zip(labels, picked(manifest.uncertain, indices), strict=True))
    rows = {
        (present, uncertain): [UNCERTAIN if name in uncertain else int(name in present) for name in manifest.classes]
        for present, uncertain in set(pairs)
    }
    return torch.from_numpy(np.array([rows[pair] for pair in pairs], np.int64))


def choose_classes(manifest: Manifest, trained: Indices, listed: Counter[str]) -> tuple[Manifest, list[Notice]]:
    """Keep the classes that have an image to learn from, and leave out the images of any other.

    Args:
        manifest: With its unreadable images left out.
        trained: The images that may train.
        listed: How many training images the source has of each class.
    """
    counts = manifest.class_counts(trained)
    classes = [name for name in manifest.classes if name in counts]
    if len(classes) < 2:
        cause = " Skipped {}: {}.".format(*manifest.skipped[-1]) if manifest.skipped else ""
        raise CapsulateError(
            f"Training needs readable images of at least two classes, and {manifest.source} has {len(classes)}. "
            f"Give the folder that holds a folder for each class, or a file with several labels.{cause}"
        )
    matched, notices = match_classes(manifest, classes, "Training")
    return matched, _doubts_about(manifest.classes, counts, listed) + notices


def match_classes(manifest: Manifest, classes: Sequence[str], owner: str) -> tuple[Manifest, list[Notice]]:
    """Label the images by `classes`, also where letter case, spaces or zeros differ, and leave out the others.

    `owner` says in a warning who has these classes, as in "The model".
    """
    labels, uncertain = list(manifest.labels), list(manifest.uncertain)
    unknown, notices = [], []
    for split, indices in manifest.parts().items():
        counts = manifest.class_counts(indices)
        names = counts.keys() | {name for row in set(picked(uncertain, indices)) for name in row}
        if names <= set(classes):
            continue
        spelling = {name: match for name in names if (match := find_class(name, classes)) is not None}
        what = "labels" if manifest.is_multilabel else "images"
        for name, count in counts.items():
            if name not in spelling:
                text = f"{owner} lacks the class {name!r}; left out of the {split} split: {count} of its {what}."
                notices.append(warning(text, kind=f"unknown class in {split}"))
        for index in indices.tolist():
            known = tuple(spelling[name] for name in classes_in(labels[index]) if name in spelling)
            if manifest.is_multilabel:
                labels[index] = known
                uncertain[index] = tuple(spelling[name] for name in uncertain[index] if name in spelling)
            elif known:
                labels[index] = known[0]
            else:
                unknown.append(index)
    matched = replace(manifest, classes=tuple(classes), labels=labels, uncertain=uncertain)
    return matched.without(np.array(unknown, np.intp), LeftOut.UNKNOWN_CLASS), notices


def find_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the one of `classes` that `name` means, if there is exactly one."""
    if name in classes:
        return name
    matches = [known for known in classes if _plain(known) == _plain(name)]
    return matches[0] if len(matches) == 1 else None


def _plain(name: str) -> str:
    return plain_number(tidy(name)) or tidy(name).casefold()


def _doubts_about(classes: Sequence[str], trained: Counter[str], listed: Counter[str]) -> list[Notice]:
    notices = []
    spellings: dict[str, str] = {}
    for name in classes:
        if not trained[name]:
            notices.append(warning(f"The class {name!r} has no readable training image, and is left out.", "empty"))
        elif listed[name] == 1:
            notices.append(warning(f"The class {name!r} has only one image to learn from.", "one image"))
        other = spellings.setdefault(name.casefold(), name)
        if other != name:
            text = f"{other!r} and {name!r} count as two classes. If they are one, spell them alike."
            notices.append(warning(text, "letter case"))
    return notices
