"""Reading a folder: one per class, alone or inside train, validation and test folders, or images with a table."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from capsulate.data.manifest import SplitName, classes_of
from capsulate.data.notices import Skipped, note, warning
from capsulate.data.paths import images_under, list_folder, natural_key
from capsulate.data.readers.catalog import Catalog, Part, class_name, corrects_splits, split_named
from capsulate.data.readers.folder_tables import names_classes, read_folder_tables, tables_in
from capsulate.data.readers.marks import says_unlabelled
from capsulate.data.readers.masks import is_mask_name, true_classes, without_masks
from capsulate.data.readers.side_tables import with_side_tables
from capsulate.data.readers.table_file import split_in_name
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

_LAYOUT = "Put the images of each class in a folder named after it, or give a CSV file of paths and labels."
_MOST_LOOSE_IMAGES_NAMED = 10


def read_folder(root: Path, reading: Reading) -> Catalog:
    """Read a user's folder. Each split is labelled by its class folders, or else by a table."""
    top = _unwrapped(root, reading)
    try:
        tabled = read_folder_tables(root, top, reading)
    except CapsulateError as error:
        if reading.named_columns or not _is_sorted(root, top):
            raise
        text = f"The classes are the folders' names, since a table could not be read. {error}"
        return _read_sorted(root, top, reading).noting(warning(text))
    if not tabled.parts:
        return _with_tables_beside(_read_sorted(root, top, reading).noting(*tabled.notices), root, top, reading)
    if not corrects_splits(reading) and not reading.named_columns and _is_sorted(root, top):
        return _with_tables_beside(_read_sorted(root, top, reading), root, top, reading)
    return _with_other_folders(tabled, root, top, reading)


def read_class_folders(root: Path) -> Catalog:
    """Read the folders of a published dataset, whose layout needs no correcting."""
    return _read_classes(root, _unwrapped(root, Reading()), skips_masks=False)


def _read_sorted(root: Path, top: Path, reading: Reading) -> Catalog:
    catalog = _read_classes(root, top, skips_masks=not reading.as_is)
    if corrects_splits(reading) and not _split_folders(top):
        return _split_inside_classes(catalog, depth=len(top.parts) - len(root.parts) + 1)
    return catalog


def _with_tables_beside(catalog: Catalog, root: Path, top: Path, reading: Reading) -> Catalog:
    """Add what tables say of the images in class folders, and name a table whose labels are not used."""
    folders = dict.fromkeys([top, root, *_split_folders(top).values()])
    tables = [file for folder in folders for file in tables_in(folder, reading)]
    tables = [file for file in tables if file.suffix.lower() != ".txt" or split_in_name(file.stem)]
    if reading.rules.understands_tables:
        catalog = with_side_tables(catalog, tables, reading)
    if tables and not catalog.has_table:
        text = f"The classes are the folders' names. For the labels in {tables[0]}, give that file."
        return catalog.noting(note(text))
    return catalog


def _with_other_folders(tabled: Catalog, root: Path, top: Path, reading: Reading) -> Catalog:
    """Add the splits that have class folders and no table, and note the folders that nothing labels."""
    labelled = {split: part for split, part in tabled.parts.items() if part.has_labels}
    used = {file.parent for part in labelled.values() for file in part.files()}
    others = [folder for folder in list_folder(top)[0] if not any(inner.is_relative_to(folder) for inner in used)]
    splits = {
        split: folder
        for folder in others
        if (split := split_named(folder.name)) and split not in labelled and _has_classes(folder)
    }
    rest = _read_splits(root, splits, skips_masks=not reading.as_is)
    spare = [folder for folder in others if folder not in splits.values() and _has_images(folder)]
    parts = tabled.parts | rest.parts
    listed = {file for part in parts.values() if spare for file in part.files()}
    unlabelled = {
        file: split_named(folder.name) or "train"
        for folder in spare
        if split_named(folder.name) or says_unlabelled(folder.name)
        for file in images_under(folder)
        if file not in listed and not is_mask_name(file.parent.name)
    }
    return replace(
        tabled,
        parts=parts,
        classes=tabled.classes or rest.classes,
        skipped=tabled.skipped
        + rest.skipped
        + [Skipped(str(folder), "no table labels its images") for folder in spare],
        unlabelled=rest.unlabelled | unlabelled,
    )


def _is_sorted(root: Path, top: Path) -> bool:
    """Return whether its folders alone would make a dataset."""
    with suppress(CapsulateError):
        train = _read_classes(root, top, skips_masks=False).parts.get("train")
        classes = classes_of(train.labels) if train else []
        return len(classes) > 1 and not all(map(split_named, classes))
    return False


def _read_classes(root: Path, top: Path, skips_masks: bool) -> Catalog:
    splits = _split_folders(top)
    catalog = _read_splits(root, splits or {"train": top}, skips_masks)
    if not catalog.parts:
        raise CapsulateError(f"{root} holds no images in class folders. {_LAYOUT}")
    if not splits:
        return catalog
    folders, unlabelled = list_folder(top)
    skipped = _loose(top, unlabelled)
    for folder in folders:
        if says_unlabelled(folder.name) and (images := list(images_under(folder))):
            skipped.append(Skipped(str(folder), f"its {len(images):,} images have no label"))
            unlabelled += images
        elif folder not in splits.values() and _has_images(folder):
            skipped.append(Skipped(str(folder), "it is no train, validation or test folder"))
    more: dict[Path, SplitName] = dict.fromkeys(unlabelled, "train")
    return replace(catalog, skipped=skipped + catalog.skipped, unlabelled=more | catalog.unlabelled)


