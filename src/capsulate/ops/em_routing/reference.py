"""The EM step in plain PyTorch. It stores every vote, and is the oracle for the kernels."""

import torch
from torch import Tensor

from capsulate.ops.assignments import report_assignments
from capsulate.ops.em_routing.step import MASS_EPSILON, Gaussians, Moments
from capsulate.ops.vote_grid import VoteGrid
from capsulate.ops.windows import Window


def reference_step(grid: VoteGrid, parents: Gaussians | None, across_positions: bool) -> Moments:
    votes = grid.stored()
    if parents is None:
        logits = torch.zeros_like(votes[..., 0])
    else:
        mean, precision, bias = (tensor.unsqueeze(3) for tensor in parents)
        logits = bias - 0.5 * (precision * (votes - mean) ** 2).sum(-1)
    assignments = logits.softmax(-1)
    if across_positions and grid.window.size:
        assignments = assignments * _share_of_position(logits.logsumexp(-1), grid.window)[..., None]
    report_assignments(assignments)

    weights = assignments * grid.children()[1][..., None]
    mass = weights.sum(3)
    shares = (weights / (mass.unsqueeze(3) + MASS_EPSILON))[..., None]
    mean = (shares * votes).sum(3)
    return Moments(mass, mean, (shares * (votes - mean.unsqueeze(3)) ** 2).sum(3))


def _share_of_position(logits: Tensor, window: Window) -> Tensor:
    """Return the softmax of logits [N, Y, X, children] over the parent positions that see the same child."""
    size, stride = window
    _, rows, columns, _ = logits.shape
    tap = torch.arange(size, device=logits.device)

    def rivals(count: int) -> tuple[Tensor, Tensor]:
        """Along one axis, [window, tap, other tap]: the window that sees this child there, and whether any does."""
        corner = torch.arange(count, device=logits.device)[:, None, None] * stride + tap[:, None] - tap
        exists = (corner >= 0) & (corner < count * stride) & (corner.abs() % stride == 0)
        return corner.clamp(0, count * stride - 1) // stride, exists

    (row, row_exists), (column, column_exists) = rivals(rows), rivals(columns)
    # Axes: Y, X, tap row, tap column, other tap row, other tap column.
    row, row_exists = row[:, None, :, None, :, None], row_exists[:, None, :, None, :, None]
    column, column_exists = column[None, :, None, :, None, :], column_exists[None, :, None, :, None, :]
    slots = (((row * columns + column) * size + tap[:, None]) * size + tap).reshape(-1, size * size)
    exists = (row_exists & column_exists).reshape(-1, size * size, 1)
    by_slot: Tensor = logits.unflatten(3, (size * size, -1)).flatten(1, 3)
    total: Tensor = by_slot[:, slots].masked_fill(~exists, -torch.inf).logsumexp(2)
    return (by_slot - total).exp().view_as(logits)
