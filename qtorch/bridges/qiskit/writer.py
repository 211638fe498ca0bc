"""Implements `to_qiskit`: in comes a Circuit, and out comes a Qiskit QuantumCircuit.

Wire i becomes qubit i. Qiskit is little-endian and qtorch is big-endian, so the qubit order of each
matrix, statevector and Pauli label is reversed. A gate that Qiskit lacks becomes Pauli rotations
and controlled X gates. Added controls become annotated operations, and conditions become nested
`if_test` blocks. A Parameter that is given no value stays symbolic.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from qiskit import circuit as qc
from qiskit.circuit import library
from qiskit.circuit.classical import expr
from qiskit.quantum_info import SparsePauliOp
from qiskit.synthesis import MatrixExponential

from qtorch.bridges import angles
from qtorch.bridges.qasm.reader import unused_name
from qtorch.bridges.qiskit.conventions import SHARED, STANDARD
from qtorch.bridges.values import BoundValues
from qtorch.circuit.aer import reversed_qubits
from qtorch.circuit.channels import NOISE, OPEN_SYSTEM, name_as_written
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.spec import Affine, Clause, Composite, Instruction, Recorded, scaled
from qtorch.circuit.transforms import expanded
from qtorch.compiler.evolutions import split
from qtorch.devices.ir.gates import GATES, Not

_FUNCTIONS: angles.Functions = {
    **{name: operator.methodcaller(name) for name in ("sin", "cos", "tan", "exp", "log", "sign")},
    **{f"a{name}": operator.methodcaller(f"arc{name}") for name in ("sin", "cos", "tan")},
    "abs": abs,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "sqrt": lambda value: value**0.5,
}


def _defining_gates(instruction: Instruction) -> Iterator[Instruction]:
    """Yield the Pauli rotations and controlled X gates that define a gate of qtorch's table."""
    steps, sign = GATES[instruction.name].steps, -1 if instruction.inverse else 1
    for step in steps[::sign]:
        letters = list(zip(instruction.wires, step.pattern, strict=True))
        controls = (*instruction.controls, *[(w, int(p)) for w, p in letters if p in "01"])
        wires, word = zip(*[(w, p) for w, p in letters if p in "XYZ"], strict=True)
        if isinstance(step, Not):
            yield Instruction("x", (), wires, controls)
            continue
        parts = [scaled(a, w) for a, w in zip(instruction.angles, step.weights, strict=False) if w]
        angle = step.offset + sum(p[0] for p in parts), tuple(t for p in parts for t in p[1])
        yield Instruction("pauli_rot", (scaled(angle, sign),), wires, controls, word="".join(word))


def _common_factor(given: Sequence[Affine]) -> tuple[Affine, list[float]]:
    """Factor the angles as given[k] = weights[k] * time, and return (time, weights).

    A PauliEvolutionGate may have a symbolic time, but its operator's weights must be numbers.
    """
    rows = []
    for offset, terms in given:
        rows.append(row := defaultdict[Any, float](float, {None: offset}))
        for key, index, weight in terms:
            row[key, index] += weight
    columns = {column for row in rows for column in row}
    if len(columns) == 1:
        return (1.0, ()), [offset for offset, _ in given]
    table = np.array([[row[column] for column in columns] for row in rows])
    first = int(abs(table).max(1).argmax())
    weights = table @ table[first] / (table[first] @ table[first] or 1)
    if not np.allclose(np.outer(weights, table[first]), table, 1e-13, 1e-300):
        raise ValueError(
            "terms that do not commute may have a symbolic time in Qiskit, but no symbolic "
            "weights; give those values, or use qt.templates.trotter"
        )
    return given[first], weights.tolist()


