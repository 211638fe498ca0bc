"""The readouts that the fermion simulator asks of its own kernel, for torch to finish."""

from __future__ import annotations

from dataclasses import dataclass

from qtorch.devices import ir
from qtorch.devices.ir import serial


@serial.record("PhasedState")
@dataclass(frozen=True)
class PhasedState(ir.StateBuffer):
    """The final state with its global phase, which a plain StateBuffer may lack."""


@serial.record("SectorImage")
@dataclass(frozen=True)
class SectorImage(ir.StateBuffer):
    """sum_k w[k] H_k psi, laid out as the state is, for Pauli sums H_k that conserve the sector."""

    sums: ir.Expectations
    source: int
    """The input that holds w."""

    def check(self, program: ir.Program) -> None:
        serial.check_readout(self.sums, program)
        fits = self.source >= 0 and program.input_sizes[self.source] == len(self.sums.sums)
        serial.require(fits, "the input", self.source)
