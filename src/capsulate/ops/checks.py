"""The guard in front of the kernels, which read memory by address and trust their shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsulate.errors import CapsulateError


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise CapsulateError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}.")


def kernel_input(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return `tensor` in contiguous memory, once it is known to be float32 of this shape on this device."""
    require_shape(name, tensor, shape)
    if tensor.dtype != torch.float32 or tensor.device != device:
        raise CapsulateError(f"{name} must be float32 on {device}, not {tensor.dtype} on {tensor.device}.")
    return tensor.contiguous()


def kernel_inputs(
    names: Sequence[str], tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], device: torch.device
) -> list[Tensor]:
    """Return `kernel_input` of each tensor."""
    return [
        kernel_input(name, tensor, shape, device) for name, tensor, shape in zip(names, tensors, shapes, strict=True)
    ]