class _QiskitWriter:
    def __init__(self, circuit: Circuit, values: Mapping[str, Any]) -> None:
        self._values = BoundValues(circuit, values)
        self._symbols = {
            name: qc.ParameterVector(name, math.prod(shape)) if shape else [qc.Parameter(name)]
            for name, shape in circuit._shapes.items()
        }
        sizes = circuit.registers
        self._registers = {name: qc.ClassicalRegister(size, name) for name, size in sizes.items()}
        qubits = qc.QuantumRegister(circuit.n_wires, unused_name("q", sizes))
        self.written = qc.QuantumCircuit(qubits, *self._registers.values())

    def _angle(self, affine: Affine) -> Any:
        return angles.compute(affine, lambda key, i: self._symbols[str(key)][i], _FUNCTIONS)

    def _condition(self, clause: Clause) -> Any:
        name, index, value, equal = clause
        register = self._registers[name]
        if index is not None:
            return register[index], value == equal
        return (register, value) if equal else expr.not_equal(register, value)

    def add(self, recorded: Recorded) -> None:
        with ExitStack() as stack:
            for clause in recorded.condition:
                stack.enter_context(self.written.if_test(self._condition(clause)))
            if isinstance(recorded, Composite) and recorded.is_standard:
                values = [self._angle(self._values.angle(each)) for each in recorded.angles]
                gate = STANDARD[recorded.name](*values)
                gate = gate.inverse() if recorded.inverse else gate
                self._append(gate, recorded.wires, recorded.controls, recorded.label)
            else:
                for instruction in expanded([recorded]):
                    self._add_instruction(instruction)

    def _add_instruction(self, instruction: Instruction) -> None:
        name, wires, written = instruction.name, instruction.wires, self.written
        if name in NOISE or name == "postselect":
            what = "noise" if name in NOISE else "postselection"
            raise ValueError(f"a circuit for Qiskit has no {what}")
        if name in OPEN_SYSTEM:
            raise ValueError(f"a circuit for Qiskit has no {name_as_written(name)}")
        if name == "snapshot":
            return
        if name == "measure":
            written.measure(wires[0], self._registers[instruction.register][instruction.bit])
        elif name == "reset":
            written.reset(wires[0])
        elif name == "delay":
            if unit := instruction.word:
                time = self._angle(self._values.angle(instruction.angles[0]))
                self._append(qc.Delay(time, unit), wires, (), instruction.label)
        elif name == "prepare":
            amplitudes = self._values.amplitudes(instruction).astype(complex)
            written.append(library.StatePreparation(amplitudes), wires[::-1])
        else:
            for part in split(self._values.bound(instruction)):
                self._add_gate(part)

    def _add_gate(self, instruction: Instruction) -> None:
        name, affines, wires = instruction.name, instruction.angles, instruction.wires
        controls, inverse = instruction.controls, instruction.inverse
        if name in SHARED:
            gate = STANDARD[name](*map(self._angle, affines))
        elif name in GATES:
            for step in _defining_gates(instruction):
                self._add_gate(step)
            return
        elif name == "unitary":
            gate = library.UnitaryGate(reversed_qubits(instruction.matrices[0]), check_input=False)
        elif name == "evolve":
            time, weights = _common_factor(affines)
            terms = [
                ("".join(letter for _, letter in word), [place for place, _ in word], weight / 2)
                for word, weight in zip(instruction.words, weights, strict=True)
            ]
            total = SparsePauliOp.from_sparse_list(terms, len(wires))
            exact = MatrixExponential()  # Qiskit's default synthesis is one Trotter step
            gate = library.PauliEvolutionGate(total, self._angle(time), synthesis=exact)
        elif set(instruction.word) == {"I"}:
            self._add_phase(scaled(affines[0], 0.5 if inverse else -0.5), controls)
            return
        else:
            gate, wires = self._rotation(instruction)
        self._append(gate.inverse() if inverse else gate, wires, controls, instruction.label)

    def _rotation(self, instruction: Instruction) -> tuple[Any, tuple[int, ...]]:
        """Return the gate for a Pauli rotation, and the wires on which its string is not I."""
        pairs = zip(instruction.wires, instruction.word, strict=True)
        wires, letters = zip(*[pair for pair in pairs if pair[1] != "I"], strict=True)
        (angle,), word = instruction.angles, "".join(letters)
        if (name := f"r{word.lower()}") in STANDARD:
            return STANDARD[name](self._angle(angle)), wires
        time = self._angle(scaled(angle, 0.5))
        return library.PauliEvolutionGate(SparsePauliOp(word[::-1]), time), wires

    def _add_phase(self, phase: Affine, controls: Sequence[tuple[int, int]]) -> None:
        """Multiply the state by exp(i phase) where each (wire, bit) of `controls` holds."""
        if not controls:
            self.written.global_phase += self._angle(phase)
            return
        *others, (wire, bit) = controls
        if not bit:
            self._add_phase(phase, others)
        self._append(library.PhaseGate(self._angle(scaled(phase, 2 * bit - 1))), [wire], others)

    def _append(
        self, gate: Any, wires: Sequence[int], controls: Sequence[tuple[int, int]], label: str = ""
    ) -> None:
        if label:
            gate = gate.to_mutable()
            gate.label = label
        if controls:
            state = sum(bit << place for place, (_, bit) in enumerate(controls))
            gate = gate.control(len(controls), ctrl_state=state, annotated=True)
        self.written.append(gate, [*[wire for wire, _ in controls], *wires], copy=False)


def write(circuit: Circuit, values: Mapping[str, Any]) -> Any:
    place = ""
    try:
        writer = _QiskitWriter(circuit, values)
        for index, instruction in enumerate(circuit._recorded):
            place = f"instruction {index} ({instruction.name}): "
            writer.add(instruction)
    except ValueError as error:
        raise ValueError(f"to_qiskit: {place}{error}") from None
    return writer.written
