"""A model in a program that keeps running."""

import itertools
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from toys import python, small_classifier, weights_of

import capsulate
from capsulate import CapsulateError, console

FRAME = np.zeros((22, 22), np.uint8)


def test_frames_are_answered_as_they_arrive():
    taken = []

    def camera():
        for number in itertools.count():
            assert number < 1000, "the frames were collected first"
            taken.append(number)
            yield FRAME

    answers = small_classifier().iter_predictions(camera())
    assert [len(taken) for _ in itertools.islice(answers, 3)] == [1, 2, 3]


def test_threads_that_overlap_leave_warnings_as_they_were(capsys, monkeypatch):
    """The first thread ends while the second is scoring."""
    classifier, inside, done = small_classifier(), threading.Event(), threading.Event()
    forward_head, filters = classifier.model.forward_head, list(warnings.filters)
    second = threading.Thread(target=classifier.predict, args=[FRAME])

    def overlapping(features):
        if threading.current_thread() is second:
            inside.set()
            done.wait(60)
        else:
            second.start()
            inside.wait(60)
        return forward_head(features)

    monkeypatch.setattr(classifier.model, "forward_head", overlapping)
    classifier.predict(FRAME)
    console.warn("meanwhile")
    done.set()
    second.join()
    console.warn("afterwards")
    assert capsys.readouterr().err.splitlines()[-2:] == ["warning: meanwhile", "warning: afterwards"]
    assert warnings.filters == filters


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"owl", b"awl"),
        lambda content: content.replace(b"checksum", b"checksun"),
    ],
)
def test_a_damaged_model_is_refused(trained, spoil):
    Path("model").write_bytes(spoil(weights_of(trained)))
    with pytest.raises(CapsulateError, match="damaged"):
        capsulate.load("model")


def test_predicting_imports_nothing_of_training(trained, photos):
    script = f"""
import sys, capsulate
capsulate.load({str(trained.path)!r}).predict({str(photos / "test/cat")!r})
print(*sys.modules)
"""
    unwanted = "capsulate.training", "capsulate.sweeps", "capsulate.api", "matplotlib", "transformers"
    assert not [name for name in python("-c", script).split() if name.startswith(unwanted)]
