"""An evaluation as a folder of files for a paper."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from capsulate.evaluation import tables
from capsulate.evaluation.comparison import Comparison
from capsulate.evaluation.result import Evaluation
from capsulate.files import csv_text, make_folder, write_atomically
from capsulate.markup import latex_table


def write_evaluation(evaluation: Evaluation, folder: Path) -> list[Path]:
    from capsulate.evaluation.plots import plots  # Matplotlib is slow to import

    answers, classes = evaluation.predictions, evaluation.classes
    overall = ([name, *map(tables.rounded, each)] for name, each in evaluation.metrics.items())
    accuracy = tables.text(evaluation.metrics["accuracy"])
    caption = f"{tables.caption(evaluation)} {tables.title('accuracy', answers)} {accuracy}."
    files: dict[str, str | bytes] = {
        "predictions.csv": csv_text(tables.prediction_rows(answers)),
        "metrics.csv": csv_text([["metric", "value", "low", "high"], *overall]),
        "classes.csv": csv_text(tables.as_csv("class", evaluation.class_metrics, answers.y_true.sum(0).tolist())),
        "table.tex": latex_table(tables.class_rows(evaluation, between="--"), caption),
    }
    if evaluation.confusion:
        rows = ([name, *row] for name, row in zip(classes, evaluation.confusion, strict=True))
        files["confusion.csv"] = csv_text([["true class", *classes], *rows])
    files |= {f"{name}.{kind}": content for name, kind, content in plots(evaluation, "pdf", "png")}
    make_folder(folder)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return [folder / name for name in files]


def parts_csv(column: str, parts: Mapping[str, Evaluation]) -> str:
    figures = {value: each.metrics for value, each in parts.items()}
    return csv_text(tables.as_csv(column, figures, [each.images for each in parts.values()]))


def comparisons_csv(comparisons: Iterable[Comparison]) -> str:
    rows: list[list[object]] = [["first", "second", "difference", "low", "high", "p", "test"]]
    rows[0] += ["only_first", "only_second", "mcnemar_p"]
    for each in comparisons:
        numbers = map(tables.rounded, (each.difference, *(each.interval or (None, None))))
        counts = each.only_first, each.only_second, each.mcnemar_p
        rows.append([each.first, each.second, *numbers, each.p_value, each.test, *counts])
    return csv_text(rows)
