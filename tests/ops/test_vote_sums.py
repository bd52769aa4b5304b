"""`Votes.combine` and `Votes.attend` on the kernels, against the same on stored votes in float64."""

import pytest
import torch

from capsulate import nn, use_backend
from capsulate.ops import Window, cast_votes
from capsulate.training.devices import thread_count

# Images, grid, child types, parent types and window: rows that fill no tile, several tiles, and a class layer.
CASES = [
    (1, (1, 1), 1, 1, Window(1)),
    (3, (5, 7), 2, 5, Window(3, 2)),
    (7, (5, 6), 3, 9, Window(2)),
    (5, (2, 3), 4, 10, Window()),
]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("images", "grid", "types", "parents", "window"), CASES)
@pytest.mark.parametrize(("kind", "side"), [("even", 4), ("assigned", 4), ("assigned", 16), ("attended", 4)])
def test_values_and_gradients(kind, side, images, grid, types, parents, window, threads):
    torch.manual_seed(0)
    given = [torch.randn(images, *grid, types, 16), torch.rand(images, *grid, types)]
    given.append(torch.randn(window.taps * types, parents, side, side) / side)
    shape = images, *window.parent_grid(*grid)
    if kind != "even":
        children = cast_votes(*given, window).children_per_parent
        given.append(torch.randn(*shape, parents, 16) if kind == "attended" else torch.rand(*shape, children, parents))
    direction, results = torch.randn(*shape, parents, 16), []
    for dtype in torch.float32, torch.float64:
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in given]
        votes = cast_votes(*inputs[:3], window)
        with thread_count(threads):
            total = (votes.attend if kind == "attended" else votes.combine)(*inputs[3:])
            results.append([total, *torch.autograd.grad(total, inputs, direction.to(dtype))])
        assert (votes._stored is None) == (dtype == torch.float32)
    for ours, exact in zip(*results, strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=2e-5 * max(1, exact.abs().max().item()), rtol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("variant", ["normalized", "hasani", "variational", "inverted-attention"])
def test_padding_is_children_that_are_absent(backend, variant):
    """A corner's window holds only the grid's first 2×2 children, under the last 2×2 of its weights."""
    torch.manual_seed(0)
    padded = nn.ConvCapsules(2, 3, 3, 2, padding=1, variant=variant).eval()
    corner = nn.ConvCapsules(2, 3, 2, 2, variant=variant).eval()
    corner.load_state_dict(
        padded.state_dict() | {"weight": padded.weight.unflatten(0, (3, 3, 2))[1:, 1:].flatten(0, 2)}
    )
    poses, activations = torch.randn(2, 5, 2, 2, 16)[:, :2], torch.rand(2, 2, 2, 2)
    with use_backend(backend):
        torch.testing.assert_close(
            padded(nn.Capsules(poses, activations)), corner(nn.Capsules(poses, activations)), atol=1e-4, rtol=1e-4
        )
        assert padded(nn.Capsules(torch.randn(1, 5, 8, 2, 16), torch.rand(1, 5, 8, 2))).activations.shape == (
            1,
            3,
            4,
            3,
        )
