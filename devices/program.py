"""What a simulator runs: a few kinds of operation and of readout, with no gate names.

Wire 0 is the most significant bit of a basis state's index. Every input and output is an array of
real numbers; a complex array is stored as (real, imaginary) pairs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Controls = tuple[tuple[int, int], ...]
"""(wire, bit) pairs. A controlled operation acts where each of these wires holds its bit."""

Word = tuple[tuple[int, str], ...]
"""A product of Pauli matrices, as (wire, letter) pairs in the order of the wires."""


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
    """A matrix on `targets`: a constant, or the index of the input that holds it.

    Only backpropagation through the `torch` simulator runs a matrix that is an input.
    """

    targets: tuple[int, ...]
    matrix: np.ndarray | int
    controls: Controls = ()
    adjoint: bool = False
    """Whether a matrix that is an input is applied as its conjugate transpose."""

    @property
    def wires(self) -> tuple[int, ...]:
        return (*self.targets, *[wire for wire, _ in self.controls])


class Noise(NamedTuple):
    """A one-wire channel, whose Pauli transfer matrix is (1, p, sqrt(1 - p)) . transfer."""

    targets: tuple[int]
    transfer: np.ndarray
    strength: Angle

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Kraus(NamedTuple):
    """A channel by its operators: constants, or the index of the input that holds them."""

    targets: tuple[int, ...]
    matrices: np.ndarray | int

    @property
    def wires(self) -> tuple[int, ...]:
        return self.targets


class Collapse(NamedTuple):
    """Measures a wire into a classical one or, without `bit`, resets it."""

    wire: int
    bit: int | None = None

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


Gate = Block | Flip | Phase | Dense
"""All that a statevector simulator runs."""

Operation = Gate | Noise | Kraus | Collapse | Conditional
"""An operation involves its `wires`, and commutes with Z on all of them but its `targets`."""


@dataclass(frozen=True)
class Expectations:
    """One output per Pauli sum; a sum is a tuple of (weight, word) terms."""

    sums: tuple[tuple[tuple[float, Word], ...], ...]

    @property
    def size(self) -> int:
        return len(self.sums)


@dataclass(frozen=True)
class Probabilities:
    """The distribution of `wires`, the first of them being the most significant bit."""

    wires: tuple[int, ...]

    @property
    def size(self) -> int:
        return 1 << len(self.wires)


@dataclass(frozen=True)
class Amplitudes:
    """The final state."""

    n_wires: int

    @property
    def size(self) -> int:
        return 2 << self.n_wires


@dataclass(frozen=True)
class Density:
    """The reduced density matrix of `wires`. Only the density-matrix simulator answers this."""

    wires: tuple[int, ...]

    @property
    def size(self) -> int:
        return 2 << 2 * len(self.wires)


@dataclass(frozen=True)
class Samples:
    """The bits of `wires` in each shot. A simulator never sees this: the sampler answers it."""

    wires: tuple[int, ...]
    shots: int

    @property
    def size(self) -> int:
        return self.shots * len(self.wires)


Readout = Expectations | Probabilities | Amplitudes | Density | Samples


@dataclass(frozen=True, eq=False)
class Program:
    """An immutable function from input arrays to one output array per readout."""

    n_wires: int
    input_sizes: tuple[int, ...]
    operations: tuple[Operation, ...]
    readouts: tuple[Readout, ...]
    start: int | None = None
    """The input that holds the start state's amplitudes. Without one, the state starts as |0>."""
    n_bits: int = 0
    """Classical wires, which are numbered from `n_wires` and start at 0."""
    misread: tuple[Angle, Angle] | None = None
    """The probabilities that a measured 0 is read as 1, and a 1 as 0."""

    @cached_property
    def derived(self) -> dict[Any, Any]:
        """A cache, which lasts as long as the program, of what its users compute from it."""
        return {}

    @cached_property
    def output_sizes(self) -> tuple[int, ...]:
        return tuple(readout.size for readout in self.readouts)

    @cached_property
    def gates(self) -> tuple[Gate, ...]:
        """The operations of a program that a statevector simulator can run."""
        gates = tuple(operation for operation in self.operations if isinstance(operation, Gate))
        assert len(gates) == len(self.operations) and not self.n_bits and self.misread is None
        return gates

    @cached_property
    def widest(self) -> int:
        """The largest number of wires that one operation involves."""
        return max((len(operation.wires) for operation in self.operations), default=0)
