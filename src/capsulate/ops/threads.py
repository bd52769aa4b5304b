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
from capsulate.ops.internals import TORCH_LIBRARY

_VOTES_WORTH_A_SHARE, _VOTES_WORTH_A_MATRIX = 200_000, 400
_ITEMS_THAT_EVEN_OUT = 8  # in a share. With fewer, one more or less would keep a thread waiting.
_MOST_SHARES_PER_THREAD = 6


@cache
def _openmp_parallel() -> int:
    """Return the address of the function that runs a task on every thread, or 0 if there is none."""
    function = getattr(ctypes.CDLL(TORCH_LIBRARY), "GOMP_parallel", 0)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def flat(*tensors: Tensor) -> tuple[NDArray[np.float32], ...]:
    """Return contiguous tensors as the one-dimensional arrays that a kernel takes, over the same memory."""
    return tuple([tensor.numpy(force=True).ravel() for tensor in tensors])


def share_count(items: int, votes: int, matrices: int = 0) -> int:
    """Return into how many even shares to split `items` that cast so many votes in all, through so many matrices.

    Several for each thread let a fast core take over from a slow one, but each lays out the matrices for itself.
    Sums are kept by share and not by thread, so results repeat to the bit.
    """
    threads = torch.get_num_threads()
    worth_a_share = max(_VOTES_WORTH_A_SHARE, _VOTES_WORTH_A_MATRIX * matrices)
    per_thread = min(votes // (threads * worth_a_share), _MOST_SHARES_PER_THREAD) if threads > 1 else 1
    while per_thread > 1 and _are_uneven(items, threads * per_thread):
        per_thread -= 1
    return max(1, min(items, threads * max(1, per_thread)))


def _are_uneven(items: int, shares: int) -> bool:
    """Return whether some shares would get noticeably more items than others."""
    return items % shares != 0 and items < _ITEMS_THAT_EVEN_OUT * shares


def launch(kernel: Callable[..., bool], shares: int, items: int, *arguments: object) -> None:
    """Call kernel(share, start, stop, *arguments) for each share of range(items), in parallel."""
    keep_freed_memory()
    parallel, threads = _openmp_parallel() if shares > 1 else 0, torch.get_num_threads()
    # Asking for fewer threads than PyTorch does would make OpenMP end the others and start them again.
    job = np.zeros(1, np.int64), shares, items, parallel, threads, arguments
    if parallel or shares == 1:
        finished = kernel(*job)
    else:
        with ThreadPoolExecutor(threads) as pool:
            finished = all(pool.map(lambda _: kernel(*job), range(min(shares, threads))))
    if not finished:
        raise MemoryError("A routing kernel could not allocate its working memory.")
