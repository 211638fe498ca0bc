"""Runs a small sector on the kernels of `sparse`, from tables of all its pairs of determinants.

On a few thousand determinants, tiles cannot fill the SIMD lanes, and the lists of moves are short.
Listing each gate's pairs, and storing an observable as a CSR matrix, is then up to three times
faster. The tables are small by definition, and they follow from the transitions without a search.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qtorch.devices import ir
from qtorch.devices.caches import cached
from qtorch.devices.fermion.launcher import Tiling
from qtorch.devices.fermion.plan import FermionPlan, labels_of, plan_of, sums_of
from qtorch.devices.fermion.sector import Sector
from qtorch.devices.fermion.tables import gate_couplings
from qtorch.devices.fermion.transitions import count_bits
from qtorch.devices.simulator import Task
from qtorch.devices.sparse.adjoint import SparsePlan
from qtorch.devices.sparse.simulator import CALL_SECONDS
from qtorch.devices.sparse.simulator import SIMULATOR as SPARSE
from qtorch.devices.sparse.sums import PauliSumMatrices
from qtorch.devices.sparse.support import GivensRotations, Support

__all__ = ["CALL_SECONDS", "SPARSE", "is_tabulated", "tabulated"]

MOST_PAIRS, _MOST_SUMS = 1 << 22, 64
"""Larger programs are not tabulated."""


def is_tabulated(task: Task) -> bool:
    """Return whether a task of the kernel runs faster from tables."""

    def is_small() -> bool:
        if (
            program.readout_kinds != {ir.Expectations}
            or plan.rotations
            or plan.evolutions
            or ir.Snapshot in program.kinds
        ):
            return False
        pairs = sum(each.count_pairs(plan.planes) for each in sums_of(program) if each)
        return plan.gate_pairs + pairs <= MOST_PAIRS and sum(program.output_sizes) <= _MOST_SUMS

    program, plan = task.program, plan_of(task.program)
    is_scalar = Tiling.of(plan.sector.size, task.rows, task.dtype.itemsize).lanes == 1
    return is_scalar and program.derive(is_tabulated, is_small)


def _rotations(plan: FermionPlan, slots: np.ndarray) -> GivensRotations:
    """List the pairs that each gate can have reached. `slots` is (planes, determinants)."""
    determinants, angles, pairs = plan.sector.determinants(), [], []
    order, is_reached = np.argsort(determinants), np.zeros(slots.size, bool)
    ordered, is_reached[slots[0, plan.start]] = determinants[order], True
    for (gates, half_angles), are_signs in plan.sequences:
        inputs = np.searchsorted(plan.offsets, half_angles.indices, "right") - 1
        entries = half_angles.indices - np.array(plan.offsets)[inputs]
        terms = [
            *zip(inputs.tolist(), entries.tolist(), (2 * half_angles.data).tolist(), strict=True)
        ]
        rows = zip(
            np.transpose(gates).tolist(), gate_couplings(gates, are_signs).tolist(), strict=True
        )
        for index, ((flipped, tested, pattern, signing, _), couplings) in enumerate(rows):
            (sources,) = np.nonzero(determinants & tested == pattern)
            targets = order[ordered.searchsorted(determinants[sources] ^ flipped)]
            is_odd, found = count_bits(determinants[sources] & signing) & 1, []
            for source, target, sign in couplings:
                if sign and max(source, target) < plan.planes:
                    pair = np.stack([slots[int(target), targets], slots[int(source), sources]], 1)
                    found.append(np.where(is_odd[:, None] != (sign < 0), pair[:, ::-1], pair))
            own = np.concatenate(found)
            pairs.append(own := own[is_reached[own[:, 0]] | is_reached[own[:, 1]]])
            is_reached[own] = True
            parts = terms[half_angles.indptr[index] : half_angles.indptr[index + 1]]
            offset = sum(weight for source, _, weight in parts if source < 0)
            angles.append(ir.Angle(offset, tuple([part for part in parts if part[0] >= 0])))
    listed = np.concatenate([np.zeros((0, 2), np.uint32), *pairs])
    return GivensRotations(angles, np.cumsum([0, *map(len, pairs)]), listed)


@cached(128 << 20, 16)
def _matrices(readout: ir.Expectations, sector: Sector, planes: int) -> PauliSumMatrices:
    n_wires = (sector.alpha.wires | sector.beta.wires).bit_length()
    return PauliSumMatrices(readout.sums, np.sort(labels_of(sector, planes), 0), n_wires)


def tabulated(task: Task) -> Task:
    """Return the task for the kernel of SPARSE, whose program has its plan already."""

    def make() -> ir.Program:
        plan, empty = plan_of(task.program), replace(task.program, operations=())
        labels = labels_of(plan.sector, plan.planes)
        slots = np.argsort(np.argsort(labels[:, 0])).astype(np.uint32).reshape(plan.planes, -1)
        steps: list = [_rotations(plan, slots)] if plan.n_gates else []  # type: ignore[type-arg]
        support = Support(np.sort(labels, 0), slots[0, [plan.start]], steps)
        sums = [_matrices(each, plan.sector, plan.planes) for each in empty.readouts]  # type: ignore[arg-type]
        empty.derive(SparsePlan, lambda: SparsePlan(empty, support, sums))
        return empty

    return task.with_program(task.program.derive(tabulated, make))
