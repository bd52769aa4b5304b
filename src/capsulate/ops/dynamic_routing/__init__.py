"""Routing by agreement between vector capsules (Sabour, Frosst and Hinton 2017)."""

from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.ops.backend import at_least_float32, backend_for, cpu_kernels_compile, is_transformed
from capsulate.ops.dynamic_routing import fused, reference

_IMAGES_THAT_PAY = 4  # the CPU kernel takes as long for one as for eight


def dynamic_routing(poses: Tensor, weight: Tensor, iterations: int = 3) -> Tensor:
    """Route children [N, children, K] through weight [children, parents, D, K] to parents [N, parents, D]."""
    fused.parent_shape(poses, weight)
    if iterations < 1:
        raise CapsulateError(f"Routing needs at least 1 iteration, not {iterations}.")
    poses, weight = at_least_float32(poses), at_least_float32(weight)
    backend = backend_for(poses.device, poses.dtype, len(poses) >= _IMAGES_THAT_PAY, child_size=poses.shape[-1])
    if backend == "cpu" and not cpu_kernels_compile("dynamic_routing"):
        backend = "reference"
    if backend == "reference" or is_transformed():
        return reference.route(poses, weight, iterations)
    return fused.route(poses, weight, iterations, backend)
