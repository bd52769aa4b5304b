"""Explicit SIMD for Numba, so that the kernels do not depend on the auto-vectoriser.

A *vector* is eight float32 lanes, which LLVM lowers to AVX2, or to pairs of SSE or NEON registers.
`packs` has arithmetic on a few vectors at once, `grids` their memory, `compiler` the decorators, `team` the threads.
"""

LANES = 8
