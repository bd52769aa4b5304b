"""Every use of a private name of PyTorch by the operators and layers. A new version of torch may change these."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeAlias, TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Tools that look for BatchNorm in a model, such as SyncBatchNorm's converter, test for this class.
BatchNormBase: TypeAlias = torch.nn.modules.batchnorm._BatchNorm  # noqa: SLF001

# The symbols of PyTorch's own OpenMP can be looked up through this file.
TORCH_LIBRARY: str = torch._C.__file__  # noqa: SLF001


def has_int8_instructions() -> bool:
    """Return whether `int8_product` is quick here. Without AVX-512 VNNI it is a plain loop."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()  # noqa: SLF001


def has_bfloat16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001


def has_matrix_instructions() -> bool:
    """Return whether the processor has Intel's AMX, which multiplies whole tiles of bfloat16."""
    return torch.cpu._is_amx_tile_supported()  # noqa: SLF001


def int8_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return the exact product of two matrices of int8, as int32."""
    return torch._int_mm(left, right)  # noqa: SLF001


@cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor, on which MKL's matrix product is less than half as fast as oneDNN's."""
    return torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def matrix_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return the product of two large matrices, from the library that is faster here. It has no gradient."""
    if not (left.is_cpu and left.dtype == torch.float32 and prefers_onednn()):
        return left @ right
    # oneDNN also takes a matrix with gaps between its rows, but is then a thousand times slower.
    weight = right.T.contiguous() if right.stride(0) == 1 else right.contiguous().T
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")  # noqa: SLF001
    return product


def matrix_products(lefts: torch.Tensor, rights: torch.Tensor) -> torch.Tensor:
    """Return `matrix_product` of each pair in two batches of float32 matrices on the CPU."""
    if not prefers_onednn():
        return lefts @ rights
    return torch.stack([matrix_product(left, right) for left, right in zip(lefts, rights, strict=True)])


def versions(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """Return what changes when any of the tensors is written to or moved."""
    return [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]  # noqa: SLF001


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether anyone watches or changes what passes through the module itself."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind) for kind in kinds)


def is_transformed() -> bool:
    """Return whether `torch.func` or forward-mode autograd is at work, which only the reference can follow."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0  # noqa: SLF001


def constant_when_compiled(function: _Function) -> _Function:
    """Make `torch.compile` call the function once, while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result`, which would import the whole compiler at every start.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001
    return function
