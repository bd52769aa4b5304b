"""The device and the backend that a recipe asks for."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec

import torch

from capsulate.errors import CapsulateError
from capsulate.ops import backend_for, exact_float32, use_backend
from capsulate.ops.internals import has_bfloat16_instructions
from capsulate.options.recipe import Recipe
from capsulate.validation import require


def find_device(name: str) -> torch.device:
    """Return the device of this name. `auto` is a CUDA GPU, or else the CPU, whose kernels an Apple GPU lacks."""
    name = name.lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise CapsulateError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    present = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append(torch.device("mps"))
    require(device in present, f"This machine has no {device} device. Choose from {', '.join(map(str, present))}.")
    return device


def backend_of(recipe: Recipe) -> AbstractContextManager[None]:
    """Return a context in which the recipe's backend routes. `auto` leaves a caller's own `use_backend` in force."""
    return nullcontext() if recipe.backend == "auto" else use_backend(recipe.backend)


def choose_device(recipe: Recipe) -> torch.device:
    device = find_device("cpu" if (recipe.device, recipe.backend) == ("auto", "cpu") else recipe.device)
    with backend_of(recipe):
        if backend_for(device) == "triton":
            require(find_spec("triton"), "The triton backend needs Triton, which CUDA builds of torch bring.")
    return device


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Compute with gradients and in true float32, and leave no trace in the caller's random numbers."""
    others, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with torch.random.fork_rng(others, device_type=kind), torch.enable_grad(), exact_float32(device):
        yield


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether the device has instructions for bfloat16. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and has_bfloat16_instructions()


def autocast(recipe: Recipe, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=recipe.precision == "bfloat16")


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def thread_count(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, min(count, os.cpu_count() or 1)))
    try:
        yield
    finally:
        torch.set_num_threads(before)