def _read_splits(root: Path, splits: dict[SplitName, Path], skips_masks: bool) -> Catalog:
    parts: dict[SplitName, Part] = {}
    classes: set[str] = set()
    skipped: list[Skipped] = []
    unlabelled: dict[Path, SplitName] = {}
    for split, folder in splits.items():
        class_folders, loose = list_folder(folder)
        if split_named(folder.name) and [inner.name for inner in class_folders] == [folder.name] and folder != root:
            class_folders, loose = list_folder(class_folders[0])  # An archive was unpacked into its name.
        if skips_masks:
            class_folders, false = true_classes(class_folders)
            skipped += false
            if false and len(class_folders) == 1 and names_classes(class_folders[0]):  # images/ beside masks/
                class_folders, loose = list_folder(class_folders[0])
        skipped += _loose(folder, loose)
        unlabelled |= dict.fromkeys(loose, split)
        images: list[Path] = []
        labels: list[str] = []
        for class_folder in class_folders:
            files = list(images_under(class_folder, (folder.resolve(),)))
            if skips_masks:
                files, masks = without_masks(class_folder, files)
                skipped += masks
            images += files
            labels += [class_name(class_folder.name)] * len(files)
        if split == "train":
            classes = {class_name(class_folder.name) for class_folder in class_folders}
        if images:
            depth = len(root.parts)
            parts[split] = Part.of(images, labels, ["/".join(image.parts[depth:]) for image in images])
    return Catalog(parts, sorted(classes, key=natural_key), skipped, unlabelled=unlabelled)


def _split_inside_classes(catalog: Catalog, depth: int) -> Catalog:
    """Find the splits of cat/train/1.jpg and cat/test/2.jpg. The split is the folder at `depth` of each name."""
    whole, by_split = catalog.parts["train"], defaultdict(list)
    folders = ["".join(name.split("/")[depth:-1][:1]) for name in whole.names]
    meanings = {folder: split_named(folder) for folder in set(folders)}
    for index, folder in enumerate(folders):
        by_split[meanings[folder]].append(index)
    held_out = [*by_split.get("val", ()), *by_split.get("test", ())]
    if not held_out:
        return catalog
    if 2 * len({whole.labels[index] for index in held_out}) <= len(catalog.classes):
        text = f"{whole.names[held_out[0]]} will train, since few classes have a folder for that split."
        return catalog.noting(warning(text))
    catalog = catalog.noting(note("Taking the splits from the folders inside each class."))
    if stray := by_split.pop(None, []):
        text = f"{len(stray):,} images such as {whole.names[stray[0]]} lie in no split folder, and will train."
        catalog = catalog.noting(warning(text))
        by_split["train"] = sorted(by_split["train"] + stray)
    return replace(catalog, parts={split: whole.take(rows) for split, rows in by_split.items() if split and rows})


def _has_images(folder: Path) -> bool:
    return any(images_under(folder))


def _has_classes(folder: Path) -> bool:
    return any(map(_has_images, list_folder(folder)[0]))


def _unwrapped(folder: Path, reading: Reading) -> Path:
    """Step into the single folder that an archive wraps around its contents."""
    folders, images = list_folder(folder)
    if images or len(folders) != 1 or split_named(folders[0].name):
        return folder
    has_table = bool(tables_in(folder, reading))
    if has_table and reading.named_columns:
        return folder
    [inner] = folders
    is_wrapped = (_has_classes(inner) and not list_folder(inner)[1]) or (tables_in(inner, reading) and not has_table)
    return _unwrapped(inner, reading) if is_wrapped else folder


def _split_folders(top: Path) -> dict[SplitName, Path]:
    """Return the folder of each split, or nothing where the folders are classes, of which one may well be `train`."""
    folders = list_folder(top)[0]
    named = [(split, folder) for folder in folders if (split := split_named(folder.name))]
    if not named:
        return {}
    others = [folder for folder in folders if not split_named(folder.name) and _has_images(folder)]
    splits = dict(named)
    if not any(_has_classes(folder) for _, folder in named):
        if len(splits) > 1 and not others:
            raise CapsulateError(f"The split folders of {top} hold no class folders. {_LAYOUT}")
        return {}
    others = [folder for folder in others if not says_unlabelled(folder.name)]
    if len(splits) == 1 and others:
        raise CapsulateError(
            f"{named[0][1]} could be a split or, like {others[0].name} beside it, a class. "
            "If it is a split, give that folder itself; if it is a class, rename it."
        )
    for split, folder in named:
        if splits[split] != folder:
            raise CapsulateError(f"Both {folder} and {splits[split]} would be the {split} split. Keep one of them.")
    return splits


def _loose(folder: Path, images: list[Path]) -> list[Skipped]:
    if len(images) > _MOST_LOOSE_IMAGES_NAMED:
        return [Skipped(str(folder / "*"), f"{len(images)} images lie in no class folder")]
    return [Skipped(str(image), "it lies in no class folder") for image in images]
