"""Finds the support of a sparse statevector: a reachability search over basis states.

The state has a real slot for each real or imaginary part that the circuit can reach, and these
slots are its support. A slot's label is a basis state, with one more bit for an imaginary part
(support.py). The search starts from the initial state's labels and follows their set S gate by
gate. The rotation by the angle t about a Pauli string P is exp(-i t P / 2). It flips the label bits
in a mask m: those of P's Xs and Ys, and also the imaginary bit if -i P is imaginary, that is if P
has an even number of Ys. With | for union and ^ for XOR, it gives

    S <- S | {label ^ m for each label in S that satisfies the controls}

Its pairs (label, label ^ m) are recorded as Givens rotations, ordered so that their values (u, v)
go to (c u + s v, c v - s u), with c = cos(t / 2) and s = sin(t / 2). A matrix adds the labels that
its nonzero entries connect, and one that is given at run time (an InputMatrix) counts as full. X
and CNOT only update a frame, the affine map over GF(2) from labels to the wires' bits. A rotation
by a constant k pi, for a small integer k, only permutes labels and changes signs.

A gate's work follows the labels that satisfy its controls, since its partners are among those. The
search picks them out by reading a byte or two of each label, and pairs them by sorting. On 64 wires
or more, where no readout can show a global phase, a rotation about a string of Zs becomes a phase
on the labels of the rarer parity alone.

The result is a Support. It has the sorted labels, of shape (slots, words), the slots of the
initial state's real numbers, and steps of two kinds, whose tables hold the indices of slots:

    GivensRotations, a run of consecutive rotations:
        pairs: (pairs, 2), the slots of each u and v
        indptr: (rotations + 1,), where each rotation's pairs begin, and where the last one's end
    SlotMatrix, a matrix that multiplies each of some disjoint sets of d slots:
        slots: (sets, d)
        matrix: real, (d, d), or an InputMatrix A + i B, which acts as [[A, -B], [B, A]]

The search has limits on slots, memory and time. Now and then it looks ahead: a quick pass over the
remaining gates, on a sample of the labels, estimates a lower bound on their cost. If that exceeds a
limit, the search gives up early. The bound can be loose, so a search may also run until it reaches
a limit. Time is counted by a model of the work, not by a clock, so that the choice of simulator
does not depend on the machine's load.
"""

from __future__ import annotations

import copy
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from qtorch.devices import caches, ir, memory
from qtorch.devices.algebra import bitstrings
from qtorch.devices.algebra.clifford import CnotFrame
from qtorch.devices.ir.modifiers import scaled
from qtorch.devices.progress import Progress
from qtorch.devices.sparse.sums import PauliSumMatrices
from qtorch.devices.sparse.support import (
    ROUNDING,
    GivensRotations,
    RealOrInputMatrix,
    SlotMatrix,
    SlotSnapshot,
    Support,
    log2_size_bounds,
    multiple_of_pi,
    real_form,
)
from qtorch.devices.subspace.labels import IMAGINARY_WIRE, count_words, label_bits

SEARCH_BYTES, _WORD_BYTES = 96, 40
"""The bytes that each slot takes during the search, and those for each further word of a label."""

LOOK_AHEAD_SECONDS, _LOOK_AHEAD_BYTES = 0.2, 256 << 20
"""The least modelled time that a search takes before it first looks ahead, unless its slots take
this much memory sooner."""

_HOPELESS = 1000
"""A look-ahead stops once it passes a limit this many times over. Stopping at the limit itself
would have the error message suggest that the job nearly fits."""

GATE_SECONDS, _SLOT_SECONDS, _ENTRY_SECONDS = 5e-5, 1e-9, 3e-8
"""The model of a gate's time: a fixed part, a part per slot, and a part per table entry."""

_LONG_ENTRY_SECONDS, _WORD_SECONDS = 1.5e-7, 2e-8
"""With labels of several words, an entry takes the first time, plus the second for each word."""

_PAIRS_PER_RUN = 1 << 20
"""A run of rotations is closed once it has this many pairs."""
_SAMPLED_SLOTS, _SAFETY = 4096, 0.8
"""A look-ahead's sample size, and a factor that lowers its bound to cover the sampling error."""

