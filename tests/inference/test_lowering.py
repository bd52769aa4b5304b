"""A lowered program against its model, and when a classifier may use it."""

from unittest import mock

import pytest
import torch
from toys import LOWERED, lively_classifier, patterns

import capsulate
from capsulate.lowered import Program, lower


@pytest.mark.parametrize("case", LOWERED)
@torch.no_grad()
def test_a_program_gives_the_logits_of_its_model(case):
    classifier, pixels = lively_classifier(**LOWERED[case])
    model, images = classifier.model, pixels / 255
    program = lower(model)
    logits = torch.cat([program(batch)[0] for batch in images.split([1, 11])])
    with capsulate.use_backend("reference"):
        exact = model.double().logits(images.double())
    assert (logits - exact).norm() < 1e-3 * (exact - exact.mean(0)).norm()


def test_a_loaded_model_runs_lowered_until_someone_takes_it(trained):
    classifier, image = capsulate.load(trained), patterns(3, 1)[0][0]
    with mock.patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as lowered:
        [quick] = classifier.predict(image)
        assert lowered.call_count == 1
        with capsulate.use_backend("reference"):
            [plain] = classifier.predict(image)
        classifier.model.head.logit_norm.bias.data += 1
        [changed] = classifier.predict(image)
        assert lowered.call_count == 1
    assert quick.scores == pytest.approx(plain.scores, abs=1e-5)
    assert all(changed.scores[name] > score for name, score in quick.scores.items())
