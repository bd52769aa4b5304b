"""An evaluation as files for a paper. In a CSV file, an undefined value is an empty cell."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path

from capsulate.evaluation import tables
from capsulate.evaluation.comparison import Comparison
from capsulate.evaluation.output_folder import save_files
from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.statistics import Measurements, Metrics
from capsulate.files import csv_text
from capsulate.markup import latex_table

_DECIMALS = 6


def write_evaluation(
    folder: Path, predictions: Predictions, measurements: Measurements, more_texts: Mapping[str, str] = {}
) -> list[Path]:
    """Write the predictions, tables and plots in place of an earlier evaluation's, and return their paths.

    `more_texts` are other files that belong with them, by name.
    """
    from capsulate.evaluation.plots import plots  # Matplotlib is slow to import.

    texts = {
        "predictions.csv": csv_text(_prediction_rows(predictions)),
        "metrics.csv": _overall_csv(measurements.overall),
        "classes.csv": breakdown_csv("class", measurements.by_class, predictions.y_true.sum(axis=0).tolist()),
        "table.tex": _main_table(predictions, measurements),
        **more_texts,
    }
    if not predictions.multilabel:
        texts["confusion.csv"] = _confusion_csv(predictions)
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    for plot in plots(predictions, measurements, "pdf", "png"):
        files[f"{plot.name}.{plot.format}"] = plot.content
    return save_files(folder, files)


def breakdown_csv(heading: str, parts: Mapping[str, Metrics], images: Sequence[int]) -> str:
    """Return a row for each part of the data, such as a class or a hospital, with its count of images and metrics."""
    header = [heading, "images"]
    for name in next(iter(parts.values())):
        header += [name, f"{name}_low", f"{name}_high"]
    rows: list[Sequence[object]] = [header]
    for (part, metrics), count in zip(parts.items(), images, strict=True):
        numbers = [_rounded(number) for metric in metrics.values() for number in metric]
        rows.append([part, count, *numbers])
    return csv_text(rows)


def comparisons_csv(comparisons: Iterable[Comparison]) -> str:
    """Return a row for each comparison."""
    header = "first", "second", "difference", "low", "high", "p", "test", "only_first", "only_second", "mcnemar_p"
    rows: list[Sequence[object]] = [header]
    for comparison in comparisons:
        low, high = comparison.interval or (None, None)
        difference = _rounded(comparison.difference), _rounded(low), _rounded(high)
        disagreements = comparison.only_first, comparison.only_second, comparison.mcnemar_p
        test = comparison.p_value, comparison.test
        rows.append([comparison.first, comparison.second, *difference, *test, *disagreements])
    return csv_text(rows)


def _overall_csv(metrics: Metrics) -> str:
    rows = [[name, *map(_rounded, metric)] for name, metric in metrics.items()]
    return csv_text([["metric", "value", "low", "high"], *rows])


def _confusion_csv(predictions: Predictions) -> str:
    counts = predictions.confusion_matrix().tolist()
    rows = [[name, *row] for name, row in zip(predictions.classes, counts, strict=True)]
    return csv_text([["true class", *predictions.classes], *rows])


def _main_table(predictions: Predictions, measurements: Measurements) -> str:
    accuracy = tables.format_metric(measurements.overall["accuracy"])
    caption = f"{tables.caption(predictions)} {tables.title('accuracy', predictions)} {accuracy}."
    return latex_table(tables.class_rows(predictions, measurements, separator="--"), caption)


def _prediction_rows(predictions: Predictions) -> Iterator[Sequence[object]]:
    """Yield a header, and then a row for each image. Several labels are joined by `|`."""
    label_columns = {"class": predictions.y_true, "predicted": predictions.y_pred}
    if predictions.known is not None:
        label_columns = {"class": predictions.y_true, "uncertain": ~predictions.known, "predicted": predictions.y_pred}
    data_columns = dict(predictions.columns)
    if predictions.groups is not None:
        data_columns = {"group": predictions.groups} | data_columns

    header = ["image", *label_columns, "right", *(f"probability:{name}" for name in predictions.classes)]
    yield header + [f"data:{heading}" if heading in header else heading for heading in data_columns]
    correct, scored = predictions.correct, predictions.scored
    for index, name in enumerate(predictions.names):
        labels = ["|".join(compress(predictions.classes, cells[index])) for cells in label_columns.values()]
        right = int(correct[index]) if scored[index] else None
        probabilities = predictions.probabilities[index].astype(float).round(_DECIMALS).tolist()
        yield [name, *labels, right, *probabilities, *(cells[index] for cells in data_columns.values())]


def _rounded(number: float | None) -> float | None:
    return None if number is None else round(number, _DECIMALS)
