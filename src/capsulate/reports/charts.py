"""A report's pictures, each as a data address that a page can hold."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image
from torch import Tensor

Points = Sequence[tuple[float, float]]

_COLOURS = "#0b62a4", "#d95f02", "#1b9e77", "#b5339a", "#8c6d1f", "#d62728", "#17a5c4", "#6a51a3", "#8aa300"
_DASHES = "-", "--", ":", "-."
_MOST_MARKED_POINTS = 30
_HEATMAP_CHILDREN = 72


class Line(NamedTuple):
    points: Points
    colour: str = _COLOURS[0]
    dash: str = "-"
    mark: tuple[float, float] | None = None  # where it crosses the threshold


def line_style(index: int) -> tuple[str, str]:
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


def line_chart(
    lines: Iterable[Line], across: str, up: str, *, threshold: float | None = None, floor: float | None = None
) -> str:
    """An axis whose name ends in "accuracy" shows percentages, from `floor` if that is given."""
    figure = Figure((4.4, 3.1), layout="constrained")
    axes, lines = figure.subplots(), list(lines)
    for line in lines:
        dots = "." if len(line.points) <= (_MOST_MARKED_POINTS if len(lines) == 1 else 1) else None
        axes.plot(*zip(*line.points, strict=True), color=line.colour, linestyle=line.dash, linewidth=1.4, marker=dots)
        if line.mark:
            axes.plot(*line.mark, "o", color=line.colour, markeredgecolor="white", markersize=7, zorder=3)
    if threshold is not None:
        axes.axhline(threshold, color="#555555", linestyle="--", linewidth=0.9)
    if up.lower().endswith("accuracy"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        low, high = axes.get_ylim()
        low = max(low, 0) if floor is None else floor
        axes.set_ylim(low, min(high + 0.03 * (high - low), 1 + 0.03 * (1 - low)))
    if across == "Epoch":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=across, ylabel=up)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    return _svg(figure)


def assignment_chart(assignments: Sequence[Tensor]) -> str:
    """A panel for each iteration's [images, ..., children, parents], of the first image and the middle position."""
    shown = {number: each for number, each in enumerate(assignments, 1) if number <= 3 or number == len(assignments)}
    panels = {}
    for number, each in shown.items():
        panel = each[0]
        while panel.ndim > 2:
            panel = panel[len(panel) // 2]
        panels[number] = panel[:: len(panel) // (_HEATMAP_CHILDREN + 1) + 1]
    figure = Figure((4.4, 3.1), layout="constrained")
    highest = max(2 / panel.shape[1], *(each.max().item() for each in panels.values()))
    row: list[Axes] = list(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0])
    for axes, (number, panel) in zip(row, panels.items(), strict=True):
        drawn = axes.imshow(panel.numpy(), "Blues", aspect="auto", interpolation="none", vmin=0, vmax=min(highest, 1))
        axes.set(xlabel="Parents", xticks=[], yticks=[])
        axes.set_title(f"Iteration {number}", fontsize=10)
    row[0].set_ylabel("Children")
    figure.colorbar(drawn, ax=row)
    return _svg(figure)


def picture(image: Image.Image) -> str:
    image.save(content := io.BytesIO(), "png")
    return address("image/png", content.getvalue())


def _svg(figure: Figure) -> str:
    with matplotlib.rc_context({"svg.hashsalt": "capsulate"}):
        figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return address("image/svg+xml", content.getvalue())


def address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
