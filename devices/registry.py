"""The simulators that users ask for by name, and the options that build the others."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, TypeVar

import torch

from qtorch.devices.simulator import Option, Simulator

T = TypeVar("T", bound=type[Option])

SIMULATORS: dict[str, Simulator] = {}
"""The simulators, by the name that users pass and exported programs store."""

OPTIONS: dict[str, type[Option]] = {}
"""The Option classes, by stored name. "auto" never chooses their simulators."""


def add_option(option: T) -> T:
    """Register an Option class, and let `torch.load(weights_only=True)` restore it."""
    OPTIONS[option.stored_name] = option
    torch.serialization.add_safe_globals([option])
    return option


def add_folder(package: str) -> None:
    """Register the `SIMULATOR`, the `OPTION` class, or both, of a package's `simulator.py`."""
    module = import_module(f"{package}.simulator")
    if hasattr(module, "OPTION"):
        add_option(module.OPTION)
    if hasattr(module, "SIMULATOR"):
        SIMULATORS[module.SIMULATOR.name] = module.SIMULATOR


# simulator="auto" compares the simulators' estimated times in this order. The specialised ones come
# first: where they apply they tend to win, and the estimates of the others can then be skipped.
add_folder("qtorch.devices.fermion")
add_folder("qtorch.devices.sparse")
add_folder("qtorch.devices.mps")
add_folder("qtorch.devices.simd")
add_folder("qtorch.devices.triton_kernels")
add_folder("qtorch.devices.torch_ops")
add_folder("qtorch.devices.density")
add_folder("qtorch.devices.pauli")
add_folder("qtorch.devices.network")


def find_simulator(choice: str | Option) -> Simulator | None:
    """Return the simulator that `simulator=choice` asks for, or None for "auto"."""
    return choice.build() if isinstance(choice, Option) else SIMULATORS.get(choice)


def find_exported(name: str, settings: Mapping[str, Any] | None) -> Simulator:
    """Return the simulator that an exported program names."""
    if name not in (SIMULATORS if settings is None else OPTIONS):
        raise ValueError(f"this circuit was exported for simulator={name!r}; upgrade qtorch")
    if settings is None:
        return SIMULATORS[name]
    option = object.__new__(OPTIONS[name])
    try:
        option.restore(settings)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"this exported circuit is damaged: {error}") from error
    return option.build()
