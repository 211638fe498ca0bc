"""Writes the generator of an ir.Lindblad as XOR matrices (matrix.py), and gives their parameters.

With the Hamiltonian A, and jump operators J = sum(a[P] P) of the strengths s, the generator is

    L rho = G rho + rho G^H + sum(s J rho J^H),    G = -i A - sum(s J^H J) / 2.

That is a sum of terms z P rho Q + (z P rho Q)^H over pairs of Pauli strings, in which those with
Q = I make up G. Each complex z is a constant times a parameter, which is a product of up to three
of the operation's angles: an angle of A, the strength of a constant jump, or the strength and two
real components of the weights of a jump that varies.

On the coefficients c[S] = trace(S rho), with two bits of the index for each qubit's letter
(I, X, Y, Z = 0, 1, 2, 3), the term adds 2 Re(z phase) c[S ^ P ^ Q] to c[S], where Q S P is that
phase times a Pauli string. On a statevector of (real, imaginary) pairs, z P has two diagonals.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.paulis import PAULIS, PauliString, masks_of, phase_of
from qtorch.devices.caches import cached
from qtorch.devices.ir.relabel import relabel_string
from qtorch.devices.lindblad.matrix import Entries, XorMatrix

_CODES = np.arange(4)
_PHASES = np.einsum(
    "qab,sbc,pcd,qspda->qsp",
    *[PAULIS] * 3,
    PAULIS[_CODES[:, None, None] ^ _CODES[:, None] ^ _CODES] / 2,
)
"""At [q, s, p], the phase by which the product of those three Pauli matrices differs from one."""

ONE = -1
"""Stands for the constant 1 among the factors of a parameter."""


class Generator(NamedTuple):
    """A Lindblad operation without the values of its varying angles, on qubits numbered from 0."""

    n_qubits: int
    words: tuple[PauliString, ...]
    jumps: tuple[tuple[PauliString, ...], ...]
    weights: tuple[tuple[float, ...], ...]
    """For each jump, the real and imaginary parts of its weights, or () if they vary."""

    @staticmethod
    def of(operation: ir.Lindblad, wires: Sequence[int]) -> Generator:
        """Return an operation's generator, in which qubit i is wires[i]."""
        numbers, weights = {wire: i for i, wire in enumerate(wires)}, []
        for first, words in zip(operation.strength_places, operation.jumps, strict=True):
            angles = operation.angles[first + 1 : first + 1 + 2 * len(words)]
            is_constant = not any(angle.terms for angle in angles)
            weights.append(tuple([angle.offset for angle in angles]) if is_constant else ())
        words, *jumps = (
            tuple([relabel_string(word, numbers) for word in each])
            for each in (operation.words, *operation.jumps)
        )
        return Generator(len(wires), words, tuple(jumps), tuple(weights))

    def components(self) -> Iterator[tuple[int, list[tuple[complex, PauliString, int]]]]:
        """Yield each jump's strength, and its J as a sum of (constant, string, angle) products.

        An angle is given by its index, or is ONE.
        """
        first = len(self.words)
        for words, weights in zip(self.jumps, self.weights, strict=True):
            if weights:
                constants = np.array(weights).view(complex).tolist()
                yield first, [(z, word, ONE) for z, word in zip(constants, words, strict=True)]
            else:
                places = range(2 * len(words))
                yield first, [((1, 1j)[i % 2], words[i // 2], first + 1 + i) for i in places]
            first += 1 + 2 * len(words)


class _Term(NamedTuple):
    """parameters[column] * z P rho Q, plus its adjoint. Without a Q, it is part of G."""

    column: int
    z: complex
    left: PauliString
    right: PauliString | None = None


def _product(left: PauliString, right: PauliString) -> tuple[complex, PauliString]:
    phase, letters = 1 + 0j, dict(left)
    for wire, letter in right:
        a, b = "IXYZ".index(letters.pop(wire, "I")), "IXYZ".index(letter)
        phase *= _PHASES[a, 0, b]
        letters |= {wire: "IXYZ"[a ^ b]} if a != b else {}
    return phase, tuple(sorted(letters.items()))


@cached(32 << 20, 32)
def expand(generator: Generator) -> tuple[np.ndarray, list[_Term]]:
    """Return the angles whose product is each parameter, (3, parameters), and the terms."""
    columns = {(index, ONE, ONE): index for index in range(len(generator.words))}
    terms = [_Term(index, -0.5j, word) for index, word in enumerate(generator.words)]
    for strength, parts in generator.components():
        for first, second in combinations_with_replacement(parts, 2):
            (a, left, u), (b, right, v) = first, second
            column = columns.setdefault((strength, u, v), len(columns))
            z, (phase, word) = a * b.conjugate() / (1 + (first is second)), _product(right, left)
            terms += [_Term(column, z, left, right), _Term(column, -(z * phase).real, word)]
    return np.array([*columns]).T, [term for term in terms if term.z]


def _on_coefficients(letters: Mapping[int, list[int]], z: complex, index: np.ndarray) -> np.ndarray:
    phases = np.full(index.shape, z)
    for shift, (p, q) in letters.items():
        phases = phases * _PHASES[q, :, p][index >> shift & 3]
    return 2 * phases.real


@cached(128 << 20, 32)
def superoperator(generator: Generator, varies: tuple[bool, ...]) -> XorMatrix:
    """Return L on Pauli coefficients whose last axes are the qubits'."""
    entries = []
    for column, z, left, right in expand(generator)[1]:
        letters: dict[int, list[int]] = {}
        for side, word in enumerate((left, right or ())):
            for qubit, letter in word:
                shift = 2 * (generator.n_qubits - 1 - qubit)
                letters.setdefault(shift, [0, 0])[side] = "IXYZ".index(letter)
        flip = sum((p ^ q) << shift for shift, (p, q) in letters.items())
        bits = sum(3 << shift for shift in letters)
        entries.append(Entries(column, flip, bits, partial(_on_coefficients, letters, z)))
    return XorMatrix(entries, varies)


def _signed(weight: float, mask: int, index: np.ndarray) -> np.ndarray:
    return np.where(np.bitwise_count(index & mask) & 1, -weight, weight)


def _pauli_entries(column: int, z: complex, word: PauliString, n_qubits: int) -> Iterator[Entries]:
    """Yield the entries of z P, on a statevector of (real, imaginary) pairs."""
    flip, signs = masks_of(word, {qubit: 1 << n_qubits - qubit for qubit, _ in word})
    z *= phase_of(flip, signs).conjugate()
    for part, weight in enumerate((z.real, -z.imag)):
        if weight:
            yield Entries(column, flip | part, signs | part, partial(_signed, weight, signs | part))


@cached(128 << 20, 32)
def effective_hamiltonian(generator: Generator, varies: tuple[bool, ...]) -> XorMatrix:
    """Return G, which evolves a statevector between its jumps."""
    terms = (term for term in expand(generator)[1] if term.right is None)
    return XorMatrix([e for t in terms for e in _pauli_entries(*t[:3], generator.n_qubits)], varies)


@cached(32 << 20, 32)
def jump_operators(generator: Generator, varies: tuple[bool, ...]) -> XorMatrix:
    """Return I + sum(J) on a statevector. The parameters are the angles, and then I's factor."""
    terms: list[tuple[int, complex, PauliString]] = [(len(varies) - 1, 1, ())]
    for _, parts in generator._replace(weights=((),) * len(generator.jumps)).components():
        terms += [(angle, z, word) for z, word, angle in parts]
    return XorMatrix([e for t in terms for e in _pauli_entries(*t, generator.n_qubits)], varies)


def find_varying(operations: Sequence[ir.Lindblad], factors: np.ndarray) -> tuple[bool, ...]:
    """Return whether each parameter depends on the inputs, in any of some equal operations."""
    angles = zip(*[each.angles for each in operations], strict=True)
    varies = np.array([any(angle.terms for angle in same) for same in angles] + [False])
    return tuple(varies[factors].any(0).tolist())
