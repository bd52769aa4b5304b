"""What looks like data in a folder and is none: masks, and the folder over again inside itself."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from capsulate.data.format2_pixels import opened
from capsulate.data.formats.base import UnreadableImageError
from capsulate.data.formats.quiet import quiet_decoders
from capsulate.data.notices import Skipped
from capsulate.data.paths import images_under, list_folder

_MASK = r"(?:masks?|seg(?:s|ments?|mentations?)?|gt|ground[-_ ]?truths?|annotations?|labels?|trimaps?)"
_MASK_NAME = re.compile(rf"(?:.*[-_ .])?{_MASK}(?:[-_ .].*)?", re.IGNORECASE)
_AFFIXES = re.compile(r"[-_ .][^\W\d_]+(?:[-_ ]?\d+)?$"), re.compile(r"^[^\W\d_]+[-_ .]")
_ANYWAY = "; --as-is reads them"
_PROBED, _MOST_FOLDERS_PROBED = 3, 4


def is_mask_name(name: str) -> bool:
    return bool(_MASK_NAME.fullmatch(name))


def true_classes(folders: list[Path]) -> tuple[list[Path], list[Skipped]]:
    """Return the class folders without one that holds the others again, or that holds their masks."""
    names, skipped = {folder.name.casefold() for folder in folders}, {}
    for folder in folders:
        inner = {child.name.casefold() for child in list_folder(folder)[0]} - {folder.name.casefold()}
        if len(inner & names) > 1 and 2 * len(inner & names) > len(inner):
            skipped[folder] = f"it holds the class folders again, like a copy of its parent{_ANYWAY}"
        elif is_mask_name(folder.name) and len(folders) > 1 and _are_drawn(list(images_under(folder))):
            others = (list(images_under(other)) for other in folders if not is_mask_name(other.name))
            if any(files and not _are_drawn(files) for files in others):
                skipped[folder] = f"it holds masks{_ANYWAY}"
    kept = [folder for folder in folders if folder not in skipped]
    return kept, [Skipped(str(folder), reason) for folder, reason in skipped.items()]


def without_masks(folder: Path, images: list[Path]) -> tuple[list[Path], list[Skipped]]:
    """Return a class's images without masks, which lie in their own folder or beside the image that they name."""
    by_place: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for image in images:
        by_place[image.parts[len(folder.parts) : -1]].append(image)
    masked = {place for place in by_place if any(map(is_mask_name, place))}
    if 1 < len(by_place) <= _MOST_FOLDERS_PROBED:  # under any other name, they repeat the names of real pictures
        drawn = {place for place, files in by_place.items() if _are_drawn(files)}
        stems = {file.stem for place in by_place.keys() - drawn for file in by_place[place]}
        masked |= {place for place in drawn if stems.issuperset(file.stem for file in by_place[place])}
    masked = masked if len(masked) < len(by_place) else set()
    skipped = [Skipped(str(folder.joinpath(*place)), f"it holds masks{_ANYWAY}") for place in sorted(masked)]
    kept = [image for image in images if image.parts[len(folder.parts) : -1] not in masked] if masked else images
    for ending, files in _beside_others(kept).items():
        if is_mask_name(ending.rpartition(".")[0].rstrip("0123456789")) or (
            _are_drawn(list(files)) and not _are_drawn(list(files.values()))
        ):
            reason = f"{len(files)} files such as {next(iter(files)).name} are masks{_ANYWAY}"
            skipped.append(Skipped(str(folder / "*"), reason))
            kept = [image for image in kept if image not in files]
    return kept, skipped


def _beside_others(images: list[Path]) -> dict[str, dict[Path, Path]]:
    """Map each file that extends another's name, or repeats it in another format, to that other, by what it adds."""
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    found: dict[str, dict[Path, Path]] = defaultdict(dict)
    for stem, files in by_stem.items():
        shortened = (pattern.sub("", stem) for pattern in _AFFIXES)
        bare = next((short for short in shortened if short != stem and short in by_stem), stem)
        if bare == stem and len({file.suffix for file in files}) == 1:
            continue
        for file in files:
            beside = [other for other in by_stem[bare] if other != file and other.parent == file.parent]
            if beside:
                found[stem.replace(bare, "_", 1) + file.suffix][file] = beside[0]
    return found


def _are_drawn(files: Sequence[Path]) -> bool:
    """Return whether a few of them are nearly all of a few levels, as no photograph or scan is."""
    shares = []
    for file in files[:: len(files) // _PROBED + 1]:
        with quiet_decoders(), suppress(UnreadableImageError), opened(file) as image:
            counts = np.sort(image.convert("L").histogram())
            shares.append(counts[-4:].sum() / counts.sum())
    return min(shares, default=0) > 0.9
