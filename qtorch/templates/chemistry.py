"""Ansatzes for molecules: unitary coupled cluster (UCCSD), and unitary cluster Jastrow (UCJ).

UCCSD, with singles and doubles in one Trotter step, is

    |psi(w)> = U[m - 1] ... U[0] |reference>, with U[k] = exp(w[k] (T[k] - T[k]^H) / 2)

The reference is the determinant with the occupied wires at 1, usually Hartree-Fock. Each T[k] is a
single or double fermionic excitation under the Jordan-Wigner map, and w has the shape `(m,)`. Of n
spatial orbitals, orbital i is the wires i and i + n, one for each spin. Lee et al.,
arXiv:1810.02327, compare UCCSD with its generalisations.

A layer of UCJ is U exp(i J) U^H, for an orbital rotation U and a diagonal Coulomb operator J
(Matsuzawa and Kurashige, arXiv:1909.12410). Its local form, LUCJ, couples only some pairs of
orbitals (Motta et al., Chem. Sci. 14, 11213, 2023).
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, combinations_with_replacement
from typing import Any

import numpy as np
from torch import Tensor

from qtorch.circuit.broadcasting import entry
from qtorch.circuit.checks import as_integer, as_tensor, as_wires, shown
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.parameter import Expression, as_expression
from qtorch.templates.arguments import ALL, as_array, as_count, empty_subcircuit


def excitations(n_wires: int, occupied: Sequence[int]) -> list[list[int]]:
    """Return the double and then the single excitations out of `occupied` that conserve spin.

    Each excitation lists the wires that it empties and then those that it fills. Of n spatial
    orbitals, orbital i is the wires i and i + n. The order is that of PennyLane's
    `qchem.excitations`.

    >>> qt.templates.excitations(4, [0, 2])
    [[0, 2, 1, 3], [0, 1], [2, 3]]
    """
    n, is_odd = divmod(as_count(n_wires, "excitations: n_wires"), 2)
    if is_odd:
        raise ValueError(f"excitations: needs two wires for each orbital; got {n_wires}")
    filled = as_wires(occupied, "excitations", n_wires)
    by_orbital = sorted(range(n_wires), key=lambda wire: wire % n)
    sources = [wire for wire in by_orbital if wire in filled]
    targets = [wire for wire in by_orbital if wire not in filled]
    return [
        [*emptied, *taken]
        for count in (2, 1)
        for emptied in combinations(sources, count)
        for taken in combinations(targets, count)
        if sum(wire // n for wire in emptied) == sum(wire // n for wire in taken)
    ]


_all_excitations = excitations


@untraced
def uccsd(
    circuit: Circuit,
    w: Any,
    occupied: Sequence[int],
    excitations: Sequence[Sequence[int]] | None = None,
) -> Circuit:
    """Add the unitary coupled-cluster ansatz with singles and doubles, in one Trotter step.

    X gates on the `occupied` wires prepare the reference determinant. Then each excitation T[k]
    applies `exp(w[k] (T[k] - T[k]^H) / 2)`, as `fermionic_excitation(w[k], excitations[k])`. `w`
    has the shape `(len(excitations),)`, and the default list is
    `excitations(circuit.n_wires, occupied)`.

    See docs/chemistry.md and, for a comparison with related ansatzes, Lee et al., arXiv:1810.02327.

    >>> qt.templates.uccsd(qt.Circuit(4), qt.Parameter("w", 3), [0, 2])
    Circuit(n_wires=4, gates=5, parameters={'w': (3,)})
    """
    block, wires = empty_subcircuit(circuit, None, "uccsd")
    occupied = as_wires(occupied, "uccsd", len(wires))
    listed = _all_excitations(len(wires), occupied) if excitations is None else list(excitations)
    w = as_array(w, [len(listed)], "uccsd: w")
    block.x(occupied)
    for index, modes in enumerate(listed):
        block.fermionic_excitation(entry(w, index), modes)
    return circuit.append(block)


Pairs = Sequence[Sequence[int]] | None


def _as_pairs(pairs: Pairs, n: int, what: str) -> list[tuple[int, ...]]:
    if pairs is None:
        return [*combinations_with_replacement(range(n), 2)]
    found = []
    for pair in pairs:
        own = [as_integer(i, f"{what}: an orbital") for i in pair] if np.ndim(pair) == 1 else []
        if len(own) != 2 or min(own) < 0 or max(own) >= n:
            raise ValueError(
                f"{what} must be pairs of orbitals from 0 to {n - 1}; got {shown(pair)}"
            )
        found.append(tuple(sorted(own)))
    return [*dict.fromkeys(found)]


@untraced
def ucj(
    circuit: Circuit,
    rotations: Any,
    couplings: Any,
    occupied: Sequence[int],
    same_spin: Pairs = None,
    opposite_spin: Pairs = None,
    final_rotation: Any = None,
) -> Circuit:
    """Add the spin-balanced unitary cluster Jastrow ansatz (UCJ), or its local form (LUCJ).

    X gates on the `occupied` wires prepare the reference determinant. Then layer k applies
    `U exp(i J) U^H`, where U is `orbital_rotation(rotations[k])` on each spin, and J is half the
    sum of `couplings[k, s, i, j] n_i n_j` over all orbitals i and j and both their spins. There, s
    is 0 for equal spins, and 1 for opposite ones. Of n orbitals, orbital i is the wires i and
    i + n. The arrays are those of ffsim's `UCJOpSpinBalanced`.

    Args:
        rotations: Unitary matrices, of shape `(layers, n, n)`.
        couplings: Of shape `(layers, 2, n, n)`. They count as symmetric, and only the entries with
            `i <= j` are read.
        same_spin: The pairs `(i, j)` that are coupled for equal spins. The default is all.
        opposite_spin: The same for opposite spins. LUCJ on a square lattice has each `(i, i)` here,
            and each `(i, i + 1)` in `same_spin`.
        final_rotation: An orbital rotation `(n, n)` that ends the ansatz.

    >>> u, j = qt.Parameter("u", (1, 2, 2)), qt.Parameter("j", (1, 2, 2, 2))
    >>> qt.templates.ucj(qt.Circuit(4), u, j, [0, 2], [(0, 1)], [(0, 0), (1, 1)])
    Circuit(n_wires=4, gates=10, parameters={'u': (1, 2, 2), 'j': (1, 2, 2, 2)})
    """
    block, wires = empty_subcircuit(circuit, None, "ucj")
    n, is_odd = divmod(len(wires), 2)
    if is_odd:
        raise ValueError(f"ucj: needs two wires for each orbital; got {len(wires)}")
    if not isinstance(rotations, Expression | Tensor):
        rotations = as_tensor(rotations, "ucj: rotations")
        rotations = rotations if rotations.ndim > 3 else rotations.numpy()  # a batch is a tensor
    shape = tuple(rotations.shape)
    if (shape[-3:] if isinstance(rotations, Tensor) else shape)[1:] != (n, n):
        raise ValueError(f"ucj: rotations must have shape (layers, {n}, {n}); got {shape}")
    couplings = as_array(couplings, [layers := shape[-3], 2, n, n], "ucj: couplings")
    same = _as_pairs(same_spin, n, "ucj: same_spin")
    opposite = _as_pairs(opposite_spin, n, "ucj: opposite_spin")

    def on_both_spins(u: Any) -> Circuit:
        return Circuit(2 * n).orbital_rotation(u, wires[:n]).orbital_rotation(u, wires[n:])

    block.x(as_wires(occupied, "ucj", len(wires)))
    for k in range(layers):
        change = on_both_spins(entry(rotations, k, ALL, ALL))
        block.append(change.inverse())
        for i, j in same:
            angle = as_expression(entry(couplings, k, 0, i, j))
            for first in (0, n):
                block.p(angle / 2, first + i) if i == j else block.cp(angle, first + i, first + j)
        for i, j in opposite:
            for alpha, beta in {(i, j), (j, i)}:
                block.cp(entry(couplings, k, 1, i, j), alpha, beta + n)
        block.append(change)
    if final_rotation is not None:
        block.append(on_both_spins(final_rotation))
    return circuit.append(block)
