"""The fermion simulator finds the conserved counts, however a circuit was written."""

import math

import numpy as np
import pennylane as qml
import pytest
import qiskit
import torch
from fermion_twin import ConservingCircuit, conserving_matrix, integrals
from hypothesis import given, settings
from hypothesis import strategies as st
from twin import close, derivatives, random

import qtorch as qt
from qtorch.devices import memory
from qtorch.devices.fermion import launcher, simulator
from qtorch.devices.fermion.plan import plan_of

T = qt.Parameter("t")
OCCUPIED = [0, 1, 2, 6, 7]
HAMILTONIAN = qt.molecular_hamiltonian(*integrals(6))
EXCITATIONS = qt.templates.excitations(12, OCCUPIED)[::3]


def plan(f, **values):
    call = f._evaluator.bind([*map(torch.as_tensor, f._values(values))], ()).runner.call
    assert call.simulator.name == "fermion"
    return plan_of(call.task.program)


def pauli_words(modes):
    half = len(modes) // 2
    word = math.prod([*map(qml.FermiC, modes[half:]), *map(qml.FermiA, modes[:half])])
    for pauli, weight in qml.jordan_wigner(word - word.adjoint(), ps=True).items():
        if abs(weight) > 1e-12:
            yield (1j * weight).real, "".join(pauli.values()), list(pauli)


def uccsd(form, wire):
    w, circuit = qt.Parameter("w", len(EXCITATIONS)), qt.Circuit(12).x([*map(wire, OCCUPIED)])
    for angle, modes in zip(w, EXCITATIONS, strict=True):
        if form == "gates":
            circuit.fermionic_excitation(angle, [*map(wire, modes)])
        for weight, letters, wires in pauli_words([*map(wire, modes)]) if form != "gates" else ():
            circuit.pauli_rot(weight * angle, letters, wires)
    return qt.from_qiskit(qt.to_qiskit(circuit).decompose(reps=2)) if form == "ladders" else circuit


