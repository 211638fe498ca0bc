"""Finds the amplitudes that a program can reach, from its structure and never from its values.

The state is a vector of real numbers, its slots. A slot's label is a basis state, with the bit
IMAGINARY for an imaginary part, so a circuit that keeps the state real has no such slots. Every
Pauli rotation then turns pairs of slots in their plane, and NOTs only rename them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from qtorch.devices import program as ir

MOST_WIRES = 63
IMAGINARY = 1 << MOST_WIRES

SEARCH_BYTES = 64
"""What each slot takes while they are found."""

_ROUNDING = 1e-15
"""A constant below this is a zero, such as the cosine of pi / 2."""

_PART = -1
"""The wire that stands for IMAGINARY."""


class Turns(NamedTuple):
    """Rotation k takes each pair (u, v) up to ends[k + 1] to (c u + s v, c v - s u)."""

    angles: list[ir.Angle]
    """Of which c and s are the cosine and the sine of half."""
    ends: np.ndarray
    pairs: np.ndarray


class Mix(NamedTuple):
    """A real matrix on each row of `slots`. An input A + i B stands for [[A, -B], [B, A]]."""

    slots: np.ndarray
    matrix: np.ndarray | ir.InputMatrix


class Support(NamedTuple):
    labels: np.ndarray
    """In ascending order. Wire 0 is the highest bit of a basis state."""
    first: np.ndarray
    """The slots of the start state's numbers, or the one slot that starts at 1."""
    steps: list[Turns | Mix]
    table_bytes: int


class TooLarge(Exception):
    """A search was given up, when it had found at least so many slots and bytes."""

    def __init__(self, slots: int, needed: int) -> None:
        self.slots, self.needed = slots, needed


def parity(labels: np.ndarray, mask: int) -> np.ndarray:
    return (np.bitwise_count(labels & np.uint64(mask)) & 1).view(bool)


def real_form(word: ir.Word, power: int) -> tuple[list[int], list[int], int]:
    """Return how (-i)**power * word acts on slots: the wires it flips, those that sign, and a sign.

    Its entry in row r is that sign, negated for each signing wire that is 1 in r.
    """
    flipped = [wire for wire, letter in word if letter != "Z"]
    signed = [wire for wire, letter in word if letter != "X"]
    power += len(flipped) + len(signed) - len(word)
    part = [_PART] * (power % 2)
    return flipped + part, signed + part, -1 if power & 2 else 1


def label_bits(n_wires: int) -> dict[int, int]:
    return {_PART: IMAGINARY, **{wire: 1 << n_wires - 1 - wire for wire in range(n_wires)}}


def _whole_turns(angle: ir.Angle) -> int | None:
    """Return the angle in units of pi, if it is a constant and a whole number of them."""
    if angle.terms or abs(math.sin(angle.offset)) > _ROUNDING * max(2, abs(angle.offset)):
        return None
    return round(angle.offset / math.pi) if abs(angle.offset) < 100 else None


def fewest_bits(program: ir.Program) -> Iterator[int]:
    """Yield lower bounds on log2 of the support's size, at gates that act on all of it, quickly.

    After rotations without controls, the support is closed under XOR with each one's flips.
    """
    if program.preparations:
        yield program.n_wires
        return
    basis: list[int] = []
    for operation in program.operations:
        if isinstance(operation, ir.Flip):
            if basis and (control := operation.control) is not None:
                basis = [mask ^ (mask >> control & 1) << operation.target for mask in basis]
            continue
        controls = sum(1 << wire for wire, _ in getattr(operation, "controls", ()))
        if isinstance(operation, ir.Collapse | ir.Conditional) or (
            isinstance(operation, ir.Dense) and not np.all(abs(operation.matrix) > _ROUNDING)
        ):
            controls = sum(1 << wire for wire in operation.wires)
        if controls:
            basis = [mask for mask in basis if not mask & controls]
            continue
        if turns := ir.rotations_of(operation):
            moving = [each for each in turns if _whole_turns(each.angle) is None]
            masks = [sum(1 << wire for wire in each.targets) for each in moving]
        else:
            masks = [1 << wire for wire in operation.targets]
        basis = _independent([*basis, *masks]) if any(masks) else basis
        yield len(basis)


