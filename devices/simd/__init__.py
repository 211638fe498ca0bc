"""The CPU simulator: kernels compiled by Numba, with explicit SIMD, on all cores."""
