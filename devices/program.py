"""What a simulator runs: a few kinds of operation and of readout, with no gate names.

Wire 0 is the most significant bit of a basis state's index. Every input and output is an array of
real numbers; a complex array is stored as (real, imaginary) pairs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qtorch.devices.paulis import Sum, Term
from qtorch.devices.paulis import Word as Word

Controls = tuple[tuple[int, int], ...]
"""(wire, bit) pairs. A controlled operation acts where each of these wires holds its bit."""

WIDEST_PHASE = 4
"""A wider string of Zs is a Rotation, so that it need not fit in one tile."""

T = TypeVar("T")


class Angle(NamedTuple):
    """offset + the sum of weight * inputs[source][entry] over (source, entry, weight) terms."""

    offset: float
    terms: tuple[tuple[int, int, float], ...] = ()


class Turn(NamedTuple):
    """exp(-i angle P / 2), where P is the Pauli matrix that `axis` names: "X", "Y" or "Z"."""

    axis: str
    angle: Angle


class Block(NamedTuple):
    """A run of turns on one wire, first to last, which a simulator may apply as one 2x2 matrix."""

    target: int
    turns: tuple[Turn, ...]
    controls: Controls = ()

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.target,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.target, *[wire for wire, _ in self.controls])


class Flip(NamedTuple):
    """NOT or CNOT. These only relabel basis states, so a simulator need not move any amplitude."""

    target: int
    control: int | None = None

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.target,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.target,) if self.control is None else (self.target, self.control)


class Phase(NamedTuple):
    """exp(-i angle Z...Z / 2) on a few wires. On none, it is a global phase."""

    wires: tuple[int, ...]
    angle: Angle

    @property
    def targets(self) -> tuple[int, ...]:
        return ()


class Dense(NamedTuple):
    """A constant matrix on `targets`."""

    targets: tuple[int, ...]
    matrix: np.ndarray
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[wire for wire, _ in self.controls])


class InputMatrix(NamedTuple):
    """One of the stack of matrices that the input `source` holds. It is unitary to some digits."""

    targets: tuple[int, ...]
    source: int
    place: int = 0
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[wire for wire, _ in self.controls])


class Rotation(NamedTuple):
    """exp(-i angle P / 2), for a Pauli word of any length."""

    word: Word
    angle: Angle
    controls: Controls = ()

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple([wire for wire, letter in self.word if letter != "Z"])

    @property
    def wires(self) -> tuple[int, ...]:
        return (*[wire for wire, _ in self.word], *[wire for wire, _ in self.controls])


class Evolution(NamedTuple):
    """exp(-i sum(angle P) / 2), over Pauli words on `targets` that need not commute."""

    targets: tuple[int, ...]
    words: tuple[Word, ...]
    angles: tuple[Angle, ...]
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[wire for wire, _ in self.controls])


Factor = Dense | InputMatrix | Evolution


class Product(NamedTuple):
    """Factors within `targets`, first to last, whose one matrix is built before the run."""

    targets: tuple[int, ...]
    factors: tuple[Factor, ...]
    controls: Controls = ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[wire for wire, _ in self.controls])


class Preparation(NamedTuple):
    """Takes `targets`, which nothing has touched, to the amplitudes in the input `source`."""

    targets: tuple[int, ...]
    source: int
    is_normalized: bool = False
    """Whether their norm is 1 whatever the values, and so has no derivative."""

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Postselection(NamedTuple):
    """Keeps the part of the state in which a wire holds `bit`, and scales it back to norm 1."""

    wire: int
    bit: int
    written: int | None = None
    """The wire's number in the circuit, if the program numbers it differently."""

    @property
    def targets(self) -> tuple[int, ...]:
        return ()

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.wire,)


