"""Merges commuting Pauli rotations into controlled rotations between two CNOT ladders.

Take rotations exp(-i w_j t P_j / 2) by constant multiples w_j of one angle t, whose Pauli strings
P_j have the same X mask (the wires with X or Y) and the same parity of their number of Ys. Such
strings commute. Conjugation by one CNOT ladder takes each P_j to +-Q Z_j, where Q is common to all
and has X or Y on one pivot wire, and Z_j is a string of Zs on a few other wires. For each bit
pattern b of those wires, the product is

    exp(-i r_b t Q / 2),    r_b = sum_j +-w_j <b| Z_j |b>,

with the sign that the conjugation gave P_j. That is one rotation, controlled on the pattern b. For
a fermionic excitation or an XY mixer most rates r_b are 0: the eight strings of a double excitation
leave one rotation. The result touches fewer amplitudes, and lets the sparse simulator, which stores
only reachable amplitudes, see which those are.

Masks are Python integers. `cancel_cliffords.py` first recovers rotations that were written as
ladders.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache, reduce
from operator import xor
from typing import NamedTuple

from qtorch.compiler.cancel_cliffords import as_rotation, cancel_clifford_pairs
from qtorch.devices import ir
from qtorch.devices.algebra.clifford import cnot
from qtorch.devices.algebra.paulis import masks_of
from qtorch.devices.ir.modifiers import factored, scaled

_FARTHEST, _MOST_PARITIES = 256, 6
"""How many operations a rotation may be commuted past, and the most wires in a pattern b."""


class _MaskedRotation(NamedTuple):
    """A Pauli rotation with the bit masks of its wires that have X or Y, and that have Z or Y."""

    gate: ir.PauliRotation
    x_mask: int
    z_mask: int


class _CommutingGroup(NamedTuple):
    """Rotations that may merge, as they were written and with their masks."""

    operations: list[ir.Operation]
    members: list[_MaskedRotation]
    """Empty for an operation that is no Pauli rotation."""


def _inner(operation: ir.Operation) -> ir.Operation:
    return operation.operations[0] if isinstance(operation, ir.Conditional) else operation


def _as_group(operation: ir.Operation) -> _CommutingGroup:
    if (gate := as_rotation(_inner(operation))) is None:
        return _CommutingGroup([operation], [])
    masks = masks_of(zip(gate.targets, gate.letters, strict=True))
    return _CommutingGroup([operation], [_MaskedRotation(gate, *masks)])


def _key(group: _CommutingGroup) -> Hashable:
    """Return what a group of one rotation has in common with all that it can merge with."""
    (operation,), ((gate, x_mask, z_mask),) = group
    cases = operation.cases if isinstance(operation, ir.Conditional) else None
    return x_mask, (x_mask & z_mask).bit_count() % 2, gate.controls, cases, factored(gate.angle)[1]


def _commutes(new: _MaskedRotation, other: _CommutingGroup) -> bool:
    """Return whether a rotation is known to commute with everything in a group."""
    if not other.members:
        theirs = _inner(other.operations[0])
        is_measurement = isinstance(theirs, ir.MeasureOrReset) and theirs.bit is not None
        if is_measurement or isinstance(theirs, ir.Postselection):
            return False
        return set(theirs.wires).isdisjoint(new.gate.wires)
    if new.gate.controls or other.members[0].gate.controls:
        return {w for each in other.members for w in each.gate.wires}.isdisjoint(new.gate.wires)
    return not any((new.x_mask & z ^ new.z_mask & x).bit_count() % 2 for _, x, z in other.members)


def _merged(group: _CommutingGroup) -> list[ir.Operation]:
    """Return the group as CNOTs and controlled rotations, or unchanged if that would not help."""
    gates = [each.gate for each in group.members]
    # Bit j of xs[wire] and of zs[wire] are the X and Z bits of string j on that wire.
    xs, zs = defaultdict[int, int](int), defaultdict[int, int](int)
    for index, gate in enumerate(gates):
        for wire, letter in zip(gate.targets, gate.letters, strict=True):
            xs[wire] |= (letter in "XY") << index
            zs[wire] |= (letter in "YZ") << index
    wires, leads = sorted(xs), list[int]()
    pivot, *others = [wire for wire in wires if xs[wire]]
    ladder = [ir.XGate(wire, pivot) for wire in others]
    negated = reduce(xor, [cnot(xs, zs, pivot, wire) for wire in others], 0)
    # Further CNOTs gather each independent parity in which the strings differ onto a lead wire.
    for index in range(1, len(gates)):
        if new := [w for w in wires if (zs[w] >> index ^ zs[w]) & 1 and w not in leads]:
            leads.append(new[0])
            for wire in new[1:]:
                ladder.append(ir.XGate(new[0], wire))
                negated ^= cnot(xs, zs, wire, new[0])
    if len(leads) > _MOST_PARITIES:
        return group.operations
    letters = {wire: "Z" for wire in wires if zs[wire] & 1 and wire not in leads}
    letters[pivot] = "XY"[zs[pivot] & 1]
    weights, (offset, terms) = [factored(gate.angle)[0] for gate in gates], gates[0].angle
    angle = ir.Angle(offset / weights[0], tuple([(s, e, w / weights[0]) for s, e, w in terms]))
    word, middle = "".join(letters.values()), []
    for pattern in range(1 << len(leads)):
        controls = tuple((wire, pattern >> bit & 1) for bit, wire in enumerate(leads))
        negative = reduce(xor, [zs[wire] for wire, bit in controls if bit], negated)
        rate = sum(-w if negative >> index & 1 else w for index, w in enumerate(weights))
        if abs(rate) > 1e-14 * sum(map(abs, weights)):
            controls = gates[0].controls + controls
            middle.append(ir.PauliRotation((*letters,), word, scaled(angle, rate), controls))
    if not 0 < len(middle) < min(1 << len(leads), len(weights) + 1):
        return group.operations
    merged: list[ir.Operation] = [*ladder, *middle, *ladder[::-1]]
    if isinstance(first := group.operations[0], ir.Conditional):
        return [ir.Conditional(first.cases, (each,)) for each in merged]
    return merged


def _may_merge(operation: ir.Operation) -> bool:
    """Return whether the operation is a Pauli rotation on several wires that is not diagonal."""
    if type(operation) is ir.PauliRotation:
        return len(operation.letters) > 1 and bool(operation.letters.strip("IZ"))
    return type(operation) is ir.Conditional and _may_merge(operation.operations[0])


def _merge(operations: Sequence[ir.Operation]) -> list[ir.Operation] | None:
    """Return the merged list, or None if nothing merges."""
    if sum(map(_may_merge, operations)) < 2:
        return None
    firsts: list[ir.Operation] = []
    """The first operation of each group. Most groups are never needed, so they are made lazily."""
    group_at = cache(lambda position: _as_group(firsts[position]))
    latest: dict[Hashable, int] = {}
    grown: set[int] = set()
    for operation in operations:
        if _may_merge(operation):
            group = _as_group(operation)
            position, (member,) = latest.get(key := _key(group), -_FARTHEST - 1), group.members
            if len(firsts) - position <= _FARTHEST and all(
                _commutes(member, group_at(later)) for later in range(position + 1, len(firsts))
            ):
                group_at(position).operations.append(operation)
                group_at(position).members.append(member)
                grown.add(position)
                continue
            latest[key] = len(firsts)
        firsts.append(operation)
    parts = {position: _merged(group_at(position)) for position in grown}
    if all(part is group_at(position).operations for position, part in parts.items()):
        return None
    return [each for position, first in enumerate(firsts) for each in parts.get(position, (first,))]


def merge_rotations(operations: Sequence[ir.Operation]) -> Sequence[ir.Operation]:
    """Return operations with the same effect: the given sequence itself, unless some merge.

    The operations must be as `translate.py` first makes them: a FusedOneQubitGate has one rotation,
    and a Conditional (a classically controlled block) has one operation.
    """
    gates = map(_inner, operations)
    hadamards = [op.targets for op in gates if type(op) is ir.Clifford and op.name == "h"]
    # A rotation that is written as a ladder has two Hadamards on one wire. One layer of Hadamards
    # has not, and so does not set off the search.
    if len(hadamards) > len(set(hadamards)):
        cancelled = cancel_clifford_pairs(operations)
        if len(cancelled) < len(operations) and (merged := _merge(cancelled)) is not None:
            return merged
    return _merge(operations) or operations
