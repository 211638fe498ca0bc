"""A program's plan on the fermion simulator: its sector, its gates' passes and its observables.

Making a FermionPlan takes time in proportion to the gates, and none in proportion to the state, so
a sector can be estimated and refused without allocating. Tables are built at the first run.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from qtorch.devices import ir
from qtorch.devices.chebyshev import USUAL_TERMS
from qtorch.devices.fermion.evolution import ConservingEvolution, EvolutionStep
from qtorch.devices.fermion.launcher import Tiling
from qtorch.devices.fermion.observables import SectorSums, sums_on
from qtorch.devices.fermion.orbitals import OrbitalStep, network_of, one_body_terms
from qtorch.devices.fermion.readouts import PhasedState, SectorImage
from qtorch.devices.fermion.recognition import GateSequence, NotConserving, Step, recognize
from qtorch.devices.fermion.sector import Sector, find_sector
from qtorch.devices.fermion.tables import PassTables, keep_real
from qtorch.devices.fermion.transitions import Transitions, moved_bits
from qtorch.devices.subspace.labels import IMAGINARY_WIRE, label_bits


class GateStep(NamedTuple):
    """A sequence of gates, ready for the kernel."""

    tables: PassTables
    half_angles: Any
    """A CSR array from the parameter vector to the half angles, and then its transpose."""
    transposed: Any


KernelStep = GateStep | OrbitalStep | EvolutionStep | ir.Snapshot


def _transitions_of(step: Step) -> Transitions:
    if isinstance(step, ir.Snapshot):
        return Transitions.of([])
    return network_of(step) if isinstance(step, ir.OrbitalRotation) else step.transitions


def _constant_signs(sequence: GateSequence) -> np.ndarray:
    """Return whether each gate is a phase by a constant multiple of pi."""
    (gates, angles), count = sequence, len(sequence.transitions.flipped)
    owners = np.repeat(np.arange(count), np.diff(angles.indptr))
    is_other = (angles.indices != 0) | (abs(np.sin(angles.data)) > 1e-15) | (abs(angles.data) > 100)
    return (gates.flipped == 0) & (np.bincount(owners, is_other, count) == 0)


def labels_of(sector: Sector, planes: int) -> np.ndarray:
    """Return the label of each number in a state, of shape (slots, 1), as in subspace/labels.py."""
    n_wires = (sector.alpha.wires | sector.beta.wires).bit_length()
    labels = moved_bits(sector.determinants(), range(n_wires - 1, -1, -1)).view(np.uint64)
    parts = labels, labels | np.uint64(label_bits(n_wires)[IMAGINARY_WIRE])
    return np.concatenate(parts[:planes])[:, None]


class FermionPlan:
    """What the simulator knows of a program's gates.

    Attributes:
        offsets: where each input begins in the parameter vector, which starts with the constant 1.
        planes: 1 if the state stays real, and otherwise 2.
        n_gates, n_moving: the number of gates, and of those that move particles.
        moved_wires: the number of wires whose particles some gate moves.
        gate_pairs: how many pairs of real numbers the gates visit in a forward pass.
        density_pairs: the same for the transition densities of the orbital rotations.
    """

    def __init__(self, program: ir.Program) -> None:
        keeps_phase = not program.readout_kinds.isdisjoint((ir.Amplitudes, PhasedState))
        self.determinant, self._steps = recognize(program, keeps_phase)
        self.offsets = [*accumulate(program.input_sizes, initial=1)]
        self.rotations = [each for each in self._steps if isinstance(each, ir.OrbitalRotation)]
        self._signs = [
            _constant_signs(each) if isinstance(each, GateSequence) else None
            for each in self._steps
        ]
        self.evolutions = [each for each in self._steps if isinstance(each, ConservingEvolution)]
        lists = [*map(_transitions_of, self._steps)]
        gates = Transitions(*np.hstack([Transitions.of([]), *lists]))
        self.sector = sector = find_sector(program.n_wires, self.determinant, gates)
        self._are_real = [
            isinstance(step, ir.Snapshot)
            or (signs is not None and bool(keep_real(own, signs).all()))
            for step, own, signs in zip(self._steps, lists, self._signs, strict=True)
        ]
        self.planes, self.start = 1 if all(self._are_real) else 2, sector.index_of(self.determinant)
        self.n_gates, self.n_moving = len(gates.flipped), int(np.count_nonzero(gates.flipped))
        couplings = np.where(gates.flipped == 0, 1, self.planes)
        repeats = [USUAL_TERMS if isinstance(s, ConservingEvolution) else 1 for s in self._steps]
        couplings *= np.repeat(np.array(repeats, int), [len(each.flipped) for each in lists])
        self.gate_pairs = float(sector.count_pairs(gates) @ couplings)
        self.moved_wires = int(np.bitwise_or.reduce(gates.flipped)).bit_count()
        terms = map(one_body_terms, self.rotations)
        self.density_pairs = float(sum(sector.count_pairs(each).sum() for each in terms))
        self._tables: dict[Tiling, list[KernelStep]] = {}

    @cached_property
    def labels(self) -> np.ndarray:
        return labels_of(self.sector, self.planes)

    def _sources(self, matrix: Any) -> set[int]:
        """Return the inputs that a CSR array reads of the parameter vector."""
        return {*(np.searchsorted(self.offsets, np.unique(matrix.indices), "right") - 1).tolist()}

    def find_shared_series(self, shared: Collection[int]) -> int | None:
        """Return the step, if any, in which rows that are equal so far differ only in their times.

        Args:
            shared: the inputs that have one row.
        """
        known = {-1, *shared}
        for index, step in enumerate(self._steps if self.evolutions else ()):
            if isinstance(step, ir.OrbitalRotation):
                if step.source not in known:
                    return None
            elif not (isinstance(step, ir.Snapshot) or self._sources(step.half_angles) <= known):
                if not (isinstance(step, ConservingEvolution) and step.half_time.shape[0]):
                    return None
                return index if self._sources(step.half_weights) <= known else None
        return None

    @property
    def sequences(self) -> list[tuple[GateSequence, np.ndarray]]:
        """The sequences of gates, each with its `_constant_signs`."""
        pairs = zip(self._steps, self._signs, strict=True)
        return [(step, signs) for step, signs in pairs if signs is not None]  # type: ignore[misc]

    def steps(self, tiling: Tiling) -> list[KernelStep]:
        if (steps := self._tables.get(tiling)) is None:
            steps, planes = [], 1
            for each, signs, is_real in zip(self._steps, self._signs, self._are_real, strict=True):
                if isinstance(each, ir.OrbitalRotation):
                    steps.append(OrbitalStep(each, self.sector, tiling))
                elif isinstance(each, ConservingEvolution):
                    steps.append(EvolutionStep(each, self.sector))
                elif isinstance(each, ir.Snapshot):
                    steps.append(each)
                else:
                    assert signs is not None
                    tables = PassTables.of_gates(each[0], signs, self.sector, tiling.tile, planes)
                    steps.append(GateStep(tables, each.half_angles, each.half_angles.T.tocsr()))
                planes = planes if is_real else 2
            self._tables[tiling] = steps
        return steps


def find_plan(program: ir.Program) -> FermionPlan | str:
    """Return the program's plan, or why it has none."""

    def make() -> FermionPlan | str:
        try:
            return FermionPlan(program)
        except NotConserving as error:
            return str(error)

    return program.derive(FermionPlan, make)


def plan_of(program: ir.Program) -> FermionPlan:
    """Return the program's plan, or raise ValueError."""
    if isinstance(plan := find_plan(program), str):
        rule = ". It needs x gates first, and then gates that conserve particles"
        raise ValueError(
            f'simulator="fermion" cannot run this circuit: {plan}{rule * ("particles" in plan)}; '
            'use simulator="auto"'
        )
    return plan


def sums_of(program: ir.Program) -> list[SectorSums | None]:
    """Return each readout's Pauli sums, or None for a readout that has none."""

    def of(readout: ir.Readout) -> SectorSums | None:
        sums = readout.sums if isinstance(readout, SectorImage) else readout
        return sums_on(sums, plan_of(program).sector) if isinstance(sums, ir.Expectations) else None

    return program.derive(SectorSums, lambda: [*map(of, program.readouts)])
