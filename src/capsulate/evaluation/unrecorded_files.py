"""Recognising a saved evaluation that has no record of its files, as version 0.1 left it."""

import re
from pathlib import Path

_PREDICTIONS_FILE = "predictions.csv"
_BYTES_TO_READ = 1_000_000

_PNG = rb"\x89PNG.{8}IHDR\x00\x00\x03\xfc.*?Matplotlib"  # The header gives a width of 1,020 pixels.
_PDF = rb"%PDF.*?/MediaBox \[ 0 0 244\.8 .*?Matplotlib"  # The page is 3.4 inches wide.
_PLOTS = "confusion", "roc", "precision-recall", "reliability"

# How each file begins.
_PATTERNS = {
    _PREDICTIONS_FILE: rb'image,class,(uncertain,)?predicted,right,"?probability:',
    "metrics.csv": rb"metric,value,low,high\r?\naccuracy,",
    "classes.csv": rb"class,images,\w+,\w+_low,\w+_high,",
    "confusion.csv": rb"true class,",
    "by.csv": rb"[^\n]*,images,accuracy,accuracy_low,accuracy_high,",
    "comparison.csv": rb"first,second,difference,low,high,p,test,",
    "table.tex": rb"\\begin\{table\*\}\s+\\centering\\footnotesize\S+\s+\\caption\{On [\d,]+ images, with 95",
    **{f"{plot}.png": _PNG for plot in _PLOTS},
    **{f"{plot}.pdf": _PDF for plot in _PLOTS},
}


def unrecorded_files(folder: Path) -> list[Path]:
    """Return the files that have the name and the look of an evaluation's, if the folder holds its predictions."""
    if not _has_its_look(folder / _PREDICTIONS_FILE):
        return []
    return [folder / name for name in _PATTERNS if _has_its_look(folder / name)]


def _has_its_look(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(_PATTERNS[path.name], file.read(_BYTES_TO_READ), re.DOTALL) is not None
