"""The list of simulators. Each folder's `simulator.py` holds one, as `SIMULATOR`."""

import re
from importlib import import_module

from qtorch.devices.mps.truncated import TruncatedSimulator
from qtorch.devices.sharded.simulator import ShardedSimulator
from qtorch.devices.simulator import Simulator
from qtorch.devices.trajectories.simulator import TrajectorySimulator

_FOLDERS = [
    "sparse",
    "mps",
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

FAMILIES: dict[str, type[TruncatedSimulator | TrajectorySimulator]] = {
    "MPS(max_bond=": TruncatedSimulator,
    "Trajectories(count=": TrajectorySimulator,
}
"""Those that take a positive number, by how their names begin. "auto" never chooses one."""

USAGES = [each.usage for each in (*FAMILIES.values(), ShardedSimulator)]


def find_simulator(name: str) -> Simulator | None:
    if (match := re.fullmatch(r"(.*=)([1-9][0-9]*)\)", name)) and match[1] in FAMILIES:
        return FAMILIES[match[1]](int(match[2]))
    if match := re.fullmatch(r"Sharded\((?:group='(.*)')?\)", name):
        return ShardedSimulator(match[1])
    return SIMULATORS.get(name)
