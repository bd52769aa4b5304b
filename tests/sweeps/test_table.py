"""A sweep's table and its verdict, against histories worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats

from capsulate.sweeps.outcome import Outcome
from capsulate.sweeps.table import Table
from capsulate.training.state import Epoch


def run(seed, accuracies, pace=10, test=None, diverged=False, **settings):
    """The outcome of a run with these settings, whose epochs take `pace` seconds and validate at `accuracies`."""
    defaults = {"model": "matrix", "variant": None, "iterations": None, "fold": None, "folds": None}
    recipe = SimpleNamespace(seed=seed, **defaults | settings)
    metrics = {"test_accuracy": test, "parameters": 1234, "stopped": "diverged" if diverged else "epochs"}
    history = [Epoch(number, 1.0, accuracy, 0.1, pace * number) for number, accuracy in enumerate(accuracies, 1)]
    return Outcome.of(SimpleNamespace(recipe=recipe, metrics=metrics, history=history))


def runs(pace, *accuracies, **settings):
    return [run(seed, [accuracy], pace, **settings) for seed, accuracy in enumerate(accuracies)]


def schedule(digits, variant="a"):
    return {"variant": variant, "iterations": tuple(map(int, digits))}


@pytest.fixture
def table():
    outcomes = [
        run(0, [0.5, 0.8, 0.9, 0.9], test=0.88, **schedule("212")),
        run(1, [0.5, 0.6, 0.79, 0.86], test=0.84, **schedule("212")),
        run(0, [0.3, 0.85, 0.7], pace=20, test=0.8, **schedule("222")),
        run(1, [0.3, 0.75, 0.7], pace=30, test=0.7, **schedule("222")),
        run(0, [0.2, 0.1], test=0.25, **schedule("221")),
        run(0, [], diverged=True, **schedule("333")),
    ]
    return Table.of(outcomes, 0.8)


def test_the_text(table):
    assert table.text_rows()[1:] == [
        [
            "a-212",
            "2 of 2",
            "3.0 ± 1.4",
            "30.0 ± 14.1",
            "88.00% ± 2.83",
            "3.5 ± 0.7",
            "35.0 ± 7.1",
            "86.00% ± 2.83",
            "10.00 ± 0.00",
            "1,234",
        ],
        ["a-221", "0 of 1", "never", "never", "20.00%", "1.0", "10.0", "25.00%", "10.00", "1,234"],
        [
            "a-222",
            "1 of 2",
            "2.0",
            "40.0",
            "80.00% ± 7.07",
            "2.0 ± 0.0",
            "50.0 ± 14.1",
            "75.00% ± 7.07",
            "25.00 ± 7.07",
            "1,234",
        ],
        ["a-333 (1 diverged)", "0 of 1", "never", "never", *["none"] * 5, "1,234"],
    ]


def test_the_csv(table):
    header, *rows = table.csv_rows()
    first, never, *_ = (dict(zip(header, row, strict=True)) for row in rows)
    assert (first["epochs_to_threshold"], first["epochs_to_threshold_spread"]) == (3, 1.41421)
    assert (never["reached"], never["epochs_to_threshold"], never["best_val_accuracy"]) == (0, None, 0.2)
    assert table.run_rows()[2] == ["a-212", 1, None, 1234, 4, 0, 0.8, 4, 40, 0.86, 4, 40, 0.84, 10]


def test_the_default_threshold_is_just_under_the_best():
    assert Table.of(runs(1, 0.9, 0.5)).threshold == 0.88


def test_the_cheapest_schedule_that_is_level_with_the_best_is_recommended():
    best = runs(30, 0.90, 0.91, 0.92, **schedule("222"))
    level = runs(20, 0.91, 0.89, 0.90, **schedule("212"))
    worse = runs(5, 0.86, 0.88, 0.88, **schedule("111"))
    diverging = [*runs(6, 0.95, 0.96, **schedule("112")), run(2, [0.9], diverged=True, **schedule("112"))]
    table = Table.of([*best, *level, *worse, *diverging, *runs(1, 0.97, 0.99, 0.99, model="cnn")])
    assert table.recommended == "a-212"
    verdict = " ".join(table.verdict())
    assert "a-222 has the best validation accuracy, 91.00%. These seeds cannot tell it apart from a-212." in verdict
    assert Table.of([*best, *worse]).recommended == "a-222"
    assert "cannot tell" not in " ".join(Table.of([*best, *worse]).verdict())


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (0.5, "On the test split, a-212 cannot be told apart from cnn (+0.00 points"),
        (None, "On the validation images, a-212 is less accurate than cnn (-7.33 points"),
    ],
)
def test_a_control_gets_one_verdict_from_the_test_images_if_there_are_any(test, expected):
    capsules = runs(30, 0.90, 0.91, 0.92, test=test, **schedule("212"))
    table = Table.of([*capsules, *runs(1, 0.97, 0.99, 0.99, test=test, model="cnn")])
    [sentence] = [line for line in table.verdict() if "cnn" in line]
    assert sentence.startswith(expected)


@pytest.mark.parametrize(
    ("routed", "others", "expected"),
    [
        (
            {"model": "capsnet", "iterations": (11,)},
            [{"model": "capsnet", "iterations": (1,)}, {"model": "capsnet", "iterations": (3,)}],
            [("capsnet-11", "capsnet-1"), ("capsnet-11", "cnn")],
        ),
        ({"model": "mine-1"}, [{"model": "mine-2"}], [("mine-1", "cnn")]),
        (schedule("111", "self-routing"), [schedule("212")], [("self-routing", "cnn")]),
        (schedule("212"), [schedule("111"), schedule("111", "b")], [("a-212", "a-111"), ("a-212", "cnn")]),
    ],
)
def test_roles_come_from_the_recipe_and_not_from_the_name(routed, others, expected):
    outcomes = [*runs(1, 0.9, 0.9, test=0.9, **routed), *runs(1, 0.7, 0.7, test=0.7, model="cnn")]
    for settings in others:
        outcomes += runs(1, 0.8, 0.8, test=0.8, **settings)
    assert [(result.first, result.second) for result in Table.of(outcomes).comparisons()] == expected


def test_an_erratic_schedule_is_not_excused_by_its_variance():
    outcomes = [*runs(9, 0.99, 0.99, 0.98, **schedule("212")), *runs(5, 0.72, 0.08, 0.11, **schedule("222"))]
    assert Table.of(outcomes).recommended == "a-212"


def test_test_accuracy_has_no_say():
    outcomes = [*runs(1, 0.9, 0.91, test=0.1, model="a"), *runs(1, 0.5, 0.51, test=0.5, model="b")]
    assert Table.of(outcomes).recommended == "a"


def test_one_seed_recommends_nothing():
    table = Table.of([*runs(30, 0.9, **schedule("222")), *runs(5, 0.2, **schedule("111"))])
    assert table.recommended is None
    assert "One seed cannot tell" in table.verdict()[-1]


def test_schedules_are_told_apart_as_by_scipys_paired_t_test():
    random = np.random.default_rng(0)
    rejections = 0
    for _ in range(40):
        of_seed = random.normal(0.8, 0.03, random.integers(2, 9))
        cheap, costly = (of_seed + random.normal(gain, 0.005, len(of_seed)) for gain in (0, 0.01))
        table = Table.of([*runs(1, *cheap, model="cheap"), *runs(2, *costly, model="costly")])
        is_worse = scipy.stats.ttest_rel(cheap, costly, alternative="less").pvalue < 0.025
        assert table.recommended == ("costly" if is_worse else "cheap")
        rejections += is_worse
    assert 10 < rejections < 30
