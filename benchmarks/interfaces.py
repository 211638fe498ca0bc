"""One PennyLane program under JAX or Autograd, on each device. A builder returns a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from contestants import Step, Unsupported
from workloads import Hosted


def _node(name: str, job: Hosted, dtype: str, arrange: Callable[[list[Any]], Any] = iter) -> Any:
    import pennylane as qml

    workload, options = job.layered, dict[str, Any]()
    precision = {"c_dtype": np.complex128 if dtype == "float64" else np.complex64}
    device = qml.device(name, workload.qubits, **({} if name == "default.qubit" else precision))
    if name == "lightning.qubit":  # a whole Jacobian is cheaper than a product for each row of it
        options = {"diff_method": "adjoint", "device_vjp": job.kind != "jacobian"}
    gates = {"ry": qml.RY, "rz": qml.RZ, "cx": qml.CNOT}

    @qml.qnode(device, **options)
    def circuit(x: Any, w: Any) -> Any:
        for gate, wires, angle in arrange(list(workload.gates(x, w))):
            gates[gate](*[angle] * (angle is not None), wires=wires)
        return [qml.expval(qml.Z(wire)) for wire in range(workload.qubits)]

    return lambda x, w: qml.math.stack(circuit(x, w), -1)


def _in_jax(name: str, job: Hosted, dtype: str) -> Step:
    import jax

    if name == "lightning.qubit":
        raise Unsupported("it runs a batch one sample at a time")
    jax.config.update("jax_enable_x64", dtype == "float64")
    f, (x, w, c) = _node(name, job, dtype), map(jax.numpy.asarray, job.layered.values(dtype))
    f = jax.vmap(f, (0, None)) if job.kind == "vmap" else f
    step = jax.jit(jax.value_and_grad(lambda x, w: (f(x, w) * c).sum(), (0, 1)))
    return lambda: jax.block_until_ready(step(x, w))[1]


def _in_autograd(name: str, job: Hosted, dtype: str) -> Step:
    import pennylane as qml

    (x,), w, (c,) = job.layered.values(dtype)
    w, random = qml.numpy.array(w), np.random.default_rng(0)
    if job.kind == "jacobian":
        jacobian = qml.jacobian(partial(_node(name, job, dtype), x))
        return lambda: [jacobian(w)]

    def with_idle_gates(gates: list[Any]) -> Sequence[Any]:
        """Return another structure at each call, with the same result."""
        for place in sorted(random.integers(len(gates), size=3), reverse=True):
            wires = tuple(random.choice(job.layered.qubits, 2, replace=False).tolist())
            gates[place:place] = [("cx", wires, None), ("rz", wires[1:], 0.0), ("cx", wires, None)]
        return gates

    f = _node(name, job, dtype, with_idle_gates)
    gradient = qml.grad(lambda w: (f(x, w) * c).sum())
    return lambda: [gradient(w)]


def _step(name: str, job: Hosted, dtype: str) -> Step:
    if job.device != "cpu":
        raise Unsupported("it is raced on the CPU only")
    return (_in_jax if job.kind in ("broadcast", "vmap") else _in_autograd)(name, job, dtype)


CONTESTANTS: dict[str, Callable[[Hosted, str], Step]] = {
    "qtorch": partial(_step, "qtorch.qubit"),
    "default.qubit": partial(_step, "default.qubit"),
    "Lightning": partial(_step, "lightning.qubit"),
}
