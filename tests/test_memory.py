from pathlib import Path

import psutil
import pytest

from capsulate import memory


@pytest.mark.parametrize(
    ("own", "files", "limit"),
    [
        ("0::/", {"memory.max": "5000"}, 5000),
        (
            "0::/jobs/7/step",
            {"jobs/memory.max": "9000", "jobs/7/memory.max": "4000", "jobs/7/step/memory.max": "max"},
            4000,
        ),
        ("5:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": "2000", "memory/memory.limit_in_bytes": 2**63}, 2000),
        ("0::/", {"memory.max": "max"}, None),
        (None, {}, None),
    ],
)
def test_the_limit_is_the_least_of_the_machine_and_every_group_above_the_process(monkeypatch, own, files, limit):
    for name, content in ({"own": own} | files if own else {}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.delenv("CAPSULATE_MEMORY_GB", raising=False)
    monkeypatch.delattr("os.sysconf")  # which Windows lacks
    monkeypatch.setattr(memory, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(memory, "_CGROUPS", Path())
    assert memory.machine_memory() == (limit or psutil.virtual_memory().total)
