"""Excitations, molecular Hamiltonians, and the merging of rotations that shows their sparsity."""

import functools
import math
import pickle

import numpy as np
import pennylane as qml
import pytest
import scipy.linalg
import torch
import twin
from fermion_twin import integrals, lowering
from hypothesis import given, settings
from hypothesis import strategies as st
from twin import close, derivatives, random

import qtorch as qt
from qtorch.compiler.compile import lower
from qtorch.devices import ir, memory
from qtorch.devices.sparse import launcher, simulator

T = qt.Parameter("t")
seeds = st.integers(0, 2**31)


def whole_matrix(circuit, **values):
    basis = qt.Circuit(circuit.n_wires).prepare(np.eye(2**circuit.n_wires))
    return qt.QNode(basis.append(circuit), qt.state(), "simd")(**values).numpy().T


def as_rotations(circuit, angle, modes):
    """Add an excitation as PennyLane's Jordan-Wigner Pauli strings."""
    half = len(modes) // 2
    word = math.prod([*map(qml.FermiC, modes[half:]), *map(qml.FermiA, modes[:half])])
    for pauli, weight in qml.jordan_wigner(word - word.adjoint(), ps=True).items():
        if abs(weight) > 1e-12:
            circuit.pauli_rot((1j * weight).real * angle, "".join(pauli.values()), list(pauli))
    return circuit


def plan_of(f, **values):
    call = f._evaluator.bind([torch.as_tensor(v) for v in values.values()], ()).runner.call
    assert call.simulator.name == "sparse"
    return simulator._plan(call.task.program)


@given(modes=st.permutations(range(6)), count=st.sampled_from([2, 4]))
@settings(max_examples=12)
def test_an_excitation_is_its_definition(modes, count):
    modes, half = modes[:count], count // 2
    raising = [lowering(mode, 6).T for mode in modes[half:]]
    t = functools.reduce(np.matmul, raising + [lowering(mode, 6) for mode in modes[:half]])
    expected = scipy.linalg.expm(0.7 * (t - t.T) / 2)
    circuit = qt.Circuit(6).fermionic_excitation(T, modes)
    assert circuit.instructions[0].wires == tuple(modes)
    for each in (pickle.loads(pickle.dumps(circuit)), as_rotations(qt.Circuit(6), T, modes)):
        np.testing.assert_allclose(whole_matrix(each, t=0.7), expected, atol=1e-13)
    exported = qt.from_qasm(qt.to_qasm(circuit.inverse(), t=0.7))
    np.testing.assert_allclose(whole_matrix(exported), expected.T, atol=1e-13)


@given(seed=seeds)
@settings(max_examples=30)
def test_merging_keeps_the_state(seed):
    """Pauli strings of one X mask whose rates cancel, among gates that may or may not commute."""
    rng, circuit, gates = np.random.default_rng(seed), qt.Circuit(5), []
    flips = rng.random(5) < 0.6
    for _ in range(8):
        letters = [rng.choice(["X", "Y"] if flip else ["I", "I", "Z"]) for flip in flips]
        if rng.random() < 0.2:
            letters = rng.choice(list("IXYZ"), 5)
        gates.append((float(rng.choice([1, -1, 1, -1, 2])), "".join(letters)))
    state = start = torch.nn.functional.normalize(torch.randn(32, dtype=torch.complex128), dim=0)
    for weight, word in gates:
        circuit.pauli_rot(weight * (T + 0.3), word, range(5))
        state = twin.apply_gate(state, "pauli_rot", [weight], range(5), word)
    f = qt.QNode(qt.Circuit(5).prepare(start).append(circuit), qt.state())
    close(f(t=0.7), state, 1e-12)


def test_an_imported_excitation_keeps_its_gates_for_noise():
    def function(t):
        qml.X(0), qml.FermionicSingleExcitation(t, wires=[0, 1, 2]), qml.IsingXY(t, [2, 3])

    circuit = qt.from_pennylane(function, T)
    assert plan_of(qt.QNode(circuit, qt.probs(), "sparse"), t=0.3).size == 3
    noisy = qt.NoiseModel().add("depolarizing", 0.05, after="cx").apply(circuit)
    assert qt.QNode(noisy, qt.expval(qt.Z(0)))(t=0.3).item() == pytest.approx(-0.4167, abs=1e-4)


def test_auto_does_not_search_layers_beside_a_few_idle_wires(monkeypatch):
    monkeypatch.delattr(simulator, "find_support")
    circuit = qt.templates.basic_entangling_layers(qt.Circuit(20), np.ones((6, 14)), range(14), "Y")
    assert qt.QNode(circuit, qt.expval(qt.Z(0))).explain().simulator == "simd"


def test_an_excitations_pauli_strings_become_one_controlled_rotation():
    circuit = as_rotations(qt.Circuit(9), T, [0, 5, 2, 8])
    lowered = lower(qt.QNode(circuit, qt.probs())._evaluator.program).operations
    (rotation,) = [each for each in lowered if type(each) is not ir.XGate]
    assert (len(circuit.instructions), len(rotation.controls)) == (8, 3)


