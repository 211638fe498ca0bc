"""Pauli sums as real symmetric sparse matrices (CSR) on the support of a sparse statevector.

The state x is real, of shape (rows, jets, slots). The support has a slot for each reachable real or
imaginary part, and each slot has a label: a basis state, with one more bit for an imaginary part
(support.py). A row is one sample of the batch, and a jet is a hyper-dual number whose 2**k
components hold a value and all its mixed derivatives along k directions.

A Pauli string's X mask has the bits of its Xs and Ys, and its Z mask those of its Zs and Ys. With
an odd number of Ys, both also have the imaginary bit. In the matrix M of a Pauli sum H, the strings
j that share an X mask m fill the same entries:

    M[r, r ^ m] = sum_j c_j (-1)**parity(r & z_j), for the labels r and r ^ m in the support
    <H> = x^T M x, whose gradient with respect to x is 2 M x

Here z_j is a string's Z mask and c_j its weight, times (-1)**(y // 2) if it has y Ys. The ^ between
labels is XOR, and parity counts set bits modulo 2. Entries outside the support are dropped, since x
is zero there. Only U is stored, with M = U + U^T. A row of U is called a line, to tell it from a
row of the batch. kernels.py has the loops that build and apply U.

A few particles on many wires meet few of the strings, so a slot does not visit them all. The
reference label has each bit's commonest value, and a slot visits only the strings that are listed
under the bits in which it differs from the reference:

- Off the diagonal, a group is listed under one bit of m, its pivot. Just one of r and r ^ m differs
  from the reference there, and the entry goes into that one's line.
- A diagonal string is listed under each bit of z_j, and adds its change from its value at the
  reference. The sum's own value at the reference, d, is left. A single sum has it on its diagonal.
  Several share one more matrix, the identity, and each adds d x^T x to its expectation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import memory
from qtorch.devices.algebra import bitstrings
from qtorch.devices.algebra.paulis import PauliSum
from qtorch.devices.progress import Progress
from qtorch.devices.sparse import job, launcher
from qtorch.devices.sparse.support import real_form
from qtorch.devices.subspace.labels import IMAGINARY_WIRE, is_imaginary, label_bits, sample_of

_SLOTS_FOR_REFERENCE, _SLOTS_FOR_SIZE = 256, 24
"""How many slots are sampled to choose the reference, and to estimate the matrices' size."""


class PauliIndex(NamedTuple):
    """Pauli sums' strings, listed under the bits of a label, which count from the lowest.

    Masks have the shape (masks, words), and the other arrays are vectors of int64 or float64. An
    indptr says where each range begins, and where the last one ends. An owner is a sum's index.
    """

    reference: np.ndarray
    constant: np.ndarray
    """One number, which the last sum has on its whole diagonal."""
    pivot_indptr: np.ndarray
    """Each bit's range of groups, in `x_masks` and `group_owners`."""
    x_masks: np.ndarray
    group_owners: np.ndarray
    group_indptr: np.ndarray
    """Each group's range of strings, in `z_masks` and `coefficients`."""
    z_masks: np.ndarray
    coefficients: np.ndarray
    bit_indptr: np.ndarray
    """Each bit's range in `bit_strings`, which holds indices into the three arrays after it."""
    bit_strings: np.ndarray
    diagonal_masks: np.ndarray
    diagonal_owners: np.ndarray
    diagonal_changes: np.ndarray
    """What a diagonal string adds where its sign is not the one at the reference."""


