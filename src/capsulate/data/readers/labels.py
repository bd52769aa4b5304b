"""One label for each image, or several: splitting joined labels, and noticing them where nobody asked."""

import re
from collections import Counter
from dataclasses import replace

from capsulate.data.manifest import Label, classes_in, classes_of
from capsulate.data.notices import Notice, warning
from capsulate.data.readers.catalog import Catalog
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

_SEPARATORS = "|;,+"
_AROUND = " []()'\""


def with_settled_labels(catalog: Catalog, reading: Reading, to_train: bool) -> Catalog:
    """Every label is a tuple under `multi_label`, and otherwise a name. To score, a model's own classes decide."""
    counts = Counter(label for part in catalog.parts.values() for label in part.labels if label is not None)
    if reading.multi_label or catalog.is_multilabel:
        names = classes_of(counts) if not all(isinstance(label, tuple) for label in counts) else []
        separator = next((each for each in _SEPARATORS if any(each in name for name in names)), None)
        if separator is None and any(isinstance(label, tuple) for label in counts):
            separator = "|"  # columns or rows have already told the labels apart
        settled = {label: _several(label, separator) for label in counts}
    else:
        catalog = catalog.noting(*_require_one_each(counts, bool(catalog.tables), reading.as_is or not to_train))
        settled = {label: classes_in(label)[0] for label in counts}
    if all(label == value for label, value in settled.items()):
        return catalog
    parts = {
        split: replace(part, labels=[None if label is None else settled[label] for label in part.labels])
        for split, part in catalog.parts.items()
    }
    found = classes_of(parts["train"].labels if "train" in parts else ())
    return replace(catalog, parts=parts, classes=catalog.classes if set(found) == set(catalog.classes) else found)


def _several(label: Label, separator: str | None) -> Label:
    names = label if isinstance(label, tuple) else (name.strip(_AROUND) for name in label.split(separator))
    return tuple(sorted(set(names) - {""}))


def _require_one_each(counts: Counter[Label], is_table: bool, as_is: bool) -> list[Notice]:
    remedy = "Give --multi-label, or one label for each image (--label-column chooses)"
    if marked := [label for label in counts if len(classes_in(label)) != 1]:
        example = f", such as {' and '.join(marked[0])}" if marked[0] else ", or none"
        raise CapsulateError(f"{sum(map(counts.__getitem__, marked)):,} rows have several labels{example}. {remedy}.")
    if as_is:
        return []
    pieces = {label: _pieces(label) for label in counts if isinstance(label, str)}
    alone = {label.strip(_AROUND) for label in pieces}
    uses = Counter(piece for each in pieces.values() for piece in set(each))

    def is_joined(label: str) -> bool:
        """A space or a comma can be part of a name. A bar or a list is none, once a piece turns up elsewhere."""
        is_list = re.search(r"^\[|[|;]", label) and any(uses[piece] > 1 for piece in pieces[label])
        return len(set(pieces[label])) > 1 and (bool(is_list) or alone.issuperset(pieces[label]))

    joined = list(filter(is_joined, pieces))
    sure = is_table and any(re.search(r"[\s|;,]", label) for label in joined)
    if not joined and len(pieces) > len(uses) and len(set(map(len, pieces.values()))) > 1:
        joined = [label for label, each in pieces.items() if len(each) > 1]
    if joined:
        count, example = sum(map(counts.__getitem__, joined)), f"{joined[0]!r}, of {' and '.join(pieces[joined[0]])}"
        if sure:
            raise CapsulateError(
                f"{count:,} rows have several labels, such as {example}. "
                f"{remedy}; or --as-is, if each is a class of its own."
            )
        return [warning(f"{count:,} images seem to have several labels, such as {example}. If so, give --multi-label.")]
    return []


def _pieces(label: str) -> list[str]:
    pieces = label.split(next((each for each in f"{_SEPARATORS} _" if each in label), None))
    return [piece.strip(_AROUND) for piece in pieces if piece not in ("and", "&", "")]
