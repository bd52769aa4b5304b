"""The rules by which data is read and split, for each format of run that Capsulate has stored.

Better rules find other images, labels or splits in the same files. A stopped run has to go on with the images that it
began with, so a run keeps the rules of its format.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadingRules:
    """Each field is a way of reading that some format lacks. The defaults are those of the present format."""

    corrects_splits: bool = True
    """Whether, even under `as_is`, a column of splits is found by its cells and a drawn split keeps copies together."""
    understands_tables: bool = True
    """Whether workbooks, marks for a missing label, numbers spelt in two ways and foreign paths are understood."""
    reads_instruments: bool = True
    """Whether DICOM, all bands and pages of a TIFF and ICC profiles are read, and deep images share one range."""
    finds_groups: bool = True
    """Whether images that belong together are found without being asked, and the split is drawn from readable files."""
    confirms_duplicates: bool = True
    """Whether mirrored and turned copies are found, and each pair is confirmed at a size where details show."""


PRESENT_FORMAT = 3
_FORMAT_2 = ReadingRules(
    corrects_splits=False,
    understands_tables=False,
    reads_instruments=False,
    finds_groups=False,
    confirms_duplicates=False,
)
# Format 1 is format 2 with `as_is`, which the upgrade of its recipe sets.
RULES_OF_FORMAT = {2: _FORMAT_2, PRESENT_FORMAT: ReadingRules()}
