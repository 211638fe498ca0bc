"""Gates and observables as matrix-product operators, with a tensor (left, out, in, right) per site.

Each is a sum of products of 2x2 matrices. A term's weight goes on one site, its pivot. A bond left
of that numbers the terms' distinct beginnings and one right of it their distinct endings, so a
controlled gate and a Pauli rotation have bonds of 2, and so has a sum of Zs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from qtorch.devices import program as ir
from qtorch.devices.mps.network import Leaf, Numbers, Terms, TooLarge, fixed_leaf
from qtorch.devices.paulis import PAULIS

CODES = {"I": 0, "X": 1, "Y": 2, "Z": 3, "0": 4, "1": 7}
UNITS = 4
"""The code of |i><j| is UNITS + 2 i + j."""

MATRICES = np.concatenate([PAULIS, np.eye(4).reshape(4, 2, 2)])

MOST_TERMS = 1 << 20


class Operator(NamedTuple):
    sites: tuple[int, ...]
    """In ascending order, with a leaf for each."""
    leaves: tuple[Leaf, ...]
    first: int = 0
    varies: bool = False


@lru_cache(maxsize=64)
def passing(bond: int) -> Leaf:
    """Return the tensor of a site that an operator only crosses."""
    return fixed_leaf(
        (bond, 2, 2, bond),
        lambda: (np.arange(bond)[:, None] * (4 * bond + 1) + [0, 3 * bond]).ravel(),
    )


def _states(codes: np.ndarray, is_counted: np.ndarray) -> Iterator[np.ndarray]:
    """Yield for each cut a number for each term's beginning, among the terms counted there."""
    states = np.zeros(len(codes), np.int64)
    for column, counted in zip(codes.T, is_counted, strict=True):
        keys, states = 8 * states + column, np.full(len(codes), -1)
        states[counted] = np.unique(keys[counted], return_inverse=True)[1]
        yield states


def _site_terms(keys: np.ndarray, bond: int, slots: np.ndarray, weights: np.ndarray) -> Terms:
    states, code = np.divmod(keys, 8)
    values, (left, right) = MATRICES.reshape(8, 4)[code] * weights[:, None], np.divmod(states, bond)
    terms, entries = np.nonzero(values)
    return Terms(
        (4 * left[terms] + entries) * bond + right[terms], slots[terms], values[terms, entries]
    )


def from_terms(codes: np.ndarray, pivots: np.ndarray, weights: Terms) -> tuple[Leaf, ...]:
    """Return a leaf for each column of `codes`, whose rows are the `weights`' entries."""
    is_before = pivots >= np.arange(1, codes.shape[1] + 1)[:, None]
    is_after = pivots < np.arange(codes.shape[1])[::-1, None]
    zeros = np.zeros(len(codes), np.int64)
    beginnings = [zeros, *_states(codes, is_before)]
    endings = [zeros, *_states(codes[:, ::-1], is_after)][::-1]
    states = [np.where(b < 0, b.max() + 1 + e, b) for b, e in zip(beginnings, endings, strict=True)]
    leaves = []
    for site, column in enumerate(codes.T):
        left, right = (int(states[cut].max()) + 1 for cut in (site, site + 1))
        keys = 8 * (states[site] * right + states[site + 1]) + column
        plain, is_own = np.unique(keys[pivots != site]), pivots[weights.entries] == site
        slots = np.concatenate([np.full(len(plain), -1), weights.slots[is_own]])
        make = partial(
            _site_terms,
            np.concatenate([plain, keys[weights.entries[is_own]]]),
            right,
            slots,
            np.concatenate([np.ones(len(plain)), weights.weights[is_own]]),
        )
        leaves.append(Leaf((left, 2, 2, right), make, bool((slots < 0).all())))
    return tuple(leaves)


def unit_codes(rows: np.ndarray, columns: np.ndarray | int, width: int) -> np.ndarray:
    """Return the codes of |row><column| on `width` wires, one term for each row."""
    shifts = np.arange(width)[::-1]
    return UNITS + 2 * (rows[:, None] >> shifts & 1) + (np.array(columns)[..., None] >> shifts & 1)


