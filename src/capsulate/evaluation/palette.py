"""The colours and dashes of every plot, chart and report."""

from typing import NamedTuple

# These six are Okabe and Ito's, which people with any colour vision can tell apart.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
WINE, INDIGO = "#882255", "#332288"
BLACK, GREY, LIGHT_GREY = "#222222", "#888888", "#e6e6e6"

HEATMAP = "Blues"  # This is the name of a colour map in Matplotlib.

_COLOURS = BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE, WINE, INDIGO
_CONTROL_COLOURS = BLACK, GREY
_DASHES = "-", "--", ":", "-."


class LineStyle(NamedTuple):
    colour: str
    dash: str


def line_style(index: int) -> LineStyle:
    """Return the style of one line among several. The dash changes when the colours have run out."""
    lap, colour = divmod(index, len(_COLOURS))
    return LineStyle(_COLOURS[colour], _DASHES[lap % len(_DASHES)])


def control_style(index: int) -> LineStyle:
    """Return a style without colour, for a line that the others are compared with."""
    lap, colour = divmod(index, len(_CONTROL_COLOURS))
    return LineStyle(_CONTROL_COLOURS[colour], "--" if lap % 2 else ":")
