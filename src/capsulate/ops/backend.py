"""The one place that chooses between the reference and a kernel."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from capsulate import console
from capsulate.errors import CapsulateError

Backend = Literal["auto", "reference", "cpu", "triton"]
Observer = Callable[[Tensor], None]

POSE_SIZE, CHILD_SIZE = 4, 8


class _Choice(threading.local):
    def __init__(self) -> None:
        self.backend: Backend = "auto"
        self.observer: Observer | None = None


_choice = _Choice()
_compile_failures: list[BaseException] = []


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Route on this backend, in this thread, until the block ends.

    `auto` is the fused kernel on a CPU and the reference elsewhere. Whatever a kernel does not cover
    (float64, another capsule size) runs on the reference under every name.
    """
    if name not in get_args(Backend):
        raise CapsulateError(f"Unknown backend {name!r}. Choose from {', '.join(get_args(Backend))}.")
    before, _choice.backend = _choice.backend, name
    try:
        yield
    finally:
        _choice.backend = before


@contextmanager
def observe_assignments(observer: Observer) -> Iterator[None]:
    """Hand `observer` the assignments [N, ..., children, parents] of every routing iteration.

    Only the reference holds assignments, so the block runs on it.
    """
    before, _choice.observer = _choice.observer, observer
    try:
        with use_backend("reference"):
            yield
    finally:
        _choice.observer = before


def report_assignments(assignments: Tensor) -> None:
    if _choice.observer is not None:
        _choice.observer(assignments.detach())


def why_no_kernel(
    device: torch.device, dtype: torch.dtype, *, pose_size: int = POSE_SIZE, child_size: int = CHILD_SIZE
) -> str:
    """What keeps such capsules from the kernels, or nothing if they are covered."""
    if pose_size != POSE_SIZE:
        return f"the kernels cover only {POSE_SIZE}×{POSE_SIZE} poses"
    if child_size != CHILD_SIZE:
        return f"the kernels cover only vector children of size {CHILD_SIZE}"
    if dtype == torch.float64:
        return "the kernels compute in float32"
    if device.type == "cpu" and _compile_failures:
        return "the CPU kernels do not compile here"
    return "no kernel runs on an Apple GPU" if device.type == "mps" else ""


def backend_for(
    device: torch.device, dtype: torch.dtype = torch.float32, pays: bool = True, /, **sizes: int
) -> Backend:
    """The backend that routes such tensors now; never `auto`. `sizes` are those of `why_no_kernel`.

    Unless a kernel `pays` for this work, it runs only if it was asked for by name.
    """
    name = _choice.backend
    if name == "reference" or (name == "auto" and not pays) or why_no_kernel(device, dtype, **sizes):
        return "reference"
    if name == "auto":
        # Triton is chosen only by name until its kernels have passed on a real GPU.
        return "cpu" if device.type == "cpu" else "reference"
    needed = "cpu" if name == "cpu" or os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    if device.type != needed:
        raise CapsulateError(f"The {name} backend needs a {needed} device, not {device.type}. Use the auto backend.")
    return name


def cpu_kernels_compile(operator: str) -> bool:
    """Whether the operator's do. The first call finds out."""
    if not _compile_failures and not torch.compiler.is_compiling():
        _try_cpu_kernels(operator, torch.is_grad_enabled())
    return not _compile_failures


@cache
def _try_cpu_kernels(operator: str, backward: bool) -> None:
    """They build on Numba's internals, which a new version may change."""
    # Another thread is outside the caller's tracers and default device.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(copy_context().run, lambda: kernels(operator, "cpu").warm_up(backward)).exception()
    if error is not None:
        _compile_failures.append(error)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        console.warn(f"The CPU kernels do not compile ({cause}), so routing runs on the far slower reference.")


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work, which only the reference can follow."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether no compiler, tracer or transform has to see what is done with them."""
    if is_transformed() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(tensors[0]) is Tensor and not torch.overrides.has_torch_function(tensors)


@cache
def kernels(operator: str, backend: str) -> ModuleType:
    """An operator's `cpu` or `gpu` module, imported on first use because Numba and Triton are slow to load."""
    return import_module(f"capsulate.ops.{operator}.{'gpu' if backend == 'triton' else 'cpu'}")


def at_least_float32(tensor: Tensor) -> Tensor:
    """Routing divides by variances and squares small lengths, which half precision cannot carry."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def once_differentiated(backward: Callable[..., Sequence[Tensor | None]], *tensors: Tensor) -> Any:
    """The gradients that a kernel's `backward` gives for these tensors, which refuse a second derivative."""
    return _Gradient.apply(backward, *tensors)  # type: ignore[no-untyped-call]


class _Gradient(torch.autograd.Function):
    """`once_differentiable` would drop a second derivative in silence, where the outputs' gradients are constant."""

    @staticmethod
    def forward(ctx: Any, backward: Any, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(backward(*(each.contiguous() for each in tensors)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("The kernels have no autograd formula for a second derivative. Use the reference backend.")
