"""Chooses each wire's site, so that few gates cross each bond."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from qtorch.devices import ir

_MOST_BITS = 256
"""Larger bonds all count as this, so that their sizes stay short integers."""


def bond_bits(program: ir.Program, sites: Sequence[int]) -> np.ndarray:
    """Return log2 of each bond, roughly, from the operations that cross it."""
    changes = np.zeros(program.n_wires, np.int64)
    for operation in program.operations:
        if len(own := [sites[wire] for wire in operation.wires]) > 1:
            is_matrix = isinstance(operation, ir.Dense | ir.InputMatrix | ir.Preparation)
            bits = max(len(operation.targets), 1) if is_matrix else 1
            changes[min(own)] += bits
            changes[max(own)] -= bits
    cuts = np.arange(1, program.n_wires)
    return np.minimum(changes.cumsum()[:-1], np.minimum(cuts, cuts[::-1])).clip(max=_MOST_BITS)


def _breadth_first(start: int, neighbours: Mapping[int, set[int]]) -> list[int]:
    order, seen = [start], {start}
    for wire in order:
        found = sorted(neighbours[wire] - seen, key=lambda each: (len(neighbours[each]), each))
        order += found
        seen.update(found)
    return order


def find_sites(program: ir.Program) -> list[int]:
    """Return the wires' own order, or that of Cuthill and McKee if it gives smaller bonds."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    for operation in program.operations:
        for a, b in pairwise(sorted(operation.wires)):
            neighbours[a].add(b)
            neighbours[b].add(a)
    own = [*range(program.n_wires)]
    if all(abs(a - b) == 1 for a, others in neighbours.items() for b in others):
        return own
    found: dict[int, int] = {}
    for wire in own:
        if wire not in found:  # begin at the far end of its part
            for each in _breadth_first(_breadth_first(wire, neighbours)[-1], neighbours):
                found[each] = len(found)
    orders = own, [found[wire] for wire in own]
    return min(orders, key=lambda o: sum(8**bits for bits in bond_bits(program, o).tolist()))
