"""A circuit as hashable data, with no tensors. Circuits with equal blueprints share a program."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qtorch.circuit.channels import COLLAPSES, NOISE

Formula = tuple[Any, ...]
"""A function's name, followed by its one or two operands, which are Affines."""

Key = str | int | Formula
"""A Parameter's name, the position of a live tensor in the circuit's list of them, or a Formula."""

Affine = tuple[float, tuple[tuple[Key, int, float], ...]]
"""An angle: an offset, and (key, entry, weight) terms."""

Clause = tuple[str, int | None, int, bool]
"""A register, one of its bits or None for all, a value, and whether they must equal it or not."""


def keys_in(angles: Iterable[Affine]) -> Iterator[Key]:
    """Yield the keys of the angles' terms, and the Parameters and tensors inside any Formulas."""
    for _, terms in angles:
        for key, _, _ in terms:
            yield key
            if isinstance(key, tuple):
                yield from (inner for inner in keys_in(key[1:]) if not isinstance(inner, tuple))


class Instruction(NamedTuple):
    name: str
    angles: tuple[Affine, ...]
    """For a channel, its strength."""
    wires: tuple[int, ...]
    detail: str | bytes | int | tuple[str, int] | None = None
    """pauli_rot's word; the matrices of unitary or kraus, as little-endian complex128 or a live
    tensor's key; or the register and the bit that measure writes."""
    controls: tuple[tuple[int, int], ...] = ()
    """(wire, bit) pairs, beside any controls of the gate's own."""
    inverse: bool = False
    condition: tuple[Clause, ...] = ()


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
    registers: tuple[tuple[str, int], ...] = ()
    matrix_sizes: tuple[tuple[int, int], ...] = ()
    """The live tensors that are matrices, and how many real numbers each holds."""

    @property
    def mixed_by(self) -> str | None:
        """What leaves the circuit without a statevector, if anything does."""
        names = (
            each.name for each in self.instructions if each.name in NOISE or each.name in COLLAPSES
        )
        return next(names, "a register" if self.registers else None)

    def register_wires(self) -> dict[str, range]:
        """A program numbers the classical bits after the qubits."""
        wires, first = {}, self.n_wires
        for name, size in self.registers:
            wires[name], first = range(first, first + size), first + size
        return wires
