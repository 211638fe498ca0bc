"""Implements `from_pennylane`: in comes a quantum function or a tape, and out comes a Circuit.

The function is traced: it runs once, with each `qt.Parameter` replaced by an array of symbolic
expressions (symbols.py), while PennyLane queues its operations on a tape. That tape is decomposed
and translated as on the device (decomposition.py and operations.py). Its measurements contribute
only their wires, and so do those of its Snapshots.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.exceptions import DeviceError

from qtorch.bridges.pennylane import operations
from qtorch.bridges.pennylane.decomposition import decompose, naming_position
from qtorch.bridges.pennylane.execution import real_angles
from qtorch.bridges.pennylane.lazy import expand
from qtorch.bridges.pennylane.mid_circuit import (
    ClassicalWire,
    has_mid_measurements,
    with_classical_wires,
)
from qtorch.bridges.pennylane.preparations import MixedPreparation, normalizes, split_preparations
from qtorch.bridges.pennylane.snapshots import as_snapshot
from qtorch.bridges.pennylane.symbols import accepting_bits, as_symbolic
from qtorch.bridges.pennylane.tracing import is_symbolic
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.parameter import Expression, Parameter


def _parameters(value: Any) -> Iterator[Parameter]:
    """Yield the Parameters that occur in a nested argument."""
    if isinstance(value, Expression):
        yield from (Parameter(name, shape) for name, shape in value._declared())
    elif isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parameters(each)


def _angle(value: Any) -> Any:
    """Return a gate's parameter as a real number, array or tensor, or as an Expression."""
    if is_symbolic(value):
        if value.ndim:
            raise ValueError(
                f"a gate got {value.shape} entries of a Parameter as one angle; declare the "
                "Parameter without its batch dimensions"
            )
        if not isinstance(angle := value.item(), Expression):
            raise ValueError("an angle must be real, but one has an imaginary part")
        return angle
    if isinstance(value, torch.Tensor):
        return real_angles(value)
    return real_angles(torch.tensor(np.array(value))).numpy() if np.iscomplexobj(value) else value


def _array(value: Any) -> Any:
    """Return a tensor as it is, and any other array as NumPy's."""
    return value if isinstance(value, torch.Tensor) else operations.to_tensor(value).numpy()


def _prepare(circuit: Circuit, operation: Any, wires: Sequence[int]) -> None:
    if isinstance(operation, MixedPreparation):
        (rho,) = operation.data
        rho = operations.to_entries(rho, "a density matrix") if is_symbolic(rho) else _array(rho)
        circuit.prepare_mixed(rho, wires)
        return
    (amplitudes,), normalize = operation.data, normalizes(operation)
    if not is_symbolic(amplitudes):
        circuit.prepare(_array(amplitudes), normalize, wires)
        return
    count = len(amplitudes)
    while not isinstance(entry := amplitudes[count - 1 :].item(0), Expression) and entry == 0:
        count -= 1  # drop the zeros with which PennyLane padded the amplitudes
    circuit._prepare(operations.to_entries(amplitudes[:count], "amplitudes"), normalize, wires)


def _default_order(wires: list[Any]) -> list[Hashable]:
    if all(isinstance(wire, (int, np.integer)) and wire >= 0 for wire in wires):
        return list(range(max(wires, default=0) + 1))
    return wires


def _record(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the tape of a quantum function, a QNode, an operator or a tape."""
    if isinstance(function, qml.operation.Operator):
        function = qml.tape.QuantumScript([function])
    if isinstance(function, qml.tape.QuantumScript):
        if args or kwargs:
            raise TypeError("from_pennylane: a tape or an operator takes no arguments")
        return function
    if not callable(function):
        raise TypeError(f"from_pennylane: expected a function; got {type(function).__name__}")
    if isinstance(function, qml.QNode):
        if function.compile_pipeline:
            raise ValueError("from_pennylane: this QNode has transforms; pass its quantum function")
        function = function.func
    return qml.tape.make_qscript(function)(*as_symbolic(list(args)), **as_symbolic(dict(kwargs)))


@accepting_bits()
def convert(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    wire_order: Sequence[Hashable] | None,
) -> Circuit:
    written = _record(function, args, kwargs)
    tape = with_classical_wires(written) if has_mid_measurements(written) else written
    if wire_order is None and isinstance(function, qml.QNode):
        wire_order = function.device.wires
    try:
        with naming_position(written):
            # Excitations are decomposed, so that a NoiseModel can add noise after their gates.
            # Without noise, the compiler merges those gates again.
            decomposed = decompose(tape, split=operations.EXCITATIONS)
    except DeviceError as error:
        raise ValueError(f"from_pennylane: {error}") from None
    both = qml.tape.QuantumScript([*tape.operations, *decomposed.operations], tape.measurements)
    qubits = [wire for wire in both.wires if type(wire) is not ClassicalWire]
    order = _default_order(qubits) if wire_order is None else list(qml.wires.Wires(wire_order))
    if missing := [wire for wire in qubits if wire not in order]:
        raise ValueError(f"from_pennylane: wire {missing[0]!r} is not in the order {order}")
    circuit = Circuit(len(order)).declare(*_parameters([args, dict(kwargs)]))
    wire_map = {wire: index for index, wire in enumerate(order)}
    wire_map |= {wire: wire.index for wire in both.wires if type(wire) is ClassicalWire}
    # A preparation moves ahead of the gates, but not of a snapshot. A global phase takes up wire 0,
    # which may be prepared later, and no snapshot can read it, so it goes last.
    ordered = decomposed.operations
    if any(as_snapshot(each) is not None for each in ordered):
        ordered = sorted(ordered, key=lambda each: each.name == "GlobalPhase")
    for _, group in groupby(ordered, lambda each: as_snapshot(each) is None):
        preparations, ops = split_preparations([*group])
        for operation in preparations:
            _prepare(circuit, operation, [wire_map[wire] for wire in operation.wires])
        for operation in expand(ops):
            template, angles = operations.translate(operation, wire_map)
            if template is not None:
                operations.add_instruction(circuit, template, [*map(_angle, angles)])
            elif (snapshot := as_snapshot(operation)) is not None:
                circuit.snapshot(str(snapshot.tag or "snapshot"))
    return circuit
