"""Running a kernel on several cores.

PyTorch's OpenMP threads spin for a while after each operation, and would take the cores from a second pool.
So the kernels run on those same threads, wherever OpenMP exports the GNU interface.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsulate.ops.heap import keep_freed_memory


@cache
def _openmp_parallel() -> int:
    """The address of the function that runs a task on every thread, or 0."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None), ctypes.c_void_p).value or 0


def flat(*tensors: Tensor) -> tuple[NDArray[np.float32], ...]:
    """Contiguous tensors as the one-dimensional arrays that a kernel takes, over the same memory."""
    return tuple([tensor.numpy(force=True).ravel() for tensor in tensors])


def share_count(items: int) -> int:
    """Into how many even shares work is split. That depends on nothing else, so results repeat to the bit."""
    return max(1, min(items, torch.get_num_threads()))


def launch(kernel: Callable[..., bool], items: int, *arguments: object) -> None:
    """Call kernel(share, start, stop, *arguments) for each share of range(items), in parallel."""
    keep_freed_memory()
    shares = share_count(items)
    parallel = _openmp_parallel() if shares > 1 else 0
    # Asking for fewer threads than PyTorch does would make OpenMP end the others and start them again.
    job = np.zeros(1, np.int64), shares, items, parallel, torch.get_num_threads(), arguments
    if parallel or shares == 1:
        finished = kernel(*job)
    else:
        with ThreadPoolExecutor(shares) as pool:
            finished = all(pool.map(lambda _: kernel(*job), range(shares)))
    if not finished:
        raise MemoryError("A routing kernel could not allocate its working memory.")