class Noise(NamedTuple):
    """A one-wire channel, whose Pauli transfer matrix is (1, p, sqrt(1 - p)) . transfer.

    It is a mixture of Pauli errors if that is diagonal, and otherwise the decay of 1 to 0.
    """

    targets: tuple[int]
    transfer: np.ndarray
    strength: Angle

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Depolarizing(NamedTuple):
    """With the probability `strength`, any one Pauli word on `targets` but the identity."""

    targets: tuple[int, ...]
    strength: Angle

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Misreading(NamedTuple):
    """Stands last on its wire, and says how readouts but Density and OwnState misread it.

    That is alike along every axis, so it is no channel.
    """

    wire: int
    angles: tuple[Angle, ...]
    """The probabilities that 0 is read as 1, and 1 as 0."""

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.wire,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.wire,)


class Kraus(NamedTuple):
    """A channel by its constant operators."""

    targets: tuple[int, ...]
    matrices: np.ndarray

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class InputKraus(NamedTuple):
    """The channel whose operators the input `source` holds."""

    targets: tuple[int, ...]
    source: int

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Collapse(NamedTuple):
    """Measures a wire into a classical one or, without `bit`, resets it."""

    wire: int
    bit: int | None = None
    angles: tuple[Angle, ...] = ()
    """If it misreads, the probabilities that it writes 1 for 0, and 0 for 1."""

    @property
    def targets(self) -> tuple[int, ...]:
        return (self.wire if self.bit is None else self.bit,)

    @property
    def wires(self) -> tuple[int, ...]:
        return (self.wire,) if self.bit is None else (self.wire, self.bit)


class Conditional(NamedTuple):
    """Operations that run if the classical wires match one of `cases`, which exclude each other.

    A Collapse stands alone in it.
    """

    cases: tuple[Controls, ...]
    operations: tuple[Operation, ...]

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple({wire for operation in self.operations for wire in operation.targets})

    @property
    def tested(self) -> tuple[int, ...]:
        return tuple({wire for case in self.cases for wire, _ in case})

    @property
    def wires(self) -> tuple[int, ...]:
        return tuple(
            {w for operation in self.operations for w in operation.wires}.union(self.tested)
        )


class Transfers(NamedTuple):
    """Real 16 x 16 matrices on the Pauli coefficients of a density matrix, which is input 0.

    It is all that its program does. A wire joins the axes at 0, and a step's wires become the last.
    """

    held: tuple[int, ...]
    """The input's axes. A qubit's has 4 entries, and a bit's 2."""
    steps: tuple[tuple[tuple[int, ...], tuple[tuple[int, int], ...], int, int], ...]
    """Two qubits, those of them that end there, and the matrix's input and place.

    One that ends keeps its entry 0 and the one that is given with it. If that is 0, it is traced
    out. Those of the last step stay whole.
    """
    may_keep: bool = False
    """Whether its states may wait for the backward pass, which many sweeps' could not."""

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple({wire for step in self.steps for wire in step[0]})

    @property
    def wires(self) -> tuple[int, ...]:
        return tuple({*self.held, *self.targets})


Swap = Callable[[Any, Sequence[int]], None]
"""Changes a flat tensor of states' real numbers in place, given the stride of each wire in it."""


class Handover(NamedTuple):
    """Takes the next `readouts` readouts, and then leaves the state to `swap`, its own transpose.

    It is how the parts of a sharded state meet. A readout must follow the last one.
    """

    readouts: int
    swap: Swap

    @property
    def targets(self) -> tuple[int, ...]:
        return ()

    @property
    def wires(self) -> tuple[int, ...]:
        return ()


class Segment(NamedTuple):
    """Gates, the places of the readouts after them, and the swap after those, but in the last."""

    gates: tuple[Gate, ...]
    readouts: range
    swap: Swap | None


Gate = Block | Flip | Phase | Dense | InputMatrix
"""What every simulator runs. A simulator may declare further kinds."""

Unitary = Gate | Rotation | Evolution | Product

Pure = Unitary | Preparation | Postselection

