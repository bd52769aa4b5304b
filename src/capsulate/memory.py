"""Refusing work that will not fit, before it allocates."""

import os
from pathlib import Path

from capsulate.errors import CapsulateError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def machine_memory() -> float:
    """In bytes: `CAPSULATE_MEMORY_GB` if set, else the smaller of the machine's and its container's."""
    if stated := os.environ.get("CAPSULATE_MEMORY_GB"):
        try:
            return float(stated) * 1e9
        except ValueError:
            raise CapsulateError(f"CAPSULATE_MEMORY_GB must be a number, not {stated!r}.") from None
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16e9
    container = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(physical, int(container)) if container.isdigit() else physical


def require_memory(needed: float, what: str, remedy: str, available: float | None = None) -> None:
    available = available or machine_memory()
    if needed > available:
        raise CapsulateError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, and there is {available / 1e9:,.1f} GB. "
            + remedy
        )
