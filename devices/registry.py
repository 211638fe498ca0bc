"""The list of simulators. Each folder's `simulator.py` holds one, as `SIMULATOR`."""

from importlib import import_module

from qtorch.devices.simulator import Simulator

_FOLDERS = [
    "sparse",
    "simd",
    "triton_kernels",
    "torch_ops",
    "density",
]

SIMULATORS: dict[str, Simulator] = {
    simulator.name: simulator
    for simulator in (import_module(f"qtorch.devices.{f}.simulator").SIMULATOR for f in _FOLDERS)
}
"""By name. Those that win where they apply come first, to spare the route the others' estimates."""
