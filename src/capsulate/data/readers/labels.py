"""Settling the labels of any source: which mean no label, which are one class, and which are several."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from capsulate.data.manifest import Label, classes_in, classes_of
from capsulate.data.notices import Notice, Skipped, note, warning
from capsulate.data.paths import natural_key
from capsulate.data.readers.catalog import Catalog, at_most_a_few
from capsulate.data.readers.marks import marks_for_no_label, plain_number, tidy
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

_SEPARATORS = "|;,+"
_AROUND = " []()'\""
_REMEDY = "Give --multi-label, or one label for each image (--label-column chooses)"


def with_settled_labels(catalog: Catalog, reading: Reading, to_train: bool) -> Catalog:
    """Make every label a tuple under `multi_label`, and otherwise a name.

    Data that is only scored keeps its marks and spellings, since the model's own classes decide what they mean.
    """
    is_multilabel = reading.multi_label or catalog.is_multilabel
    if reading.rules.understands_tables:
        catalog = _without_marks(catalog, is_multilabel, to_train)
    if is_multilabel:
        catalog = _with_several_each(catalog)
    else:
        catalog = _with_one_each(catalog, looks_for_joined=to_train and not reading.as_is)
    if reading.rules.understands_tables and to_train:
        catalog = _with_one_spelling(catalog)
    return catalog.noting(*_notes_on_uncertain_cells(catalog))


def _label_counts(catalog: Catalog) -> Counter[Label]:
    return Counter(label for part in catalog.parts.values() for label in part.labels if label is not None)


def _relabelled(catalog: Catalog, change: Callable[[Label], Label | None]) -> Catalog:
    changed: dict[Label | None, Label | None] = {label: change(label) for label in _label_counts(catalog)}
    if all(old == new for old, new in changed.items()):
        return catalog
    parts = {split: replace(part, labels=list(map(changed.get, part.labels))) for split, part in catalog.parts.items()}
    return replace(catalog, parts=parts)


def _without_marks(catalog: Catalog, is_multilabel: bool, finds_marks: bool) -> Catalog:
    """Take the label from the images whose label says that they have none, and list all that have none."""
    names = {label for label in _label_counts(catalog) if isinstance(label, str)}
    meant = marks_for_no_label({tidy(name) for name in [*names, *catalog.classes]}) if finds_marks else set()
    marks = {name for name in [*names, *catalog.classes] if tidy(name) in meant} | {""}
    if is_multilabel:  # An empty cell is then an image with none of the classes.
        marks.discard("")
    skipped = [
        Skipped(name, f"its label {label!r} is a mark for no label" if label else "it has no label")
        for part in catalog.parts.values()
        for name, label in zip(part.names, part.labels, strict=True)
        if label in marks or (label is None and not catalog.reported)
    ]
    catalog = _relabelled(catalog, lambda label: None if label in marks else label)
    classes = [name for name in catalog.classes if name not in marks]
    return replace(catalog, classes=classes, skipped=catalog.skipped + at_most_a_few(skipped))


def _with_classes_of_training(before: Catalog, after: Catalog) -> Catalog:
    """Return `after`. Its classes keep their order, unless changing the labels has changed which there are."""
    if after is before:
        return after
    found = classes_of(after.parts["train"].labels if "train" in after.parts else ())
    return after if set(found) == set(after.classes) else replace(after, classes=found)


def _with_several_each(catalog: Catalog) -> Catalog:
    labels = _label_counts(catalog)
    are_tuples = [isinstance(label, tuple) for label in labels]
    names = [] if all(are_tuples) else classes_of(labels)
    separator = next((sign for sign in _SEPARATORS if any(sign in name for name in names)), None)
    if separator is None and any(are_tuples):
        separator = "|"  # Columns or rows have already told the labels apart.
    return _with_classes_of_training(catalog, _relabelled(catalog, lambda label: _several(label, separator)))


def _several(label: Label, separator: str | None) -> Label:
    names = label if isinstance(label, tuple) else [name.strip(_AROUND) for name in label.split(separator)]
    return tuple(sorted(set(names) - {""}))


def choices_in(cell: str) -> Label:
    """Return the classes of a cell such as {"choices": ["a", "b"]}, as Label Studio writes it, or else the cell."""
    if cell.startswith('{"choices"'):
        with suppress(ValueError, TypeError):
            return tuple(map(str, json.loads(cell)["choices"]))
    return cell


def _with_one_each(catalog: Catalog, looks_for_joined: bool) -> Catalog:
    counts = _label_counts(catalog)
    several = [label for label in counts if len(classes_in(label)) != 1]
    if several:
        count = sum(counts[label] for label in several)
        longest = max(several, key=len)
        example = f", such as {' and '.join(longest)}" if longest else ", or none"
        raise CapsulateError(f"{count:,} rows have several labels{example}. {_REMEDY}.")
    if looks_for_joined:
        catalog = catalog.noting(*_check_for_joined_labels(counts, catalog.has_table))
    catalog = _with_classes_of_training(catalog, _relabelled(catalog, lambda label: classes_in(label)[0]))
    return replace(catalog, parts={split: replace(part, uncertain=None) for split, part in catalog.parts.items()})


def _check_for_joined_labels(counts: Counter[Label], is_table: bool) -> list[Notice]:
    """Refuse a table whose labels are plainly made of others, and warn where they only seem so."""
    pieces = {label: _pieces(label) for label in counts if isinstance(label, str)}
    alone = {label.strip(_AROUND) for label in pieces}
    uses = Counter(piece for own in pieces.values() for piece in set(own))

    def is_joined(label: str) -> bool:
        """A space or a comma can be part of a name. A bar or a list is none, once a piece turns up elsewhere."""
        is_list = re.search(r"^\[|[|;]", label) and any(uses[piece] > 1 for piece in pieces[label])
        return len(set(pieces[label])) > 1 and (bool(is_list) or alone.issuperset(pieces[label]))

    joined = list(filter(is_joined, pieces))
    is_plain = is_table and any(re.search(r"[\s|;,]", label) for label in joined)
    if not joined and len(pieces) > len(uses) and len(set(map(len, pieces.values()))) > 1:
        joined = [label for label, own in pieces.items() if len(own) > 1]
    if not joined:
        return []
    count = sum(counts[label] for label in joined)
    example = f"{joined[0]!r}, of {' and '.join(pieces[joined[0]])}"
    if is_plain:
        raise CapsulateError(
            f"{count:,} rows have several labels, such as {example}. "
            f"{_REMEDY}; or --as-is, if each is a class of its own."
        )
    return [warning(f"{count:,} images seem to have several labels, such as {example}. If so, give --multi-label.")]


def _pieces(label: str) -> list[str]:
    separator = next((sign for sign in f"{_SEPARATORS} _" if sign in label), None)
    return [piece.strip(_AROUND) for piece in label.split(separator) if piece not in ("and", "&", "")]


def _with_one_spelling(catalog: Catalog) -> Catalog:
    """Make one class of names that differ only in spaces, and of one number that is spelt in two ways."""
    spelling = _spellings(catalog.classes)
    if all(old == new for old, new in spelling.items()):
        return catalog

    def respelt(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({spelling.get(name, name) for name in names}))

    classes = list(dict.fromkeys(spelling.values()))
    if catalog.classes == sorted(catalog.classes, key=natural_key):
        classes.sort(key=natural_key)
    catalog = _relabelled(catalog, lambda label: respelt(label) if isinstance(label, tuple) else respelt((label,))[0])
    parts = {
        split: replace(part, uncertain=part.uncertain and list(map(respelt, part.uncertain)))
        for split, part in catalog.parts.items()
    }
    firsts: dict[str, str] = {}
    notices = [
        Notice("note", f"{firsts[new]!r} and {old!r} count as one class.", kind="one class")
        for old, new in spelling.items()
        if firsts.setdefault(new, old) != old
    ]
    return replace(catalog, parts=parts, classes=classes).noting(*notices)


def _spellings(names: Collection[str]) -> dict[str, str]:
    """Return the class that each name means. Numbers keep their zeros, unless one of them has two spellings."""
    spelling = {name: tidy(name) or name for name in names}
    tidied = set(spelling.values())
    # Where 1.10 follows 1.9 it is a code, as of a traffic sign, and differs from 1.1.
    are_codes = any(name.endswith(".10") and f"{name.removesuffix('.10')}.9" in tidied for name in tidied)
    numbers = {name: number for name in tidied if (number := plain_number(name)) is not None}
    if are_codes or len(set(numbers.values())) == len(numbers):
        return spelling
    return {name: numbers.get(tidy_name, tidy_name) for name, tidy_name in spelling.items()}


def _notes_on_uncertain_cells(catalog: Catalog) -> list[Notice]:
    count = sum(
        len(doubts)
        for part in catalog.parts.values()
        for label, doubts in zip(part.labels, part.uncertain or (), strict=False)
        if label is not None
    )
    text = f"Cells that are uncertain, such as -1, count in neither the loss nor the metrics. There are {count:,}."
    return [note(text)] if count else []