def _choose_reference(labels: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the reference, and for each bit the estimated share of labels that differ from it."""
    ones = bitstrings.unpack(sample_of(labels, _SLOTS_FOR_REFERENCE)).mean(0)
    return int.from_bytes(np.packbits(ones > 0.5).tobytes()), np.minimum(ones, 1 - ones)[::-1]


def _index(
    sums: Sequence[PauliSum], labels: np.ndarray, n_wires: int
) -> tuple[PauliIndex, np.ndarray, float]:
    """Return the index, each sum's value at the reference, and the mean visits of a slot."""
    masks, is_real, n_words = label_bits(n_wires), not is_imaginary(labels[-1]), labels.shape[1]
    reference, shares = _choose_reference(labels)
    groups: dict[tuple[int, int], list[tuple[int, float]]] = defaultdict(list)
    diagonal, constants = list[tuple[int, int, float]](), np.zeros(len(sums))
    for owner, terms in enumerate(sums):
        for weight, string in terms:
            x_mask, z_mask, sign = real_form(string, 1, masks)
            if not x_mask:
                value = -weight if (z_mask & reference).bit_count() % 2 else weight
                constants[owner] += value
                diagonal.append((z_mask, owner, -2 * value))
            elif x_mask < masks[IMAGINARY_WIRE] or not is_real:  # otherwise it adds 0
                groups[owner, x_mask].append((z_mask, sign * weight))
    share_of, edges = shares.tolist().__getitem__, np.arange(len(shares) + 1)
    keys = sorted((min(bitstrings.set_bits(x), key=share_of), owner, x) for owner, x in groups)
    members = [groups[key[1:]] for key in keys]
    strings = [string for each in members for string in each]
    listed = [(b, i) for i, (z, _, _) in enumerate(diagonal) for b in bitstrings.set_bits(z)]
    bits, bit_strings = np.array(sorted(listed), np.int64).reshape(-1, 2).T.copy()
    index = PauliIndex(
        reference=bitstrings.pack([reference], n_words),
        constant=constants if len(sums) == 1 else np.ones(1),
        pivot_indptr=np.searchsorted([pivot for pivot, _, _ in keys], edges),
        x_masks=bitstrings.pack([x_mask for _, _, x_mask in keys], n_words),
        group_owners=np.array([owner for _, owner, _ in keys], np.int64),
        group_indptr=np.cumsum([0, *map(len, members)]),
        z_masks=bitstrings.pack([z_mask for z_mask, _ in strings], n_words),
        coefficients=np.array([weight for _, weight in strings], float),
        bit_indptr=np.searchsorted(bits, edges),
        bit_strings=bit_strings,
        diagonal_masks=bitstrings.pack([z_mask for z_mask, _, _ in diagonal], n_words),
        diagonal_owners=np.array([owner for _, owner, _ in diagonal], np.int64),
        diagonal_changes=np.array([change for _, _, change in diagonal], float),
    )
    per_bit = np.diff(index.group_indptr[index.pivot_indptr] + index.bit_indptr)
    return index, constants, n_words * (1 + float(per_bit @ shares))


def _size_per_slot(index: PauliIndex, labels: np.ndarray) -> tuple[float, float]:
    """Estimate the mean numbers of entries and of lines that a slot has in U, from a few slots."""
    keys, sample = bitstrings.sort_keys(labels), sample_of(labels, _SLOTS_FOR_SIZE)
    entries = lines = 0.0
    for label in sample:
        differing = bitstrings.as_int(label ^ index.reference)
        is_changed = bitstrings.parity(index.diagonal_masks, differing)
        on_diagonal = 1 + len(np.unique(index.diagonal_owners[is_changed]))
        owners = index.group_owners
        if len(owners):
            is_odd = bitstrings.parity(index.z_masks, bitstrings.as_int(label))
            terms = np.where(is_odd, -index.coefficients, index.coefficients)
            values = np.add.reduceat(terms, index.group_indptr[:-1])
            (kept,) = np.nonzero(abs(values) > 1e-14 * abs(terms).max())
            owners = owners[kept[bitstrings.contains(keys, label ^ index.x_masks[kept])]]
        entries += on_diagonal + len(owners) / 2
        lines += on_diagonal + min(len(owners) / 2, len(np.unique(owners)) * differing.bit_count())
    return entries / len(sample), lines / len(sample)


class _CsrLines(NamedTuple):
    """The nonempty lines of several sums' matrices as one CSR matrix. A line may come in pieces."""

    owners: np.ndarray
    """Of shape (lines, 2): each line's slot, and the index of its Pauli sum."""
    indptr: np.ndarray
    """Of shape (lines + 1,): where each line's entries begin, and where the last one's end."""
    indices: np.ndarray
    """Of shape (entries,), like the values in `data`: each entry's column, which is a slot."""
    data: np.ndarray


class PauliSumMatrices:
    """The matrices of one readout's Pauli sums, on the ascending `labels`, (slots, words).

    They are built at their first use in each precision, so that an estimate need not build them.
    `n_entries` and `n_lines` are estimates.
    """

    def __init__(self, sums: Sequence[PauliSum], labels: np.ndarray, n_wires: int) -> None:
        self._labels, self._n_sums = labels, 1 if len(sums) == 1 else len(sums) + 1
        self._index, self._constants, self._visits = _index(sums, labels, n_wires)
        entries, lines = _size_per_slot(self._index, labels)
        if len(sums) == 1:
            entries, lines = max(entries - 1, 1), 1
        self.n_entries, self.n_lines = int(entries * len(labels)), int(lines * len(labels))
        self._lines: dict[torch.dtype, _CsrLines] = {}

    def count_bytes(self, dtype: torch.dtype) -> int:
        """Estimate the memory that building the matrices takes, or return 0 if they are built."""
        if dtype in self._lines:
            return 0
        held = (4 + dtype.itemsize) * self.n_entries + 16 * self.n_lines
        return int(1.25 * held) + 32 * len(self._labels)

    def _describe(self, share: float, dtype: torch.dtype) -> str:
        return (
            f"it has built {share:.0%} of an observable's matrix on {len(self._labels)} numbers, "
            f"of about {memory.format_bytes(self.count_bytes(dtype))}"
        )

    def _build(self, dtype: torch.dtype) -> _CsrLines:
        """Build the lines, by a pass that counts them and a pass that fills them in."""
        (size, n_words), progress = self._labels.shape, Progress("sparse")
        threads = launcher.count_threads(visits := int(size * self._visits))
        # A visit, one string at one slot, may need a look-up in the hash table. So the parts into
        # which the slots are split have fewer visits than a launch.
        parts = 16 * max(threads, visits // launcher.VISITS_PER_LAUNCH)
        cursors = np.zeros((parts, job.CURSOR_SIZE), np.int64)
        tables = self._index._asdict() | {"labels": self._labels, "cursors": cursors}
        tables["diagonals"] = np.zeros((parts, self._n_sums))
        tables["cells"] = cells = np.zeros(4 << size.bit_length(), np.uint32)
        sizes = {"n_sums": self._n_sums, "n_words": n_words, "n_cells": len(cells)}

        def report(before: int, done: int) -> None:
            progress.report(self._describe, (before + done) / (2 * parts), dtype)

        def run(kind: int, before: int, parts: int = parts, **own: np.ndarray) -> None:
            addresses = {name: each.ctypes.data for name, each in (tables | own).items()}
            fields = job.SparseKernelJob(0, kind, parts, size, 1, parts, **sizes, **addresses)
            launcher.run(fields, dtype, threads, 4 * visits // parts, partial(report, before))

        run(job.HASH, 0, 1, x_masks=np.zeros(n_words, np.uint64))
        run(job.COUNT, 0)
        ends = cursors[:, :2].cumsum(0)
        cursors[:, :2] = ends - cursors[:, :2]
        n_entries, n_lines = ends[-1].tolist()
        needed = n_entries * (4 + dtype.itemsize) + 16 * n_lines
        advice = 'use simulator="auto" or fewer terms'
        memory.require(needed, torch.device("cpu"), "the observable's matrix elements", advice)
        lines = _CsrLines(
            np.empty((n_lines, 2), np.uint32),
            np.full(n_lines + 1, n_entries, np.int64),
            np.empty(n_entries, np.uint32),
            np.empty(n_entries, f"f{dtype.itemsize}"),
        )
        run(job.FILL, parts, **lines._asdict())
        return lines

    def _lines_in(self, dtype: torch.dtype) -> _CsrLines:
        if (lines := self._lines.get(dtype)) is None:
            lines = self._lines.setdefault(dtype, self._build(dtype))
        return lines

    def _split_work(self, state: Tensor) -> tuple[int, int]:
        """Return the number of threads, and how many parts each row's work is split into."""
        rows, jets, _ = state.shape
        threads = launcher.count_threads(rows * jets * len(self._lines_in(state.dtype).data))
        return threads, -(-threads // rows)

    def _run(self, kind: int, state: Tensor, threads: int, parts: int, **addresses: int) -> None:
        """Add up the lines of each part, in as many rounds as keep each launch short."""
        (rows, jets, size), lines = state.shape, self._lines[state.dtype]
        visits = jets**2 * len(lines.data) // parts
        rounds = 1 + visits // launcher.VISITS_PER_LAUNCH
        count = parts * rounds
        bounds = lines.indptr.searchsorted([len(lines.data) * i // count for i in range(count + 1)])
        for first in range(0, count, parts):
            fields = job.SparseKernelJob(
                *(0, kind, rows * parts, size, jets, parts),
                n_sums=self._n_sums,
                state=state.data_ptr(),
                indptr=lines.indptr.ctypes.data,
                indices=lines.indices.ctypes.data,
                data=lines.data.ctypes.data,
                part_indptr=bounds.ctypes.data + first * bounds.itemsize,
                owners=lines.owners.ctypes.data,
                **addresses,
            )
            launcher.run(fields, state.dtype, threads, visits // rounds)

    def expectations(self, state: Tensor) -> np.ndarray:
        """Return the expectations, (rows, jets, sums), of a state of shape (rows, jets, slots)."""
        threads, parts = self._split_work(state)
        totals = np.zeros((len(state), parts, state.shape[1], self._n_sums))
        self._run(job.EXPECTATION, state, threads, parts, expectations=totals.ctypes.data)
        totals = totals.sum(1)
        if self._n_sums == 1:
            return totals
        return totals[..., :-1] + totals[..., -1:] * self._constants

    def costate(self, state: Tensor, cotangents: np.ndarray) -> Tensor:
        """Return the gradient of sum(cotangents * expectations) with respect to the state.

        It has the state's shape. `cotangents` is contiguous, in float64, and holds
        (rows, jets, sums) numbers.
        """
        threads, parts = self._split_work(state)
        if self._n_sums > 1:
            cotangents = cotangents.reshape(*state.shape[:2], len(self._constants))
            of_norm = (cotangents * self._constants).sum(-1, keepdims=True)
            cotangents = np.concatenate([cotangents, of_norm], -1)
        costates = state.new_zeros(len(state), parts, *state.shape[1:])
        addresses = {"costate": costates.data_ptr(), "cotangents": cotangents.ctypes.data}
        self._run(job.COSTATE, state, threads, parts, **addresses)
        return costates[:, 0] if parts == 1 else costates.sum(1)
