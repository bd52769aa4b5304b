"""What the headers of some training images say of a dataset's pages and channels."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from capsulate.data.bands import is_transparency
from capsulate.data.formats.base import Header, UnreadableImageError
from capsulate.data.formats.quiet import quiet_decoders
from capsulate.data.manifest import Manifest
from capsulate.data.pixels import read_header, read_picture
from capsulate.errors import CapsulateError
from capsulate.options.data import Pages

T = TypeVar("T")
Image: TypeAlias = Path | NDArray[Any]

PROBED_IMAGES = 200

_MOST_PAGES_AS_CHANNELS = 8
_NEARLY_ALL = 0.9
_IMAGES_FOR_TRANSPARENCY = 7
_PLAIN_SUFFIXES = ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp"
_PLAIN_HEADER = Header(height=1, width=1, bands=3)


class Probe(NamedTuple):
    image: Image
    header: Header
    """Its height and width are not to be relied on."""


_probes: WeakKeyDictionary[Manifest, list[Probe]] = WeakKeyDictionary()


def probe(manifest: Manifest) -> list[Probe]:
    """Return the headers of training images from all over the split. JPEG, GIF and BMP files are not even opened."""
    if manifest not in _probes:
        _probes[manifest] = _read_headers(manifest)
    return _probes[manifest]


def _read_headers(manifest: Manifest) -> list[Probe]:
    probes = []
    with quiet_decoders():
        for image in map(manifest.image, evenly_chosen(manifest.indices("train").tolist(), PROBED_IMAGES)):
            if not isinstance(image, Path):
                height, width, bands = image.shape
                probes.append(Probe(image, Header(height, width, bands, deep=image.dtype != np.uint8)))
            elif image.suffix.lower() in _PLAIN_SUFFIXES:
                probes.append(Probe(image, _PLAIN_HEADER))
            else:
                with suppress(UnreadableImageError):  # Decoding will name it.
                    probes.append(Probe(image, read_header(image)))
    return probes


def choose_pages(probes: Sequence[Probe], asked: Pages) -> Pages:
    """A few grey pages, alike in every file, are channels. Of a stack, the user has to say what is meant."""
    counts = Counter(probe.header.pages for probe in probes)
    if not probes or asked not in ("auto", "channels"):
        return asked
    commonest, files = counts.most_common(1)[0]
    are_alike = files >= _NEARLY_ALL * len(probes)
    if are_alike and commonest == 1:
        return "auto"
    if are_alike and asked == "channels":
        return asked
    could_be_channels = all(not header.is_stack and header.bands == 1 for _, header in probes if header.pages > 1)
    if are_alike and could_be_channels and commonest <= _MOST_PAGES_AS_CHANNELS:
        return "channels"
    pages = f"{commonest}" if len(counts) == 1 else f"{min(counts)} to {max(counts)}"
    example = next(image for image, header in probes if header.pages > 1)
    raise CapsulateError(
        f"The images are stacks of {pages} pages, such as {example}. Say how a stack becomes one image: "
        f"--pages first, max, mean{', channels' if are_alike else ''} or a page's number."
    )


def count_channels(probes: Sequence[Probe], pages: Pages) -> int:
    """Return the channels of most images. Grey and colour files count as 3, since only decoding tells them apart."""
    if not probes:
        return 3
    bands = [header.bands * (header.pages if pages == "channels" else 1) for _, header in probes]
    commonest = Counter(bands).most_common(1)[0][0]
    images = [probe.image for probe, count in zip(probes, bands, strict=True) if count == commonest]
    if not isinstance(images[0], Path):
        is_picture = commonest in (1, 3) and len(set(bands)) > 1
        return 3 if is_picture else commonest
    if commonest in (1, 3) or (commonest in (2, 4) and _have_transparency(images, pages)):
        return 3
    return commonest


def evenly_chosen(items: Sequence[T], count: int) -> list[T]:
    """Return at most so many items. The step is no whole number, so that it does not fall in with a pattern."""
    return [items[index * len(items) // count] for index in range(count)] if len(items) > count else list(items)


def _have_transparency(images: Sequence[Image], pages: Pages) -> bool:
    votes = []
    with quiet_decoders():
        for image in evenly_chosen(images, _IMAGES_FOR_TRANSPARENCY):
            with suppress(UnreadableImageError), read_picture(image, pages, 3) as picture:
                votes.append(is_transparency(picture))
    return 2 * sum(votes) >= len(votes)
