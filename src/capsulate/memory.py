"""Refusing work that will not fit, before it allocates."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from capsulate.errors import CapsulateError

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def machine_memory() -> float:
    """In bytes: `CAPSULATE_MEMORY_GB` if set, else the smaller of the machine's and its container's."""
    if stated := os.environ.get("CAPSULATE_MEMORY_GB"):
        try:
            return float(stated) * 1e9
        except ValueError:
            raise CapsulateError(f"CAPSULATE_MEMORY_GB must be a number, not {stated!r}.") from None
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and of each above it, in either version of cgroups."""
    for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
            for file in (_CGROUPS / controllers / folder / name for folder in (own, *own.parents)):
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                    yield int(limit)


def require_memory(needed: float, what: str, remedy: str, available: float | None = None) -> None:
    available = available or machine_memory()
    if needed > available:
        raise CapsulateError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and there is {available / 1e9:,.1f} GB. "
            + remedy
        )
