"""Rewrites a program as gates that conserve particles, however its gates were written.

No list of conserving gates is consulted. Conservation is read off generators and matrices:

1. Gates that only flip a wire or change its phase, before any other gate on it, prepare the initial
   determinant.
2. Clifford gates enter a frame (frame.py), and every other rotation is pulled back through it. That
   undoes the basis changes and CNOT ladders of a decomposition, and turns a network of fermionic
   swaps into Jordan-Wigner strings.
3. A constant matrix is factorised into rotations of two basis states, and phases.
4. Commuting rotations whose strings flip the same wires form a group. The sum of a group's
   generators is written as transitions (transitions.py), all of which must conserve particles.
5. Before an orbital rotation, an evolution or a snapshot, and at the end, the frame must conserve
   particles too. Its phases become gates, and its permutation relabels the wires of all that came
   before.

A half angle is a row of a sparse matrix, which multiplies the parameter vector: the constant 1, and
then all the program's inputs.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import scipy

from qtorch.devices import ir
from qtorch.devices.algebra.bitstrings import set_bits
from qtorch.devices.algebra.paulis import mask_of, string_from_masks
from qtorch.devices.fermion.evolution import ConservingEvolution
from qtorch.devices.fermion.frame import ConservingFrame
from qtorch.devices.fermion.transitions import (
    MOST_WIRES,
    WIDEST_EXPANDED,
    Transitions,
    from_pauli_strings,
)
from qtorch.devices.ir.lowering import lower_operations
from qtorch.devices.ir.modifiers import evolution_without_controls, scaled, without_controls
from qtorch.devices.ir.relabel import relabel_operation

_FARTHEST = 256
"""How many groups a rotation may be commuted past, to join its own."""

_MOST_CONTROLS = 10
"""A gate with c controls is 2**c Pauli strings."""

_ROUNDING, _UNITARY = 1e-14, 1e-12
"""The largest number that counts as 0, and the largest entry of U^H U - I in a constant matrix."""


class NotConserving(Exception):
    """The program cannot run on fixed numbers of particles. The message names the cause."""


class GateSequence(NamedTuple):
    """The gates exp(-i h H) of some transitions, in order."""

    transitions: Transitions
    half_angles: Any
    """A SciPy CSR array (transitions, parameters), which gives each h."""


Step = GateSequence | ConservingEvolution | ir.OrbitalRotation | ir.Snapshot


class ConservingCircuit(NamedTuple):
    """A program's initial determinant and gates, on the wires as the readouts number them."""

    determinant: int
    steps: list[Step]


def describe(operation: ir.Operation) -> str:
    """Return a gate as its Circuit method's name and its wires, for an error message."""
    wires, name = operation.targets or operation.wires, getattr(operation, "name", "unitary")
    if isinstance(operation, ir.XGate):
        wires, name = operation.wires[::-1], "x" if operation.control is None else "cx"
    elif isinstance(operation, ir.FusedOneQubitGate):
        name = f"r{operation.rotations[0].axis.lower()}"
    elif isinstance(operation, ir.PauliRotation):
        is_named = operation.letters in ("XX", "YY", "ZZ")
        name = f"pauli_rot {operation.letters!r}"
        name = f"r{operation.letters.lower()} ({name})" if is_named else name
    elif isinstance(operation, ir.Excitation):
        name = "an excitation"
    elif isinstance(operation, ir.Evolution):
        name = "evolve or special_unitary"
    name = f"controlled {name}" if getattr(operation, "controls", ()) else name
    return f"{name} on wire {wires[0]}" if len(wires) == 1 else f"{name} on wires {list(wires)}"


def _changes_particles(operation: ir.Operation, alternative: str = "") -> NotConserving:
    return NotConserving(f"{describe(operation)} changes the number of particles{alternative}")


