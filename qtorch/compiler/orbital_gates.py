"""Writes an orbital rotation with a constant matrix as single excitations and phase gates.

This is the Givens decomposition of devices/algebra/orbitals.py. It keeps only the unitary factor of
the matrix, which so becomes unitary to rounding. Sets of modes that the matrix does not mix, such
as the two spins, are decomposed apart, so that each gate conserves what the matrix does.

The pass works on a circuit's Instructions, for `translate.py` and for export to other formats.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import scipy
import torch

from qtorch.circuit.spec import Instruction
from qtorch.devices import torch_private
from qtorch.devices.algebra.orbitals import givens_decomposition, givens_modes

_ROUNDING = 1e-15
"""A smaller angle or entry counts as 0."""


def orbital_gates(instruction: Instruction) -> Iterator[Instruction]:
    """Yield the gates of an `orbital_rotation` that has a `constant`."""
    order, (matrix,), wires = np.argsort(instruction.modes), instruction.matrices, instruction.wires
    matrix = (matrix.conj().T if instruction.inverse else matrix)[np.ix_(order, order)]
    count, sets = scipy.sparse.csgraph.connected_components(abs(matrix) > _ROUNDING, directed=False)
    modifiers = {"controls": instruction.controls, "condition": instruction.condition}

    def gate(name: str, angle: float, *own: int, word: str = "") -> Iterator[Instruction]:
        if abs(angle) > _ROUNDING:
            yield Instruction(name, ((angle, ()),), own, word=word)._replace(**modifiers)  # type: ignore[arg-type]

    for members in (np.flatnonzero(sets == each) for each in range(count)):
        places = np.array(instruction.modes)[order[members]].tolist()
        with torch_private.plain_tensors():
            found = givens_decomposition(torch.from_numpy(matrix[np.ix_(members, members)]))
            angles, phases, last = (
                t.tolist() for t in (*found[:2], found.triangle.diagonal().angle())
            )
        for place, phase in zip(places, last, strict=True):
            yield from gate("p", phase, wires[place])
        for mode, angle, phase in reversed(
            [*zip(givens_modes(len(places)), angles, phases, strict=True)]
        ):
            first, second = places[mode : mode + 2]
            own = wires[first], wires[second], *wires[first + 1 : second]
            yield from gate("fermionic_excitation", 2 * angle, *own, word="-+".ljust(len(own), "Z"))
            yield from gate("p", phase, wires[second])
