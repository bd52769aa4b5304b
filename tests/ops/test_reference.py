"""The references against loops over the equations."""

import numpy as np
import pytest
import torch
from ops import oracle
from routing_cases import DYNAMIC_CASES, EM_CASES, dynamic_inputs, em_inputs

from capsulate.ops import Gaussians, cast_votes, dynamic_routing, length, observe_assignments, squash


@pytest.mark.parametrize("across_positions", [False, True])
@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("case", EM_CASES, ids=str)
def test_em_step(case, routed, across_positions):
    poses, activations, weight, *parents = (value.double() for value in em_inputs(case, routed).values())
    votes = cast_votes(poses, activations, weight, case.window)
    moments = votes.step(Gaussians(*parents) if routed else None, across_positions=across_positions)
    for image in range(case.images):
        cast = oracle.em_votes(poses[image].numpy(), weight.numpy(), *case.window)
        gaussians = [tensor[image].numpy() for tensor in parents] if routed else None
        expected = oracle.em_step(cast, activations[image].numpy(), gaussians, across_positions)
        assert len(expected) == moments.mass[image].numel()
        for parent, values in expected.items():
            for actual, value in zip(moments, values, strict=True):
                np.testing.assert_allclose(actual[image][parent].numpy(), value, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("iterations", [1, 2, 5])
@pytest.mark.parametrize("case", DYNAMIC_CASES, ids=str)
def test_dynamic_routing(case, iterations):
    poses, weight = (value.double() for value in dynamic_inputs(case).values())
    expected = [oracle.dynamic_routing(image.numpy(), weight.numpy(), iterations) for image in poses]
    np.testing.assert_allclose(dynamic_routing(poses, weight, iterations).numpy(), expected, rtol=1e-8, atol=1e-12)


def test_each_child_shares_itself_among_the_parents():
    seen = []
    with observe_assignments(seen.append):
        dynamic_routing(torch.randn(1, 3, 8), torch.randn(3, 2, 4, 8), 3)
    assert torch.equal(seen[0], torch.full((1, 3, 2), 0.5))
    torch.testing.assert_close(torch.stack(seen).sum(-1), torch.ones(3, 1, 3))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-3, 1, 1e30])
def test_squash_is_finite_and_short(scale):
    vectors = torch.full((2, 16), float(scale), requires_grad=True)
    lengths = length(squash(vectors))
    assert (lengths <= 1 + 1e-6).all()
    assert torch.autograd.grad(lengths.sum(), vectors)[0].isfinite().all()
