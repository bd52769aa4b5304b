"""Telling apart deep images that are alike in bytes.

Copies are found on a view in bytes, in which a faint signal does not show. Deep images are hardly ever compressed with
loss, so among those of one size a true copy has exactly the same values.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from capsulate.data.formats.base import UnreadableImageError
from capsulate.data.manifest import Indices
from capsulate.data.pixels import read_picture
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.probing import Image


def split_by_values(sets: Indices, image_at: Callable[[int], Image], preprocessing: Preprocessing) -> Indices:
    """Return `sets` [N] with each set of deep images of one size divided by their values, in any orientation."""
    members_by_set = defaultdict(list)
    for position in np.flatnonzero(np.bincount(sets)[sets] > 1).tolist():
        members_by_set[sets[position]].append(position)
    divided = sets.copy()
    unused_number = sets.max() + 1
    for members in members_by_set.values():
        contents = [_content(image_at(position), preprocessing) for position in members]
        if None in contents or len({content[0] for content in contents if content}) > 1:
            continue
        numbers = {content: number for number, content in enumerate(dict.fromkeys(contents), unused_number)}
        divided[members] = [numbers[content] for content in contents]
        unused_number += len(numbers)
    return np.unique(divided, return_inverse=True)[1]


def _content(image: Image, preprocessing: Preprocessing) -> tuple[int, bytes] | None:
    """Return the count of an image's values and a digest of them in sorted order, or None unless it is deep."""
    try:
        with read_picture(image, preprocessing.pages, preprocessing.channels) as picture:
            values = picture.values
    except UnreadableImageError:
        return None
    if values.dtype == np.uint8:
        return None
    return values.size, hashlib.sha256(np.sort(values.astype(np.float32), axis=None).data).digest()
