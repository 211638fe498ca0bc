"""The one operation of the density kernel, which no other simulator runs.

It is a chain of two-qubit Pauli transfer matrices, c -> R_m ... R_1 c, on the coefficients c[P] =
trace(P rho) of a density matrix rho, where P runs over the Pauli strings. A channel E on two
qubits has R[P, Q] = trace(P E(Q)) / 4, with the strings in the order II, IX, IY, IZ, XI and so on.
simulator.py describes the whole method.
"""

from __future__ import annotations

from typing import NamedTuple

from qtorch.devices import ir
from qtorch.devices.ir import serial


@serial.record("Transfers")
class PauliTransferMatrices(NamedTuple):
    """Applies real 16 x 16 matrices to Pauli coefficients. It is its program's only operation.

    The program's inputs are flat real arrays. For one sample of the batch, input 0 holds the
    coefficients, with an axis for each wire of `held`. Each further input holds a stack of shape
    (matrices, 16, 16). A qubit that has no axis yet starts in |0>. After each step, the step's two
    qubits are the last two axes. The output is the final coefficients, of shape
    (other wires' entries, 4, 4), as one flat array (an ir.StateBuffer).
    """

    held: tuple[int, ...]
    """The wires of input 0's axes. A qubit's axis has 4 entries, and a classical bit's has 2."""
    steps: tuple[tuple[tuple[int, ...], tuple[tuple[int, int], ...], int, int], ...]
    """For each step, (qubits, ended, source, place). Exported programs store these plain tuples.

    The step applies the matrix inputs[source][place] to the two `qubits`. `ended` has a pair
    (qubit, entry) for each of them that no later step acts on, and of which at most one Pauli
    letter is read. Such a qubit keeps only its coefficient of I and that entry: 1, 2 or 3 for X, Y
    or Z. With entry 0 it is traced out. The last step ignores `ended`.
    """
    may_keep: bool = False
    """Whether the forward pass may keep its states for the backward pass.

    It is False in a circuit of several kernel calls, whose states would all be held at once.
    """
    gathers: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """(step, places) pairs in order. The coefficients at those flat indices of the state after that
    step, which is not the last, are appended to the output."""

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple({wire for step in self.steps for wire in step[0]})

    @property
    def wires(self) -> tuple[int, ...]:
        return tuple({*self.held, *self.targets})

    def check(self, program: ir.Program) -> None:
        """Raise ValueError unless every index that the kernel would follow is in bounds."""
        kinds = [*map(type, program.operations)]
        is_alone = kinds == [PauliTransferMatrices] and program.shifts is None
        serial.require(is_alone and bool(self.steps), "the kernel call of", self)
        serial.check_wires(self.held, program.n_wires + program.n_bits)
        finished: set[int] = set()
        for targets, ended, source, place in self.steps:
            serial.check_wires(targets, program.n_wires)
            serial.check_wires(tuple(wire for wire, _ in ended), program.n_wires)
            serial.check_wires(tuple({entry for _, entry in ended}), 4)
            fits = len({*targets, *dict(ended)} - finished) == len(targets) == 2 and source > 0
            fits = fits and finished.isdisjoint(targets) and finished.isdisjoint(dict(ended))
            finished.update(dict(ended))
            serial.require(
                fits and place in range(program.input_sizes[source] // 256), "the", targets
            )
