"""A circuit as hashable data, with no tensors. Circuits with equal blueprints share a program."""

from __future__ import annotations

from typing import NamedTuple

Key = str | int
"""A Parameter's name, or the position of a live tensor in the circuit's list of them."""

Affine = tuple[float, tuple[tuple[Key, int, float], ...]]
"""An angle: an offset, and (key, entry, weight) terms."""


class Instruction(NamedTuple):
    name: str
    angles: tuple[Affine, ...]
    wires: tuple[int, ...]
    detail: str | bytes | int | None = None
    """pauli_rot's word; or unitary's matrix, as little-endian complex128 or a live tensor's key."""


class Start(NamedTuple):
    key: Key
    normalize: bool


class Blueprint(NamedTuple):
    n_wires: int
    parameters: tuple[tuple[str, tuple[int, ...]], ...]
    start: Start | None
    instructions: tuple[Instruction, ...]
    batched_angles: frozenset[int]
    """The live tensors that are angles and have dimensions."""
