"""Saving a Matplotlib figure, so that the same figure always gives the same bytes."""

import io

import matplotlib
from matplotlib.figure import Figure

_DOTS_PER_INCH = 300
_TRUETYPE = 42  # Journals refuse the Type 3 fonts that Matplotlib embeds by default.
_WITHOUT_DATES = {"pdf": {"CreationDate": None}, "svg": {"Date": None, "Creator": None}, "png": {}}


def figure_bytes(figure: Figure, format: str, dots_per_inch: float = _DOTS_PER_INCH) -> bytes:
    """Return the content of a `pdf`, `png` or `svg` file."""
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE, "svg.hashsalt": "capsulate"}):
        figure.savefig(file, format=format, dpi=dots_per_inch, metadata=_WITHOUT_DATES[format])
    return file.getvalue()