def _two_level_gates(matrix: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Factorise a unitary, by the QR decomposition of its inverse with Givens rotations.

    Yields:
        (i, j, h) in the order of acting: exp(h (|j><i| - |i><j|)), or exp(-i h |i><i|) if i = j.
    """
    rest = matrix.conj().T.astype(complex)
    for column in range(len(rest)):
        for row in (
            column + 1 + np.flatnonzero(abs(rest[column + 1 :, column]) > _ROUNDING)
        ).tolist():
            pivot, entry = rest[column, column], rest[row, column]
            phase = math.remainder(cmath.phase(entry * pivot.conjugate()), math.pi)
            rest[row] *= cmath.exp(-1j * phase)
            unit = pivot if pivot else rest[row, column]
            half = -math.atan2((rest[row, column] / unit).real, (pivot / unit).real)
            cos, sin = math.cos(half), math.sin(half)
            rest[[column, row]] = np.array([[cos, -sin], [sin, cos]]) @ rest[[column, row]]
            yield from ((row, row, phase), (column, row, half))
    yield from ((index, index, cmath.phase(value)) for index, value in enumerate(rest.diagonal()))


def _on_basis_state(gates: Sequence[ir.Operation], bit: int) -> tuple[int, list[ir.Angle]] | None:
    """Follow one wire's |bit> through its gates, or return None if they may leave the basis.

    Returns:
        The last bit, and the angles t of the factors exp(-i t / 2) that the state gains.
    """
    angles = []
    for gate in lower_operations(gates, ir.STRUCTURED - {ir.OrbitalRotation}):
        bit ^= isinstance(gate, ir.XGate)
        if not (isinstance(gate, ir.XGate) or ir.gadgets_of(gate)):
            return None
        for word, angle, controls in ir.gadgets_of(gate):
            letter = word[0][1] if word else "I"
            if controls or (
                letter in "XY" and (angle.terms or abs(angle.offset) not in (0, math.pi))
            ):
                return None
            if letter in "XY" and angle.offset:  # it is -i X or X Z, times angle / pi
                turn = angle.offset if letter == "X" else math.pi * (1 + 2 * bit) - angle.offset
                bit, angle = bit ^ 1, ir.Angle(turn)
            angles.append(scaled(angle, -1) if letter == "Z" and bit else angle)
    return bit, angles


class _Group(NamedTuple):
    """Commuting rotations that flip the same wires, or one transition."""

    flipped: int
    signings: list[int] | None
    """Each string's mask z, or None for a transition."""
    wires: list[int]
    """A list of one mask, which has all the wires that the group involves."""
    blamed: ir.Operation


class _Recognizer:
    """Takes a program's operations in order, and collects the `determinant` and the `steps`."""

    def __init__(self, program: ir.Program, keeps_phase: bool) -> None:
        self._n_wires, self._keeps_phase = program.n_wires, keeps_phase
        self._offsets = [*accumulate(program.input_sizes, initial=1)]
        self.determinant = self._touched = 0
        self.steps: list[Step] = []
        self._culprits: dict[int, ir.Operation] = {}
        """For a wire whose Z has no origin in the frame, the first gate since which that is so."""
        self._waiting: dict[int, list[ir.Operation]] = {}
        """An untouched wire's phase gates, which only give a global phase if it is flipped next."""
        self._restart()

    def _restart(self) -> None:
        self._frame = ConservingFrame(self._n_wires, self._keeps_phase)
        self._groups, self._latest = list[_Group](), dict[tuple[int, int], int]()
        self._strings, self._string_angles = list[tuple[int, int, int]](), list[ir.Angle]()
        """Each rotation's masks x and z and its group, and its angle."""
        self._transitions, self._transition_angles = list[tuple[int, ...]](), list[ir.Angle]()
        """Each transition's five fields and its group, and twice its half angle."""

    def _blamed(self) -> ir.Operation:
        """Return the gate to name if the present one turns out not to conserve particles."""
        if not self._culprits:
            return self._operation
        found = (self._culprits[wire] for wire in self._operation.wires if wire in self._culprits)
        return next(found, self._operation)

    def _after_clifford(self, wires: tuple[int, ...]) -> None:
        self._frame.note_changes(wires)
        blamed = self._blamed()
        for wire in wires:
            if self._frame.origin(wire) is None:
                self._culprits.setdefault(wire, blamed)
            else:
                self._culprits.pop(wire, None)

    def _commutes(self, x: int, z: int, group: _Group) -> bool:
        if not (x & group.wires[0] or group.flipped & (x | z)):
            return True
        if group.signings is None:
            return False
        return not any((x & own ^ z & group.flipped).bit_count() & 1 for own in group.signings)

    def _add_string(self, word: ir.PauliString, angle: ir.Angle) -> None:
        """Add exp(-i angle P / 2), to the frame if it is a Clifford gate, or else to a group."""
        if not (word or self._keeps_phase):
            return
        if not angle.terms and abs(angle.offset) < 100 and word:
            quarters = round(angle.offset * 2 / math.pi)
            if abs(angle.offset - quarters * math.pi / 2) <= _ROUNDING:
                self._frame.rotate(word, quarters)
                self._after_clifford(tuple([wire for wire, _ in word]))
                return
        x, z, sign = self._frame.pulled_back(word)
        if x.bit_count() & 1 or x.bit_count() > WIDEST_EXPANDED:
            raise _changes_particles(self._blamed())
        key, count = (x, (x & z).bit_count() & 1), len(self._groups)
        number = self._latest.get(key, -_FARTHEST - 1)
        if count - number > _FARTHEST or not all(
            self._commutes(x, z, self._groups[later]) for later in range(count - 1, number, -1)
        ):
            number = self._latest[key] = count
            self._groups.append(_Group(x, [], [0], self._blamed()))
        _, signings, wires, _ = self._groups[number]
        assert signings is not None
        signings.append(z)
        wires[0] |= x | z
        self._strings.append((x, z, number))
        self._string_angles.append(angle if sign > 0 else scaled(angle, -1))

    def _add_gadget(self, word: ir.PauliString, angle: ir.Angle, controls: ir.Controls) -> None:
        if not controls:
            return self._add_string(word, angle)
        if len(controls) > _MOST_CONTROLS:
            if word:
                raise NotConserving(f"{describe(self._operation)} has too many controls")
            return self._add_transition(0, controls, 0, angle)
        for each in without_controls(ir.PauliGadget(word, angle, controls)):
            self._add_string(each.word, each.angle)

    def _append_transition(self, *fields: int, angle: ir.Angle) -> None:
        flipped, tested, _, signing, _ = fields
        self._transitions.append((*fields, len(self._groups)))
        self._transition_angles.append(angle)
        self._groups.append(_Group(flipped, None, [tested | signing], self._operation))

    def _add_transition(
        self, flipped: int, tests: ir.Controls, signing: int, angle: ir.Angle
    ) -> None:
        """Add exp(angle (T - T^H) / 2), or exp(-i angle T / 2) if nothing is flipped."""
        tested = pattern = 0
        for wire, bit in tests:
            tested, pattern = tested | 1 << wire, pattern | bit << wire
        is_balanced = 2 * (pattern & flipped).bit_count() == flipped.bit_count()
        if is_balanced and not (tested | signing) & self._frame.changed:
            fields = flipped, tested, pattern, signing, int(flipped != 0)
            return self._append_transition(*fields, angle=angle)
        if len(tests) > _MOST_CONTROLS:
            raise _changes_particles(self._blamed())
        if is_balanced and flipped and not self._culprits:  # its strings must stay together
            self._latest.clear()
        # T is X**flipped Z**signing times a projector, a signed mean of Zs on subsets of its wires.
        subsets = [0]
        for wire in set_bits(tested):
            subsets += [subset | 1 << wire for subset in subsets]
        for subset in subsets:
            ys, factor = (flipped & subset).bit_count(), (-1) ** (subset & pattern).bit_count()
            if ys & 1 or not flipped:
                factor *= 2 - 2 * (ys & 2) if flipped else 1
                word = string_from_masks(flipped, subset | signing)
                self._add_string(word, scaled(angle, factor / len(subsets)))

    def _add_matrix(self, gate: ir.ConstantMatrix) -> None:
        targets, matrix, controls = gate
        if abs(matrix.conj().T @ matrix - np.eye(len(matrix))).max() > _UNITARY:
            raise NotConserving(f"{describe(gate)} is not unitary to {_UNITARY:g}")
        for source, target, half in _two_level_gates(matrix):
            if abs(half) > _ROUNDING:
                bits = [(wire, source >> place & 1) for place, wire in enumerate(targets[::-1])]
                flipped = mask_of([targets[-1 - place] for place in set_bits(source ^ target)])
                self._add_transition(flipped, (*bits, *controls), 0, ir.Angle(2 * half))

    def _add_clifford(self, gate: ir.Clifford | ir.XGate) -> None:
        if isinstance(gate, ir.XGate) and self._keeps_phase:
            # X = i exp(-i pi X / 2), and a control makes that phase a relative one.
            controls = () if gate.control is None else ((gate.control, 1),)
            self._add_gadget(((gate.target, "X"),), ir.Angle(math.pi), controls)
            return self._add_gadget((), ir.Angle(-math.pi), controls)
        if isinstance(gate, ir.XGate):
            gate = ir.Clifford(gate.wires[::-1], "x" if gate.control is None else "cx")
        self._frame.apply(gate)
        self._after_clifford(gate.targets)

    def _add_evolution(self, gate: ir.Evolution) -> None:
        self.end_sequence()
        step = ConservingEvolution.of(evolution_without_controls(gate), self._half_angles)
        if not step.transitions.conserve().all():
            advice = ", and terms that make up for each other must share one coefficient"
            raise _changes_particles(gate, advice)
        self.steps.append(step)

    def _add(self, gate: ir.Operation) -> None:
        if isinstance(gate, ir.Excitation):
            half = len(gate.targets) // 2
            tests = (*zip(gate.targets, (0,) * half + (1,) * half, strict=True), *gate.controls)
            self._add_transition(mask_of(gate.targets), tests, mask_of(gate.signing), gate.angle)
        elif isinstance(gate, ir.PauliRotation):
            word = [pair for pair in zip(gate.targets, gate.letters, strict=True) if pair[1] != "I"]
            self._add_gadget(tuple(word), gate.angle, gate.controls)
        elif isinstance(gate, ir.XGate) or (
            isinstance(gate, ir.Clifford) and not (gate.controls or self._keeps_phase)
        ):
            self._add_clifford(gate)
        elif isinstance(gate, ir.Clifford | ir.NamedGate):
            for part in lower_operations([gate], ir.STRUCTURED):
                self._add(part)
        elif isinstance(gate, ir.ConstantMatrix):
            self._add_matrix(gate)
        elif isinstance(gate, ir.OrbitalRotation | ir.Snapshot):
            self.end_sequence()
            self.steps.append(gate)
        elif isinstance(gate, ir.Evolution):
            self._add_evolution(gate)
        elif isinstance(gate, ir.InputMatrix):
            cause = "is given at run time, so it may change the number of particles"
            raise NotConserving(f"{describe(gate)} {cause}")
        else:
            for gadget in ir.gadgets_of(gate):
                self._add_gadget(*gadget)

    def _prepares(self, gate: ir.Operation) -> bool:
        """Take in a gate that leaves an untouched wire in a basis state, and say if this is one."""
        if len(gate.wires) != 1 or self._touched >> (wire := gate.wires[0]) & 1:
            return False
        bit, waiting = self.determinant >> wire & 1, self._waiting.setdefault(wire, [])
        if (found := _on_basis_state([gate], bit)) is None:
            return False
        waiting.append(gate)
        if found[0] != bit and (found := _on_basis_state(self._waiting.pop(wire), bit)):
            self.determinant ^= 1 << wire
            for angle in found[1]:
                self._add_string((), angle)
        return True

    def _touch(self, wires: Iterable[int]) -> None:
        for wire in wires:
            self._touched |= 1 << wire
            for gate in self._waiting.pop(wire, ()):
                self._operation = gate
                self._add(gate)

    def add_all(self, operations: Sequence[ir.Operation]) -> None:
        for operation in operations:
            if self._touched + 1 != 1 << self._n_wires:
                self._operation = operation
                if self._prepares(operation):
                    continue
                self._touch(operation.wires)
            self._operation = operation
            self._add(operation)
        self._touch([*self._waiting])
        self.end_sequence()

    def _half_angles(self, angles: Sequence[ir.Angle]) -> Any:
        """Return the CSR array (angles, parameters) that gives half of each angle."""
        indptr, indices, weights, offsets = [0], [], [], self._offsets
        for offset, terms in angles:
            if offset:
                indices.append(0)
                weights.append(offset)
            for source, entry, weight in terms:
                indices.append(offsets[source] + entry)
                weights.append(weight)
            indptr.append(len(indices))
        arrays = np.array(weights, float) / 2, np.array(indices, np.int64), indptr
        return scipy.sparse.csr_array(arrays, (len(angles), offsets[-1]))

    def _sequence(self) -> GateSequence:
        """Return the gates since the last restart."""
        *fields, groups = np.array(self._transitions, np.int64).reshape(-1, 6).T
        transitions, half_angles = Transitions(*fields), self._half_angles(self._transition_angles)
        if self._strings:
            xs, zs, numbers = np.array(self._strings, np.int64).T
            weights = self._half_angles(self._string_angles)
            added, numbers, weights = from_pauli_strings(xs, zs, numbers, weights)
            if len(wrong := numbers[~added.conserve()]):
                advice = ", and rotations that make up for each other must share one angle"
                raise _changes_particles(self._groups[wrong[0]].blamed, advice)
            order = np.argsort(np.concatenate([groups, numbers]), stable=True)
            transitions = Transitions(*np.hstack([transitions, added])).take(order)
            half_angles = scipy.sparse.vstack([half_angles, weights], "csr")[order]
        if self._keeps_phase or (is_seen := transitions.tested | transitions.signing != 0).all():
            return GateSequence(transitions, half_angles)
        return GateSequence(transitions.take(is_seen), half_angles[is_seen])

    def end_sequence(self) -> None:
        """Write the frame out, and close the gates so far as one step."""
        if self._culprits:
            self._sequence()  # an earlier gate may be to blame
            raise _changes_particles(next(iter(self._culprits.values())))
        for tested, half in self._frame.phases():
            if half:
                self._append_transition(0, tested, tested, 0, 0, angle=ir.Angle(2 * half))
        if self._groups and len((sequence := self._sequence()).transitions.flipped):
            self.steps.append(sequence)
        moved: Any = {self._frame.origin(wire): wire for wire in set_bits(self._frame.changed)}
        if any(old != new for old, new in moved.items()):
            wires = [moved.get(wire, wire) for wire in range(self._n_wires)]
            self.determinant = mask_of([wires[wire] for wire in set_bits(self.determinant)])
            self.steps = [_relabelled(step, wires) for step in self.steps]
        self._restart()


def _relabelled(step: Any, wires: Sequence[int]) -> Any:
    if isinstance(step, GateSequence):
        return step._replace(transitions=step.transitions.relabelled(wires))
    if isinstance(step, ConservingEvolution):
        return step.relabelled(wires)
    if isinstance(step, ir.Snapshot):
        raise NotConserving("it swaps wires after a snapshot")
    return relabel_operation(step, dict(enumerate(wires)))


def recognize(program: ir.Program, keeps_phase: bool) -> ConservingCircuit:
    """Return a program's determinant and conserving gates, or raise NotConserving.

    Unless `keeps_phase` is set, the gates may differ from the program's by a global phase.
    """
    if program.outcome_wires or program.is_dynamic:
        raise NotConserving("it has mid-circuit measurements or resets")
    if program.start is not None or program.preparations:
        raise NotConserving("the amplitudes of prepare may have any number of particles")
    if program.n_wires > MOST_WIRES:
        raise NotConserving(f"it has over {MOST_WIRES} wires")
    recognizer = _Recognizer(program, keeps_phase)
    recognizer.add_all(program.operations)
    return ConservingCircuit(recognizer.determinant, recognizer.steps)