_MOST_KNOWN, _LEAST_GROWTH = 1 << 23, 1 / 16
"""A look-ahead lists up to _MOST_KNOWN labels of one word, or fewer long ones. It applies a gate to
that list only if the gate would enlarge it by more than the fraction _LEAST_GROWTH."""

_FEW_UNVARIED = 8
"""If the labels all agree in more wires than this, a look-ahead without a list is tried first."""

_EMPTY = (1 << 32) - 1
"""Marks an entry of a table that has no slot yet. So there can be at most this many slots."""


class SearchCost(NamedTuple):
    """What a search has taken, or its limits."""

    slots: float
    bytes: float
    seconds: float

    def exceeds(self, limits: SearchCost) -> bool:
        return any(cost > limit for cost, limit in zip(self, limits, strict=True))


class SupportTooLarge(Exception):
    """A search was given up, since it would take at least `cost`."""

    def __init__(self, cost: SearchCost) -> None:
        self.cost = cost


def _slot_bytes(n_wires: int) -> int:
    return SEARCH_BYTES + _WORD_BYTES * (count_words(n_wires) - 1)


class _LabelPropagator(ABC):
    """Takes a set of labels through gates. Subclasses say what to record.

    X and CNOT leave the labels alone, and update `frame`: a wire's bit is a label's parity under
    frame.signs[wire], and flipping the wire XORs the label with frame.flips[wire]. A mask such
    as `signs` may have the flag `_negated`, above a label's bits, which negates its parity.
    `labels` is (labels, words), `places` are indices into it, and `flips` is (1, words).
    """

    def __init__(self, n_wires: int, labels: np.ndarray) -> None:
        self.labels, self._masks, self._words = labels, label_bits(n_wires), labels.shape[1]
        self._negated = self._masks[IMAGINARY_WIRE] << 1
        self.frame = CnotFrame(self._masks, self._negated)
        self.table_bytes = self.seconds = 0.0
        self._entry_seconds = (
            _ENTRY_SECONDS
            if self._words == 1
            else _LONG_ENTRY_SECONDS + _WORD_SECONDS * self._words
        )

    @abstractmethod
    def _givens(
        self, angle: ir.Angle, conditions: Sequence[int], signs: int, flips: np.ndarray
    ) -> None:
        """Account for a rotation that pairs each label in `_where(conditions)` with label ^ flips.

        The label of even parity under `signs` is the first of its pair.
        """

    @abstractmethod
    def _dense_matrix(
        self,
        places: np.ndarray,
        members: np.ndarray,
        offsets: np.ndarray,
        matrix: RealOrInputMatrix,
    ) -> None:
        """Account for a real (d, d) matrix that mixes the amplitudes within sets of d labels.

        `offsets` has the shape (d, words), and a set is base ^ offsets for some label `base`.
        `places` selects the labels that the matrix acts on, and `members` has the same length: the
        label at places[i] is base ^ offsets[members[i]]. The rest of its set may be new labels.
        """

    @abstractmethod
    def _scale(self, places: np.ndarray, factor: float) -> None:
        """Account for a multiplication of the amplitudes at `places` by a constant."""

    @abstractmethod
    def _permute(self, places: np.ndarray, flips: np.ndarray) -> None:
        """Move the amplitudes at `places` to their labels XOR `flips`, one or one for each."""

    def apply(self, operation: ir.Operation) -> None:
        if isinstance(operation, ir.XGate):
            self.frame.follow(operation.target, operation.control)
        elif isinstance(operation, ir.ConstantMatrix | ir.InputMatrix):
            self._multiply(operation)
        for rotation in ir.gadgets_of(operation):
            self._rotate(rotation)

    def true_labels(self) -> np.ndarray:
        """Return the labels with the frame applied, so that each wire is in its own bit."""
        changes = {wire: self.frame.signs[wire] ^ mask for wire, mask in self._masks.items()}
        negated = sum(self._masks[wire] for wire, mask in changes.items() if mask >= self._negated)
        result = self.labels ^ self._pack(negated)
        for wire, mask in changes.items():
            if mask := mask & self._negated - 1:
                word, bit = divmod(self._masks[wire].bit_length() - 1, bitstrings.WORD_BITS)
                result[:, -1 - word] ^= self._is_odd(mask) * np.uint64(1 << bit)
        return result

    def _pack(self, mask: int) -> np.ndarray:
        return bitstrings.pack([mask], self._words)

    def _parity(self, mask: int) -> np.ndarray:
        return bitstrings.parity(self.labels, mask)

    def _is_odd(self, signs: int, labels: np.ndarray | None = None) -> np.ndarray:
        """Return the parity under `signs` of the given labels, or of all."""
        mask = signs & self._negated - 1
        is_odd = self._parity(mask) if labels is None else bitstrings.parity(labels, mask)
        return is_odd if mask == signs else ~is_odd

    def _conditions(self, controls: ir.Controls) -> list[int]:
        """Return the masks under all of which a label is odd if it satisfies the controls."""
        return [self.frame.signs[wire] ^ (0 if bit else self._negated) for wire, bit in controls]

    def _where(self, conditions: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the places whose labels are odd under all these masks, and those labels."""
        if not conditions:
            return np.arange(len(self.labels)), self.labels
        (places,) = functools.reduce(np.logical_and, map(self._is_odd, conditions)).nonzero()
        return places, self.labels.take(places, 0)

    def _count(self, slots: float, entries: float, entry_bytes: int) -> None:
        """Add the modelled cost of a gate with a table of `entries`, on a support of `slots`."""
        self.table_bytes += entry_bytes * entries
        self.seconds += GATE_SECONDS + _SLOT_SECONDS * slots + self._entry_seconds * entries

    def _in_frame(self, word: ir.PauliString, factor: complex) -> tuple[int, int]:
        """Return the masks `flips` and `signs` with which factor * word acts on the labels."""
        x, z, sign = real_form(word, factor, self._masks)
        flips, signs = 0, self._negated if sign < 0 else 0
        for wire in (*dict(word), IMAGINARY_WIRE):
            if x & self._masks[wire]:
                flips ^= self.frame.flips[wire]
            if z & self._masks[wire]:
                signs ^= self.frame.signs[wire]
        return flips, signs

    def _rotate(self, rotation: ir.PauliGadget) -> None:
        word, angle, conditions = rotation.word, rotation.angle, self._conditions(rotation.controls)
        if self._words > 1 and not conditions and not rotation.targets:
            # Up to a global phase, exp(-i t Z / 2) is exp(i t) on odd labels, or exp(-i t) on even.
            _, odd = self._in_frame(word, 1)
            is_rare = 2 * np.count_nonzero(self._is_odd(odd)) <= len(self.labels)
            word, angle = (), scaled(angle, -2 if is_rare else 2)
            conditions = [odd if is_rare else odd ^ self._negated]
        flips, signs = self._in_frame(word, -1j)
        if (count := multiple_of_pi(angle)) is None:
            self._givens(angle, conditions, signs, self._pack(flips))
            return
        places, labels = self._where(conditions)
        if count % 2:
            is_second = self._is_odd(signs, labels)
            self._permute(places, self._pack(flips))
            self._scale(places[is_second == (count % 4 == 3)], -1)
        else:
            self._scale(places, -1 if count % 4 else 1)

    def _multiply(self, gate: ir.ConstantMatrix | ir.InputMatrix) -> None:
        """Take the labels through a matrix A + i B, in its real form [[A, -B], [B, A]].

        `codes` has each label's index in that form: the imaginary bit highest, then the targets'
        bits. A constant matrix is split into the blocks that its nonzeros connect.
        """
        places, labels = self._where(self._conditions(gate.controls))
        codes, offsets = np.zeros(len(places), np.int64), self._pack(0)
        for wire in (*reversed(gate.targets), IMAGINARY_WIRE):
            codes += len(offsets) * self._is_odd(self.frame.signs[wire], labels)
            offsets = np.concatenate([offsets, offsets ^ self._pack(self.frame.flips[wire])])
        if isinstance(gate, ir.InputMatrix):
            self._dense_matrix(places, codes, offsets, gate)
            return
        real, imag = gate.matrix.real, gate.matrix.imag
        matrix = np.block([[real, -imag], [imag, real]]).astype(float)
        is_linked = abs(matrix) > ROUNDING
        if is_linked.sum() == len(matrix):  # one entry per column: a permutation with factors
            images = is_linked.argmax(0)
            self._permute(places, offsets[codes] ^ offsets[images[codes]])
            factors = matrix[images[codes], codes]
            for factor in np.unique(factors):
                self._scale(places[factors == factor], factor)
            return
        _, blocks = scipy.sparse.csgraph.connected_components(is_linked, directed=False)
        for block in np.unique(blocks[codes]):
            (members,), is_inside = np.nonzero(blocks == block), blocks[codes] == block
            positions = np.searchsorted(members, codes[is_inside])
            self._dense_matrix(
                places[is_inside], positions, offsets[members], matrix[np.ix_(members, members)]
            )


def _varied_bits(labels: np.ndarray) -> int:
    """Return the mask of the bits in which the labels do not all agree."""
    return bitstrings.as_int(np.bitwise_or.reduce(labels) ^ np.bitwise_and.reduce(labels))


class _LookAhead(_LabelPropagator):
    """Estimates a lower bound on a search's remaining cost, from a subset of the support.

    `labels` is a random sample of the subset, in which each label stands for `_weight` labels.
    Until the subset has `most_known` labels, `known` lists them all. Only the gates that add many
    labels are applied to that list, so the work is a few passes over its final size. After that, or
    once a permutation has set `known` to None, the subset grows only where a gate flips a bit in
    which all labels agree, since then every partner is new.
    """

    def __init__(self, search: _LabelPropagator, n_wires: int, most_known: float) -> None:
        super().__init__(n_wires, search.labels)
        self.frame = copy.deepcopy(search.frame)
        self._varied = _varied_bits(self.labels)
        """The mask of the bits in which the labels may differ."""
        self._random, self._weight, self._most_known = np.random.default_rng(0), 1.0, most_known
        self.known: np.ndarray | None = None
        if most_known:
            self._list(self.labels)
        self._thin()

    def _list(self, labels: np.ndarray) -> None:
        """Make these labels the known ones. A stable sort merges the runs that are sorted."""
        self.known = labels.take(np.argsort(bitstrings.sort_keys(labels), stable=True), 0)
        self._keys = bitstrings.sort_keys(self.known)

    @property
    def slots(self) -> float:
        return self._weight * len(self.labels)

    def _thin(self) -> None:
        """Cut the sample down to _SAMPLED_SLOTS labels, and raise its weight to match."""
        count = min(len(self.labels), _SAMPLED_SLOTS)
        self._weight *= len(self.labels) / count
        self.labels = self._random.choice(self.labels, count, replace=False)

    def _givens(
        self, angle: ir.Angle, conditions: Sequence[int], signs: int, flips: np.ndarray
    ) -> None:
        partners, flipped = self._where(conditions)[1] ^ flips, bitstrings.as_int(flips)
        entries = self._weight * len(partners)
        if self.known is not None and len(self.known) < self._most_known:
            least = _LEAST_GROWTH * len(self.labels)
            if len(partners) > least and np.sum(~bitstrings.contains(self._keys, partners)) > least:
                self.labels, self._weight = self.known, 1.0
                partners = self._where(conditions)[1] ^ flips
                new = partners[~bitstrings.contains(self._keys, partners)]
                self._list(np.concatenate([self.known, new]))
                self.labels = self.known
                self._thin()
                self._varied |= flipped
        elif len(partners) and flipped & ~self._varied:
            self.labels = np.concatenate([self.labels, partners])
            self._thin()
            self._varied |= flipped
        self._count(self.slots, entries, 4)

    def _dense_matrix(
        self,
        places: np.ndarray,
        members: np.ndarray,
        offsets: np.ndarray,
        matrix: RealOrInputMatrix,
    ) -> None:
        self._count(self.slots, self._weight * len(places), 8)

    def _scale(self, places: np.ndarray, factor: float) -> None:
        self._count(self.slots, self._weight * len(places) * (factor != 1), 8)

    def _permute(self, places: np.ndarray, flips: np.ndarray) -> None:
        self.labels[places] ^= flips
        self._varied |= bitstrings.as_int(np.bitwise_or.reduce(flips))
        self.known = None

    def _multiply(self, gate: ir.ConstantMatrix | ir.InputMatrix) -> None:
        super()._multiply(gate)
        # The gate may also flip these bits in labels that the sample lacks.
        for wire in (*gate.targets, IMAGINARY_WIRE):
            self._varied |= self.frame.flips[wire]


class _SupportSearch(_LabelPropagator):
    """Follows the whole support, and records each gate's table of slots.

    Slots are numbered as they are found, so a label's place is its slot. `labels` is the start of
    `_rows`, which has room for more. `_columns` holds the same bytes transposed, (bytes, room), so
    that a control is tested without reading whole labels.
    """

    def __init__(self, program: ir.Program, limits: SearchCost) -> None:
        self._rows = np.zeros((1, count_words(program.n_wires)), np.uint64)
        super().__init__(program.n_wires, self._rows)
        self._columns = self._rows.view(np.uint8).T.copy()
        self._program, self._limits, self._progress = program, limits, Progress("sparse")
        self._slot_bytes = _slot_bytes(program.n_wires)
        self._bytes_beside_caches = limits.bytes - caches.held_bytes()
        if program.start is not None:
            self._require((2 << program.n_wires) - 1)
            basis = np.arange(1 << program.n_wires, dtype=np.uint64)[:, None]
            parts = basis, basis | self._pack(self._masks[IMAGINARY_WIRE])
            self._add(np.stack(parts, 1).reshape(-1, 1)[1:])
        self._steps: list[GivensRotations | SlotMatrix | SlotSnapshot] = []
        self._snapshot_labels = self._rows[:0]
        self._angles, self._pairs, self._n_pairs = list[ir.Angle](), list[np.ndarray](), 0

    def _cost(self, slots: float, more_bytes: float = 0, more_seconds: float = 0) -> SearchCost:
        needed = self._slot_bytes * slots + self.table_bytes + more_bytes
        return SearchCost(slots, needed, self.seconds + more_seconds)

    def _require(self, more_slots: int) -> None:
        """Raise SupportTooLarge unless `more_slots` fit. Release the caches if that makes room."""
        if (cost := self._cost(len(self.labels) + more_slots)).exceeds(self._limits):
            raise SupportTooLarge(cost)
        if cost.bytes > self._bytes_beside_caches:
            caches.release()
            self._bytes_beside_caches = self._limits.bytes

    def _parity(self, mask: int) -> np.ndarray:
        columns = self._columns[:, : len(self.labels)]
        return bitstrings.digit_parity(columns, self._pack(mask)[0].view(np.uint8))

    def _add(self, labels: np.ndarray) -> np.ndarray:
        """Add new labels, and return their slots."""
        old, new = len(self.labels), len(self.labels) + len(labels)
        if new > len(self._rows):
            room, columns = new + old // 2 | 1, self._columns[:, :old]  # odd strides suit caches
            self._rows = np.empty((room, self._words), np.uint64)
            self._columns = np.empty((len(columns), room), np.uint8)
            self._rows[:old], self._columns[:, :old] = self.labels, columns
        self._rows[old:new], self._columns[:, old:new] = labels, labels.view(np.uint8).T
        self.labels = self._rows[:new]
        return np.arange(old, new)

    def _complete_sets(
        self, places: np.ndarray, members: np.ndarray, offsets: np.ndarray, entry_bytes: int
    ) -> np.ndarray:
        """Return the slots of each set of `_dense_matrix`, (sets, d), and add those it lacks."""
        bases, rows = bitstrings.distinct(self.labels.take(places, 0) ^ offsets.take(members, 0))
        size = len(bases) * len(offsets)
        self._count(len(self.labels), size, entry_bytes)
        self._require(size - len(places))
        table = np.full(size, _EMPTY, np.uint32)
        table[rows * len(offsets) + members] = places
        if size > len(places):
            (empty,) = np.nonzero(table == _EMPTY)
            rows, members = np.divmod(empty, len(offsets))
            table[empty] = self._add(bases.take(rows, 0) ^ offsets.take(members, 0))
        return table.reshape(-1, len(offsets))

    def _givens(
        self, angle: ir.Angle, conditions: Sequence[int], signs: int, flips: np.ndarray
    ) -> None:
        places, labels = self._where(conditions)
        offsets = np.concatenate([self._pack(0), flips])
        pairs = self._complete_sets(places, self._is_odd(signs, labels).view(np.uint8), offsets, 4)
        self._angles.append(angle)
        self._pairs.append(pairs)
        self._n_pairs += len(pairs)
        if self._n_pairs >= _PAIRS_PER_RUN:
            self._end_run()

    def _end_run(self) -> None:
        """Close the pending rotations as one step."""
        if self._angles:
            indptr = np.cumsum([0, *map(len, self._pairs)])
            self._steps.append(GivensRotations(self._angles, indptr, np.concatenate(self._pairs)))
            self._angles, self._pairs, self._n_pairs = [], [], 0

    def _dense_matrix(
        self,
        places: np.ndarray,
        members: np.ndarray,
        offsets: np.ndarray,
        matrix: RealOrInputMatrix,
    ) -> None:
        table = self._complete_sets(places, members, offsets, 8).astype(np.int64)
        self._end_run()
        self._steps.append(SlotMatrix(table, matrix))

    def _scale(self, places: np.ndarray, factor: float) -> None:
        self._count(len(self.labels), len(places) * (factor != 1), 8)
        self._require(0)
        if len(places) and factor != 1:
            self._end_run()
            self._steps.append(
                SlotMatrix(places[:, None].astype(np.int64), np.array([[factor]], float))
            )

    def _permute(self, places: np.ndarray, flips: np.ndarray) -> None:
        self.labels[places] ^= flips
        flipped = flips.view(np.uint8)
        for byte in np.flatnonzero(flipped.any(0)):
            self._columns[byte, places] ^= flipped[:, byte]

    def _snapshot(self) -> None:
        order = bitstrings.sort_order(labels := self.true_labels())
        is_new = not np.array_equal(labels := labels.take(order, 0), self._snapshot_labels)
        self._count(len(order), len(order), 8 + is_new * _slot_bytes(self._program.n_wires))
        self._require(0)
        self._end_run()
        self._snapshot_labels = labels if is_new else self._snapshot_labels
        self._steps.append(SlotSnapshot(order.astype(np.int64), self._snapshot_labels))

    def _describe(self, done: int) -> str:
        return (
            f"{done} of {len(self._program.operations)} operations reach {len(self.labels)} "
            f"numbers, with tables of {memory.format_bytes(int(self.table_bytes))}"
        )

    def _require_room_for(
        self, bound: _LookAhead, slots: float, more_bytes: float = 0, slack: float = 1
    ) -> None:
        slots = max(len(self.labels if bound.known is None else bound.known), _SAFETY * slots)
        more_bytes += bound.table_bytes
        cost = self._cost(slots, _SAFETY * more_bytes, _SAFETY * bound.seconds)
        if cost.exceeds(SearchCost(*[slack * limit for limit in self._limits])):
            raise SupportTooLarge(cost)

    def _bound(self, done: int, most_known: float) -> _LookAhead:
        """Look ahead from operation `done` on, and give up if that passes a limit."""
        bound = _LookAhead(self, self._program.n_wires, most_known)
        for operation in self._program.operations[done:]:
            bound.apply(operation)
            if not isinstance(operation, ir.XGate):
                self._require_room_for(bound, bound.slots, slack=_HOPELESS)
                self._progress.report(self._describe, done)
        self._require_room_for(bound, bound.slots)
        return bound

    def _look_ahead(self, done: int) -> None:
        """Give up if the remaining gates and the Pauli sums' matrices look set to pass a limit."""
        program, limits = self._program, self._limits
        # Particles that spread over many wires add too little at each gate for a list to follow.
        if program.n_wires - _varied_bits(self.labels).bit_count() > _FEW_UNVARIED:
            self._bound(done, 0)
        room = (self._bytes_beside_caches - self.table_bytes) / self._slot_bytes
        most_known = _MOST_KNOWN * _ENTRY_SECONDS / self._entry_seconds
        bound = self._bound(done, min(most_known, limits.slots + 1, room))
        known = bound.known
        sums = [each.sums for each in program.readouts if isinstance(each, ir.Expectations)]
        n_strings = (
            sum(len(terms) for each in sums for terms in each) if program.shots is None else 0
        )
        # A Pauli string has at most one entry for each slot, of 8 bytes in float32.
        if known is not None and 8 * len(known) * n_strings > limits.bytes:
            bound.labels, slots = known, bound.slots
            labels, _ = bitstrings.distinct(bound.true_labels())
            matrices = [PauliSumMatrices(each, labels, program.n_wires) for each in sums]
            self._require_room_for(bound, slots, 8 * sum(each.n_entries for each in matrices))

    def run(self) -> Support:
        """Follow every gate, and then renumber the slots in the order of their final labels."""
        operations, n_initial = self._program.operations, len(self.labels)
        # Look-aheads are spaced so that they take a small share of the search.
        n_gates = sum(not isinstance(each, ir.XGate) for each in operations)
        next_seconds, next_slots = max(LOOK_AHEAD_SECONDS, 8 * GATE_SECONDS * n_gates), 0.0
        for index, operation in enumerate(operations):
            is_large = not next_slots and len(self.labels) * self._slot_bytes > _LOOK_AHEAD_BYTES
            if is_large or (self.seconds >= next_seconds and len(self.labels) >= next_slots):
                self._look_ahead(index)
                next_seconds, next_slots = 3 * self.seconds, 1.5 * len(self.labels)
            if isinstance(operation, ir.Snapshot):
                self._snapshot()
            else:
                self.apply(operation)
            self._progress.report(self._describe, index + 1)
        self._end_run()
        labels = self.true_labels()
        del self.labels, self._rows, self._columns
        order, ranks = bitstrings.sort_order(labels), np.empty(len(labels), np.uint32)
        ranks[order] = np.arange(len(labels))
        for step in self._steps:
            table = step.pairs if isinstance(step, GivensRotations) else step.slots
            table[...] = ranks[table]
        return Support(labels.take(order, 0), ranks[:n_initial].astype(np.int64), self._steps)


def find_support(program: ir.Program, limits: SearchCost) -> Support:
    """Return the support of a program of gates and Pauli rotations, or raise SupportTooLarge.

    Failures are remembered. A later call fails at once, unless each limit that was exceeded has
    since risen by at least 25%, and to at least the cost that the failed search reported.
    """
    limits = limits._replace(slots=min(limits.slots, _EMPTY))
    failures = program.derive(SupportTooLarge, list[tuple[SearchCost, SearchCost]])
    for cost, retry_at in failures:
        if retry_at.exceeds(limits):
            raise SupportTooLarge(cost)
    # The frame has masks of up to n_wires bits for each wire.
    slot_bytes, frame_bytes = _slot_bytes(program.n_wires), program.n_wires**2 // 2
    for bits in itertools.chain([0], log2_size_bounds(program)):
        cost = SearchCost(
            1 << bits, frame_bytes + (slot_bytes << bits), _SLOT_SECONDS * frame_bytes
        )
        if cost.exceeds(limits):
            break
    else:
        try:
            return _SupportSearch(program, limits).run()
        except SupportTooLarge as error:  # keep only the cost: the traceback holds the arrays
            cost = error.cost
        except MemoryError:  # another process may have taken memory since the limits were set
            cost = SearchCost(0, 1.25 * limits.bytes, 0)
    pairs = zip(cost, limits, strict=True)
    failures.append(
        (
            cost,
            SearchCost(
                *[max(needed, 1.25 * limit) if needed > limit else 0 for needed, limit in pairs]
            ),
        )
    )
    raise SupportTooLarge(cost)
