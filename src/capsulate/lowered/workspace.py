"""Where in one workspace each buffer lies. Those that are never needed at the same time share their bytes."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

_ALIGNMENT = 8


class Need(NamedTuple):
    size: int  # in bytes
    first: int  # the step that writes it
    last: int  # the last that reads it


def plan_workspace(needs: Mapping[Key, Need]) -> tuple[dict[Key, int], int]:
    """The offsets and the total. The largest goes first, and each takes the lowest gap that holds it."""
    placed: dict[Key, tuple[int, int]] = {}
    for key, need in sorted(needs.items(), key=lambda item: -item[1].size):
        offset, size = 0, need.size + -need.size % _ALIGNMENT
        rivals = (other for other in placed if needs[other].first <= need.last and need.first <= needs[other].last)
        for start, end in sorted(map(placed.__getitem__, rivals)):
            if offset + size > start:
                offset = max(offset, end)
        placed[key] = offset, offset + size
    return {key: start for key, (start, _) in placed.items()}, max(end for _, end in placed.values())
