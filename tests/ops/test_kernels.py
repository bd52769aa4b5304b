"""The CPU kernels against the float64 reference, in every output and gradient."""

from copy import deepcopy

import pytest
import torch
from gpu import checks
from hypothesis import given, strategies as st
from ops.shapes import em_cases, seeded
from routing_cases import (
    DYNAMIC_CASES,
    EM_CASES,
    DynamicCase,
    assert_matches_reference,
    check_dynamic_routing,
    check_em_step,
    em_inputs,
)
from toys import SMALL, small_model

from capsulate.nn import Capsules, ClassCapsules, ConvCapsules, VectorClassCapsules

CPU = {"backend": "cpu", "device": "cpu"}


@pytest.mark.parametrize("across_positions", [False, True])
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("case", EM_CASES, ids=str)
def test_em_step(case, routed, across_positions):
    check_em_step(case, routed, across_positions, "cpu")


@pytest.mark.parametrize("iterations", [1, 2, 3, 4])
@pytest.mark.parametrize("variant", ["hasani", "hinton", "normalized", "variational"])
@pytest.mark.parametrize("case", EM_CASES[:3], ids=str)
def test_em_layer(case, variant, iterations):
    torch.manual_seed(0)
    types, options = (case.child_types, case.parent_types), {"iterations": iterations, "variant": variant}
    layer = ConvCapsules(*types, *case.window, **options) if case.window.size else ClassCapsules(*types, **options)

    def route(poses, activations, **parameters):
        return torch.func.functional_call(
            deepcopy(layer).to(poses), parameters, (Capsules(poses, activations),)
        )._asdict()

    assert_matches_reference(route, em_inputs(case, routed=False) | dict(layer.named_parameters()), "cpu")


@seeded
@given(em_cases(), st.booleans(), st.booleans(), st.integers(0, 999))
def test_em_step_of_any_shape(case, routed, across_positions, seed):
    check_em_step(case, routed, across_positions, "cpu", seed=seed)


@pytest.mark.parametrize("routed", [False, True])
def test_votes_that_agree(routed):
    checks.check_collapsed_votes(routed, **CPU)


@pytest.mark.parametrize("across_positions", [False, True])
def test_faint_children_and_dead_parents(across_positions):
    for scale in 0, 1e-9, 1e-4:
        checks.check_faint_children(scale, True, across_positions, **CPU)
        checks.check_faint_children(scale, False, across_positions, **CPU)
    checks.check_dead_parent(-1e4, across_positions, **CPU)
    checks.check_huge_scores(across_positions, **CPU)


@pytest.mark.parametrize("iterations", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("case", DYNAMIC_CASES, ids=str)
def test_dynamic_routing(case, iterations):
    check_dynamic_routing(case, iterations, "cpu")


def test_those_cases_have_every_capsule_size_of_the_models():
    models = (small_model(name) for name in SMALL)
    layers = (each for model in models for each in model.modules() if isinstance(each, VectorClassCapsules))
    assert set() < {layer.weight.shape[2] for layer in layers} <= {case.size for case in DYNAMIC_CASES}


@seeded
@given(
    st.builds(DynamicCase, st.integers(1, 300), st.integers(1, 12), st.integers(1, 13), st.integers(1, 19)),
    st.integers(1, 3),
    st.integers(0, 999),
)
def test_dynamic_routing_of_any_shape(case, iterations, seed):
    check_dynamic_routing(case, iterations, "cpu", seed=seed)
