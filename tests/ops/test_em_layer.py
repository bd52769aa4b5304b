"""The kernel of a whole EM layer, against the float64 reference and against the same rule run in steps."""

from unittest import mock

import pytest
import torch
from hypothesis import given, strategies as st
from ops.shapes import em_cases, seeded
from routing_cases import EM_CASES, EMCase, assert_matches_reference, em_inputs, results

from capsulate.nn import EMRouting
from capsulate.ops import Window, cast_votes, em_layer, threads
from capsulate.ops.trials import kernels
from capsulate.training.devices import thread_count

RULES = {
    "mean": EMRouting(),
    "mass": EMRouting(cost="mass", inverse_temperature=0.02, likelihood_weight=0.3, variance_floor=1e-4),
    "scaled-mass": EMRouting(cost="scaled-mass", inverse_temperature=0.01, annealing=0.9),
}
WIDE = EMCase(7, 5, 4, 3, 11, Window(3, 1))


def problem(case, rule, iterations, seed=0):
    def route(poses, activations, weight, **biases):
        routed = rule.route(cast_votes(poses, activations, weight, case.window), iterations, biases)
        return dict(zip(("poses", "logits"), routed, strict=True))

    generator = torch.Generator().manual_seed(seed)
    biases = {name: 0.3 * torch.randn(case.parent_types, generator=generator) for name in rule.biases}
    return route, em_inputs(case, False, seed) | biases


@pytest.fixture
def passes():
    module = kernels("em_layer", "cpu")
    with mock.patch.object(module, "forward", wraps=module.forward) as forward:
        yield forward


@pytest.mark.parametrize("iterations", [1, 2, 3, 4])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("case", EM_CASES[:3], ids=str)
def test_one_pass_gives_what_the_steps_give(case, rule, iterations, passes):
    route, inputs = problem(case, RULES[rule], iterations)
    whole = results(route, inputs, "cpu", torch.float32)
    assert passes.called
    passes.reset_mock()
    with mock.patch.object(em_layer, "_obstacle", return_value="the test wants steps"):
        stepped = results(route, inputs, "cpu", torch.float32)
    assert not passes.called
    for name, value in stepped.items():
        assert (whole[name] - value).norm() <= 2e-4 * value.norm() + 1e-6, name


@seeded
@given(em_cases(), st.sampled_from(list(RULES)), st.integers(1, 4), st.integers(0, 999))
def test_any_shape_matches_the_reference(case, rule, iterations, seed):
    assert_matches_reference(*problem(case, RULES[rule], iterations, seed), "cpu")


@pytest.mark.parametrize("iterations", [1, 2, 3])
@pytest.mark.parametrize("kind", ["agreeing", "far from zero", "faint", "absent"])
def test_awkward_children(kind, iterations):
    route, inputs = problem(EM_CASES[2], RULES["mean"], iterations)
    poses, activations, weight = inputs["poses"], inputs["activations"], inputs["weight"]
    changes = {
        "agreeing": {"poses": poses[:1, :1, :1, :1].expand_as(poses), "weight": weight[:1].expand_as(weight)},
        "far from zero": {"poses": poses + 30, "weight": weight[:1].expand_as(weight)},
        "faint": {"activations": 1e-9 * activations},
        "absent": {"activations": 0 * activations},
    }
    assert_matches_reference(route, inputs | changes[kind], "cpu")


@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_split_is_right_and_repeats_to_the_bit(count):
    route, inputs = problem(WIDE, RULES["mass"], 2)
    with thread_count(count), mock.patch.object(threads, "_VOTES_WORTH_A_SHARE", 1):
        assert_matches_reference(route, inputs, "cpu")
        first = results(route, inputs, "cpu", torch.float32)
        for _ in range(5):
            torch.testing.assert_close(results(route, inputs, "cpu", torch.float32), first, rtol=0, atol=0)


def test_predicting_gives_the_bits_of_training():
    route, inputs = problem(WIDE, RULES["mean"], 3)
    with torch.no_grad():
        predicted = route(**inputs)
    torch.testing.assert_close(predicted, route(**inputs), rtol=0, atol=0)


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_value_that_is_no_number_spoils_its_own_image_only(iterations):
    route, inputs = problem(EM_CASES[2], RULES["mean"], iterations)
    inputs["poses"][1, 0, 0, 0, 0] = torch.nan
    assert route(**inputs)["logits"].isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_an_empty_batch_has_zero_gradients():
    found = results(*problem(WIDE._replace(images=0), RULES["mass"], 2), "cpu", torch.float32)
    assert found["logits"].shape == (0, 3, 2, 11)
    assert not any(found[f"gradient of {name}"].any() for name in ("weight", "beta_a", "beta_u"))


def test_a_second_derivative_raises():
    route, inputs = problem(WIDE, RULES["mean"], 2)
    poses = inputs["poses"].requires_grad_()
    [gradient] = torch.autograd.grad(route(**inputs)["logits"].sum(), poses, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (gradient * poses).sum().backward()


def test_a_window_with_more_votes_than_a_cache_holds_runs_in_steps(passes):
    route, inputs = problem(EMCase(1, 33, 32, 8, 16, Window()), RULES["mean"], 2)
    assert_matches_reference(route, inputs, "cpu")
    assert not passes.called
