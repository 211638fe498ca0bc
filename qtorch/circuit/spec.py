"""A circuit as hashable data without tensors: the input of the compiler.

Circuits with equal CircuitSpecs share one compiled Program. An angle is an `Affine`, which stands
for `offset + sum(weight * value_of(key)[entry])`, where `entry` is a flat index into one sample of
a Parameter. A captured tensor, which the circuit holds by reference, appears only as its position
in the circuit's list of tensors.

Affines, Formulas and Clauses are plain tuples, because pickles hold them as they are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from qtorch.circuit.channels import MEASURE_OR_RESET, NOISE, OPEN_SYSTEM
from qtorch.devices.algebra.paulis import PauliString

Formula = tuple[Any, ...]
"""A non-affine part of an angle: (a name in formula.FUNCTIONS, *its arguments as Affines)."""

Key = str | int | Formula
"""A Parameter's name, a captured tensor's position in the circuit's list, or a Formula."""

Affine = tuple[float, tuple[tuple[Key, int, float], ...]]
"""An angle: (offset, terms), where each term is (key, flat entry, weight)."""

Clause = tuple[str, int | None, int, bool]
"""A classical test: (register, bit index or None for the whole register, value, is_equality)."""

UNITARIES = "unitary", "orbital_rotation"
"""The instructions whose array is one unitary matrix."""

SQUARE = *UNITARIES, "prepare_mixed", "jump"
"""The instructions whose array is one square matrix."""

WIDEST_TRAINED_JUMP = 3
"""A generator has a term for each pair of a jump's Pauli strings, and such a jump has them all."""

_MIXING = NOISE | OPEN_SYSTEM | MEASURE_OR_RESET

PREPARATIONS = "prepare", "prepare_mixed"
"""The instructions that must be the first on their wires."""


def keys_in(angles: Iterable[Affine]) -> Iterator[Key]:
    """Yield the keys of the angles' terms, and the Parameters and tensors inside any Formulas."""
    for _, terms in angles:
        for key, _, _ in terms:
            yield key
            if isinstance(key, tuple):
                yield from (inner for inner in keys_in(key[1:]) if not isinstance(inner, tuple))


def scaled(angle: Affine, factor: float) -> Affine:
    return angle[0] * factor, tuple([(key, entry, w * factor) for key, entry, w in angle[1]])


def rekeyed(angle: Affine, new_key: Callable[[Any], Key]) -> Affine:
    """Return the angle with another key for each Parameter and tensor, also inside Formulas."""
    terms = []
    for key, entry, weight in angle[1]:
        if isinstance(key, tuple):
            key = (key[0], *[rekeyed(argument, new_key) for argument in key[1:]])
        else:
            key = new_key(key)
        terms.append((key, entry, weight))
    return angle[0], tuple(terms)


