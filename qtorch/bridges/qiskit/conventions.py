"""Where Qiskit's gates meet qtorch's."""

from __future__ import annotations

from typing import Any

from qiskit.circuit.library import get_standard_gate_name_mapping

from qtorch.devices.ir.gates import GATES

STANDARD: dict[str, Any] = {
    name: gate.base_class for name, gate in get_standard_gate_name_mapping().items()
}
SHARED = STANDARD.keys() & GATES.keys()
"""The gates that both have under one name, with one matrix."""