Channel = Noise | Depolarizing | Kraus | InputKraus

Operation = Pure | Channel | Misreading | Collapse | Conditional | Transfers | Handover
"""An operation involves its `wires`, and commutes with Z on all of them but its `targets`."""


def rotations_of(operation: Operation) -> list[Rotation]:
    """Return a Block, a Phase or a Rotation as Rotations, and anything else as none."""
    if isinstance(operation, Block):
        target, turns, controls = operation
        return [Rotation(((target, axis),), angle, controls) for axis, angle in turns]
    if isinstance(operation, Phase):
        return [Rotation(tuple((wire, "Z") for wire in operation.wires), operation.angle)]
    return [operation] if isinstance(operation, Rotation) else []


def angles_of(operation: Operation) -> list[Angle]:
    if isinstance(operation, Block):
        return [turn.angle for turn in operation.turns]
    if isinstance(operation, Conditional):
        return [angle for inner in operation.operations for angle in angles_of(inner)]
    if isinstance(operation, Product):
        return [angle for factor in operation.factors for angle in angles_of(factor)]
    if isinstance(operation, Evolution | Misreading | Collapse):
        return list(operation.angles)
    if isinstance(operation, Noise | Depolarizing):
        return [operation.strength]
    return [operation.angle] if isinstance(operation, Phase | Rotation) else []


class _Shaped:
    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row's output. It is (0,) where the simulator or the outcomes decide that."""
        return (0,)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Expectations(_Shaped):
    """One output per Pauli sum."""

    sums: tuple[Sum, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sums),)


@dataclass(frozen=True)
class Moments(_Shaped):
    """<O**k> for each observable O and for k = 1..count, which is 1 or 2.

    A term's coefficients are entries of the input `coefficients`, and its live matrices are inputs.
    """

    observables: tuple[tuple[Term, ...], ...]
    count: int
    coefficients: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.observables), self.count


@dataclass(frozen=True)
class Probabilities(_Shaped):
    """The distribution of `wires`, the first of them being the most significant bit."""

    wires: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (1 << len(self.wires),)


@dataclass(frozen=True)
class Amplitudes(_Shaped):
    """The final statevector."""

    n_wires: int

    @property
    def shape(self) -> tuple[int, ...]:
        return 1 << self.n_wires, 2


@dataclass(frozen=True)
class OwnState(_Shaped):
    """The final state in the simulator's own form, with the rows first, for its `fidelities`."""

    n_wires: int


@dataclass(frozen=True)
class Slots(_Shaped):
    """The real numbers that a simulator holds of the final state, for its own use."""

    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count,)


@dataclass(frozen=True)
class Density(_Shaped):
    """The reduced density matrix of `wires`."""

    wires: tuple[int, ...]
    only_spectrum: bool = False
    """Whether any matrix with the same nonzero eigenvalues will do."""

    @property
    def shape(self) -> tuple[int, ...]:
        return 1 << len(self.wires), 1 << len(self.wires), 2


@dataclass(frozen=True)
class Samples(_Shaped):
    """The bits of `wires` in each shot."""

    wires: tuple[int, ...]
    shots: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shots, len(self.wires)


@dataclass(frozen=True)
class Counts(_Shaped):
    """One integer table for all rows, with a line (row, count, *bits) for each outcome."""

    wires: tuple[int, ...]


Readout = (
    Expectations
    | Moments
    | Probabilities
    | Amplitudes
    | OwnState
    | Slots
    | Density
    | Samples
    | Counts
)


def read_wires(readout: Readout) -> tuple[int, ...]:
    """Return the wires that a readout depends on, in its own order if it has one."""
    if isinstance(readout, Expectations):
        return tuple({wire for terms in readout.sums for _, word in terms for wire, _ in word})
    if isinstance(readout, Moments):
        return tuple({w for terms in readout.observables for term in terms for w in term.wires})
    if isinstance(readout, Amplitudes | OwnState):
        return tuple(range(readout.n_wires))
    return () if isinstance(readout, Slots) else readout.wires


