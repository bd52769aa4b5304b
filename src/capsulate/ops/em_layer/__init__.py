"""All the iterations of the built-in EM rule in one kernel. Its reference is that rule, run step by step."""

import torch
from torch import Tensor

from capsulate.ops.backend import Operator
from capsulate.ops.em_layer.constants import EM
from capsulate.ops.em_layer.fused import fused_layer
from capsulate.ops.em_routing import em_obstacle
from capsulate.ops.vote_grid import VoteGrid

_OPERATOR = Operator("em_layer", ("cpu",), has_reference=False)
_MOST_VOTES_IN_A_WINDOW = 2**17  # 8 MB for each thread


def em_in_one_pass(
    grid: VoteGrid, em: EM, beta_a: Tensor, beta_u: Tensor, across_positions: bool
) -> tuple[Tensor, Tensor] | None:
    """Return the parents' poses [N, Y, X, J, 16] and logits [N, Y, X, J], or None if the rule has to run in steps."""
    obstacle = em_obstacle(grid) or _obstacle(grid, em, beta_a, beta_u, across_positions)
    backend = _OPERATOR.choose(grid.poses, obstacle)
    if backend == "reference":
        return None
    return fused_layer(grid, em, beta_a.float(), beta_u.float(), backend)


def _obstacle(grid: VoteGrid, em: EM, beta_a: Tensor, beta_u: Tensor, across_positions: bool) -> str:
    if across_positions and grid.window.overlaps:
        return "the kernel routes each window alone, and these compete for their children"
    if len(em.temperatures) > 1 and grid.children_per_parent * grid.parent_types > _MOST_VOTES_IN_A_WINDOW:
        return "a window has more votes than the cache holds"
    if not beta_a.shape == beta_u.shape == (grid.parent_types,):
        return "the kernel takes one bias of each kind for each parent type"
    if not (grid.activations.is_cpu and grid.weight.is_cpu and beta_a.is_cpu and beta_u.is_cpu):
        return "the kernel runs only on a CPU"
    if not grid.activations.dtype == grid.weight.dtype == torch.float32:
        return "the kernels compute in float32"
    return ""
