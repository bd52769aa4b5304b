"""Explicit SIMD for Numba, so that the kernels do not depend on the auto-vectoriser.

A *vector* is eight float32 lanes, which LLVM lowers to AVX2, to half a register of AVX-512, or to two of SSE or NEON.
`packs` has arithmetic on a few vectors at once, `grids` their memory, `compiler` the decorators, `team` the threads.
"""

LANES = 8
