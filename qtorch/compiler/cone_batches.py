"""Batches the light cones that are the same circuit but for their angles. See `factorize.py`.

A light cone is the set of wires and operations on which one measured quantity depends. In a regular
circuit, such as QAOA on a ring, most cones are isomorphic. ConeClassifier puts each cone's wires
and operations in a canonical order, which gives a hashable key for its structure. That is a
heuristic: cones with equal keys are isomorphic, but isomorphic cones may get different keys.

ConeBatchBuilder makes one Program (input arrays, operations and readouts) for all cones of a key.
An instance is one set of angles for that Program, and a row is one sample of the user's data, so
the simulator runs rows * n_instances circuits. Angles that depend on the inputs or differ between
instances become inputs of shape (rows * n_instances, number of angles), which
`qnode/cone_runner.py` gathers from the whole program's inputs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from qtorch.compiler.cones import renumber_wires
from qtorch.compiler.translate import SEED_SIZE, count_frequencies
from qtorch.devices import ir
from qtorch.devices.angles import LARGE_WEIGHT
from qtorch.devices.ir.relabel import relabel_operation
from qtorch.devices.light_cones import ANY, ConeWalker, LightCone

_BLANK = ir.Angle(0.0)


def _reads(given: int | Sequence[ir.Angle]) -> frozenset[int]:
    """Return the indices of the inputs that some angles depend on, or the index that is given."""
    if isinstance(given, int):
        return frozenset({given})
    return frozenset(source for angle in given for source, _, _ in angle.terms)


class CanonicalCone(NamedTuple):
    """A cone in canonical order. The lists of cones with one key correspond entry by entry."""

    wires: list[int]
    operations: list[int]
    """Positions in the whole program's operations."""


class ConeBatch(NamedTuple):
    """One small program, which runs `n_instances` rows for each row of the whole program."""

    program: ir.Program
    n_instances: int
    inputs: tuple[int | tuple[ir.Angle, ...], ...]
    """How to make each input. An integer is an input of the whole program, to be passed on. A tuple
    is a flat (n_instances, input size) table of angles, in terms of the whole program's inputs."""
    periodic: frozenset[int]
    """The inputs that hold the angles of rotations, which matter only modulo 4 pi."""

    @property
    def sources(self) -> frozenset[int]:
        """The inputs of the whole program that this batch reads."""
        return frozenset[int]().union(*map(_reads, self.inputs))

    def shared(self, shared: frozenset[int]) -> frozenset[int]:
        """Return the inputs that all rows of this batch share, given those of the whole program."""
        return frozenset(
            index
            for index, each in enumerate(self.inputs)
            if (isinstance(each, int) or self.n_instances == 1) and _reads(each) <= shared
        )


def _is_symmetric(operation: ir.Operation) -> bool:
    """Return whether permuting the operation's wires leaves it unchanged."""
    if isinstance(operation, ir.PauliGadget):
        return not operation.controls and len({letter for _, letter in operation.word}) == 1
    return isinstance(operation, ir.MultiRZ)


def _large_constants(angle: ir.Angle) -> tuple[float, ...]:
    """Return an angle's offset and weights if float32 would round one noticeably, and else ()."""
    constants = angle.offset, *[weight for *_, weight in angle.terms]
    return constants if max(map(abs, constants)) > LARGE_WEIGHT else ()


class ConeClassifier:
    """Finds the canonical order and the structural key of one program's light cones."""

    def __init__(self, program: ir.Program, walker: ConeWalker) -> None:
        self._program, self._letters = program, walker.letters
        kinds: dict[Hashable, int] = {}
        self._kinds = []
        """A number for each operation. Those that differ only in wires and angles have the same."""
        for each in program.operations:
            plain = relabel_operation(
                each, {wire: i for i, wire in enumerate(each.wires)}, lambda _: _BLANK
            )
            # An Evolution's angles cannot be reduced modulo a period. So their large constants stay
            # in the program, and are part of the key.
            pairs = zip(ir.angles_of(each), _frequencies(each), strict=True)
            constants = [_large_constants(angle) for angle, count in pairs if count == 0]
            self._kinds.append(kinds.setdefault((ir.key_of(plain), *constants), len(kinds)))
        self._is_symmetric = [
            _is_symmetric(each) and len(letters) == len(each.wires)
            for each, letters in zip(program.operations, self._letters, strict=True)
        ]

    def _layers(self, cone: LightCone) -> list[list[int]]:
        """Return the operations in layers from the end, each as late as commuting allows."""
        layers: dict[int, list[int]] = defaultdict(list)
        runs: dict[int, tuple[str, int, int]] = {}
        """For each wire: the latest letter (the Pauli matrix that an operation commutes with there,
        or ANY for none), the number of layers that were in use before that letter's run of
        commuting operations began, and the number in use now."""
        for position in sorted(cone.operations, reverse=True):
            layer, begun = 0, []
            for wire, letter in self._letters[position]:
                own, before, now = runs.get(wire, (ANY, 0, 0))
                if letter != own or letter == ANY:
                    before = now
                layer = max(layer, before)
                begun.append((wire, letter, before, now))
            for wire, letter, before, now in begun:
                runs[wire] = letter, before, max(now, layer + 1)
            layers[layer].append(position)
        return [layers[layer] for layer in range(len(layers))]

    def classify(self, cone: LightCone, read: Sequence[int]) -> tuple[Hashable, CanonicalCone]:
        """Return a cone's key and its canonical order.

        The measured wires `read` are numbered first, and the others as the layers reach them.
        """
        labels = {wire: label for label, wire in enumerate(read)}

        def describe(position: int) -> tuple[Any, ...]:
            own = [labels.get(wire, math.inf) for wire, _ in self._letters[position]]
            return self._kinds[position], *(sorted(own) if self._is_symmetric[position] else own)

        order: list[int] = []
        for layer in self._layers(cone):
            order += sorted(reversed(layer), key=describe)
            for position in order[-len(layer) :]:
                for wire, _ in self._letters[position]:
                    labels.setdefault(wire, len(labels))
        wires = [*labels, *sorted(cone.wires - labels.keys())]
        are_bits = tuple([wire >= self._program.n_wires for wire in wires])
        return (are_bits, *map(describe, order)), CanonicalCone(wires, order)


