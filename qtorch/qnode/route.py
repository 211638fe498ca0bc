"""Chooses how a circuit's measurements are computed, and compiles it for that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qtorch.circuit.blueprint import Blueprint
from qtorch.circuit.channels import NOISE
from qtorch.circuit.measurements import Measurement
from qtorch.compiler.compile import compile_circuit
from qtorch.compiler.translate import Compiled
from qtorch.qnode import method
from qtorch.qnode.outputs import plan_output
from qtorch.qnode.setting import Hold, Output, Setting

_SMALL_TREE, _LARGEST_DENSITY = 16, 15
"""In wires: a tree that is always cheap, and a density matrix that may still fit."""


class Route(NamedTuple):
    simulator: str
    """It may be "auto", or "density" for a density matrix."""
    method: str
    outputs: list[Output]
    compiled: Compiled
    branching: bool
    """Whether shots follow the outcomes of mid-circuit measurements one by one."""
    outcome_wires: int
    """How many wires were added to hold those outcomes instead."""


def plan_route(
    blueprint: Blueprint,
    measurements: Sequence[Measurement],
    simulator: str,
    diff_method: str,
    shots: int | None,
    hold: Hold,
) -> Route:
    names, n_wires = {each.name for each in blueprint.instructions}, blueprint.n_wires
    mixed_by, registers = blueprint.mixed_by, blueprint.register_wires()
    details = [each.detail for each in blueprint.instructions] if registers else []
    written = {registers[each[0]][each[1]] for each in details if isinstance(each, tuple)}
    blank_bits = frozenset(wire for wires in registers.values() for wire in wires) - written

    def plan(is_density: bool) -> Route:
        trains_matrix = bool(blueprint.matrix_sizes)
        chosen = method.resolve(simulator, diff_method, shots, trains_matrix, is_density)
        setting = Setting(
            n_wires=n_wires,
            registers=registers,
            blank_bits=blank_bits,
            shift=chosen[1] == "parameter-shift",
            shots=shots,
            normed=blueprint.start is None or blueprint.start.normalize,
            mixed_by=mixed_by,
            is_density=is_density,
            misreads="readout_error" in names,
            width=n_wires,
        )
        branching = mixed_by is not None and not is_density and shots is not None
        outputs = [plan_output(measurement, setting, hold) for measurement in measurements]
        readouts = tuple(output.readout for output in outputs)
        compiled = compile_circuit(
            blueprint, readouts, setting.shift, not (is_density or branching)
        )
        if (width := compiled.program.n_wires) != n_wires:
            outputs = [plan_output(m, setting._replace(width=width), hold) for m in measurements]
        return Route(*chosen, outputs, compiled, branching, width - n_wires)

    route = plan(not NOISE.isdisjoint(names))
    # Many measurements of few qubits make a tree that is larger than the density matrix.
    density_bits = 2 * n_wires + len(written)
    is_bushy = n_wires + route.outcome_wires > max(density_bits + 2, _SMALL_TREE)
    is_free = simulator in ("auto", "torch") and diff_method != "adjoint"
    return plan(True) if is_bushy and is_free and n_wires <= _LARGEST_DENSITY else route
