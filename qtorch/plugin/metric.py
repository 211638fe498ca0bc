"""Makes `qml.metric_tensor` and `quantum_fisher` exact for QNodes on this device.

Where a gate's generator is not a Pauli word, PennyLane applies it as if it were unitary, and for
some gates with its wires in the wrong order. The device sees only the resulting tapes, so such
gates are decomposed before the transform.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import pennylane as qml


def _has_plain_generator(operation: Any) -> bool:
    if not operation.data or isinstance(operation, qml.PhaseShift):
        return True
    return operation.has_generator and len(operation.generator().pauli_rep or ()) == 1


@qml.transform
def _to_plain_generators(tape: Any, wires: Any) -> tuple[Any, Any]:
    if wires is not None and len(wires) == tape.num_wires:  # more layers would need a spare wire
        return (tape,), lambda results: results[0]
    with qml.decomposition.toggle_graph_ctx(False), qml.QueuingManager.stop_recording():
        (new,), first = qml.transforms.decompose(
            tape, gate_set={"GlobalPhase"}, stopping_condition=_has_plain_generator
        )
    if new is not tape:
        new.trainable_params = qml.math.get_trainable_indices(new.get_parameters(False))
    return (new,), first


def _apply(transform: Any, device_class: Any, node: Any, *args: Any, **options: Any) -> Any:
    # An approximation, and a choice of the tape's parameters, refer to the gates as written.
    is_whole = not args and options.get("approx") is None and options.get("argnum") is None
    if isinstance(node.device, device_class) and is_whole:
        node = _to_plain_generators(node, node.device.wires)
    return transform.generic_apply_transform(node, *args, **options)


def register_metrics(device_class: type) -> None:
    """QNodes on any other device get PennyLane's own transform."""
    for transform in (qml.metric_tensor, qml.gradients.quantum_fisher):
        transform.register(qml.QNode, partial(_apply, transform, device_class))
