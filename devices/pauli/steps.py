"""Translates a program's operations into the Steps of Pauli propagation (tables.py).

    a Clifford gate, or a rotation by a multiple of pi / 2     changes the frame (frame.py)
    any other rotation                                         a ROTATION
    a rotation under c controls                                2**c commuting rotations, since a
                                                               control's projector is (I +- Z) / 2
    Pauli noise                                                SCALINGs
    other channels, matrices and prepared states               a TRANSFER (transfers.py)

A limit on the weight applies after each whole gate, as the circuit wrote it, and not to the parts
of its decomposition. So such a gate lies between two WEIGHINGs, which take its wires' letters off
each string's weight, and then add the new ones.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qtorch.devices import ir, memory
from qtorch.devices.algebra.paulis import PAULIS
from qtorch.devices.caches import collector_paused
from qtorch.devices.clifford_frame import IDENTITY, CliffordFrame, Image
from qtorch.devices.ir import serial
from qtorch.devices.ir.lowering import lower_operations
from qtorch.devices.ir.modifiers import without_controls
from qtorch.devices.jit.records import pack
from qtorch.devices.pauli.factors import Factors
from qtorch.devices.pauli.features import features_of
from qtorch.devices.pauli.readouts import Terms
from qtorch.devices.pauli.sparsity import wires_of
from qtorch.devices.pauli.stabilizers import Stabilizers
from qtorch.devices.pauli.tables import ROTATION, SCALING, TRANSFER, WEIGHING, X_BITS, Step
from qtorch.devices.pauli.transfers import (
    ANY_LETTER,
    Transfer,
    TransferTables,
)
from qtorch.devices.simulator import CPU

_FIRST_ANTICOMMUTES = 0b1010
"""The codes of the strings that anticommute with the first operand of a pair."""


@serial.record("PauliFeatures")
class FeatureInput(NamedTuple):
    """An operation that does nothing, and says that its program's last input is the features."""

    wires: tuple[int, ...] = ()

    def check(self, program: ir.Program) -> None:
        fits = not self.wires and program.input_sizes[-1] == features_of(program).size
        serial.require(fits, "the size of the last input in", program.input_sizes)


def is_wide_not(operation: ir.Operation) -> bool:
    """Return whether this is an X under too many controls for a transfer matrix to be quick."""
    return (
        isinstance(operation, ir.ConstantMatrix)
        and len(operation.controls) > 3
        and np.array_equal(operation.matrix, PAULIS[1])
    )


def _visible_rotations(gadget: ir.PauliGadget) -> Iterator[ir.PauliGadget]:
    """Yield a gadget as rotations without controls, and leave out its global phase."""
    return (each for each in without_controls(gadget) if each.word)


def _pieces(operation: ir.Operation) -> Iterator[ir.Operation]:
    """Yield an operation as Cliffords and rotations without controls, and transfer matrices."""
    kind = type(operation)
    if isinstance(operation, ir.PauliRotation):
        word = tuple(
            [p for p in zip(operation.targets, operation.letters, strict=True) if p[1] != "I"]
        )
        yield from _visible_rotations(ir.PauliGadget(word, operation.angle, operation.controls))
    elif isinstance(operation, ir.Clifford) and not operation.controls:
        yield operation
    elif kind in ir.STRUCTURED:
        for each in lower_operations([operation], ir.STRUCTURED):
            yield from _pieces(each)
    elif isinstance(operation, ir.XGate):
        yield ir.Clifford(operation.wires[::-1], "x" if operation.control is None else "cx")
    elif gadgets := ir.gadgets_of(operation):
        for gadget in gadgets:
            yield from _visible_rotations(gadget)
    elif isinstance(operation, ir.ConstantMatrix) and is_wide_not(operation):
        # X = i exp(-i pi X / 2), and the controls make the phase a relative one.
        for word, angle in (((operation.targets[0], "X"),), math.pi), ((), -math.pi):
            yield from _visible_rotations(ir.PauliGadget(word, ir.Angle(angle), operation.controls))
    elif operation.wires:
        yield operation


def _quarters(angle: ir.Angle) -> int | None:
    """Return k if an angle is the constant k pi / 2, up to the rounding of a few operations."""
    if angle.terms or abs(angle.offset) > 8 * math.pi:
        return None
    quarters = round(angle.offset / (math.pi / 2))
    return quarters if abs(angle.offset - quarters * math.pi / 2) <= 1e-15 * abs(quarters) else None


def _is_clifford(piece: ir.Operation) -> bool:
    if isinstance(piece, ir.PauliGadget):
        return _quarters(piece.angle) is not None
    return isinstance(piece, ir.Clifford)


