"""The routed layers of self-routing and inverted attention, forward and backward, beside their papers' equations.

The direct forms below store the votes, as the authors' code does. Each takes the quicker of two ways to sum them.
"""

import statistics
import time

import torch

from capsulate import create_model, nn
from capsulate.benchmarking.meters import peak_bytes

BATCH = 16


def windows(grid, layer):
    """[N, H, W, types, ...] to [N, Y, X, children, ...]."""
    size, stride = layer.window
    padded = torch.nn.functional.pad(grid.movedim((1, 2), (-2, -1)), [layer.padding] * 4).movedim((-2, -1), (1, 2))
    return padded.unfold(1, size, stride).unfold(2, size, stride).movedim((-2, -1), (3, 4)).flatten(3, 5)


def summed(weights, votes, by_product):
    return torch.einsum("nyxij,nyxijd->nyxjd", weights, votes) if by_product else (weights[..., None] * votes).sum(3)


def direct_self_routing(layers, poses, activations, by_product):
    for layer in layers:
        poses, activations = windows(poses, layer), windows(activations, layer)
        logits = torch.einsum("nyxid,ijd->nyxij", poses, layer.router) + layer.router_bias.view(len(layer.router), -1)
        weights = logits.softmax(-1) * activations[..., None]
        activations = weights.sum(3) / activations.sum(3, keepdim=True)
        if layer is not layers[-1]:
            votes = torch.einsum("nyxik,ijkd->nyxijd", poses, layer.weight)
            poses = summed(weights, votes, by_product) / weights.sum(3)[..., None]
            poses, activations = whole(poses), whole(activations)
    return activations


def self_routing(layers, poses, activations):
    return layers[1](nn.Capsules(*map(whole, layers[0](nn.Capsules(poses, activations))))).activations


def direct_attention(layers, poses, by_product, steps):
    for layer, count in zip(layers, steps, strict=True):
        children = windows(whole(poses) if layer is layers[-1] else poses, layer).unflatten(-1, (4, 4))
        votes = torch.einsum("nyxiab,ijbc->nyxijac", children, layer.weight).flatten(-2)
        total = votes.sum(3) / votes.shape[4]
        for step in range(count):
            if step:
                total = summed(((votes * poses.unsqueeze(3)).sum(-1) / 4).softmax(-1), votes, by_product)
            poses = torch.nn.functional.layer_norm(total, [16], layer.scale, layer.shift)
    return poses


def attention(layers, poses, steps):
    for layer, count in zip(layers, steps, strict=True):
        poses = whole(poses) if layer is layers[-1] else poses
        poses = layer(nn.Capsules(poses, torch.ones_like(poses[..., 0])), None, count).poses
    return poses


def whole(grid):
    return grid.flatten(1, 3)[:, None, None]


def compare(title, ours, direct):
    def seconds(work):
        started = time.perf_counter()
        work().square().sum().backward()
        return time.perf_counter() - started

    torch.testing.assert_close(ours(), direct(True), atol=1e-3, rtol=1e-3)
    seconds(ours)
    by_product = min(True, False, key=lambda each: min(seconds(lambda: direct(each)) for _ in range(2)))
    sides = lambda: direct(by_product), ours
    turns = [[seconds(side) for side in sides] for _ in range(5)]
    ratios, (slow, quick) = [a / b for a, b in turns], map(statistics.median, zip(*turns, strict=True))
    large, small = (peak_bytes(lambda side=side: seconds(side), torch.device("cpu")) / 1e6 for side in sides)
    print(
        f"| {title} | {slow * 1e3:,.0f} ms | {quick * 1e3:,.0f} ms | {statistics.median(ratios):.1f} "
        f"({min(ratios):.1f} to {max(ratios):.1f}) | {large:,.0f} / {small:,.0f} |"
    )


model = create_model("self-routing", (3, 32, 32), 10, types=(32, 32))
layers = [*model.convolutional, model.head]
given = torch.randn(BATCH, 8, 8, 32, 16, requires_grad=True), torch.rand(BATCH, 8, 8, 32, requires_grad=True)
compare("SR-2", lambda: self_routing(layers, *given), lambda way: direct_self_routing(layers, *given, way))

layers = list(create_model("inverted-attention", (3, 32, 32), 10).layers)
poses = torch.randn(BATCH, 16, 16, 32, 16, requires_grad=True)
for title, steps in ("concurrent", (1, 1, 2)), ("sequential", (2, 2, 2)):
    compare(
        f"Inverted attention, {title}",
        lambda steps=steps: attention(layers, poses, steps),
        lambda way, steps=steps: direct_attention(layers, poses, way, steps),
    )
