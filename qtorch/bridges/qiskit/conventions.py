"""Where Qiskit's gates and qubit order meet qtorch's."""

from __future__ import annotations

from typing import Any

import numpy as np
from qiskit.circuit.library import get_standard_gate_name_mapping

from qtorch.circuit.gates import GATES

STANDARD: dict[str, Any] = {
    name: gate.base_class for name, gate in get_standard_gate_name_mapping().items()
}
SHARED = STANDARD.keys() & GATES.keys()
"""The gates that both have under one name, with one matrix."""


def reversed_qubits(matrix: Any) -> np.ndarray:
    """Return a matrix for the other order: Qiskit's first qubit is the least significant bit."""
    width = len(matrix).bit_length() - 1
    order = np.arange(len(matrix)).reshape([2] * width).T.ravel()
    return np.asarray(matrix, complex)[np.ix_(order, order)]
