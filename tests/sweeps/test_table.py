"""Against histories worked out by hand."""

import numpy as np
import pytest
import scipy.stats

from capsulate.sweeps.table import Estimate, Outcome, Table, measurably_worse
from capsulate.training.state import Epoch


def run(name, seed, accuracies, pace=10, test=None, diverged=False):
    history = [Epoch(number, 1.0, accuracy, 0.1, pace * number) for number, accuracy in enumerate(accuracies, 1)]
    return Outcome(name, seed, history, test, 1234, diverged)


def runs(name, pace, *accuracies):
    return [run(name, seed, [accuracy], pace) for seed, accuracy in enumerate(accuracies)]


@pytest.fixture
def table():
    outcomes = [
        run("a-212", 0, [0.5, 0.8, 0.9, 0.9], test=0.88),
        run("a-212", 1, [0.5, 0.6, 0.79, 0.86], test=0.84),
        run("a-222", 0, [0.3, 0.85, 0.7], pace=20, test=0.8),
        run("a-222", 1, [0.3, 0.75, 0.7], pace=30, test=0.7),
        run("a-221", 0, [0.2, 0.1], test=0.25),
        run("a-333", 0, [], diverged=True),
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
    assert table.run_rows()[2] == ["a-212", 1, 1234, 4, 0, 0.8, 4, 40, 0.86, 4, 40, 0.84, 10]


def test_the_default_threshold_is_just_under_the_best():
    assert Table.of(runs("a-212", 1, 0.9, 0.5)).threshold == 0.88


def test_the_cheapest_schedule_that_is_level_with_the_best_is_recommended():
    best, level, worse = (
        runs("a-222", 30, 0.90, 0.91, 0.92),
        runs("a-212", 20, 0.89, 0.90, 0.91),
        runs("a-111", 5, 0.80, 0.81, 0.82),
    )
    diverging = [*runs("a-112", 6, 0.95, 0.96), run("a-112", 2, [0.9], diverged=True)]
    table = Table.of([*best, *level, *worse, *diverging, *runs("cnn", 1, 0.97, 0.98, 0.99)])
    assert table.recommended == "a-212"
    verdict = " ".join(table.verdict())
    assert "a-222 has the best validation accuracy, 91.00%. These seeds cannot tell it apart from a-212." in verdict
    assert "cnn control, at 98.00%, is measurably better" in verdict
    assert Table.of([*best, *worse]).recommended == "a-222"
    assert "cannot tell" not in " ".join(Table.of([*best, *worse]).verdict())


def test_an_erratic_schedule_is_not_excused_by_its_spread():
    assert Table.of([*runs("a-212", 9, 0.99, 0.99, 0.98), *runs("a-222", 5, 0.72, 0.08, 0.11)]).recommended == "a-212"


def test_test_accuracy_has_no_say():
    outcomes = [
        run(name, seed, [val + seed / 1000], test=1 - val) for name, val in [("a", 0.9), ("b", 0.5)] for seed in (0, 1)
    ]
    assert Table.of(outcomes).recommended == "a"


def test_one_seed_recommends_nothing():
    table = Table.of([*runs("a-222", 30, 0.9), *runs("a-111", 5, 0.2)])
    assert table.recommended is None
    assert "One seed cannot tell" in table.verdict()[-1]


def test_differences_are_judged_as_by_scipys_welch_test():
    random, verdicts = np.random.default_rng(0), []
    for _ in range(300):
        low, high = (random.normal(mean, random.uniform(0.5, 2), random.integers(2, 9)) for mean in (0, 2.5))
        p = scipy.stats.ttest_ind(low, high, equal_var=False, alternative="less").pvalue
        if abs(p - 0.025) > 0.001:
            verdicts.append(measurably_worse(*(Estimate(x.mean(), x.std(ddof=1), len(x)) for x in (low, high))))
            assert verdicts[-1] == (p < 0.025)
    assert 100 < sum(verdicts) < 200
