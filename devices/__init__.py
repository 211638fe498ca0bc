"""Simulators, and the contract between them and the rest of qtorch. Nothing here is public."""

from functools import cache

from qtorch.devices.simulator import Simulator

SIMULATORS = ("simd", "torch")


@cache
def get_simulator(name: str) -> Simulator:
    """Return a simulator by name. It is imported on first use, since Numba is slow to load."""
    if name == "simd":
        from qtorch.devices.simd import SimdSimulator

        return SimdSimulator()
    if name == "torch":
        from qtorch.devices.torch_ops import TorchSimulator

        return TorchSimulator()
    raise ValueError(f"there is no simulator {name!r}; choose from {', '.join(SIMULATORS)}")
