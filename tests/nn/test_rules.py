"""The routing rules against their equations, and rules that a user writes."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from ops import oracle
from scipy.special import digamma, log_expit
from toys import QUICK

import capsulate
from capsulate import CapsulateError, nn

ENTRIES, PARENTS = 16, 3
# Children count, positions compete, the variance's floor, τ, and λ in iteration t.
EM = {
    "normalized": (True, False, 1e-2, 1 / 16, lambda t: 1),
    "hasani": (False, False, 1e-8, 1, lambda t: 1e-3),
    "hinton": (True, True, 5e-4, 1, lambda t: 0.01 * (1 - 0.95**t)),
}


def by_hand(votes, activations, across_positions, iterations, update):
    """`update` turns a parent's moments into its pose, its logit, and its Gaussian for the next E-step."""
    gaussians = None
    for t in range(1, iterations + 1):
        moments = oracle.em_step(votes, activations, gaussians, across_positions)
        parents = {parent: update(parent, t, moments) for parent in moments}
        gaussians = [{parent: values[part] for parent, values in parents.items()} for part in (0, 2, 3)]
    return parents


def em_update(variant, beta_u, beta_a, children):
    _, _, floor, tau, inverse_temperature = EM[variant]

    def update(parent, t, moments):
        mass, mean, variance = moments[parent]
        log_sigma = np.log(np.sqrt(variance + floor))
        if variant == "normalized":
            cost = log_sigma.mean()
        else:
            mass *= 100 / (children / PARENTS) if variant == "hinton" else 1
            cost = sum((beta_u[parent[2]] + log_sigma) * mass)
        logit = inverse_temperature(t) * (beta_a[parent[2]] - cost)
        return mean, logit, tau / (variance + floor), log_expit(logit) - tau * log_sigma.sum()

    return update


def variational_update(beta_u, beta_a):
    """Bishop (2006), section 10.2, with diagonal scatter and the priors α = κ = 1, m = 0, W = I and ν = D + 1."""

    def update(parent, t, moments):
        count, mean, variance = moments[parent]
        kappa, nu = 1 + count, ENTRIES + 1 + count
        inverse_scale = 1 + count * variance + count / kappa * mean**2
        log_share = digamma(kappa) - digamma(sum(1 + moments[*parent[:2], other][0] for other in range(PARENTS)))
        log_determinant = sum(digamma((nu + 1 - i) / 2) + np.log(2 / inverse_scale[i - 1]) for i in range(1, 17))
        entropy = ENTRIES / 2 * np.log(2 * np.pi * np.e) - log_determinant / 2
        logit = beta_a[parent[2]] - (beta_u[parent[2]] + np.exp(log_share) * entropy)
        return count * mean / kappa, logit, nu / inverse_scale, log_share + log_determinant / 2 - ENTRIES / kappa / 2

    return update


@pytest.mark.parametrize("iterations", [1, 3])
@pytest.mark.parametrize("window", [0, 2])
@pytest.mark.parametrize("variant", [*EM, "variational"])
def test_a_variant_follows_its_equations(variant, window, iterations):
    torch.manual_seed(0)
    options = {"iterations": iterations, "variant": variant}
    layer = nn.ConvCapsules(2, PARENTS, window, **options) if window else nn.ClassCapsules(2, PARENTS, **options)
    layer.double().eval().requires_grad_(False)
    for name in "pose_norm", "logit_norm":
        setattr(layer, name, torch.nn.Identity())
    beta_u, beta_a = (getattr(layer, name, torch.zeros(PARENTS)).normal_().numpy() for name in ("beta_u", "beta_a"))
    poses, activations = torch.randn(1, 3, 4, 2, ENTRIES).double(), torch.rand(1, 3, 4, 2).double()

    weighs, across_positions = EM.get(variant, (True, True))[:2]
    children = 2 * (window**2 or 12)
    update = em_update(variant, beta_u, beta_a, children) if variant in EM else variational_update(beta_u, beta_a)
    votes = oracle.em_votes(poses[0].numpy(), layer.weight.numpy(), window, 1)
    expected = by_hand(votes, activations[0].numpy() ** weighs, across_positions, iterations, update)

    routed_poses, logits = layer.route(nn.Capsules(poses, activations))
    assert len(expected) == logits.numel()
    for parent, (pose, logit, *_) in expected.items():
        np.testing.assert_allclose(routed_poses[0][parent], pose, rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(logits[0][parent], logit, rtol=1e-4, atol=1e-6)


@dataclass(frozen=True)
class FixedSteps(nn.Routing):
    steps: int = 1

    def route(self, votes, iterations, biases):
        for _ in range(self.steps):
            _, mean, variance = votes.step()
        return mean, -variance.mean(-1)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_rule_may_take_fewer_or_more_steps_than_iterations(photos, steps):
    nn.register_variant(f"steps-{steps}", FixedSteps(steps=steps))
    run = capsulate.train(photos, variant=f"steps-{steps}", **QUICK | {"epochs": 1})
    assert "Entropy by iteration" in (run.path / "report.html").read_text()
    assert [len(layer.entropy) for layer in capsulate.inspect_routing(capsulate.load(run), photos).layers] == [
        steps
    ] * 3


def test_a_field_that_cannot_be_stored_is_named():
    @dataclass(frozen=True)
    class Weighted(FixedSteps):
        prior: torch.Tensor = None

    nn.register_variant("weighted", Weighted(prior=torch.ones(3)))
    with pytest.raises(CapsulateError, match=r"prior is stored with the model.*not as Tensor"):
        capsulate.create_model("matrix", (1, 24, 24), 3, variant="weighted")
