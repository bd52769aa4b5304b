"""Triton either interprets or compiles, as TRITON_INTERPRET says at its import. So each mode gets a process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from gpu import workers

CUDA = torch.cuda.is_available()
collect_ignore = [] if CUDA else ["test_device.py"]


@contextmanager
def _worker(start):
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as pool:
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result()


@pytest.fixture(scope="session")
def in_compiler():
    """Call a function in a process where Triton compiles."""
    with _worker(workers.start_compiler) as call:
        yield call


@pytest.fixture(scope="session", params=[pytest.param("cuda", marks=pytest.mark.gpu) if CUDA else "cpu"])
def on_triton(request):
    """Call a check with the Triton backend: on the CUDA device if there is one, else in the interpreter."""
    with _worker(workers.start_compiler if CUDA else workers.start_interpreter) as call:
        yield lambda check, *args: call(check, *args, backend="triton", device=request.param)
