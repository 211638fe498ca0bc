"""Circuits from and to Qiskit, against its Statevector and Aer."""

import numpy as np
import pytest
import torch
from free_twin import FreeCircuit
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed_twin import RandomProcess
from qiskit import QuantumCircuit, transpile
from qiskit import circuit as qc
from qiskit.circuit import library
from qiskit.circuit.classical import expr
from qiskit.circuit.random import random_circuit
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import (
    Kraus,
    SparseObservable,
    SparsePauliOp,
    Statevector,
    random_clifford,
    random_density_matrix,
    random_statevector,
    random_unitary,
)
from qiskit_aer import AerSimulator
from twin import RandomCircuit, close, random

import qtorch as qt
from qtorch.devices.ir.gates import GATES

seeds = st.integers(0, 2**31)
A, B = qc.Parameter("a"), qc.ParameterVector("β", 3)
H = SparsePauliOp(["XYI", "ZIZ", "IXX", "III"], [0.3, -0.7, 1.1, 0.4])


def theirs(circuit, values=None):
    """Return Qiskit's state with wire 0 as the most significant bit."""
    bound = {}
    for each in circuit.parameters:
        name, _, index = each.name.rstrip("]").partition("[")
        bound[each] = values[name].flatten()[int(index or 0)].item()
    return torch.tensor(Statevector(circuit.assign_parameters(bound)).reverse_qargs().data)


def ours(circuit, values):
    return qt.QNode(circuit, qt.state())(**{name: values[name] for name in circuit.parameters})


def check(source):
    circuit = qt.from_qiskit(source)
    values = {name: random(*each.shape).detach() for name, each in circuit.parameters.items()}
    expected = theirs(source, values)
    close(ours(circuit, values), expected)
    close(theirs(qt.to_qiskit(circuit), values), expected)


@given(seed=seeds)
@settings(max_examples=15)
def test_qiskits_random_circuits_come_and_go(seed):
    check(random_circuit(5, 5, max_operands=4, seed=seed))


def _of(gate, qubits=None):
    circuit = QuantumCircuit(5, global_phase=A / 3)
    for qubit in range(5):
        circuit.u(1 + qubit, 0.3, qubit, qubit)
    circuit.append(gate, qubits or [3, 0, 4, 1, 2][: gate.num_qubits])
    return circuit


def _block():
    block = QuantumCircuit(2, global_phase=0.3)
    block.ry(B[2], 0), block.cu(A, 0.2, 0.3, B[0], 0, 1)
    return block.to_gate()


def _initialized():
    circuit = QuantumCircuit(4, 2, global_phase=1.0)
    circuit.initialize(random_statevector(4, 0), [2, 0]), circuit.initialize("r", 1)
    circuit.barrier(), circuit.delay(5, 0), circuit.prepare_state([0.6, 0.8j], 0)
    return circuit