class StepTable:
    """A program's steps from the last gate to the first, and the tables that they refer to.

    Args:
        weighs: whether the steps follow the strings' weights.
    """

    def __init__(self, program: ir.Program, weighs: bool) -> None:
        self.width = -(-program.n_wires // 32)
        self.factors, self._frame = Factors(program), CliffordFrame(program.n_wires)
        self._stabilizers, self._tables = Stabilizers(self._frame), TransferTables(self.factors)
        self.words, self.operators, self.operands = array("q"), array("q", [0] * 4), array("q")
        self._numbers, self._steps = {IDENTITY: 0}, list[Step]()
        for position, operation in enumerate(program.operations):
            self._add_gate(operation, position, weighs)
        for stabilizer in self._stabilizers.remaining():
            self._add_stabilizer_check(stabilizer)
        self.terms = Terms(program.readouts, self._add_wires)
        self.steps, self.n_steps = pack(Step, reversed(self._steps)), len(self._steps)
        self.transfers = self._tables.array
        del self._frame, self._stabilizers, self._tables, self._numbers, self._steps

    def _number(self, image: Image) -> int:
        """Return an operator's index, after storing it if it is new."""
        if (number := self._numbers.get(image)) is None:
            number, begin, bits = len(self._numbers), len(self.words) // 3, image.bits
            while bits:
                place = bits.bit_length() - 1 >> 6
                word = bits >> 64 * place
                bits ^= word << 64 * place
                dual = word >> 1 & X_BITS | (word & X_BITS) << 1
                self.words.extend((place, word - (word >> 63 << 64), dual - (dual >> 63 << 64)))
            self.operators.extend((begin, len(self.words) // 3, image.power, image.hash))
            self._numbers[image] = number
        return number

    def _add_operands(self, images: Sequence[Image]) -> int:
        """Return where the images' indices begin among the operands."""
        self.operands.extend(map(self._number, images))
        return len(self.operands) - len(images)

    def _add_wires(self, wires: Sequence[int]) -> int:
        return self._add_operands([self._frame.image(w, letter) for w in wires for letter in "ZX"])

    def _add_step(self, kind: int, wires: Sequence[int], codes: int, *others: int) -> None:
        operands = self._add_wires(wires)
        self._steps.append(Step(kind, operands, len(wires), len(wires), codes, *others))

    def _add_stabilizer_check(self, stabilizer: Image) -> None:
        """Delete the strings that anticommute with a stabilizer, just after the next step.

        The steps are added in the circuit's order, and run in reverse.
        """
        if stabilizer.bits:
            operands = self._add_operands([stabilizer, IDENTITY])
            self._steps.append(
                Step(SCALING, operands, 1, 1, _FIRST_ANTICOMMUTES, self.factors.zero)
            )

    def _add_rotation(self, word: ir.PauliString, angle: ir.Angle, weighs: bool) -> None:
        if (quarters := _quarters(angle)) is not None:
            self._frame.rotate(word, quarters)
            return
        generator = self._frame.image_of(word)
        self._add_stabilizer_check(stabilizer := self._stabilizers.restrict(generator))
        images, weighs = [generator, stabilizer], weighs and len(word) > 1
        for wire, letter in word if weighs else ():
            images += self._frame.image(wire, letter), self._frame.image(wire, "XZ"[letter == "X"])
        operands, factor = self._add_operands(images), self.factors.cosine(angle)
        n_pairs = len(images) // 2
        self._steps.append(
            Step(ROTATION, operands, n_pairs, 1, _FIRST_ANTICOMMUTES, factor, weighs)
        )

    def _add_transfer(self, operation: ir.Operation, position: int, weighs: bool) -> None:
        wires, found = wires_of(operation), self._tables.find(operation, position)
        if not isinstance(found, Transfer):
            for codes, factor in found:
                self._add_step(SCALING, wires, codes, factor)
            return
        for place, wire in enumerate(reversed(wires)):
            for bit, letter in enumerate("XZ"):
                if found.changes >> 2 * place + bit & 1:
                    self._add_stabilizer_check(
                        self._stabilizers.restrict(self._frame.image(wire, letter))
                    )
        self._add_step(
            TRANSFER, wires, found.codes, found.factor, weighs, found.table, found.fan_out
        )

    def _add_gate(self, operation: ir.Operation, position: int, weighs: bool) -> None:
        pieces = [*_pieces(operation)]
        joint = [each for each in pieces if len(each.wires) > 1] if weighs else []
        if is_wrapped := len(joint) > 1 or any(map(_is_clifford, joint)):
            self._add_step(WEIGHING, operation.wires, ANY_LETTER, self.factors.zero, 1)
        for piece in pieces:
            if isinstance(piece, ir.PauliGadget):
                self._add_rotation(piece.word, piece.angle, weighs and not is_wrapped)
            elif isinstance(piece, ir.Clifford):
                self._frame.apply(piece)
            else:
                self._add_transfer(piece, position, weighs and not is_wrapped)
        if is_wrapped:
            self._add_step(WEIGHING, operation.wires, ANY_LETTER, self.factors.zero, -1)


def steps_of(program: ir.Program, weighs: bool) -> StepTable:
    def make() -> StepTable:
        subject = f"the Pauli operators of {program.n_wires} wires"
        memory.require(program.n_wires**2, CPU, subject, "use fewer wires")
        with collector_paused():
            return StepTable(program, weighs)

    return program.derive((StepTable, weighs), make)
