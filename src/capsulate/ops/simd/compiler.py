"""How kernels are compiled: once per machine, with a notice, and cached between processes."""

import hashlib
from pathlib import Path

from numba import njit
from numba.core import event

from capsulate.console import notify

inline = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _Announcer(event.Listener):
    def __init__(self, compiled, description):
        self.compiled, self.description = compiled, description

    def on_start(self, started):
        if started.data["dispatcher"] is self.compiled:
            notify(f"Compiling the kernel for {self.description}. This happens once.")

    def on_end(self, ended):
        pass


def kernel(description):
    """Compile a function that Python calls, and that runs without the GIL."""

    def decorate(function):
        # Numba's cache watches only the kernel's own file, but is filed under its name: put what it inlines there.
        sources = [*Path(__file__).parent.glob("*.py"), *Path(function.__code__.co_filename).parent.glob("cpu_*.py")]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
        function.__qualname__ += f"_{digest.hexdigest()[:12]}"
        compiled = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, cache=True)(function)
        event.register("numba:compile", _Announcer(compiled, description))
        return compiled

    return decorate
