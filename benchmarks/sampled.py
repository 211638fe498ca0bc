"""Each simulator at its best on trajectories. A builder returns a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from contestants import Step, Unsupported
from limits import count_cores
from workloads import Sampled


def qtorch(workload: Sampled, dtype: str) -> Step:
    import torch

    import qtorch as qt

    layered = workload.layered
    x, w, _ = (torch.from_numpy(each).to(workload.device) for each in layered.values(dtype))
    circuit = qt.Circuit(workload.qubits)
    for name, wires, angle in layered.gates(
        qt.Parameter("x", x.shape[1]), qt.Parameter("w", w.shape)
    ):
        getattr(circuit, name)(*[angle] * (angle is not None), *wires)
    model = qt.NoiseModel().add(workload.channel, workload.strength, after="cx")
    readout = qt.expval([qt.Z(wire) for wire in range(workload.qubits)])
    f = qt.QNode(model.apply(circuit), readout, qt.Trajectories(workload.count))

    def step() -> Sequence[Any]:
        values = f(x=x[0], w=w.requires_grad_(workload.is_trained))
        if workload.is_trained:
            values.sum().backward()
        return [values.detach().cpu()]

    return step


def qsim(workload: Sampled, dtype: str) -> Step:
    if workload.is_trained or dtype != "float32" or workload.device != "cpu":
        raise Unsupported("it has no gradients, and is raced in float32 on the CPU only")
    import cirq
    import qsimcirq

    x, w, _ = workload.layered.values("float64")
    channel = {"depolarizing": cirq.depolarize, "amplitude_damping": cirq.amplitude_damp}
    qubits, circuit = cirq.LineQubit.range(workload.qubits), cirq.Circuit()
    for name, wires, angle in workload.layered.gates(x[0], w):
        own = [qubits[wire] for wire in wires]
        if name == "cx":
            circuit += [cirq.CNOT(*own), channel[workload.channel](workload.strength).on_each(own)]
        else:
            circuit += getattr(cirq, name)(float(angle))(*own)
    options = qsimcirq.QSimOptions(
        max_fused_gate_size=4, cpu_threads=count_cores(), ev_noisy_repetitions=workload.count
    )
    simulator = qsimcirq.QSimSimulator(options, circuit_memoization_size=1)
    observables = [cirq.Z(qubit) for qubit in qubits]
    return lambda: [np.real(simulator.simulate_expectation_values(circuit, observables))]


CONTESTANTS: dict[str, Callable[[Sampled, str], Step]] = {"qtorch": qtorch, "qsim": qsim}
