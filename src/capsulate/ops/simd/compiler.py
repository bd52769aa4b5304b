"""How kernels are compiled: once per machine, with a notice, and cached between processes."""

import hashlib
from contextlib import suppress
from pathlib import Path
from types import FunctionType

from numba import njit
from numba.core import event

from capsulate.console import notify
from capsulate.ops.simd.team import on_team

# The kernels, and every module that they import code or constants from.
COMPILED_SOURCES = "simd/*.py", "*/cpu_*.py", "em_routing/step.py", "em_layer/constants.py"

inline = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _Announcer(event.Listener):
    def __init__(self, compiled, description):
        self.compiled, self.description = compiled, description

    def on_start(self, started):
        if started.data["dispatcher"] is self.compiled:
            notify(f"Compiling the kernel for {self.description}. This happens once.")

    def on_end(self, ended):
        pass


def _enter(counter, shares, items, parallel, threads, arguments):
    return run(counter, shares, items, parallel, threads, arguments)  # noqa: F821


def source_digest(folder):
    """Return one digest of all that is compiled under `folder`, since one operator's kernels may build on another's."""
    paths = sorted(path for pattern in COMPILED_SOURCES for path in folder.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def kernel(description):
    """Compile function(share, start, stop, *arguments) for `threads.launch`."""

    def decorate(function):
        # `run` is a global of its own copy of `_enter`, because Numba's cache never finds a closure over it.
        run = on_team(njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))
        entry = FunctionType(_enter.__code__, {"__name__": __name__, "run": run})
        # That cache watches only this file, but is filed under the function's name: put the other sources there.
        entry.__qualname__ = f"{function.__module__}.{function.__name__}_{source_digest(Path(__file__).parents[1])}"
        compiled = njit(nogil=True, no_cfunc_wrapper=True)(entry)
        with suppress(RuntimeError):  # no folder for the cache can be written, so each process compiles
            compiled.enable_caching()
        event.register("numba:compile", _Announcer(compiled, description))
        return compiled

    return decorate
