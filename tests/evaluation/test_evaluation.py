"""An evaluation as a value, and its tables in each medium."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from toys import python

from capsulate import Evaluation
from capsulate.cli.output import say_table
from capsulate.evaluation import Predictions
from capsulate.markup import html_table


def predictions_of(y_true, y_pred, multilabel=False):
    y_true, y_pred = np.array(y_true, bool), np.array(y_pred, bool)
    names = np.array([f"{index}.png" for index in range(len(y_true))], object)
    return Predictions(tuple("abc"), names, y_true, y_pred, np.where(y_pred, 0.8, 0.1), multilabel)


def test_a_worked_example():
    one_hot = np.eye(3)
    evaluation = Evaluation(predictions_of(one_hot[[0, 0, 0, 0, 1, 1]], one_hot[[0, 0, 0, 1, 0, 2]]))
    assert evaluation.confusion == ((3, 1, 0), (1, 0, 1), (0, 0, 0))
    assert (evaluation.images, evaluation.accuracy, evaluation.balanced_accuracy) == (6, 0.5, 0.375)
    assert evaluation.recall == {"a": 0.75, "b": 0, "c": None}


@pytest.mark.parametrize("multilabel", [False, True])
def test_evaluations_compare_by_value(multilabel):
    predictions = predictions_of(np.eye(3), np.eye(3), multilabel)
    evaluation, twin = Evaluation(predictions), Evaluation(copy.deepcopy(predictions))
    assert evaluation == twin
    assert len({evaluation, twin}) == 1
    assert evaluation != evaluation.to_dict()
    changes = {
        "classes": tuple("abd"),
        "y_true": predictions.y_true[::-1],
        "y_pred": predictions.y_pred[::-1],
        "probabilities": predictions.probabilities / 2,
        "groups": np.array(["x", "x", "y"], object),
        "columns": {"site": np.array(["x", "x", "y"], object)},
        "known": np.tri(3, dtype=bool),
    }
    for field, value in changes.items():
        assert evaluation != Evaluation(replace(predictions, **{field: value})), field


def test_matplotlib_is_imported_only_to_draw():
    program = "import sys, capsulate.cli.evaluation_output, capsulate.sweeps.table; print('matplotlib' in sys.modules)"
    assert python("-c", program) == "False\n"


def test_a_table_in_a_terminal_keeps_text_as_text_and_each_row_on_its_line(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long_name = "a long name " * 30 + "ends"
    names = "[bold]x[/red] :smile:", "猫", "two\nlines\x1b[2J", long_name
    say_table([["Class", "Images"], *zip(names, [1, 20, 300, 4000], strict=True)])
    width = len(long_name)
    assert capsys.readouterr().out.splitlines() == [
        "Class".ljust(width) + "  Images",
        "[bold]x[/red] :smile:".ljust(width) + "       1",
        "猫".ljust(width - 1) + "      20",  # It is two cells wide.
        r"two\nlines\x1b[2J".ljust(width) + "     300",
        long_name + "    4000",
    ]


def test_a_table_in_html_escapes_every_cell_and_highlights_one_row():
    page = html_table([["<a>", "n"], ['"><b>', "<i>"], ["plain", 2]], notes=["<u>"], highlight="plain")
    assert not any(tag in page for tag in ("<a>", "<b>", "<i>", "<u>"))
    assert page.count("highlight") == 1
    assert '<tr class="highlight"><th title="plain">plain</th><td>2</td></tr>' in page
