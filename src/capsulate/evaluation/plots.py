"""An evaluation's plots, at the width of a journal's column."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from capsulate.console import printable
from capsulate.evaluation import palette
from capsulate.evaluation.figure_files import figure_bytes
from capsulate.evaluation.intervals import Array
from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import Measurements, calibration_bins
from capsulate.evaluation.tables import format_value

_WIDTH_IN_INCHES = 3.4
_MOST_IN_A_LEGEND, _MOST_WITH_COUNTS, _MOST_NAMED, _MOST_CURVES = 12, 14, 40, 100
_LONGEST_NAME = 18
_STYLE: Any = {
    "font.size": 8,
    "legend.fontsize": 6.5,
    "text.parse_math": False,  # A class name stays text, also between dollar signs.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

Curve = Callable[[Array, Array], tuple[Array, Array]]  # From one class's y_true and probabilities to x and y.


class Plot(NamedTuple):
    name: str
    format: str
    content: bytes


def plots(predictions: Predictions, measurements: Measurements, *formats: str, confusion: bool = True) -> list[Plot]:
    """Draw each plot in each of the formats. Several labels have no confusion matrix."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Matplotlib's font lacks the letters of some class names.
        figures = {
            "roc": _roc(predictions, measurements),
            "precision-recall": _precision_recall(predictions, measurements),
            "reliability": _reliability(predictions, measurements),
        }
        if confusion and not predictions.multilabel:
            figures["confusion"] = _confusion(predictions)
        return [
            Plot(name, format, figure_bytes(figure, format)) for name, figure in figures.items() for format in formats
        ]


def _new_figure(aspect: float = 0.9) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_IN_INCHES, aspect * _WIDTH_IN_INCHES), layout="constrained")
    return figure, figure.subplots()


def _confusion(predictions: Predictions) -> Figure:
    figure, axes = _new_figure(aspect=1)
    classes = len(predictions.classes)
    counts = predictions.confusion_matrix()
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    image = axes.imshow(shares, palette.HEATMAP, vmin=0, vmax=1, interpolation="none")
    if classes <= _MOST_NAMED:
        names = [_shortened(name) for name in predictions.classes]
        size = min(8, 170 / classes)
        angle = 45 if classes <= _MOST_WITH_COUNTS else 90  # Many slanted names would overlap.
        axes.set_xticks(
            range(classes), names, rotation=angle, ha="right", va="center_baseline", rotation_mode="anchor", size=size
        )
        axes.set_yticks(range(classes), names, size=size)
    if classes <= _MOST_WITH_COUNTS:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", size=min(8, 56 / classes), color=colour)
    else:
        figure.colorbar(image, shrink=0.6, label="Share of the true class")
    axes.set(xlabel="Predicted class", ylabel="True class")
    axes.spines[:].set_visible(True)
    return figure


def _roc(predictions: Predictions, measurements: Measurements) -> Figure:
    from sklearn.metrics import roc_curve

    def curve(y_true: Array, probabilities: Array) -> tuple[Array, Array]:
        false_positive_rate, true_positive_rate, _ = roc_curve(y_true, probabilities)
        return false_positive_rate, true_positive_rate

    figure, axes = _new_figure()
    _draw_diagonal(axes)
    lines = _draw_curves(axes, predictions, curve, drawstyle="default")
    _add_legend(axes, lines, measurements, "roc_auc", "Mean AUC", "lower right")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
    return figure


def _precision_recall(predictions: Predictions, measurements: Measurements) -> Figure:
    from sklearn.metrics import precision_recall_curve

    def curve(y_true: Array, probabilities: Array) -> tuple[Array, Array]:
        precision, recall, _ = precision_recall_curve(y_true, probabilities, drop_intermediate=True)
        return recall, precision

    figure, axes = _new_figure()
    lines = _draw_curves(axes, predictions, curve, drawstyle="steps-post")
    _add_legend(axes, lines, measurements, "average_precision", "Mean AP", "lower left")
    axes.set(xlabel="Recall", ylabel="Precision")
    return figure


def _reliability(predictions: Predictions, measurements: Measurements) -> Figure:
    if predictions.multilabel:
        stated = predictions.probabilities[predictions.known_cells]
        outcomes = predictions.y_true[predictions.known_cells]
    else:
        stated = predictions.probabilities[predictions.y_pred]
        outcomes = predictions.correct
    _, bins, counts = np.unique(calibration_bins(stated), return_inverse=True, return_counts=True)
    mean_stated = np.bincount(bins, stated) / counts
    share_right = np.bincount(bins, outcomes) / counts
    areas = 6 + 90 * counts / counts.max(initial=1)

    figure, axes = _new_figure()
    _draw_diagonal(axes)
    axes.plot(mean_stated, share_right, color=palette.BLUE, linewidth=0.6)
    axes.scatter(mean_stated, share_right, areas, palette.BLUE, edgecolors="white", zorder=3)
    error = format_value(measurements.overall["calibration_error"].value)
    axes.set_title(f"Calibration error {error}. Larger dots hold more images.", size=7)
    axes.set(xlabel="Stated probability", ylabel="Share that is right", xlim=(-0.02, 1.04), ylim=(-0.02, 1.04))
    return figure


def _draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], ":", color=palette.GREY, linewidth=0.7)


def _draw_curves(axes: Axes, predictions: Predictions, curve: Curve, drawstyle: str) -> dict[str, Any]:
    """Draw a curve for each class that has both positive and negative images, and return the lines by class name.

    Of very many classes only an even sample is drawn, and the line of each other is None.
    """
    known = predictions.known_cells
    negatives = known & ~predictions.y_true
    labels = np.flatnonzero(predictions.y_true.any(axis=0) & negatives.any(axis=0))
    lines: dict[str, Any] = {predictions.classes[label]: None for label in labels}
    step = len(labels) // (_MOST_CURVES + 1) + 1
    for index, label in enumerate(labels[::step]):
        rows = known[:, label]
        x, y = curve(predictions.y_true[rows, label], predictions.probabilities[rows, label])
        if len(labels) <= _MOST_IN_A_LEGEND:
            colour, dash = palette.line_style(index)
            [line] = axes.plot(x, y, color=colour, linestyle=dash, linewidth=1, drawstyle=drawstyle)
        else:
            [line] = axes.plot(x, y, color=palette.BLUE, alpha=0.3, linewidth=0.6, drawstyle=drawstyle)
        lines[predictions.classes[label]] = line
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return lines


def _add_legend(
    axes: Axes, lines: dict[str, Any], measurements: Measurements, metric: str, heading: str, location: Any
) -> None:
    """Give the mean of a metric, and its value for each class if there are few enough."""
    if not lines:
        return
    title = f"{heading} {measurements.overall[metric].value:.3f}"
    if len(lines) > _MOST_IN_A_LEGEND:
        title += f", {len(lines)} classes"
        lines = {}
    labels = [f"{_shortened(name)} ({measurements.by_class[name][metric].value:.3f})" for name in lines]
    axes.legend(list(lines.values()), labels, loc=location, title=title, title_fontsize=7, edgecolor="none")


def _shortened(name: str) -> str:
    """Return a class name, without its middle if it is long."""
    name = printable(name)
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2
    return f"{name[:half]}…{name[1 - half :]}"
