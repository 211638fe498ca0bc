"""Reads a bipartition of a matrix product state (MPS) at its bond, with no reduced density matrix.

Cutting the chain at a bond of dimension D writes the state as psi = sum_b |l_b>|r_b>. The bond's
left and right environments are the Gram matrices

    L[b, k] = <l_b|l_k>,    R[b, k] = <r_b|r_k>,

and both sides' reduced density matrices have the nonzero eigenvalues of L R^T. So a readout that
needs only that spectrum gets L and R^T, as (2, D, D, real or imaginary), and measure/entropy.py
finishes it. Both are polynomials in the site tensors, so they have every derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from qtorch.devices import ir
from qtorch.devices.ir import serial
from qtorch.devices.simulator import Task

_FEWEST_WIRES = 3
"""The reduced density matrix of fewer wires takes less time than two environments."""


@serial.record("BondEnvironments")
@dataclass(frozen=True)
class BondEnvironments:
    """L and R^T at the bond between `wires` and the others. Only MPS simulators read it."""

    wires: tuple[int, ...]
    dimension: int

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, self.dimension, self.dimension, 2

    @property
    def size(self) -> int:
        return 4 * self.dimension**2

    def check(self, program: ir.Program) -> None:
        serial.check_wires(self.wires, program.n_wires)
        serial.require(type(self.dimension) is int and self.dimension > 0, "the", self)


def bipartitions(program: ir.Program) -> dict[int, tuple[int, ...]]:
    """Return the wires of each readout that a bond could serve, by the readout's index."""
    if program.shifts is not None:  # environments are no expectations, so they have no shift rule
        return {}
    return {
        index: each.wires
        for index, each in enumerate(program.readouts)
        if isinstance(each, BondEnvironments)
        or (
            isinstance(each, ir.ReducedDensityMatrix)
            and each.only_spectrum
            and len(each.wires) >= _FEWEST_WIRES
        )
    }


def find_cut(wires: Sequence[int], sites: Sequence[int]) -> int | None:
    """Return how many sites lie left of the bond between `wires` and the others, or None."""
    own = [sites[wire] for wire in wires]
    if 0 < len(own) < len(sites):
        if max(own) == len(own) - 1:
            return len(own)
        if min(own) == len(sites) - len(own):
            return min(own)
    return None


def find_cuts(program: ir.Program, sites: Sequence[int]) -> dict[int, int]:
    """Return the cut of each readout that a bond serves, by the readout's index."""
    found = ((index, find_cut(wires, sites)) for index, wires in bipartitions(program).items())
    return {index: cut for index, cut in found if cut is not None}


def read_at_bonds(program: ir.Program, sites: Sequence[int], *bonds: Sequence[int]) -> ir.Program:
    """Return the program with BondEnvironments where they serve.

    `bonds` has the sites' left bonds at each of the program's `moments`.
    """
    readouts: list[Any] = list(program.readouts)
    at = {i: own for own, indices in zip(bonds, program.moments, strict=True) for i in indices}
    for index, cut in find_cuts(program, sites).items():
        if isinstance(readouts[index], ir.ReducedDensityMatrix):
            readouts[index] = BondEnvironments(readouts[index].wires, at[index][cut])
    is_same = all(new is old for new, old in zip(readouts, program.readouts, strict=True))
    return program if is_same else replace(program, readouts=tuple(readouts))


def with_bond_shapes(task: Task, program: ir.Program) -> Task:
    """Return the task for its program's `read_at_bonds`."""
    if program is task.program:
        return task
    # A bond's environments take the place of a matrix of the shape (2**k, 2**k, 2).
    shapes = [
        shape[:-3] + each.shape if isinstance(each, BondEnvironments) else shape
        for each, shape in zip(program.readouts, task.shapes, strict=True)
    ]
    return task._replace(program=program, shapes=tuple(shapes))