def _independent(masks: Sequence[int]) -> list[int]:
    by_length: dict[int, int] = {}
    for mask in masks:
        while mask.bit_length() in by_length:
            mask ^= by_length[mask.bit_length()]
        if mask:
            by_length[mask.bit_length()] = mask
    return list(by_length.values())


class _Search:
    """Labels stay as they were first written. A CNOT changes only how a wire is read off them."""

    def __init__(self, program: ir.Program, most_slots: float, most_bytes: float) -> None:
        self._limits, self._masks = (most_slots, most_bytes), label_bits(program.n_wires)
        self._flips, self._signs = dict(self._masks), dict(self._masks)
        self._negated = dict.fromkeys(self._masks, False)
        self._labels, self._bytes = np.zeros(1, np.uint64), 0
        if program.start is not None:
            basis = np.arange(1 << program.n_wires, dtype=np.uint64)
            self._labels = np.stack([basis, basis | np.uint64(IMAGINARY)], 1).ravel()
        self._n_first = len(self._labels)
        self._steps: list[Mix | tuple[ir.Angle, np.ndarray]] = []
        for operation in program.operations:
            if isinstance(operation, ir.Flip):
                self._flip(operation)
            elif isinstance(operation, ir.Dense | ir.InputMatrix):
                self._multiply(operation)
            for rotation in ir.rotations_of(operation):
                self._rotate(rotation)

    def _flip(self, flip: ir.Flip) -> None:
        target, control = flip
        self._negated[target] ^= control is None or self._negated[control]
        if control is not None:
            self._signs[target] ^= self._signs[control]
            self._flips[control] ^= self._flips[target]

    def _is_odd(self, labels: np.ndarray, wires: Sequence[int]) -> np.ndarray:
        mask, is_negated = 0, False
        for wire in wires:
            mask, is_negated = mask ^ self._signs[wire], is_negated ^ self._negated[wire]
        return parity(labels, mask) ^ is_negated

    def _where(self, controls: ir.Controls) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots in which the controls hold, and their labels."""
        slots, labels = None, self._labels
        for wire, bit in controls:
            (kept,) = np.nonzero(self._is_odd(labels, [wire]) == bool(bit))
            slots, labels = kept if slots is None else slots[kept], labels[kept]
        return np.arange(len(labels)) if slots is None else slots, labels

    def _require(self, more_slots: int, more_bytes: int) -> None:
        slots, self._bytes = len(self._labels) + more_slots, self._bytes + more_bytes
        needed = SEARCH_BYTES * slots + self._bytes
        if slots > min(self._limits[0], 1 << 32) or needed > self._limits[1]:
            raise TooLarge(slots, needed)

    def _complete(self, slots: np.ndarray, places: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return a table of the sets of slots whose labels differ by `offsets`, adding new ones.

        `places` says which of the offsets each given slot has.
        """
        firsts, rows = np.unique(self._labels[slots] ^ offsets[places], return_inverse=True)
        size = len(firsts) * len(offsets)
        self._require(size - len(slots), 4 * size)
        table = np.full((len(firsts), len(offsets)), -1)
        table[rows, places] = slots
        if size > len(slots):
            rows, places = np.nonzero(table < 0)
            table[rows, places] = len(self._labels) + np.arange(len(rows))
            self._labels = np.concatenate([self._labels, firsts[rows] ^ offsets[places]])
        return table.astype(np.uint32)

    def _scale(self, slots: np.ndarray, factor: float) -> None:
        if len(slots) and factor != 1:
            self._require(0, 8 * len(slots))
            self._steps.append(Mix(slots[:, None], np.array([[factor]], float)))

    def _rotate(self, rotation: ir.Rotation) -> None:
        flipped, signed, sign = real_form(rotation.word, 1)
        slots, labels = self._where(rotation.controls)
        offsets = np.zeros(2, np.uint64)
        for wire in flipped:
            offsets[1] ^= np.uint64(self._flips[wire])
        is_second = self._is_odd(labels, signed) ^ (sign < 0)
        if (count := _whole_turns(rotation.angle)) is None:
            table = self._complete(slots, is_second.view(np.uint8), offsets)
            self._steps.append((rotation.angle, table))
        elif count % 2:
            self._labels[slots] ^= offsets[1]
            self._scale(slots[is_second == (count % 4 == 3)], -1)
        else:
            self._scale(slots, -1 if count % 4 else 1)

    def _multiply(self, gate: ir.Dense | ir.InputMatrix) -> None:
        slots, labels = self._where(gate.controls)
        codes, offsets = np.zeros(len(slots), np.int64), np.zeros(1, np.uint64)
        for wire in (*reversed(gate.targets), _PART):
            codes += len(offsets) * self._is_odd(labels, [wire])
            offsets = np.concatenate([offsets, offsets ^ np.uint64(self._flips[wire])])
        if isinstance(gate, ir.InputMatrix):
            self._steps.append(Mix(self._complete(slots, codes, offsets), gate))
            return
        real, imag = gate.matrix.real, gate.matrix.imag
        matrix = np.block([[real, -imag], [imag, real]]).astype(float)
        is_linked = abs(matrix) > _ROUNDING
        if is_linked.sum() == len(matrix):  # which permutes the slots
            images = is_linked.argmax(0)
            self._labels[slots] ^= offsets[codes] ^ offsets[images[codes]]
            factors = matrix[images[codes], codes]
            for factor in np.unique(factors):
                self._scale(slots[factors == factor], factor)
            return
        _, blocks = scipy.sparse.csgraph.connected_components(is_linked, directed=False)
        for block in np.unique(blocks[codes]):
            (members,), is_inside = np.nonzero(blocks == block), blocks[codes] == block
            places = np.searchsorted(members, codes[is_inside])
            table = self._complete(slots[is_inside], places, offsets[members])
            self._steps.append(Mix(table, matrix[np.ix_(members, members)]))

    def _runs(self, ranks: np.ndarray) -> Iterator[Turns | Mix]:
        """Yield the steps on the sorted slots. A run of turns is short enough to be interrupted."""
        angles, tables, count = list[ir.Angle](), list[np.ndarray](), 0
        self._steps.reverse()
        while self._steps:
            step = self._steps.pop()
            if isinstance(step, Mix):
                yield step._replace(slots=ranks[step.slots].astype(np.int64))
                continue
            angles.append(step[0])
            tables.append(ranks[step[1]])
            count += len(step[1])
            if count > 1 << 24 or not self._steps or isinstance(self._steps[-1], Mix):
                yield Turns(angles, np.cumsum([0, *map(len, tables)]), np.concatenate(tables))
                angles, tables, count = [], [], 0

    def finish(self) -> Support:
        labels = np.zeros_like(self._labels)
        for wire, mask in self._masks.items():
            labels |= self._is_odd(self._labels, [wire]) * np.uint64(mask)
        order, ranks = np.argsort(labels), np.empty(len(labels), np.uint32)
        ranks[order] = np.arange(len(labels))
        first = ranks[: self._n_first].astype(np.int64)
        return Support(labels[order], first, list(self._runs(ranks)), self._bytes)


def find_support(program: ir.Program, most_slots: float, most_bytes: float) -> Support:
    """Return the support of a program of gates and Pauli rotations, or raise TooLarge."""
    found = program.derive(Support, list[Support | TooLarge])
    if found and isinstance(known := found[-1], Support):
        return known
    if not found:
        bound = 1
        for bits in fewest_bits(program):
            if (bound := max(bound, 1 << bits)) > min(most_slots, most_bytes):
                break
        found.append(TooLarge(bound, SEARCH_BYTES * bound))
    least = found[-1]
    assert isinstance(least, TooLarge)
    if least.slots <= most_slots and least.needed <= most_bytes:
        try:
            found.append(support := _Search(program, most_slots, most_bytes).finish())
            return support
        except TooLarge as error:  # a copy, since its traceback holds the search's arrays
            found.append(least := TooLarge(error.slots, error.needed))
    raise TooLarge(least.slots, least.needed)
