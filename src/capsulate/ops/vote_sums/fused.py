"""The two sums of votes as PyTorch operators, in front of the kernels in `cpu`.

A row is one parent position of one image, and both sums are [rows, J, 16].

`weighted_sum` is Σ_i shares_ij u_i W_ij, of poses u [rows, I, 16], a weight [I, J, 16, 16] and shares [rows, I, J].

`attended_sum` is Σ_i a_i softmax_j(V_ij · q_j) V_ij, where V_ij = P_i W_ij, plus offsets in its first two entries. It
takes poses P [rows, I, 16], a weight [I, J, 4, 4], activations [rows, I], queries [rows, J, 16] and offsets [I, 2].
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from capsulate.ops.checks import kernel_input, kernel_inputs
from capsulate.ops.kernel import Kernel, Shape
from capsulate.ops.trials import kernels
from capsulate.ops.vote_grid import VoteGrid


def fused_sum(grid: VoteGrid, shares: Tensor, backend: str) -> Tensor:
    """Return Σ_i share × vote [N, Y, X, J, 16], for shares [N, Y, X, I, J]."""
    poses, weight = grid.children()[0], _weight_of_each_child(grid)
    if not grid.is_linear:
        # A product with a 4×4 matrix is the linear map that has this matrix four times on its diagonal.
        identity = torch.eye(4, dtype=weight.dtype, device=weight.device)
        weight = torch.einsum("ab,ijmk->ijambk", identity, weight).flatten(4).flatten(2, 3).float()
    inputs = poses.flatten(0, 2), weight, shares.flatten(0, 2)
    [by_row] = _WEIGHTED([tensor.contiguous() for tensor in inputs], backend)
    total: Tensor = by_row.unflatten(0, grid.parent_shape[:3])
    if grid.window.size:
        return total
    return total + F.pad(shares.mT @ grid.coordinates(), (0, 14))


def fused_attention(grid: VoteGrid, queries: Tensor, backend: str) -> Tensor:
    """Return Σ_i activation × softmax_j(vote · query) × vote, for queries of the same shape, [N, Y, X, J, 16]."""
    poses, activations = grid.children()
    offsets = poses.new_zeros(len(grid.weight), 2) if grid.window.size else grid.coordinates()
    inputs = poses.flatten(0, 2), _weight_of_each_child(grid), activations.flatten(0, 2), queries.flatten(0, 2), offsets
    [by_row] = _ATTENDED([tensor.contiguous() for tensor in inputs], backend)
    return by_row.view_as(queries)


def _weight_of_each_child(grid: VoteGrid) -> Tensor:
    """Return the weight as [I, J, ...]. A class layer repeats its own for every position."""
    if grid.window.size:
        return grid.weight
    _, height, width, _ = grid.activations.shape
    return grid.weight.repeat(height * width, 1, 1, 1)


def _sizes(inputs: list[Tensor]) -> tuple[int, int, int]:
    """Return the numbers of rows, children and parents."""
    poses, weight = inputs[:2]
    return poses.shape[0], weight.shape[0], weight.shape[1]


def _output_shapes(inputs: list[Tensor]) -> list[Shape]:
    rows, _, parents = _sizes(inputs)
    return [(rows, parents, 16)]


def _checked_gradient(inputs: list[Tensor], d_results: list[Tensor]) -> Tensor:
    [shape] = _output_shapes(inputs)
    return kernel_input("gradient", d_results[0], shape, inputs[0].device)


def _checked_weighted(inputs: list[Tensor]) -> list[Tensor]:
    rows, children, parents = _sizes(inputs)
    shapes = (rows, children, 16), (children, parents, 16, 16), (rows, children, parents)
    return kernel_inputs(("poses", "weight", "shares"), inputs, shapes, inputs[0].device)


def _weighted(inputs: list[Tensor], backend: str) -> list[Tensor]:
    return [kernels("vote_sums", backend).weighted(*_checked_weighted(inputs))]


def _weighted_backward(
    inputs: list[Tensor], saved: list[Tensor], d_results: list[Tensor], backend: str
) -> list[Tensor]:
    d_total = _checked_gradient(inputs, d_results)
    return list(kernels("vote_sums", backend).weighted_backward(*_checked_weighted(inputs), d_total))


def _checked_attended(inputs: list[Tensor]) -> list[Tensor]:
    rows, children, parents = _sizes(inputs)
    shapes = (rows, children, 16), (children, parents, 4, 4), (rows, children), (rows, parents, 16), (children, 2)
    return kernel_inputs(("poses", "weight", "activations", "queries", "offsets"), inputs, shapes, inputs[0].device)


def _attended(inputs: list[Tensor], backend: str) -> list[Tensor]:
    return [kernels("vote_sums", backend).attended(*_checked_attended(inputs))]


def _attended_backward(
    inputs: list[Tensor], saved: list[Tensor], d_results: list[Tensor], backend: str
) -> list[Tensor]:
    d_total = _checked_gradient(inputs, d_results)
    return list(kernels("vote_sums", backend).attended_backward(*_checked_attended(inputs), d_total))


_WEIGHTED = Kernel("weighted_sum", _weighted, _weighted_backward, _output_shapes)
_ATTENDED = Kernel("attended_sum", _attended, _attended_backward, _output_shapes)
