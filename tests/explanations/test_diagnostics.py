from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image
from toys import small_classifier

import capsulate
from capsulate import CapsulateError, inspect_routing, robustness


@pytest.mark.parametrize(
    ("name", "options", "iterations"),
    [
        ("matrix", {"iterations": (3, 1, 2)}, [3, 1, 2]),
        ("matrix", {"variant": "hinton"}, [2, 1, 2]),
        ("dcnet++", {}, [3] * 4),
    ],
)
def test_assignments_and_their_entropy(photos, name, options, iterations):
    inspection = inspect_routing(small_classifier(name, **options), photos, keep=15)
    assert [len(layer.assignments) for layer in inspection.layers] == iterations
    for layer in inspection.layers:
        assert layer.entropy[0] == pytest.approx(1, abs=1e-4)
        last = layer.assignments[-1].double().numpy() + 1e-300
        assert len(last) == inspection.images == 15
        entropies = scipy.stats.entropy(last, base=last.shape[-1], axis=-1)
        assert layer.entropy[-1] == pytest.approx(np.average(entropies, weights=last.sum(-1)), abs=1e-4)


def test_a_silenced_type_counts_as_dead(photos):
    classifier = small_classifier()
    assert inspect_routing(classifier, photos).layers[0].dead == 0
    classifier.model.primary.activation.bias.data[0] = -100
    assert inspect_routing(classifier, photos).layers[0].dead == 0.5


def test_switching_routing_off_is_the_same_weights_at_111(photos):
    routed, unrouted = (small_classifier(variant="hasani", iterations=each) for each in [(3, 3, 3), (1, 1, 1)])
    unrouted.model.load_state_dict(routed.model.state_dict())
    inspection = inspect_routing(routed, photos)
    labels = [[each.label for each in classifier.predict(photos / "test")] for classifier in (routed, unrouted)]
    assert inspection.changed == sum(a != b for a, b in zip(*labels, strict=True)) > 0
    assert inspection.accuracy_without_routing == unrouted.evaluate(photos).accuracy
    assert routed.model.head.iterations == 3


def test_a_quarter_turn_scores_as_files_that_pillow_turned(trained, photos):
    for path in (photos / "test").rglob("*.png"):
        Path("turned", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).rotate(90).save(Path("turned", path.parent.name, path.name))
    classifier = capsulate.load(trained)
    result = robustness(classifier, photos, rotations=[0, 90], shifts=[0, 0.9], scales=[1, 100])
    assert result.clean == result.rotation[0] == result.shift[0] == result.scale[1] == trained.metrics["test_accuracy"]
    assert result.rotation[90] == classifier.evaluate("turned").accuracy
    assert max(result.shift[0.9], result.scale[100]) < result.clean
    assert robustness(classifier, photos, limit=4).images == 4
    assert torch.is_grad_enabled()


def test_what_has_no_routing_is_refused(trained, photos):
    with pytest.raises(CapsulateError, match="no routing"):
        inspect_routing(small_classifier("cnn"), photos)
    with pytest.raises(CapsulateError, match="one model"):
        robustness(capsulate.load(trained, trained), photos)
