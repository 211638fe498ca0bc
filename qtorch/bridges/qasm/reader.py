"""`from_qasm` and `load_qasm`: the OpenQASM reader's entry points and its last stage.

In comes a program's text or path, which program.py checks and flattens to a list of statements.
This module expands their gate calls and records them, and out comes a `Circuit`. Final measurements
are dropped by default, so that a unitary program has a statevector. A dynamic circuit, which has
conditions or mid-circuit measurements or resets, keeps them all.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from qtorch.bridges.qasm import gates, source
from qtorch.bridges.qasm.program import FlatStatement, QasmProgram
from qtorch.bridges.qasm.source import SourceError
from qtorch.circuit.checks import as_number
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.parameter import Expression, Parameter


def _is_delay(statement: FlatStatement) -> bool:
    operation = (
        statement.operation.gate
        if isinstance(statement.operation, gates.GateCall)
        else statement.operation
    )
    return (
        not isinstance(operation, str)
        and operation.name == "delay"
        and not getattr(operation, "is_user_defined", False)
    )


def _is_dynamic(statements: Sequence[FlatStatement]) -> bool:
    """Return whether there is more than initial resets, gates and final measurements."""
    touched, measured = set[int](), set[int]()
    for statement in statements:
        if statement.condition:
            return True
        if _is_delay(statement) or (
            statement.operation == "reset" and statement.wires[0] not in touched
        ):
            continue
        if statement.operation == "measure":
            measured.update(statement.wires)
        elif statement.operation == "reset" or not measured.isdisjoint(statement.wires):
            return True
        touched.update(statement.wires)
    return False


def _without_measurements(statements: Sequence[FlatStatement]) -> Iterator[FlatStatement]:
    """Drop final measurements, and the delays after them, whose noise could change no outcome."""
    measured = set[int]()
    for statement in statements:
        if statement.operation == "measure":
            measured.update(statement.wires)
        elif measured.isdisjoint(statement.wires):
            yield statement


def unused_name(name: str, taken: Any) -> str:
    """Return `name`, with underscores appended until it is not in `taken`."""
    while name in taken:
        name += "_"
    return name


def _append(circuit: Circuit, gate: gates.PrimitiveOp | gates.CompositeGate) -> None:
    if isinstance(gate, gates.PrimitiveOp):
        circuit._append(*gate)
        return
    body = Circuit(len(gate.wires))
    for part in gate.body:
        body._append(*part)
    circuit._append_composite(
        gate.name, gate.angles, gate.wires, body, controls=gate.controls, inverse=gate.inverse
    )


def _apply(
    circuit: Circuit, program: QasmProgram, statement: FlatStatement, map_angle: Any
) -> None:
    operation, wires = statement.operation, statement.wires
    with ExitStack() as stack:
        for register, index, value, equal in statement.condition:
            stack.enter_context(circuit.when(register, value, index, equal=equal))
        if isinstance(operation, gates.GateCall):
            for gate in gates.expand(
                operation, list(statement.angles), wires, map_angle, keep_composites=True
            ):
                _append(circuit, gate)
        elif isinstance(operation, gates.PrimitiveOp):
            circuit._append(*operation)
        elif operation == "reset":
            circuit.reset(*wires)
        else:
            target = statement.target or [unused_name("discarded", program.registers)]
            circuit.measure(wires[0], *target)


def _build(program: QasmProgram, statements: Sequence[FlatStatement], map_angle: Any) -> Circuit:
    """Record the statements in a new Circuit. `map_angle` is as in `gates.expand`, or None."""
    circuit = Circuit(program.n_qubits)
    circuit.declare(*[each for each in program.inputs.values() if each is not None])
    if any(statement.operation == "measure" for statement in statements) or _is_dynamic(statements):
        for name, size in program.registers.items():
            circuit.register(name, size)
    for statement in statements:
        try:
            _apply(circuit, program, statement, map_angle)
        except (SourceError, ValueError) as error:
            cause = str(error)
            if isinstance(error, SourceError) and error.line != statement.token.line:
                cause += f", in line {error.line} of the gate's definition"
            raise SourceError(statement.token, cause).located(statement.file) from None
    return circuit


def _analyze(
    text: str | bytes, name: str, folder: Path | None, inputs: Mapping[str, Any] | None
) -> QasmProgram:
    numbers = {}
    for key, given in (inputs or {}).items():
        value = given.item() if isinstance(given, torch.Tensor) and not given.ndim else given
        if (number := as_number(value, f"input {key!r}")) is None:
            raise TypeError(f"input {key!r} must be a real number; got {type(given).__name__}")
        numbers[key] = number
    program = QasmProgram(text, name, folder, numbers)
    if unknown := [key for key in numbers if key not in program.inputs]:
        raise ValueError(f"{name}: there is no input {unknown[0]!r}, only {list(program.inputs)}")
    if not program.n_qubits:
        raise SourceError(None, "the program declares no qubits").located(name)
    return program


def load_program(path: Path, inputs: Mapping[str, Any] | None) -> QasmProgram:
    """Read and check a file, without expanding its gates. `inputs` is as in `from_qasm`."""
    return _analyze(source.read_file(path), str(path), path.parent, inputs)


def as_circuit(program: QasmProgram, trainable: bool, measurements: bool) -> Any:
    """Return the program's Circuit, and its weights if `trainable`, as `from_qasm` describes."""
    statements, values = program.statements, list[float]()
    if not (measurements or _is_dynamic(statements)):
        statements = [*_without_measurements(statements)]
    if not trainable:
        return _build(program, statements, None)

    def record(angle: Any) -> Any:
        values.extend([] if isinstance(angle, Expression) else [angle])
        return angle

    _build(program, statements, record)  # a first pass counts the Parameter's entries
    weights = Parameter(unused_name("w", program.inputs), len(values))
    entries = iter(weights)
    circuit = _build(
        program, statements, lambda a: a if isinstance(a, Expression) else next(entries)
    )
    return circuit.declare(weights), {weights.name: torch.tensor(values, dtype=torch.float64)}


@untraced
def from_qasm(
    text: str | bytes,
    *,
    trainable: bool = False,
    inputs: Mapping[str, float] | None = None,
    measurements: bool = False,
) -> Any:
    """Return the Circuit of an OpenQASM 2 or 3 program. Wires are numbered as they are declared.

    Args:
        trainable: Make each constant angle an entry of a Parameter "w". The result is then the
            circuit and `{"w": the file's angles}`, which serves as a layer's `init`.
        inputs: Values for some of the program's inputs. The others become Parameters.
        measurements: Keep the measurements and registers of a program that is otherwise unitary.

    >>> from_qasm("OPENQASM 3; input float t; qubit[2] q; h q[0]; ctrl @ rz(t) q[0], q[1];")
    Circuit(n_wires=2, gates=2, parameters={'t': ()})
    """
    if not isinstance(text, (str, bytes)):
        raise TypeError(
            f"from_qasm takes a program's text, and load_qasm a path; got {type(text).__name__}"
        )
    return as_circuit(_analyze(text, "<text>", None, inputs), trainable, measurements)


@untraced
def load_qasm(
    path: str | os.PathLike[str],
    *,
    trainable: bool = False,
    inputs: Mapping[str, float] | None = None,
    measurements: bool = False,
) -> Any:
    """As `from_qasm`, for a file in UTF-8, UTF-16 or Latin-1. It may include files beside it."""
    return as_circuit(load_program(Path(path), inputs), trainable, measurements)
