"""`from_qiskit` and `to_qiskit`: convert between Qiskit's QuantumCircuit and qtorch's Circuit.

reader.py and writer.py do the work. Only this file can be imported without Qiskit installed.
"""

from __future__ import annotations

from typing import Any

from qtorch.bridges import extras
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced


@untraced
def from_qiskit(circuit: Any) -> Circuit:
    """Return a Qiskit QuantumCircuit as a Circuit with the same state, global phase included.

    Qubit i is wire i. A ParameterVector becomes the Parameter of its name and length, and any other
    parameter a Parameter of shape (). Classical registers keep their names. See docs/qiskit.md.

    >>> from qiskit.circuit.library import real_amplitudes
    >>> qt.from_qiskit(real_amplitudes(3, reps=1, parameter_prefix="w"))
    Circuit(n_wires=3, gates=8, parameters={'w': (6,)})
    """
    extras.require("Qiskit", "from_qiskit")
    from qtorch.bridges.qiskit.reader import read

    return read(circuit)


@untraced
def to_qiskit(circuit: Circuit, /, **values: Any) -> Any:
    """Return the circuit as a Qiskit QuantumCircuit with the same state, global phase included.

    Wire i is qubit i. A Parameter without a value stays symbolic: as a Parameter if its shape is
    (), and otherwise as a ParameterVector of its entries in row-major order.

    >>> w, t = qt.Parameter("w", 2), qt.Parameter("t")
    >>> written = qt.to_qiskit(qt.Circuit(2).rx(t * w[0], 0).crz(w[1], 0, 1), t=0.5)
    >>> [parameter.name for parameter in written.parameters]
    ['w[0]', 'w[1]']
    """
    if not isinstance(circuit, Circuit):
        raise TypeError(f"to_qiskit: expected a Circuit; got {type(circuit).__name__}")
    extras.require("Qiskit", "to_qiskit")
    from qtorch.bridges.qiskit.writer import write

    return write(circuit, values)
