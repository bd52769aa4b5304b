"""Reading a folder per class, alone or inside train, validation and test folders."""

from pathlib import Path

from capsulate.data.catalog import Catalog, Part, SplitName, class_name, split_named
from capsulate.data.dataset import Skipped
from capsulate.data.paths import images_under, list_folder, natural_key
from capsulate.errors import CapsulateError

_LAYOUT = "Put the images of each class in a folder named after it, or give a CSV file of paths and labels."
_MOST_LOOSE_IMAGES_NAMED = 10


def read_folder(root: Path) -> Catalog:
    top = _unwrapped(root)
    folders, loose = list_folder(top)
    splits = _split_folders(top, folders)
    skipped: list[Skipped] = []
    if splits:
        skipped += _unlabelled(top, loose)
        others = [folder for folder in folders if folder not in splits.values() and _has_images(folder)]
        skipped += [Skipped(str(folder), "it is no train, validation or test folder") for folder in others]

    parts: dict[SplitName, Part] = {}
    classes: set[str] = set()
    for split, folder in (splits or {"train": top}).items():
        class_folders, loose = list_folder(folder)
        if splits and [inner.name for inner in class_folders] == [folder.name]:  # An archive unpacked into its name.
            class_folders, loose = list_folder(class_folders[0])
        skipped += _unlabelled(folder, loose)
        images: list[Path] = []
        labels: list[str] = []
        for class_folder in class_folders:
            images += images_under(class_folder, (folder.resolve(),))
            labels += [class_name(class_folder.name)] * (len(images) - len(labels))
        if split == "train":
            classes = {class_name(class_folder.name) for class_folder in class_folders}
        if images:
            parts[split] = Part(images, labels, ["/".join(image.parts[len(root.parts) :]) for image in images])
    if not parts:
        raise CapsulateError(f"{root} holds no images in class folders. {_LAYOUT}")
    return Catalog(parts, sorted(classes, key=natural_key), skipped)


def _has_images(folder: Path) -> bool:
    return any(images_under(folder))


def _has_classes(folder: Path) -> bool:
    return any(map(_has_images, list_folder(folder)[0]))


def _unwrapped(folder: Path) -> Path:
    """Step into the single folder that an archive wraps around its contents."""
    folders, images = list_folder(folder)
    if images or len(folders) != 1 or split_named(folders[0].name) or list_folder(folders[0])[1]:
        return folder
    return _unwrapped(folders[0]) if _has_classes(folders[0]) else folder


def _split_folders(top: Path, folders: list[Path]) -> dict[SplitName, Path]:
    """The folder of each split, or nothing where the folders are classes, of which one may well be `train`."""
    named = [(split, folder) for folder in folders if (split := split_named(folder.name))]
    others = [folder for folder in folders if not split_named(folder.name) and _has_images(folder)]
    splits = dict(named)
    if not any(_has_classes(folder) for _, folder in named):
        if len(splits) > 1 and not others:
            raise CapsulateError(f"The split folders of {top} hold no class folders. {_LAYOUT}")
        return {}
    if len(splits) == 1 and others:
        raise CapsulateError(
            f"{named[0][1]} could be a split or, like {others[0].name} beside it, a class. "
            "If it is a split, give that folder itself; if it is a class, rename it."
        )
    for split, folder in named:
        if splits[split] != folder:
            raise CapsulateError(f"Both {folder} and {splits[split]} would be the {split} split. Keep one of them.")
    return splits


def _unlabelled(folder: Path, images: list[Path]) -> list[Skipped]:
    if len(images) > _MOST_LOOSE_IMAGES_NAMED:
        return [Skipped(str(folder / "*"), f"{len(images)} images lie in no class folder")]
    return [Skipped(str(image), "it lies in no class folder") for image in images]
