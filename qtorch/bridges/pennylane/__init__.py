"""The PennyLane bridge: the device `qtorch.qubit`, `from_pennylane` and `to_pennylane`.

device.py describes how a tape is executed. convert.py turns a quantum function into a Circuit, and
export.py does the reverse. Only this file can be imported without PennyLane installed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from qtorch.bridges import extras
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced


@untraced
def from_pennylane(
    function: Any, /, *args: Any, wire_order: Sequence[Hashable] | None = None, **kwargs: Any
) -> Circuit:
    """Return the circuit that `function(*args, **kwargs)` applies, without its measurements.

    `function` is a quantum function, a template or a QNode; an operator or a tape is taken as it
    is. Pass a `qt.Parameter` for each argument that should stay variable. See
    docs/pennylane.md#2-convert-the-circuit.

    Args:
        wire_order: The label of each wire. By default it is a QNode's device's, integers keep their
            numbers, and other labels are numbered as they appear.

    >>> import pennylane as qml
    >>> qt.from_pennylane(qml.BasicEntanglerLayers, qt.Parameter("w", (2, 3)), wires=range(3))
    Circuit(n_wires=3, gates=12, parameters={'w': (2, 3)})
    """
    extras.require("PennyLane", "from_pennylane")
    from qtorch.bridges.pennylane.convert import convert

    return convert(function, args, kwargs, wire_order)


def to_pennylane(circuit: Circuit) -> Callable[..., Any]:
    """Return a quantum function that applies the circuit, and takes its Parameters by name.

    Wire i has the label i. The values may be any library's arrays, with one batch dimension in
    front at most. If the circuit has registers, the function returns each one's measurement values
    in a dictionary, with bit 0 first.

    >>> import pennylane as qml
    >>> function = qt.to_pennylane(qt.Circuit(2).h(0).crx(2 * qt.Parameter("t"), 0, 1))
    >>> qml.tape.make_qscript(function)(t=0.25).operations
    [H(0), CRX(0.5, wires=[0, 1])]
    """
    if not isinstance(circuit, Circuit):
        raise TypeError(f"to_pennylane: expected a Circuit; got {type(circuit).__name__}")
    extras.require("PennyLane", "to_pennylane")
    from qtorch.bridges.pennylane.export import export

    return export(circuit)
