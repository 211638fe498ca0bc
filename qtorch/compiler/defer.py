"""The deferred measurement principle: turns measurements, resets and conditions into unitary gates.

A measurement becomes a CNOT onto a new wire (an ancilla) in |0>, which no later gate changes:

    (a |0> + b |1>) |0>  ->  a |00> + b |11>.

A gate that is conditioned on the outcome becomes a gate that this ancilla controls. A reset is the
same CNOT, followed by a CNOT from the ancilla back onto the wire. A measured wire holds its own
outcome, and needs no ancilla, if nothing changes it afterwards and the readouts (the program's
outputs) read it only in the Z basis. A wire that is known to hold |0> needs none either.

The statevector, of 2**(n_wires + ancillas) amplitudes, then holds every branch of outcomes, exactly
and differentiably. The ancillas are the last `Program.outcome_wires` wires.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qtorch.devices import ir
from qtorch.devices.ir.modifiers import control, controlled_not

_IN_Z_BASIS = ir.Probabilities, ir.Samples, ir.Counts


class _MeasurementDeferral:
    """One pass over a program, which collects the equivalent unitary `gates`."""

    def __init__(self, program: ir.Program) -> None:
        self.gates: list[ir.Pure] = []
        self.n_wires = self._n_qubits = program.n_wires
        self._holders: dict[int, int] = {}
        """For each classical bit that has been written, the wire that holds it. Other bits are
        0."""
        self._copies: dict[int, int] = {}
        """For a wire that has not changed since it was measured, the ancilla with its outcome."""
        self._zero = set(range(program.n_wires) if program.start is None else ())
        """The wires that are known to hold |0>."""
        # All wires of a conditioned gate count as changed, since none can also be its control.
        self._last_change = {
            wire: index
            for index, each in enumerate(program.operations)
            if not isinstance(each, ir.Snapshot)
            for wire in (each.wires if isinstance(each, ir.Conditional) else each.targets)
        }
        for readout in program.readouts:
            if isinstance(readout, ir.Expectations):
                words = (word for terms in readout.sums for _, word in terms)
                outside_z = [wire for word in words for wire, letter in word if letter != "Z"]
            else:
                outside_z = [] if isinstance(readout, _IN_Z_BASIS) else [*ir.read_wires(readout)]
            self._last_change.update(dict.fromkeys(outside_z, len(program.operations)))
        self.readouts = list(program.readouts)
        for index, operation in enumerate(program.operations):
            self._add(index, operation)
        self._read(program.final_readouts)

    def _read(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.readouts[index] = self._readout(self.readouts[index])

    def _new_wire(self) -> int:
        self.n_wires += 1
        return self.n_wires - 1

    def _copy_of(self, wire: int) -> int:
        if wire not in self._copies:
            self._copies[wire] = self._new_wire()
            self.gates.append(ir.XGate(self._copies[wire], wire))
        return self._copies[wire]

    def _controls(self, case: ir.Controls) -> ir.Controls | None:
        """Return a condition on bits as controls on their wires, or None if it cannot be met."""
        needed: dict[int, int] = {}
        for bit, value in case:
            held = needed.setdefault(self._holders[bit], value) if bit in self._holders else 0
            if held != value:
                return None
        return tuple(needed.items())

    def _measure_or_reset(self, index: int, operation: ir.MeasureOrReset) -> None:
        wire, bit, _ = operation
        if wire in self._zero:
            self._holders.pop(-1 if bit is None else bit, None)
        elif bit is None:
            self.gates.append(ir.XGate(wire, self._copy_of(wire)))
            del self._copies[wire]
            self._zero.add(wire)
        else:
            is_final = self._last_change.get(wire, -1) < index
            self._holders[bit] = wire if is_final else self._copy_of(wire)

    def _measure_or_reset_if(self, cases: list[ir.Controls], operation: ir.MeasureOrReset) -> None:
        """Defer a measurement or a reset that happens only in one of `cases`.

        A new ancilla gets the wire's value in those cases, and otherwise the bit's old value.
        """
        (wire, bit, _), outcome = operation, self._new_wire()
        old = None if bit is None else self._holders.get(bit)
        if old is not None:
            self.gates.append(ir.XGate(outcome, old))
        for case in cases:
            for source in (wire,) if old is None else (old, wire):
                if (source, 0) not in case:
                    self.gates += controlled_not(outcome, tuple({**dict(case), source: 1}.items()))
        if bit is None:
            self.gates.append(ir.XGate(wire, outcome))
        else:
            self._holders[bit] = outcome

    def _add(self, index: int, operation: ir.Operation) -> None:
        if isinstance(operation, ir.MeasureOrReset):
            self._measure_or_reset(index, operation)
            return
        if isinstance(operation, ir.Snapshot):
            self._read(operation.readouts)
            self.gates.append(operation)
            return
        if isinstance(operation, ir.Conditional):
            cases = [case for case in map(self._controls, operation.cases) if case is not None]
            for inner in operation.operations:
                if isinstance(inner, ir.MeasureOrReset):
                    self._measure_or_reset_if(cases, inner)
            gates = [inner for inner in operation.operations if isinstance(inner, ir.Unitary)]
            for case in cases:
                self.gates += control(gates, case)
        else:
            assert isinstance(operation, ir.Pure)
            self.gates.append(operation)
        for wire in operation.targets:
            self._copies.pop(wire, None)
            self._zero.discard(wire)

    def _readout(self, readout: ir.Readout) -> ir.Readout:
        """Return the readout on the wires that hold its classical bits, each on a distinct wire."""
        if not isinstance(readout, _IN_Z_BASIS):
            return readout
        wires: list[int] = []
        for given in readout.wires:
            wire = given if given < self._n_qubits else self._holders.get(given)
            if wire is None or wire in wires:
                source, wire = wire, self._new_wire()
                self.gates += [] if source is None else [ir.XGate(wire, source)]
            wires.append(wire)
        return replace(readout, wires=tuple(wires))


def defer(program: ir.Program) -> ir.Program:
    """Return the program without measurements, resets and conditions.

    The ancillas are the last wires, and a start state spans them too.
    """
    deferral = _MeasurementDeferral(program)
    n_wires, sizes = deferral.n_wires, list(program.input_sizes)
    if program.start is not None:
        sizes[program.start] = 2 << n_wires
    wires = tuple(range(n_wires))
    gates = [g._replace(targets=wires) if type(g) is ir.Snapshot else g for g in deferral.gates]
    return replace(
        program,
        n_wires=n_wires,
        n_bits=0,
        input_sizes=tuple(sizes),
        operations=tuple(gates),
        readouts=tuple(deferral.readouts),
        outcome_wires=n_wires - program.n_wires,
    )
