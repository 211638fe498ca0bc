"""Orders the wires along a matrix product state (MPS), and predicts its bond dimensions.

A gate multiplies the dimension D of each bond that it crosses, usually by 2, and contractions cost
about sum(D**3). So the wires are ordered to keep gates short: as they are numbered, or by the
Cuthill-McKee bandwidth reduction of the graph of interactions, whichever costs less. The entropy
or the purity of k wires adds 8**k unless they lie at an end, so moving them there is tried too.

`sites[wire]` is a wire's position in the MPS, and n wires have n - 1 bonds. No tensor is made here.
simulator.py describes the method.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.graphs import cuthill_mckee
from qtorch.devices.ladders import find_conjugations
from qtorch.devices.mps.bipartitions import bipartitions, find_cut

_MATRICES = ir.ConstantMatrix, ir.InputMatrix, ir.StatePreparation

_WIDEST_MATRIX = 14
"""The entropy of more wires is out of reach of their reduced density matrix."""

_MOST_BITS = 256
"""The cap on log2 of a bond dimension, which keeps the costs short integers."""


def _gates(program: ir.Program) -> Sequence[ir.Operation]:
    if ir.Snapshot not in program.kinds:
        return program.operations
    return [each for each in program.operations if not isinstance(each, ir.Snapshot)]


def _crossings(program: ir.Program) -> Counter[tuple[int, ...]]:
    """Return, for each tuple of wires, what its gates add to log2 of the bonds that they cross."""

    def count() -> Counter[tuple[int, ...]]:
        bits = Counter(map(attrgetter("wires"), _gates(program)))
        for each in program.operations if program.kinds & {*_MATRICES} else ():
            if isinstance(each, _MATRICES):
                bits[each.wires] += max(len(each.targets) - 1, 0)
        return bits

    return program.derive(_crossings, count)


def _crossing_bits(program: ir.Program, sites: Sequence[int]) -> np.ndarray:
    """Return what the gates that cross each bond add to log2 of its dimension, as (n_wires - 1,).

    A gate adds 1, and a matrix or a state preparation on k > 1 targets adds k.
    """
    changes = np.zeros(program.n_wires, np.int64)
    for wires, bits in _crossings(program).items():
        if len(gate_sites := [sites[wire] for wire in wires]) > 1:
            changes[min(gate_sites)] += bits
            changes[max(gate_sites)] -= bits
    return changes.cumsum()[:-1]


def bond_bits(program: ir.Program, sites: Sequence[int]) -> np.ndarray:
    """Estimate log2 of each bond dimension, which is at most the sites on its shorter side."""
    cuts = np.arange(1, program.n_wires)
    shorter = np.minimum(cuts, cuts[::-1]).clip(max=_MOST_BITS)
    return np.minimum(_crossing_bits(program, sites), shorter)


def outgrows(program: ir.Program, sites: Sequence[int], max_cubes: float) -> bool:
    """Return whether the sum of the bond dimensions' cubes is predicted to exceed `max_cubes`.

    A gate is taken to double each bond that it crosses, up to twice its smaller neighbour. Runs of
    the form CNOTs, core, CNOTs undone (ladders.py), such as swaps and excitations, are left out,
    since counting their CNOTs one by one would overstate the growth.
    """
    # Further gates seldom add anything, since the bonds have stopped growing by then.
    bits, operations = [0] * (program.n_wires + 1), _gates(program)[: 8 * program.n_wires**2]
    cubes, ladders = program.n_wires - 1, find_conjugations(operations)
    ladder = next(ladders, None)
    for place, operation in enumerate(operations):
        if ladder and place >= ladder.places.stop:
            ladder = next(ladders, None)
        if len(wires := operation.wires) < 2 or (ladder and place in ladder.places):
            continue
        gate_sites = [sites[wire] for wire in wires]
        for cut in range(min(gate_sites) + 1, max(gate_sites) + 1):
            if bits[cut] <= min(bits[cut - 1], bits[cut + 1]):
                cubes += 7 << 3 * bits[cut]
                bits[cut] += 1
        if cubes > max_cubes:
            return True
    return False


def _moved_to_front(wires: Sequence[int], sites: Sequence[int]) -> list[int]:
    """Return each wire's site once `wires` come first.

    Those that lay before them follow in reverse. If `wires` were one run of sites, the gates at
    its two ends then cross different bonds.
    """
    keys, first = np.array(sites), min(sites[wire] for wire in wires)
    keys[:] = np.where(keys < first, first - 1 - keys, keys) + len(sites)
    keys[list(wires)] -= len(sites)
    return [*keys.argsort().argsort().tolist()]


def find_sites(program: ir.Program) -> list[int]:
    """Return each wire's site: its number, or its place in another order that costs less."""
    edges = {edge for wires in _crossings(program) for edge in pairwise(sorted(wires))}
    orders, sides = [[*range(program.n_wires)]], [*bipartitions(program).values()]
    if any(b - a != 1 for a, b in edges):
        orders.append(cuthill_mckee(edges, program.n_wires).argsort().tolist())

    def cost(sites: Sequence[int], bits: np.ndarray) -> int:
        matrices = [len(wires) for wires in sides if find_cut(wires, sites) is None]
        return sum(1 << 3 * each for each in (*bits.tolist(), *matrices))

    # A deep circuit fills the bonds in every order, but one with longer gates truncates far worse.
    # So the wires move only if that pays with no cap on the bonds, and shorter gates break ties.
    def uncapped(sites: Sequence[int]) -> int:
        return cost(sites, _crossing_bits(program, sites))

    def rank(sites: Sequence[int]) -> tuple[int, int]:
        return cost(sites, bond_bits(program, sites)), _crossing_bits(program, sites).sum()

    if len(orders) > 1:
        orders = [min(orders, key=rank)]
    if (widest := max(sides, key=len, default=())) and find_cut(widest, orders[0]) is None:
        moved = _moved_to_front(widest, orders[0])
        return moved if len(widest) > _WIDEST_MATRIX else min(orders[0], moved, key=uncapped)
    return orders[0]