@pytest.mark.parametrize("form", ["gates", "words", "ladders"])
@pytest.mark.parametrize("wire", [int, lambda w: w % 6 * 2 + w // 6], ids=["blocks", "interleaved"])
def test_auto_finds_both_spins_and_a_real_state(form, wire):
    f, leaves = qt.QNode(uccsd(form, wire), qt.expval(HAMILTONIAN)), [random(len(EXCITATIONS))]
    found = plan(f, w=leaves[0])
    assert (found.sector.size, found.planes, found.n_gates) == (300, 1, len(EXCITATIONS))
    dense = qt.QNode(uccsd("gates", wire), qt.expval(HAMILTONIAN), "simd")
    for values in (leaves, [torch.zeros_like(leaves[0], requires_grad=True)]):
        close(*[derivatives(lambda w, g=g: g(w=w), values, 2) for g in (f, dense)])


PENNYLANE = {
    "GateFabric": lambda t: qml.GateFabric(t[:8].reshape(1, 4, 2), range(10), [0] * 10, True),
    "OrbitalRotation": lambda t: qml.OrbitalRotation(t[0], [2, 3, 4, 5]),
    "FermionicSWAP": lambda t: qml.FermionicSWAP(t[0], [3, 4]),
    "SingleExcitationPlus": lambda t: qml.SingleExcitationPlus(t[0], [3, 5]),
    "SingleExcitationMinus": lambda t: qml.SingleExcitationMinus(t[0], [5, 3]),
    "DoubleExcitationPlus": lambda t: qml.DoubleExcitationPlus(t[0], [2, 3, 4, 5]),
    "DoubleExcitationMinus": lambda t: qml.DoubleExcitationMinus(t[0], [4, 7, 0, 1]),
    "IsingXY": lambda t: qml.IsingXY(t[0], [1, 6]),
    "PSWAP": lambda t: qml.PSWAP(t[0], [1, 6]),
    "SISWAP": lambda t: qml.SISWAP([1, 6]),
    "U1": lambda t: qml.ParticleConservingU1(t[:4].reshape(1, 2, 2), [3, 4, 5], [0, 0, 0]),
    "U2": lambda t: qml.ParticleConservingU2(t[:5].reshape(1, 5), [3, 4, 5], [0, 0, 0]),
    "kUpCCGSD": lambda t: qml.kUpCCGSD(
        t[:6].reshape(1, 6), range(2, 6), init_state=np.zeros(4, int)
    ),
}


@pytest.mark.parametrize("name", PENNYLANE)
def test_pennylanes_gates_on_the_device(name):
    def function(t):
        qml.BasisState(np.array([1] * 4 + [0] * 6), range(10))
        qml.SingleExcitation(t[9], [2, 4]), qml.SingleExcitation(t[8], [3, 5])
        PENNYLANE[name](t)
        return qml.state()

    leaves = [random(10)]
    devices = qml.device("qtorch.qubit", 10, simulator="fermion"), qml.device("default.qubit", 10)
    ours, theirs = (derivatives(qml.QNode(function, device), leaves, 1) for device in devices)
    close(ours, theirs)
    converted = qt.QNode(qt.from_pennylane(function, qt.Parameter("t", 10)), qt.state(), "fermion")
    close(derivatives(lambda t: converted(t=t), leaves, 1), theirs)


@pytest.mark.parametrize("level", [None, 0])
def test_qiskits_hopping_gates(level):
    source, t = qiskit.QuantumCircuit(4), qiskit.circuit.Parameter("t")
    source.x([0, 2])
    for angles, qubits in (((t, 0.3), [0, 1]), ((0.4, t), [3, 2]), ((np.pi, np.pi / 2), [0, 1])):
        source.append(qiskit.circuit.library.XXPlusYYGate(*angles), qubits)
        source.cp(t, 1, 2)
    expected = qiskit.quantum_info.Statevector(source.assign_parameters([0.8])).reverse_qargs()
    if level is not None:
        source = qiskit.transpile(source, basis_gates=["rz", "sx", "x", "cx"], optimization_level=0)
    f = qt.QNode(qt.from_qiskit(source), qt.state(), "fermion")
    close(f(t=0.8), torch.tensor(expected.data))
    assert plan(f, t=0.8).sector.size == 4


def test_ffsims_circuits():
    ffsim = pytest.importorskip("ffsim")
    n, electrons = 6, (3, 2)
    ansatz = ffsim.random.random_ucj_op_spin_balanced(n, with_final_orbital_rotation=True, seed=0)
    source = qiskit.QuantumCircuit(2 * n)
    source.append(ffsim.qiskit.PrepareHartreeFockJW(n, electrons), source.qubits)
    source.append(ffsim.qiskit.UCJOpSpinBalancedJW(ansatz), source.qubits)
    vector = ffsim.apply_unitary(ffsim.hartree_fock_state(n, electrons), ansatz, n, electrons)
    core, one, two = integrals(n)
    operator = ffsim.linear_operator(ffsim.MolecularHamiltonian(one, two, core), n, electrons)
    first, second = ffsim.rdms(vector, n, electrons, rank=2, spin_summed=True)
    expected = [
        torch.tensor(each) for each in (np.vdot(vector, operator @ vector).real, first.T, second)
    ]
    arrays = ansatz.orbital_rotations, ansatz.diag_coulomb_mats, OCCUPIED
    own = qt.templates.ucj(qt.Circuit(12), *arrays, final_rotation=ansatz.final_orbital_rotation)
    for circuit in (qt.from_qiskit(source), own):
        f = qt.QNode(circuit, (qt.expval(HAMILTONIAN), qt.rdm(1), qt.rdm(2)))
        assert plan(f).sector.size == 300
        close(list(f()), expected)


def test_fermionic_swaps_may_carry_modes_through_the_other_spin():
    circuit = qt.Circuit(6).x([0, 3])
    for first in (0, 2, 4, 1, 3, 0, 2, 4, 1):
        circuit.swap(first, first + 1).cz(first, first + 1)
    circuit.single_excitation(T, 3, 4).iswap(2, 3).single_excitation(2 * T, 0, 1)
    f = qt.QNode(circuit, qt.state(), "fermion")
    close(f(t=0.7), f.with_options(simulator="simd")(t=0.7))
    assert plan(f, t=0.7).sector.beta.wires


def test_a_block_is_judged_by_its_matrix():
    matrix = conserving_matrix(4, np.random.default_rng(0))
    block = qt.Circuit(4).unitary(matrix, [2, 0, 3, 1]).control([0])
    circuit = qt.Circuit(5).ry(np.pi, 1).rx(-np.pi, 2).single_excitation(T, 0, 1).append(block)
    f = qt.QNode(circuit, qt.state(), "fermion")
    close(f(t=0.7), f.with_options(simulator="simd")(t=0.7), 1e-13)


def test_one_tensor_is_one_angle():
    t = random()
    f = qt.QNode(qt.Circuit(2).x(0).rxx(t, 0, 1).ryy(t, 0, 1), qt.expval(qt.Z(1)), "fermion")
    close(derivatives(lambda _: f(), [t], 1), derivatives(lambda t: (2 * t).cos(), [t], 1))


@given(seed=st.integers(0, 2**31), tile=st.sampled_from([6, 20, 100]), rows=st.sampled_from([1, 3]))
@settings(max_examples=12)
def test_tiles_lanes_and_threads_change_nothing(seed, tile, rows):
    torch.manual_seed(seed)
    case, leaves = ConservingCircuit(10, 30, seed), (random(rows, 2), random(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher.Tiling, "of", lambda *_: launcher.Tiling(8, tile))
        patch.setattr(launcher, "count_threads", lambda work: 3)
        patch.setattr(launcher, "WORK_PER_LAUNCH", 2000)
        patch.setattr(simulator, "WORKING_BYTES", 1 << 15)
        f = qt.QNode(case.circuit(), case.measurements(), "fermion")
        actual = derivatives(lambda x, w: f(x=x, w=w), leaves, 2)
    close(actual, derivatives(case.outputs, leaves, 2))


@given(seed=st.integers(0, 2**31), n_wires=st.integers(1, 8))
@settings(max_examples=25)
def test_tables_and_tiles_agree_with_plain_autograd(seed, n_wires):
    torch.manual_seed(seed)
    case, leaves = ConservingCircuit(n_wires, 20, seed), (random(2), random(3))
    expected = derivatives(lambda x, w: case.outputs(x, w)[0], leaves, 2)
    f = qt.QNode(case.circuit(), case.measurements()[0], "fermion")
    for is_tabulated in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(simulator, "is_tabulated", lambda task, known=is_tabulated: known)
            close(derivatives(lambda x, w: f(x=x, w=w), leaves, 2), expected)


def test_a_string_that_flips_many_wires():
    case, x, w = ConservingCircuit(10, 60, 3), random(2), random(3)
    case.sums = [[(1.0, dict.fromkeys(range(10), letter))] for letter in "XY"]
    case.gates = [("x", [], [wire], None) for wire in range(5)] + [
        g for g in case.gates if g[0] != "x"
    ]
    f = qt.QNode(case.circuit(), case.measurements(), "fermion")
    assert abs(case.outputs(x, w)[0]).min() > 1e-6
    close(derivatives(lambda x, w: f(x=x, w=w), (x, w), 1), derivatives(case.outputs, (x, w), 1))


def test_the_variance_of_a_conserving_sum_needs_no_labels(monkeypatch):
    observable = HAMILTONIAN + T * qt.fermion_sum([(1, "+-", [0, 4]), (1, "+-", [4, 0])])
    f = qt.QNode(uccsd("gates", int), qt.var(observable), "fermion")
    leaves = random(2, len(EXCITATIONS)), random()
    expected = derivatives(lambda w, t: f.with_options(simulator="simd")(w=w, t=t), leaves, 2)
    monkeypatch.delattr("qtorch.devices.fermion.plan.labels_of")
    close(derivatives(lambda w, t: f(w=w, t=t), leaves, 2), expected, 1e-8)


START = qt.Circuit(4).x(0).single_excitation(0.3, 0, 1)
BREAKING = {
    "ry on wire 2": lambda c: c.ry(T, 2),
    "x on wire 1": lambda c: c.x(1),
    r"cx on wires \[0, 3\]": lambda c: c.cx(0, 3).single_excitation(T, 2, 3),
    "h on wire 2": lambda c: c.h(2).single_excitation(T, 1, 2).rz(T, 0),
    r"rxx .* on wires \[1, 2\] .* share one angle": lambda c: c.rxx(T, 1, 2).ryy(2 * T, 1, 2),
    r"pauli_rot 'XZY' on wires \[0, 1, 2\]": lambda c: c.pauli_rot(T, "XZY", [0, 1, 2]),
    "unitary on wire 3 is given at run time": lambda c: c.unitary(torch.eye(2)[None], 3),
}


@pytest.mark.parametrize("message", BREAKING)
def test_the_error_names_the_gate_that_breaks_conservation(message):
    circuit = BREAKING[message](qt.Circuit(4).declare(T).append(START))
    with pytest.raises(ValueError, match=message):
        qt.QNode(circuit, qt.probs(), "fermion")(t=0.2)


def test_a_sector_that_does_not_fit_is_refused_at_once(monkeypatch):
    circuit = qt.Circuit(60).x(range(0, 60, 2))
    for wire in range(59):
        circuit.single_excitation(T, wire, wire + 1)
    monkeypatch.delattr("qtorch.devices.fermion.sector.strings_on")
    for measurement in (qt.expval(qt.Z(0)), qt.probs([0])):
        with pytest.raises(memory.InsufficientMemoryError, match="30 particles on 60 wires"):
            qt.QNode(circuit, measurement, "fermion")(t=0.1)


def test_a_molecule_is_planned_for_no_other_simulator(monkeypatch):
    monkeypatch.delattr("qtorch.qnode.route.prune_to_light_cone")
    f, w = (
        qt.QNode(uccsd("gates", int).rz(0.1, 0), qt.expval(HAMILTONIAN)),
        random(len(EXCITATIONS)),
    )
    assert f.explain(w=w).simulator == "fermion"


def test_a_shallow_circuit_is_left_to_light_cones():
    circuit = qt.Circuit(24).x(range(0, 24, 2))
    for first in (*range(0, 24, 2), *range(1, 23, 2)):
        circuit.single_excitation(T, first, first + 1)
    assert qt.QNode(circuit, qt.expval(qt.Z(5))).explain(t=0.1).simulator != "fermion"


def test_an_excitations_strings_stay_together_behind_swaps():
    circuit = qt.Circuit(4).x([1, 2]).iswap(2, 3).double_excitation(-0.02, 1, 2, 0, 3)
    circuit.single_excitation(T, 1, 2).swap(2, 3).double_excitation(T, 2, 1, 0, 3)
    close(*[qt.QNode(circuit, qt.probs(), name)(t=0.3) for name in ("fermion", "simd")])


def test_auto_leaves_an_active_space_to_the_simulators_that_gain_from_it():
    n = 28
    terms = [(1.0, p + p, [i, j]) for p in "XYZ" for i in range(n) for j in range(i)]
    circuit = qt.Circuit(n).x(range(0, n, 2))
    for wire in [*range(0, n - 1, 2), *range(1, n - 1, 2)]:
        circuit.fermionic_excitation(T, [wire, wire + 1])
    assert qt.QNode(circuit, qt.expval(qt.pauli_sum(terms))).explain(t=0.3).bytes < 2**24
