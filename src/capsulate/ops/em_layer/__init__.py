"""All the iterations of the built-in EM rule in one kernel. Its reference is that rule, run step by step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsulate.ops.backend import cpu_kernels_compile, is_plain, kernels, once_differentiated
from capsulate.ops.em_routing.fused import FusedVotes
from capsulate.ops.em_routing.step import Window
from capsulate.ops.em_routing.votes import Votes

_MOST_VOTES_IN_A_WINDOW = 2**17  # 8 MB for each thread


class EM(NamedTuple):
    """A parent's logit is temperature × (β_a − fixed_cost × Σ log σ − cost_of_mass × mass × (16 β_u + Σ log σ))."""

    variance_floor: float
    likelihood_weight: float
    fixed_cost: float
    cost_of_mass: float
    temperatures: Sequence[float]  # one for each iteration


def em_in_one_pass(
    votes: Votes, em: EM, beta_a: Tensor, beta_u: Tensor, across_positions: bool
) -> tuple[Tensor, Tensor] | None:
    """The parents' poses and logits, or None where the iterations have to run as steps."""
    if not isinstance(votes, FusedVotes) or votes.backend != "cpu" or (across_positions and votes.window.overlaps):
        return None
    fits = len(em.temperatures) == 1 or votes.children_per_parent * votes.parent_types <= _MOST_VOTES_IN_A_WINDOW
    inputs = votes.poses, votes.activations, votes.weight.contiguous(), beta_a.float(), beta_u.float()
    if not (fits and is_plain(inputs) and cpu_kernels_compile("em_layer")):
        return None
    one_for_each_type = beta_a.shape == beta_u.shape == (votes.parent_types,)  # `Votes` has checked the other shapes
    if not (one_for_each_type and all(each.is_cpu and each.dtype == torch.float32 for each in inputs)):
        return None
    apply = _Layer.apply if torch.is_grad_enabled() else _predict
    poses, logits = apply(votes.window, em, *inputs)
    return poses, logits


def _predict(window: Window, em: EM, *inputs: Tensor) -> Any:
    return kernels("em_layer", "cpu").forward(inputs, window, em, False)[:2]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, window: Window, em: EM, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        poses, logits, record = kernels("em_layer", "cpu").forward(inputs, window, em, True)
        ctx.save_for_backward(*inputs, record)
        ctx.options = window, em
        return poses, logits

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def backward(*tensors: Tensor) -> Any:
            *inputs, record, of_poses, of_logits = tensors
            return kernels("em_layer", "cpu").backward(inputs, *ctx.options, record, of_poses, of_logits)

        return None, None, *once_differentiated(backward, *ctx.saved_tensors, *gradients)
