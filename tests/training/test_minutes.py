"""Runs that the clock ends. Here a step takes one second, and an epoch has five."""

import re

import pytest
from toys import QUICK, tick_with_steps, weights_of

import capsulate
from capsulate import CapsulateError, console
from capsulate.training import loop

SETTINGS = QUICK | {"epochs": None, "report": False}


@pytest.fixture
def rates(monkeypatch):
    return tick_with_steps(monkeypatch.setattr, seconds=1)


def test_the_schedule_is_that_of_as_many_steps(photos, rates):
    timed = capsulate.train(photos, **SETTINGS, minutes=0.25)
    counted = capsulate.train(photos, **SETTINGS | {"epochs": 3})
    assert (timed.metrics["stopped"], timed.metrics["epochs"], counted.metrics["stopped"]) == ("minutes", 3, "epochs")
    # Before its first step a run does not know its pace.
    assert len(rates) == 30 and rates[1:15] == rates[16:] and 0 < rates[0] < rates[15]


def test_a_cut_epoch_is_validated_and_its_loss_is_a_mean(photos, rates):
    first, cut = capsulate.train(photos, **SETTINGS, minutes=0.1, learning_rate=1e-9).history
    assert (len(rates), cut.seconds, cut.val_accuracy is None) == (6, 6, False)
    assert cut.train_loss == pytest.approx(first.train_loss, rel=0.4)


def test_fewer_epochs_end_the_run_first(photos, rates):
    run = capsulate.train(photos, **SETTINGS | {"epochs": 2}, minutes=1)
    assert (run.metrics["stopped"], len(rates)) == ("epochs", 10)


@pytest.mark.parametrize(("epochs", "minutes", "steps"), [(2, 1, 10), (9, 0.2, 12), (None, 0.2, 12)])
def test_progress_counts_towards_the_end_that_comes_first(photos, rates, monkeypatch, capsys, epochs, minutes, steps):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_PLAIN_LINES", 0)
    capsulate.train(photos, **SETTINGS | {"epochs": epochs}, minutes=minutes)
    shown = re.findall(r"Epoch \d: (\d+/\d+), ", capsys.readouterr().err)
    assert shown == [f"{step}/{steps}" for step in range(1, steps)]


@pytest.mark.parametrize("saves", range(1, 11))
def test_a_resumed_run_uses_only_the_time_that_is_left(photos, rates, monkeypatch, saves):
    alone = capsulate.train(photos, **SETTINGS, minutes=0.125)
    countdown, save = iter(range(saves - 1, -99, -1)), loop.Loop._save

    def dying(self):
        save(self)
        if next(countdown) == 0:
            raise SystemExit

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr(loop.Loop, "_save", dying)
    with pytest.raises(SystemExit):
        capsulate.train(photos, **SETTINGS, minutes=0.125, out="run")
    resumed = capsulate.resume("run", report=False)
    assert (weights_of(resumed), resumed.history, len(rates)) == (weights_of(alone), alone.history, 16)


@pytest.mark.parametrize("minutes", [0, -1, "20m"])
def test_bad_minutes_are_named(photos, minutes):
    with pytest.raises(CapsulateError, match="minutes"):
        capsulate.train(photos, **SETTINGS, minutes=minutes)
