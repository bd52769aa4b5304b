"""Reading a folder: one per class, alone or inside train, validation and test folders, or images with a table."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from capsulate.data.manifest import SplitName, classes_of
from capsulate.data.notices import Skipped, note, warning
from capsulate.data.paths import images_under, list_folder, natural_key
from capsulate.data.readers.catalog import Catalog, Part, class_name, split_named
from capsulate.data.readers.folder_tables import names_classes, read_folder_tables, tables_in
from capsulate.data.readers.masks import true_classes, without_masks
from capsulate.data.readers.table import split_in_name
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

_LAYOUT = "Put the images of each class in a folder named after it, or give a CSV file of paths and labels."
_MOST_LOOSE_IMAGES_NAMED = 10


def read_folder(root: Path, reading: Reading) -> Catalog:
    """Each split is labelled by its class folders, or else by a table."""
    top = _unwrapped(root, past_tables=not reading.named_columns)
    try:
        tabled = read_folder_tables(root, top, reading)
    except CapsulateError as error:
        if reading.named_columns or not _is_sorted(root, top):
            raise
        notice = warning(f"The classes are the folders' names, since a table could not be read. {error}")
        return read_class_folders(root, top, reading.as_is).noting(notice)
    if not tabled.parts or (reading.as_is and not reading.named_columns and _is_sorted(root, top)):
        unused = [
            file
            for folder in {root, top}
            for file in tables_in(folder)
            if file.suffix.lower() != ".txt" or split_in_name(file)
        ]
        catalog = read_class_folders(root, top, reading.as_is)
        if not tabled.parts:
            catalog = catalog.noting(*tabled.notices)
        if unused:
            return catalog.noting(
                note(f"The classes are the folders' names. For the labels in {unused[0]}, give that file.")
            )
        return catalog
    used = {file.parent for part in tabled.parts.values() for file in part.files()}
    others = [each for each in list_folder(top)[0] if not any(folder.is_relative_to(each) for folder in used)]
    splits = {
        split: each
        for each in others
        if (split := split_named(each.name)) and split not in tabled.parts and _has_classes(each)
    }
    unlabelled = [each for each in others if each not in splits.values() and _has_images(each)]
    rest = _read_splits(root, splits, reading.as_is)
    skipped = [
        *tabled.skipped,
        *rest.skipped,
        *(Skipped(str(each), "no table labels its images") for each in unlabelled),
    ]
    return replace(tabled, parts=tabled.parts | rest.parts, classes=tabled.classes or rest.classes, skipped=skipped)


def _is_sorted(root: Path, top: Path) -> bool:
    """Whether its folders alone would make a dataset."""
    with suppress(CapsulateError):
        train = read_class_folders(root, top).parts.get("train")
        return train is not None and len(set(train.labels)) > 1 and not all(map(split_named, classes_of(train.labels)))
    return False


def read_class_folders(root: Path, top: Path | None = None, as_is: bool = True) -> Catalog:
    top = top or _unwrapped(root)
    folders, loose = list_folder(top)
    splits = _split_folders(top, folders)
    skipped: list[Skipped] = []
    if splits:
        skipped += _unlabelled(top, loose)
        others = [folder for folder in folders if folder not in splits.values() and _has_images(folder)]
        skipped += [Skipped(str(folder), "it is no train, validation or test folder") for folder in others]
    catalog = _read_splits(root, splits or {"train": top}, as_is)
    if not catalog.parts:
        raise CapsulateError(f"{root} holds no images in class folders. {_LAYOUT}")
    if not splits and not as_is:
        catalog = _split_inside_classes(catalog, len(top.parts) - len(root.parts) + 1)
    return replace(catalog, skipped=skipped + catalog.skipped)


def _read_splits(root: Path, splits: dict[SplitName, Path], as_is: bool) -> Catalog:
    parts: dict[SplitName, Part] = {}
    classes: set[str] = set()
    skipped: list[Skipped] = []
    for split, folder in splits.items():
        class_folders, loose = list_folder(folder)
        if split_named(folder.name) and [each.name for each in class_folders] == [folder.name] and folder != root:
            class_folders, loose = list_folder(class_folders[0])  # An archive unpacked into its name.
        if not as_is:
            class_folders, false = true_classes(class_folders)
            skipped += false
            if false and len(class_folders) == 1 and names_classes(class_folders[0]):  # images/ beside masks/
                class_folders, loose = list_folder(class_folders[0])
        skipped += _unlabelled(folder, loose)
        images: list[Path] = []
        labels: list[str] = []
        for class_folder in class_folders:
            files = list(images_under(class_folder, (folder.resolve(),)))
            files, masks = (files, []) if as_is else without_masks(class_folder, files)
            images += files
            labels += [class_name(class_folder.name)] * len(files)
            skipped += masks
        if split == "train":
            classes = {class_name(class_folder.name) for class_folder in class_folders}
        if images:
            parts[split] = Part.of(images, labels, ["/".join(image.parts[len(root.parts) :]) for image in images])
    return Catalog(parts, sorted(classes, key=natural_key), skipped)


def _split_inside_classes(catalog: Catalog, depth: int) -> Catalog:
    """For cat/train/1.jpg and cat/test/2.jpg. The split is the folder at `depth` of each name."""
    whole, by_split = catalog.parts["train"], defaultdict(list)
    folders = ["".join(name.split("/")[depth:-1][:1]) for name in whole.names]
    meanings = {folder: split_named(folder) for folder in set(folders)}
    for index, folder in enumerate(folders):
        by_split[meanings[folder]].append(index)
    held_out = [*by_split.get("val", ()), *by_split.get("test", ())]
    if 2 * len({whole.labels[index] for index in held_out}) <= len(catalog.classes):
        if held_out:
            return catalog.noting(
                warning(f"{whole.names[held_out[0]]} will train, since few classes have a folder for that split.")
            )
        return catalog
    catalog = catalog.noting(note("Taking the splits from the folders inside each class. --as-is trains on them all."))
    if stray := by_split.pop(None, []):
        text = f"{len(stray):,} images such as {whole.names[stray[0]]} lie in no split folder, and will train."
        catalog = catalog.noting(warning(text))
        by_split["train"] = sorted(by_split["train"] + stray)
    return replace(catalog, parts={split: whole.take(rows) for split, rows in by_split.items() if split and rows})


def _has_images(folder: Path) -> bool:
    return any(images_under(folder))


def _has_classes(folder: Path) -> bool:
    return any(map(_has_images, list_folder(folder)[0]))


def _unwrapped(folder: Path, past_tables: bool = True) -> Path:
    """Step into the single folder that an archive wraps around its contents."""
    folders, images = list_folder(folder)
    if images or len(folders) != 1 or split_named(folders[0].name) or (tables_in(folder) and not past_tables):
        return folder
    [inner] = folders
    is_wrapped = (_has_classes(inner) and not list_folder(inner)[1]) or (tables_in(inner) and not tables_in(folder))
    return _unwrapped(inner, past_tables) if is_wrapped else folder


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