def pair_weights(count: int, first_term: int = 0, first_slot: int = 0) -> Terms:
    """Return the weights of `count` terms that are complex numbers, as pairs in the row."""
    slots = np.arange(2 * count)
    return Terms(first_term + slots // 2, first_slot + slots, np.tile([1, 1j], count))


def constant_weights(values: Sequence[complex] | np.ndarray) -> Terms:
    return Terms(np.arange(len(values)), np.full(len(values), -1), np.array(values, complex))


def _controlled(
    marks: tuple[int | str, ...], codes: np.ndarray, weights: Terms
) -> tuple[Leaf, ...]:
    """`marks` has for each site a column of `codes`, or the "0" or "1" of a control."""
    targets = [site for site, mark in enumerate(marks) if isinstance(mark, int)]
    projector = np.array([0 if isinstance(mark, int) else CODES[mark] for mark in marks])
    terms = np.tile(projector, (len(codes), 1))
    terms[:, targets] = codes[:, [int(marks[site]) for site in targets]]
    if n_controls := len(marks) - len(targets):
        # I - P is one product only for one control.
        opposite = np.where(projector, CODES["0"] + CODES["1"] - projector, 0)
        idle, signs = (
            ([opposite], [1]) if n_controls == 1 else ([0 * projector, projector], [1, -1])
        )
        shifted = weights._replace(entries=weights.entries + len(idle))
        terms = np.concatenate([idle, terms])
        weights = Terms(*map(np.concatenate, zip(constant_weights(signs), shifted, strict=True)))
    pivot = targets[(len(targets) - 1) // 2] if targets else 0
    return from_terms(terms, np.full(len(terms), pivot), weights)


@lru_cache(maxsize=1024)
def _rotation(marks: tuple[int | str, ...], letters: str) -> tuple[Leaf, ...]:
    codes = np.array([[0] * len(letters), [CODES[letter] for letter in letters]], np.int64)
    return _controlled(marks, codes, Terms(np.arange(2), np.arange(2), np.array([1, -1j])))


@lru_cache(maxsize=1024)
def _constant(marks: tuple[int | str, ...], matrix: bytes, width: int) -> tuple[Leaf, ...]:
    entries = np.frombuffer(matrix, complex)
    (places,) = np.nonzero(entries)
    codes = unit_codes(*np.divmod(places, 1 << width), width)
    return _controlled(marks, codes, constant_weights(entries[places]))


@lru_cache(maxsize=256)
def _given(marks: tuple[int | str, ...], width: int, columns: int) -> tuple[Leaf, ...]:
    """Return the leaves of a matrix in the row, or with one column, of amplitudes."""
    codes = unit_codes(*np.divmod(np.arange(columns << width), columns), width)
    return _controlled(marks, codes, pair_weights(len(codes)))


_NOT = PAULIS[1].astype(complex).tobytes()


def first_entry(gate: ir.InputMatrix | ir.Preparation, numbers: Numbers) -> int:
    place = gate.place if isinstance(gate, ir.InputMatrix) else 0
    return numbers.offsets[gate.source] + place * (2 << 2 * len(gate.targets))


def operators_of(
    operation: ir.Operation, sites: Sequence[int], numbers: Numbers
) -> Iterator[Operator]:
    """Yield an operation's operators, first to last, given each wire's site."""

    def arrange(targets: Sequence[int], controls: ir.Controls) -> Iterator[Any]:
        marks: dict[int, int | str] = {sites[wire]: place for place, wire in enumerate(targets)}
        marks.update((sites[wire], str(bit)) for wire, bit in controls)
        return zip(*sorted(marks.items()), strict=True)

    if rotations := ir.rotations_of(operation):
        for word, angle, controls in rotations:
            letters: Mapping[int, str] = dict(word) if word or controls else {0: "I"}
            own, marks = arrange([*letters], controls)
            leaves = _rotation(marks, "".join(letters.values()))
            yield Operator(own, leaves, numbers.circle(angle), bool(angle.terms))
    elif isinstance(operation, ir.Flip):
        target, control = operation
        own, marks = arrange([target], () if control is None else ((control, 1),))
        yield Operator(own, _constant(marks, _NOT, 1))
    else:
        assert isinstance(operation, ir.Dense | ir.InputMatrix | ir.Preparation)
        width = len(operation.targets)
        columns = 1 if isinstance(operation, ir.Preparation) else 1 << width
        if columns << width > MOST_TERMS:
            raise TooLarge(columns**2 << 2 * width)
        own, marks = arrange(operation.targets, getattr(operation, "controls", ()))
        if isinstance(operation, ir.Dense):
            yield Operator(own, _constant(marks, operation.matrix.astype(complex).tobytes(), width))
        else:
            yield Operator(
                own, _given(marks, width, columns), first_entry(operation, numbers), True
            )


def padded(operator: Operator) -> list[Leaf]:
    """Return a leaf for every site from its first to its last."""
    leaves, previous = [operator.leaves[0]], operator.sites[0]
    for site, leaf in zip(operator.sites[1:], operator.leaves[1:], strict=True):
        leaves += [*[passing(leaf.shape[0])] * (site - previous - 1), leaf]
        previous = site
    return leaves
