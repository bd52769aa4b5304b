"""Both routing algorithms as loops over their equations, in float64. Nothing here is shared with the library."""

import math
from collections import defaultdict
from itertools import product

import numpy as np


def em_votes(poses, weight, size, stride):
    """{(child, parent): vote} for one image. A child is (row, column, type), and so is a parent."""
    height, width, types, _ = poses.shape
    votes = {}
    for row, column, kind, parent in product(range(height), range(width), range(types), range(weight.shape[1])):
        pose = poses[row, column, kind].reshape(weight.shape[2:])
        if size == 0:
            vote = (pose @ weight[kind, parent]).ravel()
            vote[0] += row / height
            vote[1] += column / width
            votes[(row, column, kind), (0, 0, parent)] = vote
            continue
        for y, x in product(range((height - size) // stride + 1), range((width - size) // stride + 1)):
            down, right = row - y * stride, column - x * stride
            if 0 <= down < size and 0 <= right < size:
                matrix = weight[(down * size + right) * types + kind, parent]
                votes[(row, column, kind), (y, x, parent)] = (pose @ matrix).ravel()
    return votes


def em_step(votes, activations, gaussians, across_positions):
    """{parent: (mass, mean, variance)}. `gaussians` is None, or one image's (mean, precision, bias)."""
    contests = defaultdict(dict)
    for (child, parent), vote in votes.items():
        score = 0.0
        if gaussians is not None:
            mean, precision, bias = (array[parent] for array in gaussians)
            score = bias - sum(precision * (vote - mean) ** 2) / 2
        contests[child, None if across_positions else parent[:2]][parent] = math.exp(score)
    ballots = defaultdict(list)
    for (child, _), odds in contests.items():
        for parent, chance in odds.items():
            ballots[parent].append((chance / sum(odds.values()) * activations[child], votes[child, parent]))
    moments = {}
    for parent, cast in ballots.items():
        mass = sum(weight for weight, _ in cast)
        mean = sum(weight * vote for weight, vote in cast) / (mass + 1e-8)
        moments[parent] = mass, mean, sum(weight * (vote - mean) ** 2 for weight, vote in cast) / (mass + 1e-8)
    return moments


def dynamic_routing(poses, weight, iterations):
    """Procedure 1 of Sabour, Frosst and Hinton (2017), for one image."""
    children, parents = map(range, weight.shape[:2])
    logits = np.zeros(weight.shape[:2])
    for _ in range(iterations):
        assignments = [np.exp(logits[i]) / np.exp(logits[i]).sum() for i in children]
        outputs = []
        for j in parents:
            total = sum(assignments[i][j] * (weight[i, j] @ poses[i]) for i in children)
            squared = total @ total
            outputs.append(squared / (1 + squared) * total / math.sqrt(squared + 1e-7))
        for i, j in product(children, parents):
            logits[i, j] += (weight[i, j] @ poses[i]) @ outputs[j]
    return np.stack(outputs)
