import pytest

from capsulate.training.devices import thread_count


@pytest.fixture(autouse=True)
def _on_two_threads():
    """So that the kernels share their work, also where the tests' workers have one thread each."""
    with thread_count(2):
        yield