@dataclass(frozen=True, eq=False)
class Program:
    """An immutable function from input arrays to one output array per readout."""

    n_wires: int
    input_sizes: tuple[int, ...]
    operations: tuple[Operation, ...]
    readouts: tuple[Readout, ...]
    start: int | None = None
    """The input that holds all wires' amplitudes, in place of Preparations. Otherwise it is |0>."""
    n_bits: int = 0
    """Classical wires, which are numbered from `n_wires` and start at 0."""
    outcome_wires: int = 0
    """How many of the last wires stand for the outcomes of mid-circuit measurements."""
    shifts: tuple[tuple[int, ...], ...] | None = None
    """If set, parameter shift differentiates the program, whose last input is a seed.

    For each input before prepared amplitudes, and each gate's angle in it, this is the number of
    frequencies with which the outputs vary: 1 or 2, or 0 if it has no shift rule. Matrices have ().
    """
    shots: int | None = None
    """If set, the outputs are estimates from so many shots."""
    is_random: bool = False
    """Whether noise is sampled. Its last input is then a seed: without shots, one for each row."""

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, which is kept under `key` for as long as the program lasts."""
        try:
            return self._derived[key]
        except KeyError:
            return self._derived.setdefault(key, make())

    def has_derived(self, key: Hashable) -> bool:
        return key in self._derived

    @cached_property
    def output_sizes(self) -> tuple[int, ...]:
        return tuple(readout.size for readout in self.readouts)

    @cached_property
    def readout_kinds(self) -> frozenset[type]:
        return frozenset(map(type, self.readouts))

    @cached_property
    def kinds(self) -> frozenset[type]:
        """The kinds of its operations. A bit counts as a Collapse, and its errors as Misreading."""
        kinds: set[type] = set(map(type, self.operations))
        every = self.operations
        if Conditional in kinds:
            every += tuple(
                inner
                for each in every
                if isinstance(each, Conditional)
                for inner in each.operations
            )
            kinds.update(map(type, every))
        if self.n_bits:
            kinds.add(Collapse)
            if any(isinstance(each, Collapse) and each.angles for each in every):
                kinds.add(Misreading)
        return frozenset(kinds)

    @cached_property
    def misread(self) -> dict[int, tuple[Angle, ...]]:
        """The angles of each wire's Misreading."""
        return {each.wire: each.angles for each in self.operations if isinstance(each, Misreading)}

    @property
    def is_dynamic(self) -> bool:
        return Collapse in self.kinds

    @property
    def is_pure(self) -> bool:
        """Whether it ends in one statevector."""
        return all(issubclass(kind, Pure) for kind in self.kinds)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """The parts between the Handovers of a program that has nothing else but Gates."""
        segments, gates, taken = [], list[Gate](), 0
        for operation in self.operations:
            if isinstance(operation, Handover):
                readouts = range(taken, taken + operation.readouts)
                segments.append(Segment(tuple(gates), readouts, operation.swap))
                gates, taken = [], readouts.stop
            else:
                assert isinstance(operation, Gate)
                gates.append(operation)
        return (*segments, Segment(tuple(gates), range(taken, len(self.readouts)), None))

    @cached_property
    def preparations(self) -> tuple[Preparation, ...]:
        return tuple(each for each in self.operations if isinstance(each, Preparation))

    @cached_property
    def matrix_sizes(self) -> dict[int, int]:
        """The size of the matrices in each input that an InputMatrix among the operations reads."""
        return {
            each.source: 1 << len(each.targets)
            for each in self.operations
            if isinstance(each, InputMatrix)
        }

    @cached_property
    def widest(self) -> int:
        """The largest number of wires that one operation involves."""
        return max((len(operation.wires) for operation in self.operations), default=0)
