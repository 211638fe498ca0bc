"""The layout of a sparse statevector, and of the gates that act on it.

The support is the set of real and imaginary parts of amplitudes that a program can reach. It
follows from the program's structure, never from its parameters' values. The state is a real vector,
whose entries are called slots, and each slot has a label (subspace/labels.py).

On the slots, -i P is a real antisymmetric signed permutation K for any Pauli string P, and for an
angle t

    exp(-i t P / 2) = cos(t / 2) + sin(t / 2) K

is a Givens rotation of each pair of slots that K exchanges. X and CNOT only relabel slots.

search.py finds the support, and simulator.py describes the method.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.paulis import mask_of, masks_of, phase_of
from qtorch.devices.subspace.labels import IMAGINARY_WIRE

ROUNDING = 1e-15
"""A constant smaller than this, such as the computed cos(pi / 2), counts as zero."""

RealOrInputMatrix = np.ndarray | ir.InputMatrix


class GivensRotations(NamedTuple):
    """A run of Pauli rotations, each as Givens rotations of disjoint pairs of slots.

    Rotation k takes the values (u, v) of each pair in pairs[indptr[k] : indptr[k + 1]] to
    (c u + s v, c v - s u), where c = cos(angles[k] / 2) and s = sin(angles[k] / 2).
    """

    angles: list[ir.Angle]
    indptr: np.ndarray
    """Of shape (rotations + 1,), in int64."""
    pairs: np.ndarray
    """Indices of slots, of shape (pairs, 2), in uint32."""


class SlotMatrix(NamedTuple):
    """A real d x d matrix, applied to each of some disjoint sets of d slots.

    `slots` has the shape (sets, d), in int64. An InputMatrix is a complex matrix A + i B of size
    d / 2 that is given at run time, and acts as [[A, -B], [B, A]]. Each of its sets lists the real
    and then the imaginary slots, both in the order of the targets' bits, the first target highest.
    A constant matrix is one block of that real form, or a 1 x 1 factor.
    """

    slots: np.ndarray
    matrix: RealOrInputMatrix


class SlotSnapshot(NamedTuple):
    """The slots that have been reached at a Snapshot, in the order of their labels there."""

    slots: np.ndarray
    labels: np.ndarray
    """Of shape (slots, words), ascending. Consecutive snapshots share equal arrays."""


class Support(NamedTuple):
    """The slots that a program reaches, and its gates as steps on them."""

    labels: np.ndarray
    """Each slot's label, (slots, words), ascending. Exported programs rely on this order."""
    initial_slots: np.ndarray
    """The slots of a given start state's (real, imaginary) pairs, of shape (2 * 2**n_wires,).
    Without a start state, it has the shape (1,), and holds the real slot of |0...0>."""
    steps: list[GivensRotations | SlotMatrix | SlotSnapshot]


def real_form(
    word: ir.PauliString, factor: complex, masks: dict[int, int]
) -> tuple[int, int, float]:
    """Return (x_mask, z_mask, sign): factor * word as a real signed permutation of the slots.

    `word` is a Pauli string, `factor` is 1 or -i, and `masks` has each wire's bit in a label. For
    each label r, the matrix has the entry sign * (-1)**parity(r & z_mask) at (r, r ^ x_mask). Its
    other entries are zero.
    """
    x_mask, z_mask = masks_of(word, masks)
    if (factor := factor * phase_of(x_mask, z_mask).conjugate()).imag:
        imaginary = masks[IMAGINARY_WIRE]
        return x_mask | imaginary, z_mask | imaginary, -factor.imag
    return x_mask, z_mask, factor.real


def multiple_of_pi(angle: ir.Angle) -> int | None:
    """Return k if the angle is the constant k pi and is below 100 in size, and otherwise None."""
    if angle.terms or abs(math.sin(angle.offset)) > ROUNDING * max(2, abs(angle.offset)):
        return None
    return round(angle.offset / math.pi) if abs(angle.offset) < 100 else None


def log2_size_bounds(program: ir.Program) -> Iterator[int]:
    """Yield a quick lower bound on log2 of the number of slots, after each gate that may raise it.

    A rotation closes the support under XOR with its X mask, the bits that it flips, unless its
    angle is a constant multiple of pi. So the support contains a coset over GF(2), one basis state
    plus the span of some masks, and the bound is the dimension of that span. A CNOT maps the coset
    linearly. Another controlled gate drops the masks that touch its controls, and then acts on all
    of the coset or on none. Measurements, resets, conditions and constant matrices with zeros drop
    the masks that touch their wires, and leave the basis state unknown there. A state preparation
    counts as dense.
    """
    if program.preparations or program.start is not None:
        yield program.n_wires
        return
    basis: list[int] = []
    ones, unknown = set[int](), set[int]()  # the wires on which the basis state is 1, or unknown
    for operation in program.operations:
        if isinstance(operation, ir.Snapshot):
            continue
        if isinstance(operation, ir.XGate):
            target, control = operation
            if control is None or control in ones:
                ones ^= {target}
            if control in unknown:
                unknown.add(target)
            if basis and control is not None:
                basis = [mask ^ (mask >> control & 1) << target for mask in basis]
            continue
        if isinstance(operation, ir.MeasureOrReset | ir.Conditional) or (
            isinstance(operation, ir.ConstantMatrix)
            and not np.all(abs(operation.matrix) > ROUNDING)
        ):
            basis = _avoiding(basis, operation.wires)
            unknown.update(operation.wires)
            continue
        if controls := getattr(operation, "controls", ()):
            basis = _avoiding(basis, [wire for wire, _ in controls])
            if any(wire in unknown for wire, _ in controls):
                unknown.update(operation.targets)
                continue
            if any((wire in ones) != bit for wire, bit in controls):
                continue
        rotations = ir.gadgets_of(operation)
        masks = [] if rotations else [1 << wire for wire in operation.targets]
        for rotation in rotations:
            if (count := multiple_of_pi(rotation.angle)) is None:
                masks.append(mask_of(rotation.targets))
            elif count % 2:
                ones ^= {*rotation.targets}
        basis = _independent([*basis, *masks]) if any(masks) else basis
        yield len(basis)


def _avoiding(masks: list[int], wires: Sequence[int]) -> list[int]:
    """Return the masks that have none of the wires' bits."""
    avoided = mask_of(wires) if masks else 0
    return [mask for mask in masks if not mask & avoided]


def _independent(masks: Sequence[int]) -> list[int]:
    """Return a basis of the masks' span over GF(2), by Gaussian elimination."""
    by_length: dict[int, int] = {}
    for mask in masks:
        while mask.bit_length() in by_length:
            mask ^= by_length[mask.bit_length()]
        if mask:
            by_length[mask.bit_length()] = mask
    return list(by_length.values())
