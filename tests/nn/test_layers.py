"""Faults that still train well, so that only their structure shows them."""

import math

import pytest
import scipy.special
import torch

from capsulate import CapsulateError, nn, use_backend
from capsulate.nn.routing import VARIANTS
from capsulate.nn.routing.variational import digamma
from capsulate.ops import length, observe_assignments

BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def children(*grid):
    return nn.Capsules(torch.randn(*grid, 16), torch.rand(*grid))


def moved(before, after):
    """[Y, X]: where the first image's capsules differ."""
    return (before.poses != after.poses)[0].flatten(2).any(2)


@pytest.mark.parametrize("variant", [*(name for name, rule in VARIANTS.items() if rule.takes_iterations), "dynamic"])
def test_each_childs_assignments_sum_to_one_and_start_even(variant):
    seen = []
    with observe_assignments(seen.append):
        if variant == "dynamic":
            nn.VectorClassCapsules(3, 2)(torch.randn(1, 3, 8))
        else:
            nn.ClassCapsules(3, 2, iterations=3, variant=variant).eval()(children(1, 1, 1, 3))
    first, _, last = (assignments.reshape(3, 2) for assignments in seen)
    assert torch.equal(first, torch.full((3, 2), 0.5))
    assert not torch.equal(last, first)
    torch.testing.assert_close(last.sum(1), torch.ones(3))


def test_a_matrix_primary_capsule_reads_one_position():
    layer, features = nn.PrimaryCapsules(6, 3), torch.randn(1, 6, 5, 7)
    changed = features.clone()
    changed[0, :, 1, 4] += 1
    assert moved(layer(features), layer(changed)).nonzero().tolist() == [[1, 4]]


def test_a_vector_primary_capsule_is_consecutive_channels_at_one_position():
    layer, features = nn.VectorPrimaryCapsules(6, types=3, window=1, stride=1), torch.randn(1, 6, 5, 7)
    convolved = torch.nn.functional.conv2d(features, layer.weight, layer.bias)
    torch.testing.assert_close(layer(features)[0, (1 * 7 + 4) * 3 + 2], nn.squash(convolved[0, 16:24, 1, 4]))


@BACKENDS
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("stride", "covering"), [(1, [[0, 2], [0, 3], [0, 4], [1, 2], [1, 3], [1, 4]]), (2, [[0, 1], [0, 2]])]
)
def test_a_child_moves_only_the_parents_that_cover_it(backend, variant, stride, covering):
    layer, before = nn.ConvCapsules(2, 3, 3, stride, iterations=1, variant=variant).eval(), children(1, 5, 7, 2)
    after = nn.Capsules(before.poses.clone(), before.activations)
    after.poses[0, 1, 4, 1] += 1
    with use_backend(backend):
        assert moved(layer(before), layer(after)).nonzero().tolist() == covering


@BACKENDS
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_inactive_child_changes_nothing_except_in_hasani(backend, variant):
    layer, before = nn.ConvCapsules(2, 3, iterations=3, variant=variant).eval(), children(1, 4, 4, 2)
    before.activations[0, 2, 1, 0] = 0
    after = nn.Capsules(before.poses.clone(), before.activations)
    after.poses[0, 2, 1, 0] += 1
    with use_backend(backend):
        difference = (layer(before).poses - layer(after).poses).abs().max()
    assert difference > 1e-2 if variant == "hasani" else difference < 1e-5


@pytest.mark.parametrize("size", [0, 1e-30, 1e-10, 1, 1e10, 1e18])
def test_squash_and_length_stay_finite(size):
    vectors = torch.full((2, 8), float(size), requires_grad=True)
    squashed = nn.squash(vectors)
    (gradient,) = torch.autograd.grad(squashed.sum() + length(squashed).sum() + length(vectors).sum(), vectors)
    assert gradient.isfinite().all()
    square = 8 * size**2
    expected = size * square / ((1 + square) * math.sqrt(square + 1e-7))
    torch.testing.assert_close(squashed, torch.full((2, 8), expected))


@BACKENDS
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("collapse", ["identical votes", "one child", "no activation"])
def test_collapsed_variance_stays_finite(backend, variant, collapse):
    for iterations in range(1, 6):
        poses, activations = children(2, 1, 1, 1) if collapse == "one child" else children(2, 3, 3, 2)
        layer = nn.ConvCapsules(poses.shape[3], 3, poses.shape[1], iterations=iterations, variant=variant)
        if collapse == "identical votes":
            poses.fill_(1), layer.weight.data.fill_(0.5)
        elif collapse == "no activation":
            activations.zero_()
        with use_backend(backend):
            parents = layer(nn.Capsules(poses.requires_grad_(), activations.requires_grad_()))
            (parents.poses.square().sum() + parents.activations.sum()).backward()
        for tensor in (*parents, poses.grad, activations.grad, layer.weight.grad):
            assert tensor.isfinite().all(), iterations


def test_losses_by_hand():
    activations, labels = torch.tensor([[0.7, 0.6, 0.1], [0.05, 0.95, 0.3]]), torch.tensor([0, 2])
    spread = (0.4**2 + 0 + 0.25**2 + 1.15**2) / 2
    margin = (0.2**2 + 0.5 * 0.5**2 + 0.6**2 + 0.5 * 0.85**2) / 2
    assert nn.spread_loss(activations, labels, 0.5).item() == pytest.approx(spread)
    assert nn.margin_loss(activations, labels).item() == pytest.approx(margin)


@pytest.mark.parametrize("dense", [False, True])
def test_the_decoder_sees_only_the_chosen_capsule(dense):
    poses = torch.randn(1, 3, 4, requires_grad=True)
    nn.Decoder(3, 4, (1, 5, 5), dense=dense, width=16)(poses, torch.tensor([1])).sum().backward()
    assert poses.grad[0].any(1).tolist() == [False, True, False]


def test_the_digamma_series():
    x = torch.logspace(0, 5, 200, dtype=torch.float64)
    torch.testing.assert_close(digamma(x), torch.from_numpy(scipy.special.digamma(x.numpy())), atol=2e-7, rtol=0)


def test_a_variant_cannot_be_replaced():
    with pytest.raises(CapsulateError, match="already a variant"):
        nn.register_variant("Hasani", nn.EMRouting())
