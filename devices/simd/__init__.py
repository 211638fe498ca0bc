"""The CPU simulator: kernels compiled by Numba, with explicit SIMD, on all cores."""

from qtorch.devices.simd.simulator import SimdSimulator

__all__ = ["SimdSimulator"]