def _frequencies(operation: ir.Operation) -> list[int]:
    """Return how many frequencies an expectation has in each angle, or 0 if no shift rule fits."""
    parts = operation.operations if isinstance(operation, ir.Conditional) else (operation,)
    return [count_frequencies(each) for each in parts for _ in ir.angles_of(each)]


def _entries_of_term(angles: Sequence[ir.Angle], index: int) -> tuple[ir.Angle, ...]:
    """Return the input entry that one term of each angle reads, as an angle of weight 1."""
    terms = (angle.terms[index] for angle in angles)
    return tuple([ir.Angle(0.0, ((source, entry, 1.0),)) for source, entry, _ in terms])


def _sources_read(operation: ir.Operation) -> Iterator[int]:
    for inner in getattr(operation, "operations", getattr(operation, "factors", ())):
        yield from _sources_read(inner)
    if (source := getattr(operation, "source", None)) is not None:
        yield source


class ConeBatchBuilder:
    """Makes the ConeBatch of cones with one key, its members.

    Members whose angles are equal too share an instance, unless shots or noise are sampled.
    """

    def __init__(self, whole: ir.Program, members: Sequence[CanonicalCone]) -> None:
        self._whole, first = whole, members[0]
        self._numbers, self._n_wires, self._n_bits = renumber_wires(first.wires, whole)
        local = [self._numbers[wire] for wire in first.wires]
        self.numbers = [dict(zip(member.wires, local, strict=True)) for member in members]
        """For each member, a map from its wires to those of the batch's program."""
        ranks = sorted(range(len(first.operations)), key=first.operations.__getitem__)
        self._operations = [whole.operations[first.operations[rank]] for rank in ranks]
        distinct: dict[tuple[int, tuple[ir.Angle, ...]], int] = {}
        self.instances = []
        """For each member, the instance that simulates it."""
        for index, member in enumerate(members):
            own = (whole.operations[member.operations[rank]] for rank in ranks)
            angles = tuple([angle for each in own for angle in ir.angles_of(each)])
            key = index if whole.shots or whole.is_random else 0, angles
            self.instances.append(distinct.setdefault(key, len(distinct)))
        self._count = len(distinct)
        self._columns = list(zip(*[angles for _, angles in distinct], strict=True))
        """For each angle of the batch's program, the Angle that each instance has there."""

    def build(self, readouts: Sequence[ir.Readout]) -> ConeBatch:
        """Return the batch with these readouts, which are on the wires of the batch's program.

        Its inputs are the matrices, the tables of angles, the prepared amplitudes and any seed.
        """
        whole, operations = self._whole, self._operations
        prepared = [each.source for each in operations if isinstance(each, ir.StatePreparation)]
        matrices = sorted({s for each in operations for s in _sources_read(each)} - {*prepared})
        frequencies = [count for each in operations for count in _frequencies(each)]
        # Under parameter shift, angles go into separate inputs by what they depend on, so that no
        # shift is spent where no gradient is needed. A value is (input index, columns,
        # frequencies).
        gathered: dict[
            tuple[Hashable, bool], tuple[int, list[tuple[ir.Angle, ...]], list[int]]
        ] = {}
        angles = []
        for column, count in zip(self._columns, frequencies, strict=True):
            sources = _reads(column)
            if not sources and len(set(column)) == 1:
                angles.append(column[0])
                continue
            offset, parts = 0.0, [(1.0, column)]
            if count == 0 and (constants := _large_constants(column[0])):
                offset, *weights = constants
                parts = [(w, _entries_of_term(column, i)) for i, w in enumerate(weights)]
            key = None if whole.shifts is None else sources, count > 0
            index, columns, counts = gathered.setdefault(
                key, (len(matrices) + len(gathered), [], [])
            )
            terms = [(index, len(columns) + i, weight) for i, (weight, _) in enumerate(parts)]
            angles.append(ir.Angle(offset, tuple(terms)))
            columns += [own for _, own in parts]
            counts += [count] * len(parts)
        tables = [
            tuple(angle for instance in zip(*columns, strict=True) for angle in instance)
            for _, columns, _ in gathered.values()
        ]
        inputs: list[int | tuple[ir.Angle, ...]] = [*matrices, *tables, *prepared]
        sizes = [
            whole.input_sizes[each] if isinstance(each, int) else len(each) // self._count
            for each in inputs
        ]
        shifts = None
        if whole.shifts is not None:
            shifts = (*[() for _ in matrices], *[tuple(own) for *_, own in gathered.values()])
        if whole.shifts is not None or whole.is_random:
            sizes.append(SEED_SIZE)
        places = {each: index for index, each in enumerate(inputs) if isinstance(each, int)}
        unused = iter(angles)
        renumbered = tuple(
            [
                relabel_operation(o, self._numbers, lambda _: next(unused), places.__getitem__)
                for o in operations
            ]
        )
        program = ir.Program(
            self._n_wires,
            tuple(sizes),
            renumbered,
            tuple(readouts),
            n_bits=self._n_bits,
            shifts=shifts,
            shots=whole.shots,
            is_random=whole.is_random,
        )
        periodic = frozenset(index for key, (index, *_) in gathered.items() if key[1])
        return ConeBatch(program, self._count, tuple(inputs), periodic)
