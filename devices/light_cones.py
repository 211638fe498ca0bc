"""Causal light cones: finds the operations that a readout depends on.

A readout is one output of a program, such as expectation values. In the Heisenberg picture, its
observable O moves backwards through each gate U as O -> U^H O U, with ^H the conjugate transpose. A
gate that commutes with the observable so far leaves it unchanged, and lies outside the cone.

The walk does not compute O. For each wire that it has reached, it keeps one letter. X, Y or Z says
that every Pauli string in O has either I or that matrix on the wire, and ANY says that it may have
any. An operation has a letter per wire too: the Pauli matrix that it commutes with there, such as Z
on a control, or ANY if none is known. If the letters agree on every wire that both have, and none
is ANY, the operation commutes with O whatever its angles. Operations that can change the state's
norm are in every cone.

A cone is a set of wires and a set of positions in `Program.operations`. Farhi, Gamarnik and
Gutmann, arXiv:2005.08747, use this locality for the terms of QAOA's cost function.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qtorch.devices import ir
from qtorch.devices.algebra.paulis import PAULIS
from qtorch.devices.ladders import find_conjugations

ANY = "*"

_ROUNDING = 1e-13


class LightCone(NamedTuple):
    wires: frozenset[int]
    operations: frozenset[int]
    """Positions in the program's operations."""

    def contains(self, other: LightCone) -> bool:
        return self is other or (other.wires <= self.wires and other.operations <= self.operations)


def letters_of(operation: ir.Operation) -> ir.PauliString:
    """Return (wire, letter) pairs: the Pauli matrix that the operation commutes with, or ANY."""
    letters = dict.fromkeys(operation.wires, "Z")
    if isinstance(operation, ir.PauliGadget):
        letters.update(operation.word)
    elif isinstance(operation, ir.XGate):
        letters[operation.target] = "X"
    elif isinstance(operation, ir.FusedOneQubitGate) and len(operation.rotations) == 1:
        letters[operation.target] = operation.rotations[0].axis
    else:
        letters.update(dict.fromkeys(operation.targets, ANY))
    return tuple(letters.items())


def _letters_by_gate(operations: Sequence[ir.Operation]) -> list[ir.PauliString]:
    """Return each operation's letters.

    A gate may have been lowered (decomposed) into a core between two CNOT ladders. Each of its
    parts gets the letters of all parts, so that a cone has all of them or none.
    """
    letters = [*map(letters_of, operations)]
    for conjugation in find_conjugations(operations):
        joint = merged_letters(
            pair for position in conjugation.places for pair in letters[position]
        )
        for position in conjugation.places:
            letters[position] = tuple((dict(letters[position]) | joint).items())
    return letters


def _keeps_letter(operation: ir.Operation, letter: str) -> bool:
    """Return True for a channel whose adjoint maps this Pauli matrix to a sum of itself and I."""
    if isinstance(operation, ir.ReadoutError):
        return True
    if (
        letter == ANY
        or not isinstance(operation, ir.OneQubitChannel | ir.Kraus)
        or operation.wires[1:]
    ):
        return False
    own = "IXYZ".index(letter)
    if isinstance(operation, ir.OneQubitChannel):
        weights = operation.transfer[:, own]
    else:
        kraus = operation.matrices
        weights = np.einsum("kba,bc,kcd,pda->p", kraus.conj(), PAULIS[own], kraus, PAULIS)[None]
    return not any(weights[:, other].any() for other in (1, 2, 3) if other != own)


def may_change_norm(operation: ir.Operation) -> bool:
    """Return whether the operation can change the state's norm, or the norm's derivative."""
    if isinstance(operation, ir.FusedMatrix):
        return any(map(may_change_norm, operation.factors))
    if isinstance(operation, ir.Conditional):
        return any(map(may_change_norm, operation.operations))
    if isinstance(operation, ir.ConstantMatrix | ir.Kraus):
        size = 1 << len(operation.targets)
        stacked = operation[1].reshape(-1, size)
        return bool(np.abs(stacked.conj().T @ stacked - np.eye(size)).max() > _ROUNDING * size)
    if isinstance(operation, ir.StatePreparation | ir.MixedPreparation):
        return not operation.is_normalized
    return isinstance(operation, ir.InputMatrix | ir.InputKraus | ir.Postselection)


def merged_letters(read: Iterable[tuple[int, str]]) -> dict[int, str]:
    """Return each wire's Pauli letter, or ANY if the wire occurs with different letters."""
    reached: dict[int, str] = {}
    for wire, letter in dict.fromkeys(read):
        reached[wire] = letter if reached.get(wire, letter) == letter else ANY
    return reached


class ConeWalker:
    """Walks backwards through one program.

    A walk takes time in proportion to its cone, however wide the program is.
    """

    def __init__(self, program: ir.Program) -> None:
        self._program = program
        self.letters = _letters_by_gate(program.operations)
        self.norm_changing = {
            i for i, each in enumerate(program.operations) if may_change_norm(each)
        }
        """The positions of the operations that can change the norm, on which all readouts
        depend."""
        self.last: dict[int, int] = {}
        """The position of the last operation on each wire that has one."""
        self._earlier: list[list[tuple[int, int]]] = []
        """For each wire of each operation, two positions, or -1: the previous operation on that
        wire, and the last one before the current run of equal letters."""
        runs: dict[int, tuple[str, int]] = {}
        for position, letters in enumerate(self.letters):
            self._earlier.append(earlier := [])
            for wire, letter in letters:
                previous = self.last.get(wire, -1)
                if letter == ANY or runs.get(wire, (ANY,))[0] != letter:
                    runs[wire] = letter, previous
                earlier.append((previous, runs[wire][1]))
                self.last[wire] = position

    def walk(
        self, read: Iterable[tuple[int, str]], kept: Collection[int] = (), widest: float = math.inf
    ) -> LightCone:
        """Return the light cone of an observable.

        Args:
            read: The observable's (wire, letter) pairs.
            kept: The positions of operations that are in the cone in any case.
            widest: The walk stops, with an incomplete cone, once it has more wires than this.
        """
        reached = merged_letters(read)
        waiting = [
            -position for position in (*kept, *[self.last.get(wire, -1) for wire in reached])
        ]
        heapq.heapify(waiting)
        gathered, previous = set(kept), -1
        while waiting and len(reached) <= widest:
            if (position := -heapq.heappop(waiting)) in (previous, -1):
                continue
            previous, letters = position, self.letters[position]
            if position in gathered or any(
                wire in reached and (letter == ANY or reached[wire] != letter)
                for wire, letter in letters
            ):
                gathered.add(position)
                self._cross(position, reached)
            for (wire, letter), earlier in zip(letters, self._earlier[position], strict=True):
                # Operations with the observable's letter commute with it here, so skip their run.
                if wire in reached:
                    heapq.heappush(waiting, -earlier[reached[wire] == letter])
        return LightCone(frozenset(reached), frozenset(gathered))

    def _cross(self, position: int, reached: dict[int, str]) -> None:
        """Update the observable's letters for conjugation by one operation."""
        for wire, letter in self.letters[position]:
            if wire >= self._program.n_wires:  # a classical bit
                reached[wire] = "Z"
            elif (own := reached.setdefault(wire, letter)) != letter and (
                position in self.norm_changing
                or not _keeps_letter(self._program.operations[position], own)
            ):
                reached[wire] = ANY


def walker_of(program: ir.Program) -> ConeWalker:
    return program.derive(ConeWalker, lambda: ConeWalker(program))
