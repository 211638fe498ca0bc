"""The compiler's front end: translates a CircuitSpec into a Program, one operation per gate.

A CircuitSpec is a circuit as data without tensors. It refers by keys to Parameters, to captured
tensors (those that were passed to gates directly) and to Formulas (angles that are not affine).

A Program is what a simulator runs: inputs, operations and readouts (its outputs). Its inputs are
numbered flat real arrays of shape (rows, size), where a row is one sample of the flattened batch
and holds `size` numbers. Each of its angles is affine in them:

    angle = offset + sum of weight * inputs[index][row, entry].

Translation assigns each key to an input, and returns an InputSource (a source, for short) for each
input, from which `qnode/inputs.py` builds it at every call. Gates stay whole, as the circuit wrote
them, until `compile.py` lowers them to simpler ones.

Parameter shift must move one gate's angle at a time. So for that method every varying angle is
exposed: it gets an input entry of its own, and torch evaluates the affine map.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, chain, pairwise, starmap
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from qtorch.circuit.channels import CHANNELS
from qtorch.circuit.conditions import as_controls
from qtorch.circuit.limits import ValidRange, limits_of
from qtorch.circuit.spec import UNITARIES, Affine, CircuitSpec, Instruction, Key, keys_in
from qtorch.compiler import relaxation
from qtorch.compiler.evolutions import split, split_lindblad, with_scaling
from qtorch.compiler.merge_rotations import merge_rotations
from qtorch.compiler.orbital_gates import orbital_gates
from qtorch.devices import ir
from qtorch.devices.algebra.clifford import CLIFFORDS
from qtorch.devices.algebra.orbitals import block_modes
from qtorch.devices.algebra.paulis import Matrix, Term, all_pauli_matrices, all_pauli_strings
from qtorch.devices.angles import PERIOD
from qtorch.devices.ir import Angle, AxisRotation, FusedOneQubitGate, XGate
from qtorch.devices.ir.gates import GATES
from qtorch.devices.ir.lowering import join_conditionals
from qtorch.devices.ir.modifiers import scaled
from qtorch.devices.ir.relabel import relabel_operation

_AXES = {"rx": "X", "ry": "Y", "rz": "Z"}
_PAULI_STRINGS = {"rxx": "XX", "ryy": "YY", "rzz": "ZZ"}
PLAIN_GATES = frozenset({*GATES, "pauli_rot", "fermionic_excitation"})
"""The gates that have nothing but angles and wires, and become one operation each."""

_record: Any = tuple.__new__
"""Makes a NamedTuple from all its fields, in half the time that its constructor takes."""

SEED_SIZE = 3
"""How many numbers make up the seed, which is the last input under parameter shift or sampling."""

_MOST_FORMULA_SOURCES = 4
"""Each source of formulas costs torch operations of its own, so more than these are joined."""


class InputSource(NamedTuple):
    """How to make one input, of `size` real numbers per row, from a call's tensors.

    The kinds, with what one row holds. A last axis of 2 is a real and an imaginary part, an axis
    `keys` has an entry for each key, and d = 2**wires is the dimension of a matrix.

    - "parameter": one Parameter, in its own shape.
    - "angles": a stack of captured tensors of one size, (keys, *one tensor's shape).
    - "formulas": the values of angles that are not affine, (keys,).
    - "start": the amplitudes of one `prepare`, (2**wires, 2).
    - "matrix": a stack of unitaries, of jump matrices or of one channel's Kraus operators, or else
      one density matrix: (matrices, d, d, 2). For orbital rotations, d is the number of modes, and
      those are in Jordan-Wigner order.
    - "blocks": the gates into which the orbital rotations of the source before are lowered.
    - "observable": the captured matrix of one Hermitian, (d, d, 2).
    - "coefficients": the observables' coefficients that depend on tensors, (coefficients,).
    """

    kind: Literal[
        "parameter", "angles", "formulas", "start", "matrix", "blocks", "observable", "coefficients"
    ]
    keys: tuple[Key, ...]
    """The Parameters' names, captured tensors' indices or Formulas. "coefficients" has none."""
    size: int
    readers: tuple[Instruction, ...] = ()
    """For "start", "matrix" and "blocks": for each key, an instruction that says how it is read."""

    @property
    def is_stack(self) -> bool:
        return self.kind in ("matrix", "blocks")


class TranslatedCircuit(NamedTuple):
    """A Program, and how to make its inputs.

    Without `gate_angles`, the program's inputs are the sources. With them, its inputs are the
    "matrix" sources, the gate angles and the "start" sources, in that order. A seed may follow.
    """

    program: ir.Program
    sources: tuple[InputSource, ...]
    gate_angles: tuple[tuple[Angle, ...], ...] | None
    """For parameter shift: each input of exposed angles, in terms of the sources."""
    limits: tuple[tuple[Angle, ValidRange], ...]
    """The values that depend on the sources and must stay in a range, such as noise strengths."""
    moments: tuple[range, ...]
    """For each readout that was asked for, its copies among the program's: one per snapshot."""


def angle_sources(
    parameters: Iterable[tuple[str, tuple[int, ...]]],
    used: Collection[Key],
    batched: Container[int] = (),
    shapes: Mapping[int, tuple[int, ...]] = {},
) -> list[InputSource]:
    """Return a source per Parameter, and sources for the captured tensors and Formulas in `used`.

    Args:
        parameters: Each Parameter's name and shape.
        batched: The captured tensors that have a batch.
        shapes: Each captured tensor's shape without its batch, which is () by default.
    """
    sources = [InputSource("parameter", (name,), math.prod(shape)) for name, shape in parameters]
    # Batched and unbatched tensors are stacked separately, because a gate's matrix is built only
    # once for the whole batch if no batched angle enters it.
    stacks: dict[tuple[bool, int], list[Key]] = defaultdict(list)
    for key in used:
        if isinstance(key, int):
            stacks[key in batched, math.prod(shapes.get(key, ()))].append(key)
    for (_, size), keys in sorted(stacks.items()):
        sources.append(InputSource("angles", tuple(keys), size * len(keys)))
    # Likewise, formulas of the weights stay apart from those of the data, which have a batch.
    formulas: list[Key] = [key for key in used if isinstance(key, tuple)]
    groups: dict[frozenset[Any], list[Key]] = defaultdict(list)
    for formula in formulas:
        read = operands_of(formula)
        groups[frozenset(k if isinstance(k, str) else k in batched for k in read)].append(formula)
    for keys in groups.values() if len(groups) <= _MOST_FORMULA_SOURCES else [formulas]:
        sources.append(InputSource("formulas", tuple(keys), len(keys)))
    return sources


def operands_of(formula: Any) -> set[Key]:
    """Return the Parameters and captured tensors that a Formula reads, at any depth."""
    return {key for key in keys_in(formula[1:]) if not isinstance(key, tuple)}


def mode_order(instruction: Instruction) -> tuple[int, ...]:
    """Return the rows of an orbital rotation's matrix in Jordan-Wigner order, or else ()."""
    return tuple(sorted(range(len(instruction.modes)), key=instruction.modes.__getitem__))


def _reading(instruction: Instruction) -> tuple[Any, ...]:
    array = instruction.name, instruction.tensor, instruction.entries
    return *array, instruction.inverse, mode_order(instruction)


def _read(
    kind: Literal["start", "matrix"], size: int, readers: Iterable[Instruction]
) -> InputSource:
    listed = tuple(readers)
    return InputSource(
        kind, tuple([i.tensor for i in listed if i.tensor is not None]), size, listed
    )


def _matrix_sources(spec: CircuitSpec, others: Iterable[Instruction]) -> Iterator[InputSource]:
    """Yield the stacks of matrices.

    Unitaries share a stack if they agree in width and inversion, and come from one Parameter or
    from captured tensors that are all batched or all unbatched. So do jump matrices. Each Kraus
    channel and each density matrix has its own.
    """
    stacks: dict[Any, dict[Any, Instruction]] = defaultdict(dict)
    shapes: dict[Any, tuple[int, ...]] = dict(spec.tensor_shapes)
    for each in others:
        if (key := each.tensor) is not None and each.name == "kraus":
            yield _read("matrix", 2 * math.prod(shapes[key]), [each])
        elif each.name == "prepare_mixed":
            yield _read("matrix", 2 * each.dimension**2, [each])
        elif key is not None and each.name in (*UNITARIES, "jump"):
            origin = key if isinstance(key, str) else key in spec.batched
            stack = stacks[each.dimension, mode_order(each), each.inverse, origin, each.name]
            stack.setdefault(_reading(each), each)
    for (size, order, *_), stack in stacks.items():
        yield (source := _read("matrix", 2 * size**2 * len(stack), stack.values()))
        if order:
            entries = len(block_modes(size)) * 4 ** min(size, 2)
            yield source._replace(kind="blocks", size=2 * entries * len(stack))


def _find_sources(spec: CircuitSpec, others: Sequence[Instruction]) -> list[InputSource]:
    """Return the circuit's sources. `others` are its instructions that are not in PLAIN_GATES."""
    angles = chain.from_iterable(map(attrgetter("angles"), spec.instructions))
    used, arrays = dict.fromkeys(keys_in(angles)), {each.tensor for each in others}
    parameters = [pair for pair in spec.parameters if pair[0] in used or pair[0] not in arrays]
    sources = angle_sources(parameters, used, spec.batched, dict(spec.tensor_shapes))
    sources += [_read("start", 2 << len(i.wires), [i]) for i in others if i.name == "prepare"]
    return [*sources, *_matrix_sources(spec, others)]


def _with_inputs(
    readout: ir.Readout, sources: list[InputSource], n_coefficients: int
) -> ir.Readout:
    """Point a Moments readout at new `sources` for its coefficients and its captured matrices.

    Such a readout gives <O>, and perhaps <O**2>, for observables O that the simulator applies.
    """
    if not isinstance(readout, ir.Moments):
        return readout

    def placed(matrix: Matrix) -> Matrix:
        if matrix.captured is None:
            return matrix
        sources.append(InputSource("observable", (matrix.captured,), 2 << 2 * len(matrix.wires)))
        return matrix._replace(captured=len(sources) - 1)

    def renumbered(term: Term) -> Term:
        return term._replace(matrices=tuple(map(place, term.matrices))) if term.matrices else term

    place = cache(placed)
    observables = tuple(tuple(map(renumbered, terms)) for terms in readout.observables)
    if not any(term.coefficients for terms in observables for term in terms):
        return ir.Moments(observables, readout.count)
    sources.append(InputSource("coefficients", (), n_coefficients))
    return ir.Moments(observables, readout.count, len(sources) - 1)


def places_in(sources: Sequence[InputSource]) -> dict[Key, tuple[int, int]]:
    """Return for each key the index of its input, and the entry at which its numbers begin."""
    return {
        key: (index, offset * source.size // len(source.keys))
        for index, source in enumerate(sources)
        if not source.readers
        for offset, key in enumerate(source.keys)
    }


def to_angle(affine: Affine, places: Mapping[Key, tuple[int, int]]) -> Angle:
    """Return an affine function of keys as one of input entries. `places` is from `places_in`."""
    offset, given = affine
    terms = []
    for key, entry, weight in given:
        source, first = places[key]
        terms.append((source, first + entry, weight))
    return _record(Angle, (offset, tuple(terms)))


def _on_wires(words: Iterable[ir.PauliString], wires: Sequence[int]) -> tuple[ir.PauliString, ...]:
    return tuple([tuple(sorted([(wires[i], p) for i, p in word])) for word in words])


def _pauli_weights(width: int, source: int, place: int) -> Iterator[Angle]:
    """Yield the real and the imaginary part of each trace(P J) / 2**k, for a J in a stack."""
    for pauli in all_pauli_matrices(width):
        for factor in (1, 1j):
            weights = (factor * pauli / len(pauli)).astype(complex).view(float).ravel()
            entries = np.flatnonzero(weights).tolist()
            first = place * len(weights)
            yield Angle(0.0, tuple([(source, first + i, float(weights[i])) for i in entries]))


def gate_operation(instruction: Instruction, angles: Sequence[Angle]) -> ir.Unitary:
    """Return the operation of a gate that has no `tensor`, with `angles` in place of its own.

    An `evolve` must be one that `split` has yielded.
    """
    name, _, wires, controls, inverse = instruction[:5]
    if inverse and len(angles) == 1:  # the inverse of exp(-i angle G) has the opposite angle
        angles, inverse = [scaled(angles[0], -1)], False
    if name in _AXES:
        return _record(
            FusedOneQubitGate,
            (wires[0], (_record(AxisRotation, (_AXES[name], angles[0])),), controls),
        )
    if name in ("cx", "x") and not controls:
        return _record(XGate, (wires[-1], wires[0] if name == "cx" else None))
    if name in CLIFFORDS:
        return _record(ir.Clifford, (wires, name, inverse, controls))
    if name in _PAULI_STRINGS or name == "pauli_rot":
        letters = _PAULI_STRINGS.get(name, instruction.word)
        # This is a global phase, so its wire is dropped: the wire may also be a control.
        if controls and not letters.strip("I"):
            wires, letters = (), ""
        return ir.PauliRotation(wires, letters, angles[0], controls)
    if name in ("single_excitation", "double_excitation"):
        return ir.Excitation(wires, (), angles[0], controls)
    # An Excitation is exp(angle (T - T^H) / 2), where T fills the first half of its targets and
    # empties the second. The instruction's `bit` gives the sign that this convention needs.
    if name == "fermionic_excitation":
        count, sign = len(instruction.word.rstrip("Z")), 1 if instruction.bit else -1
        return ir.Excitation(wires[:count], wires[count:], scaled(angles[0], sign), controls)
    if name == "evolve":
        words, count = _on_wires(instruction.words, wires), len(instruction.words)
        return ir.Evolution(wires, words, (*angles[:count],), controls, (*angles[count:],))
    if name == "unitary":
        matrix = instruction.matrices[0]
        return ir.ConstantMatrix(wires, matrix.conj().T.copy() if inverse else matrix, controls)
    return ir.NamedGate(wires, name, tuple(angles), inverse, controls)


def orbital_operation(instruction: Instruction, source: int, place: int) -> ir.OrbitalRotation:
    """Return the operation of an `orbital_rotation`, whose blocks are the input after `source`."""
    wires, places = instruction.wires, sorted(instruction.modes)
    strings = tuple([wires[first + 1 : second] for first, second in pairwise(places)])
    targets = tuple([wires[each] for each in places])
    return ir.OrbitalRotation(targets, strings, source, place, source + 1, instruction.controls)


def _expanded(instructions: Iterable[Instruction], shift: bool) -> Iterator[Instruction]:
    for each in instructions:
        if each.name in PLAIN_GATES:
            yield each
        elif each.modes and each.constant:
            yield from orbital_gates(each)
        # A delay matters only if its length is an input, which must be checked and get a gradient.
        elif each.name != "delay" or each.angles[0][1]:
            for part in split(relaxation.with_strengths(each)):
                is_scaled = each.name == part.name == "evolve" and not shift
                yield with_scaling(part) if is_scaled else part


class _Translator:
    """Collects one circuit's operations, sources, limits and readout errors."""

    def __init__(self, spec: CircuitSpec, shift: bool, moments: Mapping[str, list[range]]) -> None:
        """`moments` has, for each label, the ranges of the readouts that its snapshots evaluate."""
        self._unread = {label: zip(*own, strict=True) for label, own in moments.items()}
        n_wires = spec.n_wires + sum(size for _, size in spec.registers)
        self._all_wires = tuple(range(n_wires)) if moments else ()
        self._jump_matrices: list[Instruction] = []
        self._has_snapshot = False
        if others := [each for each in spec.instructions if each.name not in PLAIN_GATES]:
            spec = spec._replace(instructions=tuple(_expanded(spec.instructions, shift)))
            others = [each for each in spec.instructions if each.name not in PLAIN_GATES]
        self._registers, self.sources = spec.register_wires(), _find_sources(spec, others)
        self._places = places = places_in(self.sources)
        stacks = [pair for pair in enumerate(self.sources) if pair[1].is_stack]
        self.stack_sizes = [source.size for _, source in stacks]
        self._matrices = {
            _reading(each): (rank if shift and each.name != "jump" else index, place)
            for rank, (index, source) in enumerate(stacks)
            for place, each in enumerate(source.readers if source.kind == "matrix" else ())
        }
        self.exposed: dict[object, tuple[int, list[Angle], list[int]]] = {}
        """The inputs of exposed angles, each as (index, angles, numbers of frequencies). Angles are
        grouped by the sources that they read, so that no shift is spent where no gradient is
        needed."""
        self.limits = {
            (to_angle(affine, places), limit): None
            for each in others
            for affine, limit in limits_of(each.name, each.angles, len(each.jumps))
            if affine[1]
        }
        self.readout_errors: dict[int | None, tuple[Angle, ...]] = {
            wire: tuple([to_angle(affine, places) for affine in each.angles])
            for each in others
            if each.name == "readout_error"
            for wire in each.wires or [None]
        }
        self.operations: list[ir.Operation] = []
        """Each Conditional among these holds one operation."""
        for each in spec.instructions:
            angles = []
            for affine in each.angles:  # a comprehension's overhead would double the time
                angles.append(to_angle(affine, places))
            if each.condition:
                cases = as_controls(each.condition, self._registers)
                parts = self._operations_of(each, angles)
                self.operations += [ir.Conditional(cases, (part,)) for part in parts]
            elif each.name in PLAIN_GATES:
                self.operations.append(gate_operation(each, angles))
            else:
                self.operations += self._operations_of(each, angles)

    def drop_unread_end(self) -> None:
        """Drop the operations after the last Snapshot, except for the preparations."""
        end = max(i for i, each in enumerate(self.operations) if type(each) is ir.Snapshot) + 1
        self.operations[end:] = [o for o in self.operations[end:] if type(o) is ir.StatePreparation]

    def readout_error_angles(self, wire: int) -> tuple[Angle, ...]:
        return self.readout_errors.get(wire, self.readout_errors.get(None, ()))

    def _lindblad(self, instruction: Instruction, angles: Sequence[Angle]) -> ir.Lindblad:
        wires, words = instruction.wires, instruction.words
        own, jumps = [scaled(angle, 2) for angle in angles[: len(words)]], []
        for part, strings in zip(instruction.jump_slices(), instruction.jumps, strict=True):
            own += angles[part]
            if strings:
                jumps.append(_on_wires(strings, wires))
            else:
                width = len((matrix := self._jump_matrices.pop(0)).wires)
                own += _pauli_weights(width, *self._matrices[_reading(matrix)])
                jumps.append(_on_wires(all_pauli_strings(width), matrix.wires))
        return ir.Lindblad(wires, _on_wires(words, wires), tuple(own), tuple(jumps))

    def _operations_of(self, instruction: Instruction, angles: Sequence[Angle]) -> list[Any]:
        name, wires, tensor = instruction.name, instruction.wires, instruction.tensor
        if name == "snapshot" and instruction.word in self._unread:
            self._has_snapshot = True
            return [ir.Snapshot(self._all_wires, next(self._unread[instruction.word]))]
        if name == "prepare" and self._has_snapshot:
            return [ir.StatePreparation(wires, -1)]  # `translate` fills in the rest
        if name == "jump":
            self._jump_matrices.append(instruction)
        if name in ("prepare", "readout_error", "delay", "snapshot", "jump"):
            return []
        if name == "lindblad":
            return split_lindblad(self._lindblad(instruction, angles))
        if name == "prepare_mixed":
            source = self._matrices[_reading(instruction)][0]
            return [ir.MixedPreparation(wires, source, instruction.normalize)]
        if name == "thermal_relaxation":
            strengths = zip(relaxation.PARTS, angles[3:], strict=True)
            return [
                ir.OneQubitChannel((wires[0],), CHANNELS[part].transfer, p) for part, p in strengths
            ]
        if name == "postselect":
            return [ir.Postselection(wires[0], instruction.bit)]
        if name == "depolarizing" and len(wires) > 1:
            return [ir.Depolarizing(wires, angles[0])]
        if name in CHANNELS:
            return [ir.OneQubitChannel((wires[0],), CHANNELS[name].transfer, angles[0])]
        if name == "kraus" and tensor is None:
            return [ir.Kraus(wires, instruction.matrices)]
        if name == "kraus":
            return [ir.InputKraus(wires, self._matrices[_reading(instruction)][0])]
        if tensor is not None:
            source, place = self._matrices[_reading(instruction)]
            if instruction.modes:
                return [orbital_operation(instruction, source, place)]
            return [ir.InputMatrix(wires, source, place, instruction.controls)]
        if name == "measure":
            bit = self._registers[instruction.register][instruction.bit]
            return [ir.MeasureOrReset(wires[0], bit, self.readout_error_angles(wires[0])[:2])]
        if name == "reset":
            return [ir.MeasureOrReset(wires[0])]
        return [gate_operation(instruction, angles)]

    def _exposed_angle(self, frequencies: int, angle: Angle) -> Angle:
        if not (terms := angle.terms):
            return angle
        group = frozenset(source for source, _, _ in terms), frequencies == 0
        new = len(self.stack_sizes) + len(self.exposed)
        index, angles, counts = self.exposed.setdefault(group, (new, [], []))
        # A large offset stays in the program, where float32 does not round it.
        offset = angle.offset if abs(angle.offset) > PERIOD else 0.0
        angles.append(Angle(angle.offset - offset, terms))
        counts.append(frequencies)
        return Angle(offset, ((index, len(angles) - 1, 1.0),))

    def expose_angles(self, n_wires: int) -> None:
        """Give each varying angle an entry of its own in the inputs, for parameter shift.

        Pauli rotations merge first, since each exposed angle costs its own shifted circuits.
        """
        same = {wire: wire for wire in range(n_wires)}
        self.operations = [
            relabel_operation(each, same, partial(self._exposed_angle, count_frequencies(each)))
            if any([angle.terms for angle in ir.angles_of(each)])
            else each
            for each in merge_rotations(self.operations)
        ]


def count_frequencies(operation: ir.Operation) -> int:
    """Return how many frequencies an expectation has in each of the operation's angles.

    A Pauli rotation has the frequency 1. A controlled rotation or an excitation has 1/2 and 1. The
    result is 0 if the operation has no parameter-shift rule.
    """
    if isinstance(operation, ir.Conditional):
        return count_frequencies(operation.operations[0])
    if isinstance(operation, ir.NamedGate):
        return 2 if operation.controls or GATES[operation.name].half_frequency else 1
    if isinstance(operation, (FusedOneQubitGate, ir.PauliRotation, ir.PauliGadget, ir.MultiRZ)):
        return 2 if getattr(operation, "controls", ()) else 1
    return 2 if isinstance(operation, ir.Excitation) else 0


def translate(
    spec: CircuitSpec,
    readouts: Sequence[ir.Readout],
    shift: bool,
    shots: int | None = None,
    n_coefficients: int = 0,
    is_random: bool = False,
    labels: Sequence[str | None] = (),
) -> TranslatedCircuit:
    """Return a program of whole gates, and how to make its inputs.

    Args:
        readouts: What the program returns.
        shift: Whether to expose the angles, so that parameter shift can differentiate the program.
        shots: How many shots estimate the outputs, or None for exact outputs.
        n_coefficients: How many coefficients of the observables depend on tensors.
        is_random: Whether noise is sampled, as quantum trajectories.
        labels: For each readout, the label of the snapshots at which it is read, or None.
    """
    labels = labels or [None] * len(readouts)
    counts = spec.count_snapshots() if any(labels) else {}
    ends = accumulate([counts[label] if label else 1 for label in labels], initial=0)
    moments, by_label = tuple(starmap(range, pairwise(ends))), defaultdict(list)
    for label, own in zip(labels, moments, strict=True):
        if label:
            by_label[label].append(own)
    translator = _Translator(spec, shift, by_label)
    n_bits = sum(size for _, size in spec.registers)
    if all(labels) and labels:
        translator.drop_unread_end()
    if translator.readout_errors:
        measured = (
            each
            for each in readouts
            if not isinstance(each, ir.ReducedDensityMatrix | ir.NativeState)
        )
        for wire in sorted({wire for each in measured for wire in ir.read_wires(each)}):
            if wire < spec.n_wires and (angles := translator.readout_error_angles(wire)[-2:]):
                translator.operations.append(ir.ReadoutError(wire, angles))
    if shift:
        translator.expose_angles(spec.n_wires + n_bits)
    operations = join_conditionals(translator.operations) if n_bits else translator.operations
    sources, gate_angles, shifts = translator.sources, None, None
    readouts = [_with_inputs(readout, sources, n_coefficients) for readout in readouts]
    sizes = [source.size for source in sources]
    starts = [index for index, source in enumerate(sources) if source.kind == "start"]
    prepared = [sources[index].readers[0] for index in starts]
    if shift:
        groups = translator.exposed.values()
        gate_angles = tuple(tuple(angles) for _, angles, _ in groups)
        shifts = (*[() for _ in translator.stack_sizes], *[tuple(counts) for *_, counts in groups])
        last = [sizes[index] for index in starts]
        sizes = [*translator.stack_sizes, *map(len, gate_angles), *last]
        starts = [len(shifts) + rank for rank in range(len(starts))]
    if shift or is_random:
        sizes.append(SEED_SIZE)
    preparations = {
        each.wires: ir.StatePreparation(each.wires, index, each.normalize)
        for index, each in zip(starts, prepared, strict=True)
    }
    if by_label:  # a preparation comes first, unless a snapshot must not see it
        operations = [
            preparations.pop(each.targets) if isinstance(each, ir.StatePreparation) else each
            for each in operations
        ]
    program = ir.Program(
        spec.n_wires,
        tuple(sizes),
        (*preparations.values(), *operations),
        tuple([each for each, own in zip(readouts, moments, strict=True) for _ in own]),
        n_bits=n_bits,
        shifts=shifts,
        shots=shots,
        is_random=is_random,
    )
    return TranslatedCircuit(program, tuple(sources), gate_angles, (*translator.limits,), moments)
