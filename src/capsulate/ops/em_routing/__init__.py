"""One step of EM routing: assign children to parents, then sum the moments of their votes."""

from torch import Tensor

from capsulate.ops.backend import at_least_float32, backend_for
from capsulate.ops.em_routing.fused import FusedVotes
from capsulate.ops.em_routing.reference import StoredVotes
from capsulate.ops.em_routing.step import Gaussians, Moments, Window, is_linear
from capsulate.ops.em_routing.votes import Votes


def cast_votes(poses: Tensor, activations: Tensor, weight: Tensor, window: Window) -> Votes:
    """The votes of a grid of children, on the current backend.

    Args:
        poses: [N, H, W, child types, P * P], each a P×P matrix in row order.
        activations: [N, H, W, child types].
        weight: [window.taps * child types, parent types, P, P], ordered by row, column and type of the child. Or
            [..., entries, size], a linear map from poses of any length.
    """
    poses, activations, weight = map(at_least_float32, (poses, activations, weight))
    backend = backend_for(poses.device, poses.dtype, pose_size=weight.shape[-1])
    if backend == "reference" or (weight.ndim == 4 and is_linear(poses, weight)):
        return StoredVotes(poses, activations, weight, window)
    return FusedVotes(poses, activations, weight, window, backend)
