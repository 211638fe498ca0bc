"""Implements `from_qiskit`: in comes a Qiskit QuantumCircuit, and out comes a Circuit.

Qubit i becomes wire i. Qiskit is little-endian and qtorch is big-endian, so the qubit order of each
(2**k, 2**k) matrix and each statevector is reversed.

- An instruction that qtorch has is recorded directly.
- Any other gate becomes a composite: its name, for noise models, and a body read from its
  `definition` or else from its matrix.
- Control flow is flattened. A `for_loop` is unrolled, and the blocks of an `if_test` or a `switch`
  are recorded under the cases that conditions.py finds.
- Aer's save instructions become snapshots, except under a condition.
- Global phases are summed into one last gate.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from qiskit import circuit as qc
from qiskit.circuit import library
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Clifford, Operator, SparsePauliOp
from qiskit.synthesis import synth_permutation_basic

from qtorch.bridges.observable import observable
from qtorch.bridges.qasm.durations import SECONDS
from qtorch.bridges.qasm.grammar import NOISE_ANNOTATION
from qtorch.bridges.qasm.reader import unused_name
from qtorch.bridges.qiskit import conditions
from qtorch.bridges.qiskit.conditions import ClbitAddress
from qtorch.bridges.qiskit.conventions import SHARED, STANDARD
from qtorch.bridges.qiskit.parameters import ParameterTable, as_identifier
from qtorch.circuit.aer import kraus_operators, reversed_qubits
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.conditions import Case, reads
from qtorch.circuit.observables import Hermitian, pauli_sum
from qtorch.circuit.spec import Instruction
from qtorch.circuit.transforms import is_snapshot

MAX_MATRIX_QUBITS = 10


def _is_standard(operation: Any) -> bool:
    """Return whether the operation is Qiskit's standard gate of its name, and no namesake."""
    return STANDARD.get(operation.name, 0) is getattr(operation, "base_class", None)


def _is_aer_instruction(operation: Any, kind: str) -> bool:
    """Return whether it is an instance of Aer's class of this name, without importing Aer."""
    kinds = type(operation).__mro__
    return any(k.__name__ == kind and k.__module__.startswith("qiskit_aer") for k in kinds)


def _initializes_by_label(operation: Any) -> bool:
    """Return whether it is an Initialize to a label or an integer, which Aer runs as gates."""
    return isinstance(operation, library.Initialize) and (
        len(operation.params) == 1 or not isinstance(operation.params[0], complex)
    )


def _has_plain_base(gate: Any) -> bool:
    """Return whether a ControlledGate can be read as its `base_gate` with added controls.

    It cannot if it has further qubits, or if `assign_parameters` may have missed its base gate.
    """
    base = gate.base_gate
    if not base.num_qubits or gate.num_qubits != gate.num_ctrl_qubits + base.num_qubits:
        return False
    if isinstance(base, library.UnitaryGate) or not base.params:
        return True
    # A controlled CUGate has a U as its base, and its phase as a fourth parameter.
    return _is_standard(base) and len(gate.params) == len(base.params) <= 3


