"""Lowers Pauli rotations to CNOTs around a rotation of one wire, for simulators that want that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise

from qtorch.compiler.lower import combine
from qtorch.compiler.modify import control
from qtorch.devices import ir
from qtorch.devices.ir import Angle, Block, Flip, Phase, Turn


def _pauli_rotation(letters: dict[int, str], angle: Angle) -> list[ir.Gate]:
    """Conjugate by CNOTs, which cost nothing, until the word is Z, X, Y, or X beside Z.

    A CNOT maps X on its control to XX, and Z on its target to ZZ.
    """
    flipped = [wire for wire, letter in letters.items() if letter != "Z"]
    signed = [wire for wire, letter in letters.items() if letter != "X"]
    n_ys = len(flipped) + len(signed) - len(letters)
    pivot = flipped[0] if flipped else None
    others = [wire for wire in signed if wire != pivot]
    ladder = [Flip(wire, pivot) for wire in flipped[1:]]
    opposite = combine(0.0, (-1,), (angle,))
    # The word is i**n_ys X...X Z...Z, and the ladder leaves a Z on the pivot if n_ys is odd.
    if n_ys & 2:
        angle, opposite = opposite, angle
    middle: list[ir.Gate]
    if pivot is not None and n_ys % 2:
        ladder += [Flip(pivot, wire) for wire in others]
        middle = [Block(pivot, (Turn("Y", angle),))]
    elif pivot is not None and not others:
        middle = [Block(pivot, (Turn("X", angle),))]
    else:
        ladder += [Flip(after, wire) for wire, after in pairwise(others)]
        if pivot is None:
            middle = [Phase((others[-1],), angle)]
        else:
            middle = [
                Block(pivot, (Turn("X", turn),), ((others[-1], bit),))
                for bit, turn in enumerate((angle, opposite))
            ]
    return [*ladder, *middle, *reversed(ladder)]


def lower_rotations(operations: Iterable[ir.Operation]) -> Iterator[ir.Operation]:
    for each in operations:
        if isinstance(each, ir.Rotation):
            yield from control(_pauli_rotation(dict(each.word), each.angle), each.controls)
        elif isinstance(each, ir.Conditional):
            yield each._replace(operations=tuple(lower_rotations(each.operations)))
        else:
            yield each
