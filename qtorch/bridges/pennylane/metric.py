"""Makes `qml.metric_tensor` and `quantum_fisher` exact for QNodes on this device.

PennyLane's Hadamard tests apply generators as if they were unitary, and get those of CRY and
PhaseShift wrong. The device sees only the resulting tapes, so QNodes are given the adjoint method,
as `quantum_fisher` does for `default.qubit`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import pennylane as qml

from qtorch.bridges.pennylane.execution import is_noisy


def _expand(tape: Any, device: Any, scale: int, **options: Any) -> tuple[Any, Any]:
    return qml.metric_tensor.expand_transform(tape, **options)


@partial(
    qml.transform,
    expand_transform=_expand,
    classical_cotransform=qml.metric_tensor.classical_cotransform,
    is_informative=True,
)
def _metric(tape: Any, device: Any, scale: int, **options: Any) -> tuple[Any, Any]:
    if tape.trainable_params and not is_noisy(tape):
        tapes, finish = qml.adjoint_metric_tensor.tape_transform(tape)
        return tapes, lambda tapes: scale * finish(tapes)
    options.setdefault("device_wires", device.wires)
    tapes, finish = qml.metric_tensor.tape_transform(tape, **options)
    return tapes, lambda tapes: scale * finish(qml.execute(tapes, device, "best"))


def _apply(transform: Any, scale: int, kind: Any, node: Any, *args: Any, **options: Any) -> Any:
    is_whole = not args and options.get("approx") is None and options.get("argnum") is None
    if is_whole and not node.shots and isinstance(node.device, kind):
        return _metric(node, device=node.device, scale=scale, **options)
    return transform.generic_apply_transform(node, *args, **options)


def register_metrics(kind: type) -> None:
    """Serve QNodes on this kind of device. Any other gets PennyLane's own transform."""
    for transform, scale in ((qml.metric_tensor, 1), (qml.gradients.quantum_fisher, 4)):
        transform.register(qml.QNode, partial(_apply, transform, scale, kind))
