"""The processes that `torchrun` starts. Alone, a process is the main one, and every exchange is nothing."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed as dist, nn
from torch.distributed.rendezvous import rendezvous

from capsulate import console
from capsulate.errors import CapsulateError

T = TypeVar("T")


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """The main process alone touches the run folder, so the machines need no common disk."""
        return self.rank == 0

    def from_main(self, work: Callable[[], T]) -> T:
        """Do `work` in the main process. Its result, or the user's mistake that it found, reaches every process."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except CapsulateError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], CapsulateError):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum over all processes, on the CPU."""
        tensor = tensor.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def restarted(self) -> bool:
        """Return whether `torchrun` has started again. Only a machine that lost a worker counts that."""
        return bool(self.all_reduce(torch.tensor(restarts())))

    @property
    def own(self) -> slice:
        """This process's rows. Each row goes to exactly one process, and none is padded."""
        return slice(self.rank, None, self.size)

    def gather(self, rows: Tensor, count: int) -> Tensor:
        """Return all rows, from each process's own."""
        whole = rows.new_zeros(count, *rows.shape[1:])
        whole[self.own] = rows
        return self.all_reduce(whole)

    def synchronized(self, module: nn.Module, idle_parameters: bool) -> nn.Module:
        """Return `module`, with its gradients averaged over the processes."""
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=idle_parameters)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Take the main process's values."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)


@contextmanager
def joined() -> Iterator[Distributed]:
    """Join the processes that the environment describes. Only the main one speaks."""
    if process_count() == 1:
        yield Distributed()
        return
    ours = not dist.is_initialized()
    if ours:
        # Imported later, as torch would, it keeps the group in default arguments, whose threads may abort the exit.
        import_module("torch.distributed.nn")
        store, rank, size = next(rendezvous("env://"))
        store = dist.PrefixStore(_new_prefix(store, rank, size), store)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    try:
        distributed = Distributed(dist.get_rank(), dist.get_world_size())
        with console.silenced(not distributed.is_main):
            yield distributed
    finally:
        if ours:
            dist.destroy_process_group()


def _new_prefix(store: Any, rank: int, size: int) -> str:
    """Return one that all processes share and no earlier start had, since the store still holds dead addresses."""
    own = f"capsulate/{uuid.uuid4().hex}"
    if rank:
        store.set(f"capsulate/asking/{rank}", own)
        prefix: str = store.get(own).decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    for other in range(1, size):
        while not store.check([f"{own}/heard/{other}"]):  # the question may still be that of a dead process
            store.set(store.get(f"capsulate/asking/{other}").decode(), own)
            time.sleep(0.01)
    return own


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def restarts() -> int:
    """Return how often `torchrun` has started this command again after losing a worker."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def is_main_process() -> bool:
    return process_count() == 1 or int(os.environ.get("RANK", 0)) == 0