class _QiskitReader:
    """Appends Qiskit's instructions to `circuit`."""

    def __init__(self, circuit: Circuit, symbols: ParameterTable, saves: bool = True) -> None:
        self.circuit, self._symbols = circuit, symbols
        self._saves = saves
        """False for the definition of a conditional or modified gate, which holds no snapshot."""
        self._used: set[int] = set()
        """The wires that may no longer hold |0>."""
        self._phase: Any = 0.0

    def add_all(self, source: Any, wires: Sequence[int], clbits: Sequence[ClbitAddress]) -> None:
        """Append a QuantumCircuit, with its qubits on `wires` and its clbits on `clbits`."""
        places = dict(zip(source.qubits, wires, strict=True))
        bits = dict(zip(source.clbits, clbits, strict=True))
        self._add_phase(source.global_phase)
        for index, each in enumerate(source.data):
            own = [places[qubit] for qubit in each.qubits]
            try:
                self._add(each.operation, own, [bits[bit] for bit in each.clbits], bits)
            except (QiskitError, TypeError, ValueError) as error:
                cause = getattr(error, "message", error)
                place = f"instruction {index} ({each.name!r} on qubits {own})"
                raise ValueError(f"{place}: {cause}") from None

    def _add_phase(self, phase: Any) -> None:
        if not self.circuit._condition:  # a classically conditioned phase is not observable
            self._phase += self._symbols.angle(phase)

    def finished(self) -> Circuit:
        """Return the circuit, with all global phases as one last gate."""
        if not isinstance(self._phase, float) or self._phase:
            self.circuit.pauli_rot(-2 * self._phase, "I", 0)
        return self.circuit

    def _add(
        self,
        operation: Any,
        wires: list[int],
        clbits: list[ClbitAddress],
        bits: Mapping[Any, ClbitAddress],
    ) -> None:
        if isinstance(operation, qc.Barrier):
            return
        if _is_aer_instruction(operation, "SaveData"):
            if self._saves and not self.circuit._condition:
                self.circuit.snapshot(operation.label or operation.name)
        elif isinstance(operation, qc.ControlFlowOp):
            self._add_control_flow(operation, wires, clbits, bits)
        elif isinstance(operation, library.GlobalPhaseGate):
            self._add_phase(*operation.params)
        elif self._add_native(operation, wires, clbits):
            if label := getattr(operation, "label", None):
                recorded = self.circuit._recorded
                recorded[-1] = recorded[-1]._replace(label=label)
            self._used.update(wires)
        elif _initializes_by_label(operation):
            self.add_all(operation.definition.decompose(), wires, clbits)
        elif clbits or not wires:  # not a gate, so it is inlined
            self._add_definition(operation, wires, clbits)
        else:
            self._add_composite(operation, wires)
            self._used.update(wires)

    def _add_native(self, operation: Any, wires: list[int], clbits: list[ClbitAddress]) -> bool:
        """Append the operation if qtorch has an instruction for it, and return whether it has."""
        circuit = self.circuit
        if operation.name in SHARED and _is_standard(operation):
            getattr(circuit, operation.name)(*map(self._symbols.angle, operation.params), *wires)
        elif isinstance(operation, qc.Measure):
            circuit.measure(wires[0], *clbits[0])
        elif isinstance(operation, qc.Reset):
            circuit.reset(*wires)
        elif isinstance(operation, qc.Delay):
            unit = "s" if operation.unit in SECONDS else "dt" if operation.unit == "dt" else ""
            time = self._symbols.angle(operation.params[0]) if unit else 0.0
            time *= SECONDS.get(operation.unit, 1.0)
            circuit._append("delay", [time], (*wires,), word=unit)
        elif isinstance(operation, library.UnitaryGate):
            circuit.unitary(reversed_qubits(operation.to_matrix()), wires)
        elif operation.name == "kraus":
            circuit.kraus(reversed_qubits(operation.params), wires)
        elif hasattr(operation, "_quantum_error"):  # one of Aer's errors
            circuit.kraus(kraus_operators(operation._quantum_error), wires)
        elif _is_aer_instruction(operation, "SetDensityMatrix"):
            if not self._used.isdisjoint(wires):
                raise ValueError("it must come before any other instruction on its qubits")
            circuit.prepare_mixed(reversed_qubits(operation.params[0]), wires)
        else:
            return False
        return True

    def _add_composite(self, operation: Any, wires: list[int]) -> None:
        """Append a gate that qtorch lacks as one named unit, so that a noise model can match it."""
        saves, places = self._saves and not self.circuit._condition, range(len(wires))
        inner = _QiskitReader(Circuit(len(wires)), self._symbols, saves)
        inner._used = {i for i in places if wires[i] in self._used or self.circuit._condition}
        inner._add_definition(operation, list(places), [])
        if any(map(is_snapshot, inner.circuit._recorded)):  # not a gate, so it is inlined
            self.circuit.append(inner.finished(), wires)
            return
        is_standard, label = _is_standard(operation), getattr(operation, "label", None) or ""
        angles = [*map(self._symbols.angle, operation.params)] if is_standard else []
        self.circuit._append_composite(
            operation.name, angles, wires, inner.finished(), label=label, is_standard=is_standard
        )

    def _add_definition(self, operation: Any, wires: list[int], clbits: list[ClbitAddress]) -> None:
        """Append the decomposition of an instruction that qtorch lacks."""
        circuit = self.circuit
        if operation.name == "set_statevector":
            operation = library.Initialize(np.asarray(operation.params[0], complex))
        if isinstance(operation, library.PauliEvolutionGate):
            self._add_evolution(operation, wires)
        elif isinstance(operation, library.HamiltonianGate) and operation.is_parameterized():
            matrix, time = operation.params
            circuit.evolve(Hermitian(reversed_qubits(matrix), wires), self._symbols.angle(time))
        elif self._is_initial_state(operation, wires):
            circuit.prepare(np.array(operation.params, complex), True, wires[::-1])
        elif isinstance(operation, qc.AnnotatedOperation):
            circuit.append(self._modified(operation.base_op, operation.modifiers), wires)
        elif isinstance(operation, qc.ControlledGate) and _has_plain_base(operation):
            control = qc.ControlModifier(operation.num_ctrl_qubits, operation.ctrl_state)
            circuit.append(self._modified(operation.base_gate, [control]), wires)
        elif isinstance(operation, Clifford):
            self.add_all(operation.to_circuit(), wires, clbits)
        elif isinstance(operation, library.PermutationGate):
            self.add_all(synth_permutation_basic(operation.pattern), wires, clbits)
        elif getattr(operation, "definition", None) is not None:
            self.add_all(operation.definition, wires, clbits)
        elif isinstance(operation, qc.Gate) and hasattr(operation, "__array__"):
            circuit.unitary(self._matrix(operation), wires)
        else:
            raise ValueError(f"{operation.name!r} has no definition, and no meaning here")

    def _is_initial_state(self, operation: Any, wires: Sequence[int]) -> bool:
        """Return whether the operation prepares given amplitudes on wires that still hold |0>."""
        return (
            operation.name in ("state_preparation", "initialize")
            and len(operation.params) == 1 << len(wires)
            and self._used.isdisjoint(wires)
        )

    def _matrix(self, operation: Any) -> np.ndarray:
        if operation.num_qubits > MAX_MATRIX_QUBITS:
            raise ValueError(f"it is read from its matrix, on at most {MAX_MATRIX_QUBITS} qubits")
        if any(getattr(each, "parameters", None) for each in operation.params):
            raise ValueError("it is read from its matrix, so its parameters need values")
        return reversed_qubits(Operator(operation).data)

    def _modified(self, base: Any, modifiers: Sequence[Any]) -> Circuit:
        """Return a gate's circuit under control, inverse and power modifiers, innermost first."""
        if not base.num_qubits:
            raise ValueError("a modified gate needs a qubit")
        inner, wires = (
            _QiskitReader(Circuit(base.num_qubits), self._symbols, saves=False),
            range(base.num_qubits),
        )
        inner._used.update(wires)
        inner._add(base, list(wires), [], {})
        block = inner.finished()
        for count, modifier in enumerate(modifiers, 1):
            if isinstance(modifier, qc.ControlModifier):
                places = range(modifier.num_ctrl_qubits)
                block = block.control([modifier.ctrl_state >> place & 1 for place in places])
            elif isinstance(modifier, qc.InverseModifier):
                block = block.inverse()
            elif modifier.power == int(modifier.power):
                once = block.inverse() if modifier.power < 0 else block
                block = Circuit(once.n_wires)
                for _ in range(abs(int(modifier.power))):
                    block.append(once)
            else:
                matrix = self._matrix(qc.AnnotatedOperation(base, modifiers[:count]))
                block = Circuit(block.n_wires).unitary(matrix, range(block.n_wires))
        return block

    def _add_evolution(self, gate: Any, wires: Sequence[int]) -> None:
        """Append the exact exp(-i time H), as Qiskit's Operator has it, and not Trotter steps."""
        parts = gate.operator if isinstance(gate.operator, list) else [gate.operator]
        parts = [
            each if isinstance(each, SparsePauliOp) else SparsePauliOp.from_sparse_observable(each)
            for each in parts
        ]
        total = sum(map(observable, parts), pauli_sum([]))
        block = Circuit(len(wires)).evolve(total, self._symbols.angle(gate.time))
        self.circuit.append(block, wires)

    def _add_control_flow(
        self,
        operation: Any,
        wires: list[int],
        clbits: list[ClbitAddress],
        bits: Mapping[Any, ClbitAddress],
    ) -> None:
        if isinstance(operation, qc.IfElseOp | qc.SwitchCaseOp):
            blocks = conditions.branches(operation, bits, self.circuit.registers)
        elif isinstance(operation, qc.ForLoopOp):
            values, variable, body = operation.params
            is_read = variable is not None and variable in body.parameters
            blocks = [
                ((), body.assign_parameters({variable: v}) if is_read else body) for v in values
            ]
        elif isinstance(operation, qc.BoxOp):
            for each in operation.annotations:
                if NOISE_ANNOTATION.match(f"@{each.namespace}"):
                    raise ValueError(f"the annotation {each.namespace!r} asks for noise")
            blocks = [((), operation.body)]
        else:
            raise ValueError("a loop needs a fixed range here")
        self._add_blocks(blocks, wires, clbits)

    def _add_blocks(
        self, blocks: Sequence[tuple[Case, Any]], wires: list[int], clbits: list[ClbitAddress]
    ) -> None:
        """Append each block under its case. An empty case is unconditional."""
        written: set[ClbitAddress] = set()
        for case, block in blocks:
            if any(reads(case, *bit) for bit in written):
                raise ValueError("a block measures into a bit that a further case of it reads")
            first = len(self.circuit._recorded)
            with ExitStack() as stack:
                for register, index, value, equal in case:
                    stack.enter_context(self.circuit.when(register, value, index, equal=equal))
                self.add_all(block, wires, clbits)
            added = [i for i in self.circuit._recorded[first:] if isinstance(i, Instruction)]
            written |= {(each.register, each.bit) for each in added if each.name == "measure"}


