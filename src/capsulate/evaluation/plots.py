"""An evaluation's plots, at the width of a journal's column."""

import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from capsulate.console import printable
from capsulate.evaluation.result import Evaluation
from capsulate.evaluation.statistics import bins_of

_INCHES, _DOTS_PER_INCH = 3.4, 300
# Okabe and Ito's, which people with any colour vision tell apart.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
_DASHES = "-", "--"
_MOST_IN_A_LEGEND, _MOST_WITH_COUNTS, _MOST_NAMED, _MOST_CURVES = 12, 14, 40, 100
_LONGEST_NAME = 18
_STYLE: Any = {
    "font.size": 8,
    "legend.fontsize": 6.5,
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "svg.hashsalt": "capsulate",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None, "Creator": None}, "png": {}}


def plots(evaluation: Evaluation, *formats: str, confusion: bool = True) -> Iterator[tuple[str, str, bytes]]:
    """Each plot's name, format and content."""
    drawings: dict[str, Callable[[Axes, Evaluation], None]] = (
        {"confusion": _confusion} if confusion and evaluation.confusion else {}
    )
    if np.isfinite(evaluation.predictions.probabilities).all():
        drawings |= {"roc": _roc, "precision-recall": _precision_recall, "reliability": _reliability}
    for name, draw in drawings.items():
        files = {each: io.BytesIO() for each in formats}
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # which Matplotlib's font lacks
            figure = Figure((_INCHES, _INCHES if name == "confusion" else 0.9 * _INCHES), layout="constrained")
            draw(figure.subplots(), evaluation)
            for each, file in files.items():
                figure.savefig(file, format=each, dpi=_DOTS_PER_INCH, metadata=_UNDATED[each])
        yield from ((name, each, file.getvalue()) for each, file in files.items())


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"


def _confusion(axes: Axes, evaluation: Evaluation) -> None:
    counts, count = np.array(evaluation.confusion), len(evaluation.classes)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    image = axes.imshow(shares, "Blues", vmin=0, vmax=1, interpolation="none")
    size = min(8, 170 / count)
    if count <= _MOST_NAMED:
        names = list(map(_short, evaluation.classes))
        axes.set_xticks(range(count), names, rotation=45, ha="right", rotation_mode="anchor", size=size)
        axes.set_yticks(range(count), names, size=size)
    if count <= _MOST_WITH_COUNTS:
        for (row, column), number in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(number), ha="center", va="center", size=min(8, 56 / count), color=colour)
    else:
        axes.figure.colorbar(image, shrink=0.6, label="Share of the true class")
    axes.set(xlabel="Predicted class", ylabel="True class")
    axes.spines[:].set_visible(True)


def _curves(axes: Axes, evaluation: Evaluation, metric: str, points: Callable[..., Any], **style: Any) -> None:
    answers, lines, names = evaluation.predictions, [], []
    drawn = [label for label, own in enumerate(answers.y_true.T) if own.any() and not own.all()]
    for number, label in enumerate(drawn[:: len(drawn) // (_MOST_CURVES + 1) + 1]):
        dash, colour = divmod(number, len(_COLOURS))
        look: Any = {"color": _COLOURS[0], "alpha": 0.3, "linewidth": 0.6}
        if len(drawn) <= _MOST_IN_A_LEGEND:
            look = {"color": _COLOURS[colour], "linestyle": _DASHES[dash], "linewidth": 1}
        lines += axes.plot(*points(answers.y_true[:, label], answers.probabilities[:, label]), **look, **style)
        name = answers.classes[label]
        names.append(f"{_short(name)} ({evaluation.class_metrics[name][metric].value:.3f})")
    word, mean = "AUC" if metric == "roc_auc" else "AP", evaluation.metrics[metric].value
    shown = _MOST_IN_A_LEGEND if len(drawn) <= _MOST_IN_A_LEGEND else 0
    if drawn:
        place = "lower right" if metric == "roc_auc" else "lower left"
        title = f"Mean {word} {mean:.3f}" + ("" if shown else f", {len(drawn)} classes")
        axes.legend(lines[:shown], names[:shown], loc=place, title=title, title_fontsize=7, edgecolor="none")  # type: ignore[call-overload]
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _roc(axes: Axes, evaluation: Evaluation) -> None:
    from sklearn.metrics import roc_curve

    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=0.7)
    _curves(axes, evaluation, "roc_auc", lambda *given: roc_curve(*given)[:2])
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity")


def _precision_recall(axes: Axes, evaluation: Evaluation) -> None:
    from sklearn.metrics import precision_recall_curve

    def points(*given: Any) -> Any:
        return precision_recall_curve(*given, drop_intermediate=True)[1::-1]

    _curves(axes, evaluation, "average_precision", points, drawstyle="steps-post")
    axes.set(xlabel="Recall", ylabel="Precision")


def _reliability(axes: Axes, evaluation: Evaluation) -> None:
    answers = evaluation.predictions
    stated = answers.probabilities.ravel() if answers.multilabel else answers.probabilities[answers.y_pred]
    outcomes, bins = answers.y_true.ravel() if answers.multilabel else answers.correct, bins_of(stated)
    counts = np.bincount(bins)
    across, up = (np.bincount(bins, each)[counts > 0] / counts[counts > 0] for each in (stated, outcomes))
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=0.7)
    axes.plot(across, up, color=_COLOURS[0], linewidth=0.6)
    axes.scatter(across, up, 6 + 90 * counts[counts > 0] / counts.max(), _COLOURS[0], edgecolors="white", zorder=3)
    error = evaluation.metrics["calibration_error"].value
    axes.text(0.02, 1, f"Calibration error {error:.3f}\nA dot's area grows with its images", va="top", size=7)
    axes.set(xlabel="Stated probability", ylabel="Share that is right", xlim=(-0.02, 1.04), ylim=(-0.02, 1.04))
