"""The device and the backend that a recipe asks for."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec

import torch

from capsulate.ops import Backend, backend_for, exact_float32, use_backend
from capsulate.training.recipe import Precision, Recipe
from capsulate.validation import require


def find_device(name: str) -> torch.device:
    """`auto` is a CUDA GPU if there is one, else the CPU, whose kernels an Apple GPU lacks."""
    name = name.lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["mps"] * torch.backends.mps.is_available()
    require(re.fullmatch(r"cpu|mps|cuda:\d+", name), f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    require(name in present, f"This machine has no {name} device. Choose from {', '.join(present)}.")
    return torch.device(name)


def backend_of(recipe: Recipe) -> AbstractContextManager[None]:
    """`auto` leaves a caller's own `use_backend` in force."""
    return nullcontext() if recipe.backend == "auto" else use_backend(recipe.backend)


def choose_device(recipe: Recipe) -> torch.device:
    device = find_device("cpu" if (recipe.device, recipe.backend) == ("auto", "cpu") else recipe.device)
    if routing_backend(recipe, device) == "triton":
        require(find_spec("triton"), "The triton backend needs Triton, which CUDA builds of torch bring.")
    return device


def routing_backend(recipe: Recipe, device: torch.device) -> Backend:
    with backend_of(recipe):
        return backend_for(device, torch.float32, **recipe.options().capsule_sizes())


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """With gradients and true float32, and without a trace in the caller's random numbers."""
    others, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with torch.random.fork_rng(others, device_type=kind), torch.enable_grad(), exact_float32(device):
        yield


def precision_on(device: torch.device, asked: Precision) -> Precision:
    """Never `auto`. Where bfloat16 is only emulated, it is far the slower."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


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