def _declare_bits(circuit: Circuit, source: Any) -> list[ClbitAddress]:
    """Declare the classical registers, and return the address of each of the source's clbits.

    A clbit belongs to the first register that has it, or else to a new one named "bits".
    """
    bits: dict[Any, ClbitAddress] = {}
    groups = [(each.name, list(each)) for each in source.cregs]
    for name, members in [*groups, ("bits", source.clbits)]:
        if new := [bit for bit in members if bit not in bits]:
            name = unused_name(as_identifier(name), circuit.registers)
            circuit.register(name, len(new))
            bits |= {bit: (name, index) for index, bit in enumerate(new)}
    return [bits[bit] for bit in source.clbits]


def read(source: Any) -> Circuit:
    if not isinstance(source, qc.QuantumCircuit):
        raise TypeError(f"from_qiskit: expected a QuantumCircuit; got {type(source).__name__}")
    try:
        if not source.num_qubits:
            raise ValueError("the circuit has no qubits")
        symbols = ParameterTable(source.parameters)
        circuit = Circuit(source.num_qubits).declare(*symbols.parameters.values())
        clbits = _declare_bits(circuit, source)
        reader = _QiskitReader(circuit, symbols)
        reader.add_all(source, range(source.num_qubits), clbits)
    except ValueError as error:
        raise ValueError(f"from_qiskit: {error}") from None
    if not any(each.name == "measure" or each.condition for each in circuit._recorded):
        circuit._registers.clear()  # a circuit with registers has no state()
    return reader.finished()