@pytest.mark.parametrize("form", ["whole", "fourfold", "eightfold", "tensor"])
def test_a_hamiltonian_is_its_definition(form):
    core, one, two = integrals(n := 3)
    a = [[lowering(orbital + spin * n, 2 * n) for orbital in range(n)] for spin in range(2)]
    expected = core * np.eye(4**n) + np.einsum("pq,spji,sqjk->ik", one, a, a)
    pairs = np.einsum("tsij,uqjk->tusqik", a, a)
    expected += np.einsum("pqrs,turpji,tusqjk->ik", two, pairs, pairs, optimize=True) / 2
    fourfold = two[*np.tril_indices(n)][:, *np.tril_indices(n)]
    given = {"fourfold": fourfold, "eightfold": fourfold[np.tril_indices(6)]}.get(form, two)
    hamiltonian = qt.molecular_hamiltonian(
        core, one, torch.tensor(two) if form == "tensor" else given
    )
    states = torch.nn.functional.normalize(torch.randn(5, 64, dtype=torch.complex128), dim=1)
    energies = qt.QNode(qt.Circuit(6).prepare(states), qt.expval(hamiltonian))()
    close(energies, ((states @ torch.tensor(expected + 0j)) * states.conj()).sum(1).real)


def test_excitations_are_pennylanes():
    singles, doubles = qml.qchem.excitations(4, 10)
    expected = [[mode // 2 + 5 * (mode % 2) for mode in each] for each in doubles + singles]
    assert qt.templates.excitations(10, [0, 1, 5, 6]) == expected


@pytest.mark.parametrize("scale", [0.0, 0.3])
@pytest.mark.parametrize("written", ["template", "rotations"])
def test_uccsd_matches_the_dense_state_also_at_zero(scale, written, monkeypatch):
    monkeypatch.setattr(launcher, "VISITS_PER_THREAD", 1)
    torch.set_num_threads(3)
    occupied, hamiltonian = [0, 5, 1], qt.molecular_hamiltonian(*integrals(5))
    listed = qt.templates.excitations(10, occupied)
    w, circuit = qt.Parameter("w", len(listed)), qt.Circuit(10)
    if written == "template":
        qt.templates.uccsd(circuit, w, occupied)
    else:
        circuit.x(0).x(5).x(1)
        for angle, modes in zip(w, listed, strict=True):
            as_rotations(circuit, angle, modes)
    f = qt.QNode(circuit, qt.expval(hamiltonian), "sparse")
    value = (scale * random(len(listed))).detach()
    assert plan_of(f, w=value).size == math.comb(5, 2) * 5  # one slot per determinant: all are real
    dense, leaves = f.with_options(simulator="simd"), [value.requires_grad_()]
    expected = derivatives(lambda w: dense(w=w), leaves, 1)
    assert expected[1][0].abs().max() > 0.1
    close(derivatives(lambda w: f(w=w), leaves, 1), expected)
    close(f.hessian("w", w=value), dense.hessian("w", w=value))
    close(f(w=value.float()), expected[0].float(), 1e-5)


def givens_network(n_wires, depth):
    w, circuit = qt.Parameter("w", (depth, n_wires - 1)), qt.Circuit(n_wires)
    pairs = [(layer, i) for layer in range(depth) for i in range(layer % 2, n_wires - 1, 2)]
    circuit.x(n_wires // 2).x(n_wires // 2 - 1)
    for layer, i in pairs:
        circuit.single_excitation(w[layer, i], i, i + 1)
    return circuit, pairs


def one_particle_states(w, pairs, n_wires):
    """Return what the network makes of a particle on each of the two middle wires."""
    rows = list(torch.eye(n_wires, dtype=w.dtype)[:, n_wires // 2 - 1 : n_wires // 2 + 1])
    for layer, i in pairs:
        cos, sin = (w[layer, i] / 2).cos(), (w[layer, i] / 2).sin()
        rows[i : i + 2] = cos * rows[i] + sin * rows[i + 1], cos * rows[i + 1] - sin * rows[i]
    return torch.stack(rows)


@pytest.mark.parametrize(("n_wires", "name"), [(50, "sparse"), (63, "sparse"), (63, "fermion")])
def test_two_particles_on_many_wires_are_free_fermions(n_wires, name):
    circuit, pairs = givens_network(n_wires, n_wires + 1)
    w, hop = random(n_wires + 1, n_wires - 1), qt.X(30) @ qt.X(31)
    readouts = qt.expval([*map(qt.Z, range(n_wires)), hop]), qt.var(hop + qt.X(0)), qt.probs([0])
    f = qt.QNode(circuit, readouts, name)
    assert plan_of(f.with_options(simulator="sparse"), w=w).size == math.comb(n_wires, 2)

    def plain(w):
        orbitals = one_particle_states(w, pairs, n_wires)
        filled, hopping = (orbitals**2).sum(1), 2 * orbitals[30] @ orbitals[31]
        means = torch.cat([1 - 2 * filled, hopping[None]])
        return means, 2 - hopping**2, torch.stack([1 - filled[0], filled[0]])

    close(derivatives(lambda w: f(w=w), [w], 1), derivatives(plain, [w], 1))
    sampled = qt.QNode(circuit, (qt.sample(), qt.expval(hop)), shots=4000)(w=w.detach())
    assert (sampled[0].sum(1) == 2).all()
    close(1 - 2 * sampled[0].double().mean(0), plain(w)[0][:-1], 0.07)
    close(sampled[1], plain(w)[0][-1], 0.07)


def test_gates_that_conserve_keep_the_support_small():
    """An XY mixer written in layers, and constant gates whose structure is in their matrices."""
    fsim = scipy.linalg.block_diag(1, scipy.linalg.expm([[0, 0.4j], [0.4j, 0]]), 1j)
    circuit = qt.Circuit(12).x(0).y(5).rx(math.pi, 7)
    for first in (0, 1) * 3:
        for name in ("rxx", "ryy", "rzz"):
            for i in range(first, 11, 2):
                getattr(circuit, name)(T, i, i + 1)
        circuit.unitary(fsim, [first, 9]).cswap(1, 4, 8).iswap(2, 11).cz(3, 5)
    f = qt.QNode(circuit, qt.state(), "sparse")
    assert plan_of(f, t=0.4).size <= 2 * math.comb(12, 3)
    close(f(t=0.4), f.with_options(simulator="torch")(t=0.4))


@pytest.mark.parametrize("name", ["UCCSD", "AllSinglesDoubles", "kUpCCGSD"])
def test_pennylanes_templates_are_sparse(name, monkeypatch):
    n, (singles, doubles) = 10, qml.qchem.excitations(2, 10)
    filled, spans = np.array([1, 1] + [0] * 8), qml.qchem.excitations_to_wires(singles, doubles)
    size = (1, 60) if name == "kUpCCGSD" else (len(singles + doubles),)
    observable = qml.X(0) @ qml.Z(1) @ qml.X(2) + qml.Z(4)

    def function(w):
        if name == "UCCSD":
            qml.UCCSD(w, range(n), *spans, init_state=filled)
        elif name == "kUpCCGSD":
            qml.kUpCCGSD(w, range(n), init_state=filled)
        else:
            qml.AllSinglesDoubles(w, range(n), filled, singles, doubles)
        return qml.expval(observable)

    w, runs = random(*size), []
    expected = qml.QNode(function, qml.device("default.qubit", n))(w.detach().numpy())
    f = qt.QNode(
        qt.from_pennylane(function, qt.Parameter("w", size)), qt.expval(qt.observable(observable))
    )
    assert plan_of(f.with_options(simulator="sparse"), w=w).size == 25
    monkeypatch.setattr(launcher, "launch", lambda *a, real=launcher.launch: runs.append(real(*a)))
    on_device = qml.QNode(function, qml.device("qtorch.qubit", n, simulator="sparse"))(w)
    assert runs and on_device.item() == pytest.approx(expected) == f(w=w).item()


def test_a_support_that_does_not_fit_is_refused_while_it_is_found(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 40 << 20)
    spreading = qt.Circuit(40).h(0)
    for wire in range(39):
        spreading.cry(T, 0, wire + 1)
    cases = (spreading, "reachable amplitudes of 40"), (twin.scrambled(64, T), "amplitudes of 64")
    for circuit, message in cases:
        word = qt.pauli_sum([(1.0, "X" * 40, range(40))])
        with pytest.raises(MemoryError, match=message):
            qt.QNode(circuit, qt.expval(word), "sparse")(t=0.1)


CORE, ONE, TWO = integrals(2)
BAD = {
    r"one must have shape \(n, n\)": lambda: qt.molecular_hamiltonian(CORE, ONE[0], TWO),
    r"two must have shape \(2, 2, 2, 2\)": lambda: qt.molecular_hamiltonian(CORE, ONE, TWO[0]),
    "one must be symmetric": lambda: qt.molecular_hamiltonian(CORE, np.triu(ONE), TWO),
    r"physicists' order, as it seems to be, pass two.transpose\(0, 2, 1, 3\)": lambda: (
        qt.molecular_hamiltonian(CORE, ONE, TWO.transpose(0, 2, 1, 3))
    ),
    "two must be finite": lambda: qt.molecular_hamiltonian(CORE, ONE, TWO * np.nan),
    "wire 1 is repeated": lambda: qt.Circuit(4).fermionic_excitation(0.1, [0, 1, 1, 3]),
    "takes 2 or 4 wires; got 3": lambda: qt.Circuit(4).fermionic_excitation(0.1, [0, 1, 3]),
    "uccsd: w": lambda: qt.templates.uccsd(qt.Circuit(4), [0.1], [0, 2]),
    "two wires for each orbital": lambda: qt.templates.excitations(5, [0]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
