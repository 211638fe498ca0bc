"""Turns a gate into a simulator's operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from qtorch.circuit.gates import Gate, Not
from qtorch.devices import ir
from qtorch.devices.ir import Angle, Block, Controls, Dense, Flip, Phase, Turn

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


@lru_cache(maxsize=1024)
def _parse(pattern: str) -> tuple[Controls, tuple[tuple[int, str], ...]]:
    controls = tuple((place, int(mark)) for place, mark in enumerate(pattern) if mark in "01")
    return controls, tuple((place, mark) for place, mark in enumerate(pattern) if mark in "XYZ")


def lower(gate: Gate, angles: Sequence[Angle], wires: Sequence[int]) -> Iterator[ir.Unitary]:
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
        if diagonal and len(letters) <= ir.WIDEST_PHASE and (len(wires) > 1 or not letters):
            yield Phase(tuple(sorted(letters)), angle)
        elif len(letters) == 1:
            ((target, axis),) = letters.items()
            yield Block(target, (Turn(axis, angle),), controls)
        else:
            yield ir.Rotation(tuple(sorted(letters.items())), angle, controls)