SOURCES = {
    "efficient_su2": lambda: library.efficient_su2(3, reps=1),
    "zz_feature_map": lambda: library.zz_feature_map(3, reps=1),
    "pauli_feature_map": lambda: library.pauli_feature_map(3, 1, paulis=["Y", "XZ", "ZYX"]),
    "qaoa": lambda: library.qaoa_ansatz(SparsePauliOp(["ZZI", "IZZ"], [1, 2]), 2),
    "excitations": lambda: library.excitation_preserving(3, mode="fsim", reps=1),
    "evolution": lambda: _of(library.PauliEvolutionGate(H, 2 * A + 1)),
    "sparse evolution": lambda: _of(library.PauliEvolutionGate(SparseObservable("1+"), A)),
    "hamiltonian": lambda: _of(library.HamiltonianGate(H.to_matrix(), 0.3)),
    "expressions": lambda: _of(
        library.UGate(
            (A * B[0]).sin() / (2 + B[1] ** 2), abs(A) ** 0.7, (B[2] - 1 / 3).arctan().exp()
        )
    ),
    "cancelled symbols": lambda: _of(library.UGate(A - A + B[0], B[0] - B[0] + A, 0 * A + B[1])),
    "controlled cu": lambda: _of(library.CUGate(A, B[0], 0.3, 0.2).control(2, annotated=False)),
    "fourier": lambda: _of(library.QFTGate(4)),
    "permutation": lambda: _of(library.PermutationGate([2, 0, 3, 1])),
    "clifford": lambda: _of(random_clifford(3, 0).to_instruction()),
    "diagonal": lambda: _of(library.DiagonalGate(np.exp(1j * np.arange(4)))),
    "open controls": lambda: _of(library.MCXGate(4, ctrl_state=0b0011)),
    "several targets": lambda: _of(library.MCMTGate(library.RYGate(0.4), 2, 2)),
    "controlled matrix": lambda: _of(
        library.UnitaryGate(random_unitary(4, 0)).control(2, ctrl_state=1, annotated=False)
    ),
    "controlled block": lambda: _of(_block().control(1, annotated=False)).assign_parameters(
        {B[2]: 2 * A}
    ),
    "modifiers": lambda: _of(
        library.RXXGate(A).control(2, ctrl_state=2, annotated=True).power(-2, True)
    ),
    "root": lambda: _of(library.ECRGate().power(0.3, True).control(1, annotated=True)),
    "initialize": _initialized,
    "transpiled": lambda: transpile(
        library.real_amplitudes(3), GenericBackendV2(5, seed=0), seed_transpiler=0
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_circuit_library(name):
    check(SOURCES[name]())


def test_a_hamiltonian_gate_with_a_symbolic_time():
    source = _of(library.HamiltonianGate(H.to_matrix(), 2 * A))
    values = {"a": torch.tensor(0.4, dtype=torch.float64)}
    close(ours(qt.from_qiskit(source), values), theirs(source, values))


def test_aers_instructions_that_save_and_set_a_state():
    source, start = QuantumCircuit(3), random_statevector(8, 0)
    source.set_statevector(start), source.save_probabilities(), source.h(0), source.cx(0, 2)
    source.save_expectation_value(H, range(3)), source.save_statevector()
    expected = AerSimulator().run(source).result().get_statevector().reverse_qargs().data
    close(ours(qt.from_qiskit(source), {}), torch.tensor(expected))


def test_aers_save_instructions_are_snapshots():
    source, step = QuantumCircuit(3, 1), QuantumCircuit(3)
    source.set_density_matrix(random_density_matrix(8, seed=0))
    source.save_expectation_value(H, range(3), "energy"), source.h(0), source.save_density_matrix()
    step.cx(0, 2), step.save_probabilities([2, 0], "inner"), step.ry(0.4, 2)
    source.append(step, range(3))
    saved = AerSimulator(method="density_matrix").run(source.decompose(step.name)).result().data()
    with source.if_test((0, 0)):
        source.save_probabilities(label="inner"), source.append(step, range(3))
    measurements = {
        "energy": qt.expval(qt.observable(H), at="energy"),
        "density_matrix": qt.density_matrix([2, 1, 0], at="density_matrix"),
        "inner": qt.probs([0, 2], at="inner"),
    }
    found = qt.QNode(qt.from_qiskit(source), [*measurements.values()])()
    for label, value in zip(measurements, found, strict=True):
        close(value, torch.tensor(np.asarray(saved[label]))[None])
    source.set_density_matrix(random_density_matrix(8, seed=0))
    with pytest.raises(ValueError, match="must come before any other instruction"):
        qt.from_qiskit(source)


def test_a_sparse_observable():
    labels = [("X0r", 0.5), ("1+l", -2), ("-YZ", 1), ("III", 0.3), ("010", 1)]
    state = random_statevector(8, 0)
    circuit = qt.Circuit(3).prepare(state.reverse_qargs().data)
    for more in ([], [("II0", 1j), ("II1", 1j), ("III", -1j)]):
        op = SparseObservable.from_list(labels + more)
        expected = state.expectation_value(SparsePauliOp.from_sparse_observable(op)).real
        assert qt.QNode(circuit, qt.expval(qt.observable(op)))().item() == pytest.approx(expected)
    wide = qt.observable(SparseObservable("0" * 20 + "+" * 20))
    assert qt.QNode(qt.Circuit(40), qt.expval(wide))().item() == pytest.approx(2.0**-20)
    with pytest.raises(ValueError, match="must be Hermitian"):
        qt.observable(1j * SparseObservable("0X"))


def test_a_device_circuit_trains_on_its_few_wires():
    device, source = GenericBackendV2(40, seed=0), library.efficient_su2(3, reps=1)
    placed, op = transpile(source, device, seed_transpiler=0), SparsePauliOp("XZY")
    nodes = [
        qt.QNode(qt.from_qiskit(circuit), qt.expval(qt.observable(each)))
        for circuit, each in ((source, op), (placed, op.apply_layout(placed.layout)))
    ]
    θ = random(12)
    close(*[f.jacobian("θ", θ=θ) for f in nodes])


@given(seed=seeds)
@settings(max_examples=10)
def test_every_gate_goes_and_comes_back(seed):
    case = RandomCircuit(4, 12, seed, (*GATES, "pauli_rot", "unitary"))
    circuit = qt.Circuit(5).h(0).append(case.circuit().inverse().control([seed % 2]))
    circuit.append(case.circuit()).fermionic_excitation(qt.Parameter("w", 3)[0], [4, 0, 1, 3])
    values = {"x": random(2).detach(), "w": random(3).detach()}
    written, expected = qt.to_qiskit(circuit), ours(circuit, values)
    close(theirs(written, values), expected)
    close(theirs(qt.to_qiskit(circuit, x=values["x"]), values), expected)
    sizes = {name: each.shape for name, each in qt.from_qiskit(written).parameters.items()}
    assert sizes == {"x": (2,), "w": (3,)}
    close(ours(qt.from_qiskit(written), values), expected)


@pytest.mark.parametrize("seed", range(3))
def test_matrices_evolutions_and_start_states(seed):
    case = FreeCircuit(4, 5, seed, ("matrix", "special_unitary", "evolve"), 3)
    values = dict(zip(case.names, case.leaves(), strict=True))
    written = qt.to_qiskit(case.circuit(), **values)
    close(theirs(written), case.state(*values.values()).detach())
    close(
        theirs(transpile(written, basis_gates=["u", "cx"], optimization_level=0)),
        theirs(written),
        1e-7,
    )


def test_functions_that_qiskit_lacks_and_a_symbolic_time():
    w = qt.Parameter("w", (2, 2))
    circuit = qt.Circuit(2).ry(torch.tanh(w[0, 1]) * torch.relu(w[1, 0]), 0)
    circuit.evolve(qt.X(0) @ qt.Y(1) + 0.3 * qt.Z(0), 2 * w[1, 1] + torch.sigmoid(w[0, 0]))
    values = {"w": torch.tensor([[0.3, -0.8], [1.2, 0.4]], dtype=torch.float64)}
    close(theirs(qt.to_qiskit(circuit), values), ours(circuit, values))


def _frequencies(circuit, register):
    """Return Aer's, each with a standard error of at most 0.0036."""
    plain = transpile(
        circuit,
        basis_gates=["u", "cx", "if_else", "switch_case", "for_loop", "reset"],
        optimization_level=0,
    )
    counts = AerSimulator().run(plain, shots=20_000, seed_simulator=0).result().get_counts()
    return (
        np.bincount([int(key, 2) for key in counts], list(counts.values()), 1 << register) / 20_000
    )


def test_measurements_and_control_flow():
    circuit = QuantumCircuit(3, 3)
    c = circuit.cregs[0]
    circuit.ry(1.2, [0, 1]), circuit.measure([0, 1], [0, 1]), circuit.reset(0)
    with circuit.if_test((c, 2)) as otherwise:
        circuit.rx(2.0, 2)
    with otherwise, circuit.for_loop(range(3)) as index:
        circuit.ry(0.3 * index, 2)
    with circuit.if_test(expr.logic_or(expr.bit_xor(c[0], c[1]), expr.greater(c, 2))):
        circuit.ry(1.0, 0)
    with circuit.switch(c) as case:
        with case(0, 3):
            circuit.ry(1.5, 1)
        with case(case.DEFAULT), circuit.if_test((c[0], 0)):
            circuit.x(1)
    circuit.measure([0, 1, 2], [0, 1, 2])
    exact = qt.QNode(qt.from_qiskit(circuit), qt.probs(register="c"))()
    np.testing.assert_allclose(exact, _frequencies(circuit, 3), atol=0.015)


@pytest.mark.parametrize("seed", range(4))
def test_dynamic_circuits_go_and_come_back(seed):
    case, x, w = RandomProcess(3, 8, seed, False, True), random(2), random(3)
    written = qt.to_qiskit(case.circuit(), x=x, w=w)
    actual = qt.QNode(qt.from_qiskit(written), case.measurements())()
    close(actual, case.outputs(x.detach(), w.detach(), torch.zeros(2)))
    if not seed:
        np.testing.assert_allclose(actual[3], _frequencies(written, 3), atol=0.015)


def test_a_channel_loose_bits_and_odd_names():
    circuit = QuantumCircuit([qc.Qubit(), qc.Qubit(), qc.Clbit()])
    circuit.rx(qc.Parameter("2 \N{GREEK PHI SYMBOL}"), 0)
    circuit.append(Kraus([np.eye(4) * 0.6, 0.8 * np.eye(4)[[1, 0, 3, 2]]]), [1, 0])
    circuit.measure(1, 0)
    f = qt.QNode(qt.from_qiskit(circuit), qt.probs(register="bits"))
    assert f(_2_φ=0.3).tolist() == pytest.approx([0.36, 0.64])


def _remeasured(circuit):
    with circuit.if_test((0, 0)) as otherwise:
        circuit.measure(0, 0)
    with otherwise:
        circuit.x(0)


def _looping(circuit):
    with circuit.while_loop((0, 0)):
        circuit.measure(0, 0)


class _Noise(qc.Annotation):
    namespace = "samples.inject_noise"


def _noisy_box(circuit):
    with circuit.box([_Noise()]):
        circuit.x(0)


REFUSED = {
    r"instruction 1 \('box'.*inject_noise' asks for noise": _noisy_box,
    r"instruction 1 \('magic' on qubits \[1\]\): 'magic' has no": lambda c: c.append(
        qc.Gate("magic", 1, []), [1]
    ),
    r"instruction 1 \('h' on .*no definition": lambda c: c.append(qc.Gate("h", 1, []), [1]),
    r"instruction 1 \('while_loop'.*fixed range": _looping,
    "measures into a bit that a further case": _remeasured,
    "instruction 1 .'store'": lambda c: c.store(c.clbits[0], True),
    "must be real": lambda c: c.rx(A * 1j, 0),
    "would both be named 'a_b'": lambda c: c.rx(qc.Parameter("a b") + qc.Parameter("a-b"), 0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_meaning_here(message):
    circuit = QuantumCircuit(2, 1)
    circuit.h(0), REFUSED[message](circuit)
    with pytest.raises(ValueError, match=f"from_qiskit: .*{message}"):
        qt.from_qiskit(circuit)


def test_what_has_no_meaning_there():
    t, u = qt.Parameter("t"), qt.Parameter("u", (2, 2))
    for message, circuit in {
        r"instruction 1 \(bit_flip\).*noise": qt.Circuit(1).h(0).bit_flip(0.1, 0),
        "needs the function erf": qt.Circuit(1).rx(torch.erf(t), 0),
        "entries of unitary need a value": qt.Circuit(1).unitary(u, 0),
        "no symbolic weights": qt.Circuit(1).evolve(t * qt.X(0) + qt.Z(0), 1.0),
    }.items():
        with pytest.raises(ValueError, match=f"to_qiskit: .*{message}"):
            qt.to_qiskit(circuit)
