"""PennyLane: the device `qtorch.qubit`, and circuits from quantum functions.

Only this file may be imported without PennyLane.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from importlib.util import find_spec
from typing import Any

from qtorch.circuit.circuit import Circuit


def from_pennylane(
    function: Any, /, *args: Any, wire_order: Sequence[Hashable] | None = None, **kwargs: Any
) -> Circuit:
    """Return the circuit that `function(*args, **kwargs)` applies, without its measurements.

    `function` is a quantum function, a template or a QNode; an operator or a tape is taken as it
    is. Pass a `qt.Parameter` for each argument that should stay variable.

    Args:
        wire_order: The label of each wire. By default it is a QNode's device's, integers keep their
            numbers, and other labels are numbered as they appear.

    >>> import pennylane as qml, qtorch as qt
    >>> from_pennylane(qml.BasicEntanglerLayers, qt.Parameter("w", (2, 3)), wires=range(3))
    Circuit(n_wires=3, gates=12, parameters={'w': (2, 3)})
    """
    if find_spec("pennylane") is None:
        raise ModuleNotFoundError("from_pennylane needs PennyLane: install the extra `pennylane`")
    from qtorch.bridges.pennylane.convert import convert

    return convert(function, args, kwargs, wire_order)
