"""A report's pictures. Each is a `data:` address, so that the page needs no other file."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image
from torch import Tensor

from capsulate.evaluation import palette
from capsulate.evaluation.figure_files import figure_bytes

Point = tuple[float, float]

_SIZE_IN_INCHES = 4.4, 3.1
_DOTS_PER_INCH = 100
_MOST_MARKED_POINTS = 30
_MOST_CHILDREN = 72
_FIRST_ITERATIONS = 3


class Line(NamedTuple):
    points: Sequence[Point]
    style: palette.LineStyle = palette.line_style(0)
    mark: Point | None = None
    """The point at which the line crosses the threshold."""


def line_chart(
    lines: Sequence[Line], x_label: str, y_label: str, *, threshold: float | None = None, floor: float | None = None
) -> str:
    """Draw some lines. If `y_label` ends in "accuracy", that axis shows percentages, from `floor` if it is given."""
    figure = Figure(_SIZE_IN_INCHES, layout="constrained")
    axes = figure.subplots()
    most_marked = _MOST_MARKED_POINTS if len(lines) == 1 else 1  # A line of one point would be invisible without.
    for line in lines:
        x, y = zip(*line.points, strict=True)
        colour, dash = line.style
        marker = "." if len(line.points) <= most_marked else None
        axes.plot(x, y, color=colour, linestyle=dash, linewidth=1.4, marker=marker)
        if line.mark:
            axes.plot(*line.mark, "o", color=colour, markeredgecolor="white", markersize=7, zorder=3)
    if threshold is not None:
        axes.axhline(threshold, color=palette.GREY, linestyle="--", linewidth=0.9)
    if y_label.lower().endswith("accuracy"):
        _show_percentages(axes, floor)
    if x_label == "Epoch":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(color=palette.LIGHT_GREY)
    axes.spines[["top", "right"]].set_visible(False)
    return _svg(figure)


def assignment_chart(assignments: Sequence[Tensor]) -> str:
    """Draw a heatmap for the first iterations and the last, from each one's [images, ..., children, parents]."""
    panels = {
        iteration: _panel(of_iteration)
        for iteration, of_iteration in enumerate(assignments, start=1)
        if iteration <= _FIRST_ITERATIONS or iteration == len(assignments)
    }
    # The scale reaches at least twice an even share, so that even assignments do not look decided.
    twice_even = 2 / panels[1].shape[1]
    highest = min(1, max(twice_even, *(panel.max().item() for panel in panels.values())))
    figure = Figure(_SIZE_IN_INCHES, layout="constrained")
    row: list[Axes] = list(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0])
    for axes, (iteration, panel) in zip(row, panels.items(), strict=True):
        image = axes.imshow(panel.numpy(), palette.HEATMAP, aspect="auto", interpolation="none", vmin=0, vmax=highest)
        axes.set(xlabel="Parents", xticks=[], yticks=[])
        axes.set_title(f"Iteration {iteration}", fontsize=10)
    row[0].set_ylabel("Children")
    figure.colorbar(image, ax=row)
    return _svg(figure)


def picture(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "png")
    return address("image/png", file.getvalue())


def address(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _show_percentages(axes: Axes, floor: float | None) -> None:
    """Label the y axis in percent, and leave a margin above the lines that never goes far beyond 100%."""
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    low, high = axes.get_ylim()
    low = max(low, 0) if floor is None else floor
    high = min(high, 1)
    axes.set_ylim(low, high + 0.03 * (high - low))


def _panel(assignments: Tensor) -> Tensor:
    """Return [children, parents] of the first image at its middle position, with an even sample of many children."""
    panel = assignments[0]
    while panel.ndim > 2:
        panel = panel[len(panel) // 2]
    step = len(panel) // (_MOST_CHILDREN + 1) + 1
    return panel[::step]


def _svg(figure: Figure) -> str:
    return address("image/svg+xml", figure_bytes(figure, "svg", _DOTS_PER_INCH))
