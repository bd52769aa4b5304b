"""Finding who or what each image shows, where the data says so plainly: in a column, a path or a DICOM header."""

import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from capsulate.data.formats.dicom import patient_key

Ids: TypeAlias = list[str | None]

_PEOPLE = "patient|pat|pt|pid|mrn|participant|subject|subj|sub|person|individual|volunteer|donor|animal|mouse|writer"
_THINGS = "case|lesion|tumou?r|specimen|slide|study|exam|series|scan|video|clip|sequence|track|object"
_ID = "id|ids|uid|uuid|instanceuid|identifier|no|nr|num|number|code|key|name|idx|index|hash"
_HEADING = re.compile(
    rf"(anon|anonymi[sz]ed|unique|source|original|study|idof|id)?((?P<person>{_PEOPLE})|{_THINGS})(?P<id>{_ID})?"
)
_QUALIFIED_HEADING = re.compile(rf".*[\W_](?P<person>patient|participant|subject)[\W_]*(?P<id>{_ID})")
_ALWAYS_SUBJECTS = "patient", "participant", "volunteer", "donor"
_LEAST_NUMBERED_SUBJECTS = 6  # under a heading such as `lesion`, fewer values may be grades
_LEAST_NAMED_SUBJECTS = 16  # and fewer words may be kinds
_NO_ID = "", "-", "?", "na", "n/a", "nan", "none", "null", "unknown", "<na>"
# A number that ends the file's name, as in lesion12.jpg, is a counter.
_IN_A_PATH = re.compile(
    r"(?<![a-z])(patient|participant|person|subject|subj|sub(?=-)|donor|lesion)[-_ ]?[a-z]?\d++(?!\.\w+$)"
)


class Subjects(NamedTuple):
    ids: Ids
    """The subject of each image, or None where it is not known."""
    source: str
    """A few words for where the ids came from."""


def subjects_in_columns(columns: Mapping[str, Sequence[str | None]], labels: Sequence[Hashable]) -> Subjects | None:
    """Return the subjects by the column that identifies them best: people before things, and few before many.

    Another such column fills in its blanks, unless it numbers within each subject, as in lesion 1 of each patient.
    """
    candidates = []
    for heading, cells in columns.items():
        match = _HEADING.fullmatch(re.sub(r"[\W_]", "", heading.casefold()))
        match = match or _QUALIFIED_HEADING.fullmatch(heading.casefold())
        if match:
            ids = [_id_in(cell) for cell in cells]
            is_plain = bool(match["id"]) or match["person"] in _ALWAYS_SUBJECTS
            if (is_plain or _look_like_ids(ids)) and tell_subjects_apart(ids, labels):
                candidates.append((not match["person"], len(set(ids)) + ids.count(None), heading, ids))
    if not candidates:
        return None

    (*_, first_heading, subjects), *others = sorted(candidates, key=lambda candidate: candidate[:2])
    headings = [first_heading]
    for *_, heading, ids in others:
        filled = fill_blanks(subjects, [value and f"{heading} {value}" for value in ids])
        if filled != subjects:
            subjects = filled
            headings.append(heading)
    return Subjects(subjects, " and ".join(f"the column {heading}" for heading in headings))


def subjects_in_paths(names: Sequence[str], labels: Sequence[Hashable]) -> Subjects | None:
    """Return the subjects of paths such as `patient07/3.png`. Their images need not look alike."""
    ids: Ids = [match and match[0] for match in map(_IN_A_PATH.search, map(str.casefold, names))]
    return Subjects(ids, "the subject in each file's path") if tell_subjects_apart(ids, labels) else None


def patients_in_headers(files: Sequence[Path | None], labels: Sequence[Hashable]) -> Subjects | None:
    """Return the patients of DICOM files. They are numbered as they come, so that nothing of a header is kept."""
    numbers: dict[str, str] = {}
    keys = (None if file is None else patient_key(file) for file in files)
    ids: Ids = [key and numbers.setdefault(key, f"patient {len(numbers) + 1}") for key in keys]
    return Subjects(ids, "the patient in each DICOM file") if tell_subjects_apart(ids, labels) else None


def tell_subjects_apart(ids: Ids, labels: Sequence[Hashable]) -> bool:
    """Return whether some id repeats, and some class has several. Where faces are to be named, the id is the label."""
    known = [(value, label) for value, label in zip(ids, labels, strict=True) if value is not None]
    has_repeats = len({value for value, _ in known}) < len(known)
    return has_repeats and len(set(known)) > len({label for _, label in known})


def fill_blanks(ids: Ids, finer: Ids) -> Ids:
    """Give the images without an id that of their finer group, unless one of those groups spans several ids."""
    owners: dict[str | None, str] = {}
    for value, group in zip(ids, finer, strict=True):
        if value is not None and group is not None and owners.setdefault(group, value) != value:
            return ids
    return [value or owners.get(group, group) for value, group in zip(ids, finer, strict=True)]


def _id_in(cell: str | None) -> str | None:
    """A spreadsheet or pandas writes 7.0 for 7 in a column with gaps."""
    text = (cell or "").strip().casefold()
    if text in _NO_ID:
        return None
    return text.removesuffix(".0") if text.removesuffix(".0").isdecimal() else text


def _look_like_ids(ids: Ids) -> bool:
    """A heading such as `lesion`, `case` or `subject` also stands over findings, grades and topics."""
    values = {value for value in ids if value is not None}
    are_numbered = all(any(map(str.isdecimal, value)) for value in values)
    return len(values) >= (_LEAST_NUMBERED_SUBJECTS if are_numbered else _LEAST_NAMED_SUBJECTS)
