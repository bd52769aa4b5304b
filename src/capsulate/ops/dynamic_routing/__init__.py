"""Routing by agreement between vector capsules (Sabour, Frosst and Hinton 2017)."""

from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.ops.backend import at_least_float32, is_transformed, ready_backend
from capsulate.ops.dynamic_routing import fused, reference


def dynamic_routing(poses: Tensor, weight: Tensor, iterations: int = 3) -> Tensor:
    """Route children [N, children, K] through weight [children, parents, D, K] to parents [N, parents, D]."""
    fused.parent_shape(poses, weight)
    if iterations < 1:
        raise CapsulateError(f"Routing needs at least 1 iteration, not {iterations}.")
    poses, weight = at_least_float32(poses), at_least_float32(weight)
    backend = ready_backend("dynamic_routing", poses, child_size=poses.shape[-1])
    if backend == "reference" or is_transformed([poses, weight]):
        return reference.route(poses, weight, iterations)
    return fused.route(poses, weight, iterations, backend)
