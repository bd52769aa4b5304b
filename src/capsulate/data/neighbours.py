"""Finding the pairs of points that lie close together, at a cost for each point that no crowd of points can raise.

A tree halves the points along random directions until few are left in each leaf, and compares all points of a leaf. A
close pair is seldom parted by one tree, and hardly ever by all. An exact search would take quadratic time in a crowd,
such as the pictures from one fixed camera.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_TREES = 5
_LEAF_SIZE = 64
_LEAVES_AT_ONCE = 64
_CROWD = 20  # so many neighbours within the radius make a crowd
# To hold a crowd together, so many trees pair each of its points with so many of the nearest.
_TREES_IN_A_CROWD = 2
_NEAREST_IN_A_CROWD = 3
_STANDING_OUT = 0.5  # a pair stands out from its crowd at this share of the crowd's distance


class ClosePairs(NamedTuple):
    first: NDArray[np.intp]
    second: NDArray[np.intp]
    stands_out: NDArray[np.bool_]
    """Whether the two lie in no crowd, or are much closer to each other than to the rest of it."""


def close_pairs(points: NDArray[np.float32], radius: float) -> ClosePairs:
    """Return the pairs among [N, D] that lie within `radius`, the closest first. Of a crowd, it returns only some."""
    random = np.random.default_rng(0)
    crowd_distances = np.full(len(points), np.inf, np.float32)
    codes = []
    for tree in range(_TREES if len(points) > _LEAF_SIZE else 1):
        leaves = _leaves(points, random)
        nearest = _NEAREST_IN_A_CROWD if tree < _TREES_IN_A_CROWD else 0
        for start in range(0, len(leaves), _LEAVES_AT_ONCE):
            first, second = _pairs_in(leaves[start : start + _LEAVES_AT_ONCE], points, radius, nearest, crowd_distances)
            codes.append(np.minimum(first, second) * len(points) + np.maximum(first, second))
    first, second = np.divmod(np.unique(np.concatenate(codes)), len(points))

    distances = np.zeros(len(first), np.float32)
    for coordinates in points.T:
        distances += np.square(coordinates[first] - coordinates[second])
    distances = np.sqrt(distances)
    stands_out = distances <= _STANDING_OUT * np.minimum(crowd_distances[first], crowd_distances[second])
    order = np.argsort(distances, kind="stable")
    return ClosePairs(first[order], second[order], stands_out[order])


def _leaves(points: NDArray[np.float32], random: np.random.Generator) -> NDArray[np.intp]:
    """Return the points' indices as [leaves, size]. A few appear twice, so that all leaves have one size."""
    depth = max(0, math.ceil(math.log2(len(points) / _LEAF_SIZE)))
    size = math.ceil(len(points) / 2**depth)
    nodes = np.resize(np.arange(len(points)), (1, size * 2**depth))
    for positions in random.standard_normal((depth, points.shape[1]), np.float32) @ points.T:
        half = nodes.shape[1] // 2
        order = np.argpartition(positions[nodes], half, axis=1)
        nodes = np.take_along_axis(nodes, order, axis=1).reshape(-1, half)
    return nodes


def _pairs_in(
    leaves: NDArray[np.intp],
    points: NDArray[np.float32],
    radius: float,
    nearest: int,
    crowd_distances: NDArray[np.float32],
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the close pairs within these leaves, and lower `crowd_distances` [N] for the points in a crowd.

    A point in a crowd is paired only with its `nearest` neighbours, and with those that stand out.
    """
    size = leaves.shape[1]
    members = points[leaves]
    members -= members[:, :1].copy()  # which keeps small distances exact in float32
    lengths = np.einsum("lnd,lnd->ln", members, members)
    squares = members @ (-2 * members).swapaxes(1, 2)
    squares += lengths[:, None]
    squares += lengths[:, :, None]
    squares = squares.reshape(-1, size)  # a row for each point, which is its own nearest neighbour

    is_close = squares <= radius**2
    crowded = np.flatnonzero(np.bincount(np.flatnonzero(is_close) // size) > _CROWD)
    if len(crowded):
        ranked = np.sort(squares[crowded], axis=1).clip(0)
        np.minimum.at(crowd_distances, leaves.ravel()[crowded], np.sqrt(ranked[:, _CROWD]))
        limits = np.maximum(ranked[:, nearest], _STANDING_OUT**2 * ranked[:, _CROWD])
        is_close[crowded] = squares[crowded] <= limits[:, None]
    rows, columns = np.divmod(np.flatnonzero(is_close), size)
    first, second = leaves.ravel()[rows], leaves[rows // size, columns]
    return first[first != second], second[first != second]