class Instruction(NamedTuple):
    """One gate, channel or measurement, whose `name` is that of the Circuit method that added it.

    An `evolve` with jumps is named "lindblad", and jumps.py lists its angles. A snapshot has no
    wires. The fields from `word` to `jumps` are used only by the instructions that they name.
    """

    name: str
    angles: tuple[Affine, ...]
    """The gate's angles, or the channel's strength.

    readout_error has P(read 1 | 0) and P(read 0 | 1). A second pair may follow, which applies to
    the readings at the end of the circuit.
    """
    wires: tuple[int, ...]
    controls: tuple[tuple[int, int], ...] = ()
    """(wire, bit) pairs, in addition to the controls that are part of the gate, as in cx."""
    inverse: bool = False
    condition: tuple[Clause, ...] = ()
    """The instruction runs only if all of these clauses hold."""
    word: str = ""
    """A string, whose meaning depends on the instruction.

    - pauli_rot: the Pauli string, with one of I, X, Y and Z for each wire.
    - fermionic_excitation: for each wire, "-" if it is emptied, "+" if it is filled, and "Z" if it
      is on the Jordan-Wigner string.
    - snapshot: its label.
    - delay: the unit, "s", "dt" for a device's time steps, or "" if the length is unknown.
    """
    constant: bytes = b""
    """The matrices of unitary, orbital_rotation or kraus, as little-endian complex128, unless they
    are a `tensor`."""
    tensor: str | int | None = None
    """The Key of the array that one of those, a preparation, a jump or special_unitary reads."""
    register: str = ""
    """The register that measure writes."""
    bit: int = 0
    """An integer, whose meaning depends on the instruction.

    - measure: the index of the bit in `register`.
    - postselect: the outcome to keep.
    - fermionic_excitation: 1 if the excitation operator has a minus sign.
    """
    entries: tuple[int, ...] = ()
    """The flat entries that are read of the Parameter `tensor`, or () for all of it."""
    normalize: bool = False
    """Whether prepare scales its amplitudes to norm 1, or prepare_mixed's trace is always 1."""
    words: tuple[PauliString, ...] = ()
    """The Pauli strings P of evolve, exp(-i sum(angles[j] P[j])), on positions in `wires`."""
    modes: tuple[int, ...] = ()
    """For each row of orbital_rotation's matrix, the position of its wire in `wires`. Those are all
    the wires from the first mode to the last, in the order of the Jordan-Wigner map."""
    jumps: tuple[tuple[PauliString, ...], ...] = ()
    """The Pauli strings of each jump operator of lindblad. Its Hamiltonian's are the `words`."""
    label: str = ""
    """The instruction's label in Qiskit, which noise rules match in place of the name."""

    @property
    def dimension(self) -> int:
        """The number of rows of the instruction's matrix: 2**k on k wires, or one for each mode."""
        return len(self.modes) or 1 << len(self.wires)

    @property
    def matrices(self) -> np.ndarray:
        """`constant` as an array of shape (count, dimension, dimension)."""
        return np.frombuffer(self.constant, "<c16").reshape(-1, self.dimension, self.dimension)

    def jump_slices(self) -> list[slice]:
        """Return the part of the angles that holds each jump's strength, and then its weights."""
        ends = accumulate([1 + 2 * len(words) for words in self.jumps], initial=len(self.words))
        return [*starmap(slice, pairwise(ends))]


class Composite(NamedTuple):
    """An imported gate that qtorch lacks. It is kept whole, so that noise rules can match it.

    Its name comes from the imported program, so only `body` says what it does.
    """

    name: str
    angles: tuple[Affine, ...]
    wires: tuple[int, ...]
    controls: tuple[tuple[int, int], ...] = ()
    inverse: bool = False
    condition: tuple[Clause, ...] = ()
    label: str = ""
    body: tuple[Instruction, ...] = ()
    """The gate's definition, on positions in `wires`. It has no measurement or condition."""
    is_standard: bool = False
    """Whether it is Qiskit's standard gate of this name, with these angles."""


Recorded = Instruction | Composite


class CircuitSpec(NamedTuple):
    """Everything about a circuit that its compiled Program depends on."""

    n_wires: int
    parameters: tuple[tuple[str, tuple[int, ...]], ...]
    """(name, shape) for each Parameter."""
    instructions: tuple[Instruction, ...]
    batched: frozenset[int]
    """The keys of the captured tensors that have batch dimensions."""
    registers: tuple[tuple[str, int], ...] = ()
    """(name, number of bits) for each classical register."""
    tensor_shapes: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """(key, shape of one sample) for each captured tensor."""
    weak: frozenset[int] = frozenset()
    """The keys of weakly typed tensors: lists of numbers, which do not set the precision."""

    @property
    def mixed_by(self) -> str | None:
        """The first thing that makes the state mixed, for error messages, or None if it is pure."""
        names = (each.name for each in self.instructions if each.name in _MIXING)
        name = next(names, "a register" if self.registers else None)
        return "jumps" if name in ("lindblad", "jump") else name

    def count_snapshots(self) -> Counter[str]:
        """Return how many snapshots each label has."""
        return Counter([each.word for each in self.instructions if each.name == "snapshot"])

    def register_wires(self) -> dict[str, range]:
        """Return the wires of each register's bits, which a Program numbers after the qubits."""
        wires, first = {}, self.n_wires
        for name, size in self.registers:
            wires[name], first = range(first, first + size), first + size
        return wires
