"""Turns a gate into a simulator's operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from qtorch.circuit.gates import Gate, Not
from qtorch.devices import program as ir
from qtorch.devices.program import Angle, Block, Controls, Dense, Flip, Phase, Turn

WIDEST_PHASE = 4
"""A wider string of Zs is folded onto one wire with CNOTs, so that it need not fit in one tile."""

_NOT = np.array([[0, 1], [1, 0]], complex)


def combine(offset: float, weights: Sequence[float], angles: Sequence[Angle]) -> Angle:
    """Return offset + weights . angles."""
    terms: list[tuple[int, int, float]] = []
    for weight, angle in zip(weights, angles, strict=False):
        if weight:
            offset += weight * angle.offset
            terms += [(source, entry, weight * scale) for source, entry, scale in angle.terms]
    return Angle(offset, tuple(terms))


def controlled_not(target: int, controls: Controls) -> list[ir.Gate]:
    if len(controls) > 1:
        return [Dense((target,), _NOT, controls)]
    if not controls:
        return [Flip(target)]
    ((wire, bit),) = controls
    return [Flip(target, wire), *[Flip(target)] * (bit == 0)]


def _pauli_rotation(letters: dict[int, str], angle: Angle) -> Iterator[ir.Gate]:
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
    yield from (*ladder, *middle, *reversed(ladder))


@lru_cache(maxsize=1024)
def _parse(pattern: str) -> tuple[Controls, tuple[tuple[int, str], ...]]:
    controls = tuple((place, int(mark)) for place, mark in enumerate(pattern) if mark in "01")
    return controls, tuple((place, mark) for place, mark in enumerate(pattern) if mark in "XYZ")


def lower(gate: Gate, angles: Sequence[Angle], wires: Sequence[int]) -> Iterator[ir.Gate]:
    for step in gate.steps:
        controlling, acting = _parse(step.pattern)
        controls = tuple([(wires[place], bit) for place, bit in controlling])
        letters = {wires[place]: letter for place, letter in acting}
        if isinstance(step, Not):
            (target,) = letters
            yield from controlled_not(target, controls)
            continue
        angle = combine(step.offset, step.weights, angles)
        diagonal = not controls and all(letter == "Z" for letter in letters.values())
        # A Z inside a larger gate joins that gate's table of phases for nothing, whereas it would
        # make a neighbouring real matrix complex.
        if diagonal and len(letters) <= WIDEST_PHASE and (len(wires) > 1 or not letters):
            yield Phase(tuple(sorted(letters)), angle)
        elif len(letters) == 1:
            ((target, axis),) = letters.items()
            yield Block(target, (Turn(axis, angle),), controls)
        else:
            assert not controls
            yield from _pauli_rotation(letters, angle)
