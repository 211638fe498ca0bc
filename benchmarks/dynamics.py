"""Time series and open systems, beside Aer, dynamiqs and SciPy. A builder returns a step."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from contestants import Step, Unsupported
from workloads import Heisenberg, Pulse, Reservoir

AER, DYNAMIQS, SCIPY = "Aer", "dynamiqs", "SciPy in the sector"

LOWER = np.array([[0.0, 1.0], [0.0, 0.0]])


def _require_cpu(job: Reservoir | Pulse | Heisenberg, dtype: str) -> None:
    if job.device != "cpu" or dtype != "float64":
        raise Unsupported("it is raced in float64 on the CPU")


def qtorch_reservoir(job: Reservoir, dtype: str) -> Step:
    import torch

    import qtorch as qt

    x = qt.Parameter("x", job.steps)
    circuit = qt.Circuit(job.qubits)
    couplings, fields = job.angles()
    for value in x:
        circuit.reset(0).ry(value, 0)
        for wire, angle in enumerate(couplings):
            circuit.rzz(angle, wire, wire + 1)
        circuit.rx(fields, range(job.qubits)).snapshot("step")
    f = qt.QNode(circuit, qt.expval([*map(qt.Z, range(job.qubits))], at="step"))
    inputs = torch.from_numpy(job.inputs().astype(dtype)).to(job.device)
    return lambda: [f(x=inputs).cpu()]


def aer_reservoir(job: Reservoir, dtype: str) -> Step:
    """On its density matrix, with the inputs bound beforehand."""
    _require_cpu(job, dtype)
    from qiskit import QuantumCircuit
    from qiskit.quantum_info import Pauli
    from qiskit_aer import AerSimulator

    circuit, (couplings, fields) = QuantumCircuit(job.qubits), job.angles()
    for index, value in enumerate(job.inputs()):
        circuit.reset(0)
        circuit.ry(value, 0)
        for wire, angle in enumerate(couplings):
            circuit.rzz(angle, wire, wire + 1)
        for wire, angle in enumerate(fields):
            circuit.rx(angle, wire)
        for wire in range(job.qubits):
            circuit.save_expectation_value(Pauli("Z"), [wire], label=f"{index} {wire}")
    simulator = AerSimulator(method="density_matrix")

    def step() -> list[Any]:
        data = simulator.run(circuit, shots=1).result().data()
        return [np.array([[data[f"{s} {w}"] for w in range(job.qubits)] for s in range(job.steps)])]

    return step


def qtorch_pulse(job: Pulse, dtype: str) -> Step:
    import torch

    import qtorch as qt

    wires = range(job.qubits)
    u = qt.Parameter("u", (job.slices, 2))
    circuit = qt.Circuit(job.qubits)
    chain = sum(qt.Z(wire) @ qt.Z(wire + 1) for wire in wires[:-1])
    xs, ys = sum(map(qt.X, wires)), sum(map(qt.Y, wires))
    jumps = [(job.rate, LOWER, wire) for wire in wires]
    for along_x, along_y in u:
        circuit.evolve(chain + along_x * xs + along_y * ys, job.duration, jumps)
    f = qt.QNode(circuit, qt.expval(sum(map(qt.Z, wires))))
    drives = torch.from_numpy(job.drives().astype(dtype)).to(job.device).requires_grad_()
    return lambda: [torch.autograd.grad(f(u=drives), drives)[0].cpu()]


def dynamiqs_pulse(job: Pulse, dtype: str) -> Step:
    """`mesolve` by Tsit5 at a tolerance of 1e-7, on sparse operators, compiled by JAX."""
    _require_cpu(job, dtype)
    import dynamiqs as dq
    import jax

    dq.set_precision("double")

    def on(operator: Any, wire: int) -> Any:
        return dq.tensor(*[operator if each == wire else dq.eye(2) for each in range(job.qubits)])

    xs, ys, zs, lowering = (
        [on(operator, wire) for wire in range(job.qubits)]
        for operator in (dq.sigmax(), dq.sigmay(), dq.sigmaz(), dq.destroy(2))
    )
    chain = sum(a @ b for a, b in pairwise(zs))
    jumps = [job.rate**0.5 * each for each in lowering]
    start = dq.fock_dm((2,) * job.qubits, (0,) * job.qubits)
    times, method = job.duration * np.arange(job.slices + 1), dq.method.Tsit5(rtol=1e-7, atol=1e-7)

    def result(u: Any) -> Any:
        hamiltonian = chain + dq.pwc(times, u[:, 0], sum(xs)) + dq.pwc(times, u[:, 1], sum(ys))
        solution = dq.mesolve(
            hamiltonian,
            jumps,
            start,
            times[[0, -1]],
            method=method,
            save_states=False,
            progress_meter=False,
        )
        return dq.expect(sum(zs), solution.final_state).real

    gradient, drives = jax.jit(jax.grad(result)), jax.numpy.asarray(job.drives())
    return lambda: [np.asarray(gradient(drives))]


def qtorch_heisenberg(job: Heisenberg, dtype: str) -> Step:
    import torch

    import qtorch as qt

    n = job.qubits
    chain = qt.pauli_sum([(1.0, 2 * p, [i, i + 1]) for i in range(n - 1) for p in "XYZ"])
    circuit = qt.Circuit(n).x(range(0, n, 2)).evolve(chain, qt.Parameter("t"))
    f = qt.QNode(circuit, qt.expval(qt.Z(n // 2)))
    times = torch.from_numpy(job.times().astype(dtype)).to(job.device)
    return lambda: [f(t=times).cpu()]


def scipy_heisenberg(job: Heisenberg, dtype: str) -> Step:
    """`expm_multiply` over all times, on a CSR matrix of the sector that is built beforehand."""
    _require_cpu(job, dtype)
    from scipy import sparse

    n, times = job.qubits, job.times()
    (basis,) = np.nonzero(np.bitwise_count(np.arange(2**n)) == (n + 1) // 2)
    matrix = sparse.csr_array((len(basis), len(basis)))
    for bit in range(n - 1):
        differs = (basis >> bit ^ basis >> bit + 1) & 1
        (rows,) = np.nonzero(differs)
        places = rows, basis.searchsorted(basis[rows] ^ 3 << bit)
        matrix += sparse.csr_array((np.full(len(rows), 2.0), places), matrix.shape)
        matrix += sparse.diags_array(1.0 - 2 * differs)
    generator, signs = -1j * matrix, 1 - 2 * (basis >> n - 1 - n // 2 & 1)
    start = (basis == sum(1 << n - 1 - wire for wire in range(0, n, 2))).astype(complex)

    def step() -> list[Any]:
        states = sparse.linalg.expm_multiply(generator, start, 0, times[-1], len(times))
        return [abs(states) ** 2 @ signs]

    return step


CONTESTANTS: dict[type, dict[str, Callable[[Any, str], Step]]] = {
    Reservoir: {"qtorch": qtorch_reservoir, AER: aer_reservoir},
    Pulse: {"qtorch": qtorch_pulse, DYNAMIQS: dynamiqs_pulse},
    Heisenberg: {"qtorch": qtorch_heisenberg, SCIPY: scipy_heisenberg},
}
