"""Simulators, and the contract between them and the rest of qtorch. Nothing here is public."""

from functools import cache
from importlib.util import find_spec

from qtorch.devices.forking import register_fork_handler
from qtorch.devices.simulator import Simulator

SIMULATORS = ("simd", "torch", "triton")

register_fork_handler()


def is_installed(name: str) -> bool:
    return name != "triton" or find_spec("triton") is not None


def require_installed(name: str) -> None:
    if not is_installed(name):
        others = ", ".join(f'"{other}"' for other in ("auto", *filter(is_installed, SIMULATORS)))
        raise ValueError(
            f'simulator="{name}" needs the package {name}, which is not installed; the simulators '
            f"here are {others}"
        )


@cache
def get_simulator(name: str) -> Simulator:
    """Return a simulator by name. It is imported on first use, since compilers are slow to load."""
    if name == "simd":
        from qtorch.devices.simd import SimdSimulator

        return SimdSimulator()
    if name == "torch":
        from qtorch.devices.torch_ops import TorchSimulator

        return TorchSimulator()
    if name == "density":  # which a noisy circuit selects by itself
        from qtorch.devices.density import DensitySimulator

        return DensitySimulator()
    if name == "triton":
        require_installed(name)
        from qtorch.devices.triton_kernels import TritonSimulator

        return TritonSimulator()
    raise ValueError(f"there is no simulator {name!r}; choose from {', '.join(SIMULATORS)}")
