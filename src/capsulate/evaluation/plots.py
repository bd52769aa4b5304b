"""An evaluation's plots, at the width of a journal's column. A plot grows taller to make room for its class names."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from capsulate.evaluation import palette
from capsulate.evaluation.figure_files import figure_bytes
from capsulate.evaluation.intervals import Array
from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import Measurements, calibration_bins
from capsulate.evaluation.tables import format_value
from capsulate.evaluation.wrapping import shown_name, wrapped

_WIDTH_IN_INCHES = 3.4
_MOST_IN_A_LEGEND, _MOST_WITH_COUNTS, _MOST_NAMED, _MOST_CURVES = 12, 14, 40, 100
_MOST_LABELS_ON_AN_AXIS = 20

# These sizes are in points, of which an inch has 72.
_KEY_FONT_SIZE = 6.5
_KEY_WIDTH = 230
_KEY_COLUMN_GAP = 2 * _KEY_FONT_SIZE
_LINE_SAMPLE_WIDTH = 2.8 * _KEY_FONT_SIZE  # A legend draws a piece of each line before its name.
_WIDEST_NAME_ON_AN_AXIS = 60

_STYLE: Any = {
    "font.size": 8,
    "legend.fontsize": _KEY_FONT_SIZE,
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
        _name_rows_and_columns(figure, axes, predictions.classes)
    if classes <= _MOST_WITH_COUNTS:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", size=min(8, 56 / classes), color=colour)
    else:
        figure.colorbar(image, shrink=0.6, label="Share of the true class")
    axes.set(xlabel="Predicted class", ylabel="True class")
    axes.spines[:].set_visible(True)
    return figure


def _name_rows_and_columns(figure: Figure, axes: Axes, classes: Sequence[str]) -> None:
    """Put the class names on both axes. If they do not fit, number the classes, and name them below the plot."""
    names = [shown_name(name) for name in classes]
    places = range(len(names))
    size = min(8, 120 / len(names))
    fit_an_axis = all(_text_width(name, size) <= _WIDEST_NAME_ON_AN_AXIS for name in names)
    if fit_an_axis and len(names) <= _MOST_LABELS_ON_AN_AXIS:
        angle = 45 if len(names) <= _MOST_WITH_COUNTS else 90  # Many slanted names would overlap.
        axes.set_xticks(
            places, names, rotation=angle, ha="right", va="center_baseline", rotation_mode="anchor", size=size
        )
        axes.set_yticks(places, names, size=size)
        return
    numbered = places[:: math.ceil(len(names) / _MOST_LABELS_ON_AN_AXIS)]
    axes.set(xticks=numbered, yticks=numbered)
    axes.tick_params(labelsize=6)
    if len(names) > _MOST_WITH_COUNTS:
        axes.tick_params("x", labelrotation=90)
    _add_key(figure, [f"{number}: {name}" for number, name in enumerate(names)])


def _counts_by_threshold(y_true: Array, probabilities: Array) -> tuple[Array, Array]:
    """Return the true and the false positives at each distinct probability, from the highest down.

    scikit-learn has both curves, but takes longer to import than a report takes to draw them.
    """
    _, ranks = np.unique(-probabilities, return_inverse=True)
    return np.bincount(ranks, y_true).cumsum(), np.bincount(ranks, ~y_true).cumsum()


def _roc(predictions: Predictions, measurements: Measurements) -> Figure:
    def curve(y_true: Array, probabilities: Array) -> tuple[Array, Array]:
        true_positives, false_positives = _counts_by_threshold(y_true, probabilities)
        return np.append(0, false_positives / false_positives[-1]), np.append(0, true_positives / true_positives[-1])

    figure, axes = _new_figure()
    _draw_diagonal(axes)
    lines = _draw_curves(axes, predictions, curve, drawstyle="default")
    _add_legend(figure, lines, measurements, "roc_auc", "Mean AUC")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity")
    return figure


def _precision_recall(predictions: Predictions, measurements: Measurements) -> Figure:
    def curve(y_true: Array, probabilities: Array) -> tuple[Array, Array]:
        true_positives, false_positives = _counts_by_threshold(y_true, probabilities)
        precision = true_positives / (true_positives + false_positives)
        return np.append(true_positives[::-1] / true_positives[-1], 0), np.append(precision[::-1], 1)

    figure, axes = _new_figure()
    lines = _draw_curves(axes, predictions, curve, drawstyle="steps-post")
    _add_legend(figure, lines, measurements, "average_precision", "Mean AP")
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


def _add_legend(figure: Figure, lines: dict[str, Any], measurements: Measurements, metric: str, heading: str) -> None:
    """Give the mean of a metric, and its value for each class if there are few enough."""
    if not lines:
        return
    title = f"{heading} {measurements.overall[metric].value:.3f}"
    if len(lines) > _MOST_IN_A_LEGEND:
        figure.suptitle(f"{title}, {len(lines)} classes", size=7)
        return
    figure.suptitle(title, size=7)
    labels = [f"{shown_name(name)} ({measurements.by_class[name][metric].value:.3f})" for name in lines]
    _add_key(figure, labels, list(lines.values()))


def _add_key(figure: Figure, labels: list[str], lines: list[Line2D] | None = None) -> None:
    """List the labels below the plot, in as many columns as fit, and make the figure that much taller."""
    sample_width = _LINE_SAMPLE_WIDTH if lines else 0
    label_lines = [wrapped(label, _KEY_WIDTH - sample_width, _text_width) for label in labels]
    column_width = sample_width + max(_text_width(line) for label in label_lines for line in label)
    columns = int((_KEY_WIDTH + _KEY_COLUMN_GAP) / (column_width + _KEY_COLUMN_GAP))
    without_samples: dict[str, Any] = {} if lines else {"handlelength": 0, "handletextpad": 0}
    key = figure.legend(
        lines or [Line2D([], [], linestyle="none") for _ in labels],
        ["\n".join(label) for label in label_lines],
        loc="outside lower center",
        ncols=max(columns, 1),
        frameon=False,
        borderpad=0,
        labelspacing=0.35,
        **without_samples,
    )
    figure.set_figheight(figure.get_figheight() + key.get_window_extent().height / figure.dpi)


def _text_width(text: str, size: float = _KEY_FONT_SIZE) -> float:
    """Return the width in points."""
    width, _, _ = text_to_path.get_text_width_height_descent(text, FontProperties(size=size), ismath=False)
    return width
