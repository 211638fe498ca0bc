"""Orbital rotations, sums of ladder operators, density matrices and integrals of every kind."""

import copy
import io
import pickle

import fermion_twin
import numpy as np
import pennylane as qml
import pytest
import scipy
import torch
import twin
from fermion_twin import ConservingCircuit, integrals, product, rotate_orbitals, unitaries
from hypothesis import given, settings
from hypothesis import strategies as st
from twin import RandomCircuit, close, derivatives, random

import qtorch as qt

seeds = st.integers(0, 2**31)
CASE = RandomCircuit(6, 25, seed=1)
X, W = torch.rand(5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).split([2, 3])
STATE = CASE.state(X, W)


def measured(measurement, **values):
    return qt.QNode(CASE.circuit(), measurement)(x=X, w=W, **values)


def mean(matrix):
    return (STATE.conj() @ torch.as_tensor(matrix).to(STATE.dtype) @ STATE).real


@given(seed=seeds, count=st.integers(1, 5), form=st.sampled_from(["constant", "tensor", "part"]))
@settings(max_examples=20)
def test_an_orbital_rotation_under_modifiers_and_after_storage(seed, count, form):
    torch.manual_seed(seed)
    wires, u = torch.randperm(5)[:count].tolist(), unitaries(count, count)
    u = torch.eye(count).flip(0).to(u) if seed % 4 == 0 else u
    given = {
        "constant": u.numpy(),
        "tensor": u[None],
        "part": qt.Parameter("u", (2, count, count))[1],
    }
    block = qt.Circuit(5).orbital_rotation(given[form], wires)
    assert block.instructions[0].wires == tuple(wires)
    values = {"u": torch.stack([u.T, u])} if form == "part" else {}
    case = ConservingCircuit(6, 12, seed)
    circuit = pickle.loads(pickle.dumps(case.circuit().append(block.inverse().control([0]))))
    low, high = case.state(X, W).chunk(2)
    expected = torch.cat([rotate_orbitals(low, u.mH, wires), high])
    for simulator in ("fermion", "simd"):
        close(qt.QNode(circuit, qt.state(), simulator)(x=X, w=W, **values).flatten(), expected)


def test_an_orbital_rotation_is_the_exponential_of_a_one_body_operator():
    kappa = np.random.default_rng(0).normal(size=(3, 3, 2)).view(complex)[..., 0]
    kappa, wires = kappa - kappa.conj().T, [5, 0, 2]
    generator = sum(
        k * product("+-", (wires[p], wires[q]), 6) for (p, q), k in np.ndenumerate(kappa)
    )
    circuit = CASE.circuit().orbital_rotation(scipy.linalg.expm(kappa), wires)
    close(
        qt.QNode(circuit, qt.state())(x=X, w=W), torch.tensor(scipy.linalg.expm(generator)) @ STATE
    )


@pytest.mark.parametrize("simulator", ["fermion", "simd"])
def test_a_matrix_that_is_nearly_unitary_is_taken_as_it_is(simulator):
    case, u = ConservingCircuit(5, 10, 0), unitaries(4, 4) + 1e-5 * torch.rand(4, 4)
    circuit = case.circuit().orbital_rotation(qt.Parameter("u", (4, 4)), [4, 0, 1, 3])
    f, leaves = qt.QNode(circuit, qt.state(), simulator), [u.requires_grad_()]
    expected = derivatives(lambda u: rotate_orbitals(case.state(X, W), u, [4, 0, 1, 3]), leaves, 2)
    close(derivatives(lambda u: f(x=X, w=W, u=u), leaves, 2), expected, 1e-11)


@pytest.mark.parametrize("simulator", ["fermion", "simd"])
def test_orbital_optimisation_under_torchs_transforms(simulator):
    u, (_, one, two) = qt.Parameter("u", (3, 3)), integrals(3)
    circuit = qt.Circuit(6).x([0, 3]).fermionic_excitation(0.4, [0, 3, 1, 4])
    start = qt.QNode(circuit, qt.state())()
    circuit.orbital_rotation(u, range(3)).orbital_rotation(u, range(3, 6))
    f = qt.QNode(circuit, qt.expval(qt.molecular_hamiltonian(0, one, two)), simulator)

    def cayley(k):
        return torch.linalg.inv(torch.eye(3) - k + k.mT) @ (torch.eye(3) + k - k.mT)

    def plain(k):
        state = rotate_orbitals(rotate_orbitals(start, cayley(k), [0, 1, 2]), cayley(k), [3, 4, 5])
        return fermion_twin.energy(state, one, two)

    ks = torch.stack([torch.zeros(3, 3), torch.rand(3, 3)]).double()
    expected = torch.stack([torch.autograd.functional.hessian(plain, k) for k in ks])
    close(torch.vmap(torch.func.hessian(lambda k: f(u=cayley(k))))(ks), expected)
    compiled = torch.compile(lambda k: f(u=cayley(k)), backend="aot_eager", fullgraph=True)
    leaves = [ks[1].requires_grad_()]
    close(derivatives(compiled, leaves, 1), derivatives(plain, leaves, 1))


def test_an_orbital_rotation_is_exported_drawn_and_trained():
    u, wires = unitaries(3, 3), [3, 0, 2]
    circuit = qt.Circuit(4).x([0, 1]).orbital_rotation(qt.Parameter("u", (3, 3)), wires)
    expected = rotate_orbitals(twin.zero_state(4).roll(12), u, wires)
    for other in (
        qt.from_qasm(qt.to_qasm(circuit, u=u)),
        qt.from_qiskit(qt.to_qiskit(circuit, u=u)),
    ):
        close(qt.QNode(other, qt.state())(), expected)

    @qml.qnode(qml.device("default.qubit", 4))
    def theirs(u):
        qt.to_pennylane(circuit)(u=u)
        return qml.state()

    close(theirs(u.requires_grad_()), expected)
    assert "orbitals(u):0" in qt.draw(circuit)
    weight = qt.QuantumLayer(circuit, qt.probs(), init="zeros").u
    close(weight.detach(), torch.eye(3, dtype=torch.complex64))


@given(seed=seeds)
@settings(max_examples=25)
def test_a_fermion_sum_is_its_definition(seed):
    rng, terms = np.random.default_rng(seed), []
    for length in rng.integers(0, 6, 3):
        letters, modes = "".join(rng.choice(["+", "-"], length)), rng.integers(6, size=length)
        weight, adjoint = complex(*rng.normal(size=2)), letters[::-1].translate({43: "-", 45: "+"})
        terms += [(weight, letters, modes), (weight.conjugate(), adjoint, modes[::-1].tolist())]
    expected = mean(sum(weight * product(letters, modes, 6) for weight, letters, modes in terms))
    close(measured(qt.expval(qt.fermion_sum(terms))), expected)


def test_a_fermion_sum_has_trained_weights():
    def ours(t, z, u):
        hops = [(-t, "+-", [0, 3]), (-t, "+-", [3, 0]), (z, "+-", [1, 5]), (z.conj(), "+-", [5, 1])]
        total = qt.fermion_sum([*hops, (2 * qt.Parameter("u") + 1, "+-+-", [2, 2, 4, 4])])
        return measured(qt.expval(total), u=u)

    def plain(t, z, u):
        hop = STATE.conj() @ torch.tensor(product("+-", [1, 5], 6)).to(STATE.dtype) @ STATE
        both = mean(product("+-+-", [2, 2, 4, 4], 6))
        return -2 * t * mean(product("+-", [0, 3], 6)) + 2 * (z * hop).real + (2 * u + 1) * both

    leaves = random(3), random(dtype=torch.complex128), random()
    close(derivatives(ours, leaves, 1), derivatives(plain, leaves, 1))


@pytest.mark.parametrize("kind", ["sum", "integrals", "evolve"])
def test_a_lazy_conjugate_under_torchs_transforms(kind):
    def f(t, conjugate=torch.conj):
        z = torch.complex(t.cos(), t.sin())
        if kind == "sum":
            total = qt.fermion_sum([(z, "+-", [0, 1]), (conjugate(z), "+-", [1, 0])])
        else:
            one = torch.stack([0 * z, z, z.real - 1j * z.imag, 0 * z]).reshape(2, 2)
            total = qt.molecular_hamiltonian(0, conjugate(one), np.zeros(6))
        circuit = qt.Circuit(4).x(0).fermionic_excitation(0.4, [0, 1]).rz(0.7, 0)
        if kind == "evolve":
            circuit, total = circuit.evolve(total, 0.3), qt.Z(0)
        return qt.QNode(circuit, qt.expval(total))()

    def plain(t):
        return f(t, lambda z: torch.complex(z.real, -z.imag))

    ts = torch.tensor([0.3, 1.1]).double()
    close(torch.vmap(f)(ts), torch.stack([*map(plain, ts)]))
    close(torch.func.jacfwd(f)(ts[0]), torch.autograd.functional.jacobian(plain, ts[0]))
    close(torch.func.hessian(f)(ts[0]), torch.autograd.functional.hessian(plain, ts[0]))


def test_hermiticity_is_checked_under_transforms_and_to_each_weights_precision():
    def f(a, b):
        return measured(qt.expval(qt.fermion_sum([(a, "+-", [0, 1]), (b, "+-", [1, 0])])))

    a = torch.rand(2, 2, 2).double()
    close(torch.vmap(torch.vmap(f), (0, 2))(a, a.movedim(0, 2)), f(a, a))
    for transformed in (torch.vmap(f, (0, 1)), torch.func.jacrev(f)):
        with pytest.raises(ValueError, match="not Hermitian"):
            transformed(a, a.flip(0))
    noise, large = torch.tensor([1e-6, -2e-6]), (torch.tensor(100.0), "+-", [0, 0])
    qt.fermion_sum([large, (noise[0], "+-", [0, 1]), (noise[1], "+-", [1, 0])])
    with pytest.raises(ValueError, match="not Hermitian: term 1"):
        qt.fermion_sum([large, (1e-6, "+-", [0, 1])])


def unrestricted(is_complex):
    (_, a, aa), (_, b, bb) = (integrals(3, seed, is_complex) for seed in (1, 2))
    return (a, b), (aa, np.einsum("pq,rs->pqrs", a, b), bb)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("by_spin", ["neither", "one", "two", "both"])
@pytest.mark.parametrize("is_trained", [False, True])
def test_integrals_of_every_kind(is_complex, by_spin, is_trained):
    def convert(value):
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        leaves.append(torch.tensor(value, requires_grad=is_trained))
        return leaves[-1]

    leaves, whole, parts = [], integrals(3, 0, is_complex)[1:], unrestricted(is_complex)
    one, two = (
        convert(parts[i] if by_spin in (k, "both") else whole[i])
        for i, k in enumerate(("one", "two"))
    )
    actual = measured(qt.expval(qt.molecular_hamiltonian(0.5, one, two)))
    expected = 0.5 + fermion_twin.energy(STATE, one, two)
    close(actual, expected)
    if is_trained:
        close(*[torch.autograd.grad(each, leaves) for each in (actual, expected)])


def test_packed_batched_and_partly_trained_integrals():
    (core, one, two), lower = integrals(3), np.tril_indices(3)
    packed, scales = two[lower][:, *lower], torch.tensor([1.0, -2.0]).double()
    expected = torch.stack(
        [core * s + fermion_twin.energy(STATE, one, s * torch.tensor(two)) for s in scales]
    )
    for array in (two, packed, packed[np.tril_indices(6)]):
        batch = torch.stack([s * torch.tensor(array) for s in scales])
        close(measured(qt.expval(qt.molecular_hamiltonian(core * scales, one, batch))), expected)
        symbolic = qt.molecular_hamiltonian(qt.Parameter("c"), one, qt.Parameter("g", array.shape))
        close(measured(qt.expval(symbolic), c=core * scales, g=batch), expected)
    h, (ones, twos) = qt.Parameter("h", (2, 3, 3)), unrestricted(False)
    actual = measured(qt.expval(qt.molecular_hamiltonian(0, h, twos)), h=np.stack(ones))
    close(actual, fermion_twin.energy(STATE, ones, twos))


@pytest.mark.parametrize("count", [2, 3])
def test_a_list_of_integrals_is_a_batch(count):
    _, ones, twos = map(list, zip(*[integrals(3, seed) for seed in range(count)], strict=True))
    expected = torch.stack([fermion_twin.energy(STATE, *e) for e in zip(ones, twos, strict=True)])
    for two in (twos, np.stack(twos)):
        close(measured(qt.expval(qt.molecular_hamiltonian(0, ones, two))), expected)


def test_trained_integrals_can_be_frozen():
    _, one, two = integrals(3)
    two = torch.tensor(two, requires_grad=True)
    (gradient,) = torch.autograd.grad(
        measured(qt.expval(qt.molecular_hamiltonian(0, one, two))), two
    )
    two = two.detach() - gradient
    assert not torch.allclose(two, two.transpose(0, 1))
    actual = measured(qt.expval(qt.molecular_hamiltonian(0, one, two)))
    close(actual, fermion_twin.energy(STATE, one, two))


def test_trained_integrals_are_exported():
    _, one, two = integrals(2)
    energy = qt.expval(qt.molecular_hamiltonian(0, torch.nn.Parameter(torch.tensor(one)), two))
    layer = qt.QuantumLayer(qt.Circuit(4).x([0, 2]).ry(qt.Parameter("t"), 1), energy)
    torch.export.save(torch.export.export(layer, ()), buffer := io.BytesIO())
    buffer.seek(0)
    close(torch.export.load(buffer).module()(), layer())


def test_the_memory_estimate_counts_the_temporaries_of_a_batch():
    _, one, two = integrals(4)
    circuit = qt.Circuit(8).x([0, 4]).fermionic_excitation(qt.Parameter("t"), [0, 1])
    energy = qt.expval(qt.molecular_hamiltonian(0, one, qt.Parameter("g", two.shape)))
    batch = torch.tensor(two).repeat(100, 1, 1, 1, 1).requires_grad_()
    for measurement, values in (qt.rdm(2), {"t": random(100)}), (energy, {"t": 0.3, "g": batch}):
        f = qt.QNode(circuit, measurement, "fermion")
        with torch.profiler.profile(profile_memory=True) as profile:
            f(**values).real.sum().backward()
        # A gather, its product with the weights and a gradient each take the largest array.
        largest = max(event.self_cpu_memory_usage for event in profile.events())
        assert f.explain(**values).bytes > 3 * largest


def test_trained_integrals_follow_their_tensors_and_are_stored():
    _, one, two = integrals(3)
    weights = [torch.nn.Parameter(torch.tensor(each)) for each in (one, two)]
    total = 2 * qt.molecular_hamiltonian(0, *weights) + qt.Parameter("c") * qt.Z(0)
    circuit = CASE.circuit(X.numpy(), W.numpy())
    layer = qt.QuantumLayer(circuit, qt.expval([qt.Z(0), total]), init=0.5, dtype=torch.float64)
    torch.save(layer, buffer := io.BytesIO())
    buffer.seek(0)
    for each in (copy.deepcopy(layer), torch.load(buffer), layer):
        with torch.no_grad():
            each.tensor_1.mul_(3)
        z, energy = each()
        close(energy, 2 * fermion_twin.energy(STATE, one, 3 * two) + 0.5 * z)


def test_trained_integrals_have_a_variance_and_an_evolution():
    def results(one):
        hamiltonian = qt.molecular_hamiltonian(0, one, integrals(2)[2])
        circuit = qt.Circuit(4).x([0, 2]).h(1).evolve(hamiltonian, 0.3)
        return qt.QNode(circuit, (qt.var(hamiltonian), qt.probs()))()

    one = torch.tensor(integrals(2, 0, True)[1])
    close(results(one.clone().requires_grad_()), results(one))


def test_density_matrices_of_a_complex_state():
    _, one, two = integrals(3, 0, True)
    first, second = measured((qt.rdm(1), qt.rdm(2)))
    energy = (first.T * torch.tensor(one)).sum() + (second * torch.tensor(two)).sum() / 2
    close(energy, fermion_twin.energy(STATE, one, two) + 0j)


def test_energies_and_density_matrices_are_pyscfs():
    fci = pytest.importorskip("pyscf.fci")
    n, electrons, occupied, (core, one, two) = 5, (3, 2), [0, 1, 2, 5, 6], integrals(5)
    w = np.random.default_rng(0).normal(size=len(qt.templates.excitations(10, occupied)))
    energies = [
        qt.molecular_hamiltonian(core, one, two),
        qt.molecular_hamiltonian(0, (one, -one), two),
    ]
    measurements = qt.state(), qt.expval(energies), qt.rdm(1), qt.rdm(2)
    state, energy, *rdms = qt.QNode(
        qt.templates.uccsd(qt.Circuit(10), w, occupied), measurements, "fermion"
    )()
    strings = [
        [int(f"{s:05b}"[::-1], 2) for s in fci.cistring.make_strings(range(n), k)]
        for k in electrons
    ]
    vector = state.real.reshape(32, 32).numpy()[np.ix_(*strings)]
    close(
        [each.numpy() for each in rdms],
        [d + 0j for d in fci.direct_spin1.make_rdm12(vector, n, electrons)],
    )
    close(energy[0].item(), core + fci.direct_spin1.energy(one, two, vector, n, electrons))
    close(energy[1].item(), fci.direct_uhf.energy((one, -one), (two,) * 3, vector, n, electrons))


@pytest.mark.parametrize("method", ["auto", "adjoint", qt.SPSA(1e-3, 40)])
def test_density_matrices_from_shots(method):
    circuit = qt.Circuit(4).x([0, 2]).single_excitation(qt.Parameter("t"), 0, 1).rz(0.4, 0)
    exact, leaves = qt.QNode(circuit, qt.rdm(1)), [random()]
    f = exact.with_options(shots=10**13, diff_method=method)
    close(*[derivatives(lambda t, g=g: g(t=t), leaves, 1) for g in (f, exact)], 5e-3)


def test_lucj_couples_only_its_pairs():
    u, j = unitaries(2, 3, 3), torch.rand(2, 2, 3, 3).double()
    pairs = [(1, 0), (1, 2)], [(0, 0), (2, 2)]
    mask = torch.tensor([[[0, 1, 0], [0, 0, 1], [0, 0, 0]], [[1, 0, 0], [0, 0, 0], [0, 0, 1]]])
    symbols = qt.Parameter("u", u.shape), qt.Parameter("j", j.shape)
    local = qt.QNode(qt.templates.ucj(qt.Circuit(6), *symbols, [0, 3], *pairs), qt.state())
    whole = qt.QNode(qt.templates.ucj(qt.Circuit(6), u, j * mask, [0, 3]), qt.state())
    close(local(u=u, j=j), whole())


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.tolist])
def test_ucj_takes_batches_of_arrays_and_lists(convert):
    def state(u, j, last):
        circuit = qt.templates.ucj(qt.Circuit(4), u, j, [0, 2], final_rotation=last)
        return qt.QNode(circuit, qt.state())()

    arrays = unitaries(2, 2, 2, 2), torch.rand(2, 2, 2, 2, 2).double(), unitaries(2, 2, 2)
    expected = torch.stack([state(*each) for each in zip(*arrays, strict=True)])
    close(state(*map(convert, arrays)), expected)


CORE, ONE, TWO = integrals(3)
COMPLEX = integrals(3, 0, True)[2]
G = qt.molecular_hamiltonian(0, ONE, qt.Parameter("g", (3,) * 4))
ROTATED = qt.Circuit(2).orbital_rotation(qt.Parameter("u", (2, 2)), [0, 1])
BAD = {
    "orbital_rotation: the matrix is not unitary": lambda: qt.Circuit(2).orbital_rotation(
        ONE[:2, :2], [0, 1]
    ),
    "orbital_rotation: .*torch.matrix_exp": lambda: qt.QNode(ROTATED, qt.probs())(u=ONE[:2, :2]),
    r"orbital_rotation: a matrix on 2 wires must have shape \(2, 2\)": lambda: qt.Circuit(
        2
    ).orbital_rotation(np.eye(4), [0, 1]),
    r"not Hermitian: term 1, .* adjoint '\+-' on \[2, 1\]": lambda: qt.fermion_sum(
        [(1, "+-", [0, 0]), (1, "+-", [1, 2])]
    ),
    "not Hermitian: term 0": lambda: qt.fermion_sum(
        [(qt.Parameter("a"), "+-", [0, 1]), (0, "+-", [1, 0])]
    ),
    "not Hermitian: term [01]": lambda: qt.fermion_sum(
        [(random(), "+-", [0, 1]), (random(), "+-", [1, 0])]
    ),
    "not Hermitian: term 0, .*tensor": lambda: qt.fermion_sum(
        [(torch.zeros((), requires_grad=True), "+-", [0, 1]), (0, "+-", [1, 0])]
    ),
    r"batch shapes must broadcast; got \[\(2,\), \(3,\)\]": lambda: qt.fermion_sum(
        [(random(2), "+-", [0, 0]), (random(3), "+-", [1, 1])]
    ),
    r"term 0: needs a \+ or a -": lambda: qt.fermion_sum([(1, "+", [0, 1])]),
    "term 0: its wires must be from 0": lambda: qt.fermion_sum([(1, "+", [-1])]),
    "term 0: may have 16 operators": lambda: qt.fermion_sum([(1, "+" * 40, range(40))]),
    "rank must be 1 or 2": lambda: qt.rdm(3),
    "rdm: needs two wires for each orbital": lambda: qt.QNode(qt.Circuit(3), qt.rdm(1)),
    "takes at most 24 orbitals; got 30": lambda: qt.QNode(qt.Circuit(60), qt.rdm(2)),
    "two holds the spins' 3 arrays; got 2": lambda: qt.molecular_hamiltonian(0, ONE, (TWO, TWO)),
    "one holds the spins' 2 arrays; got 3": lambda: qt.molecular_hamiltonian(0, (ONE,) * 3, TWO),
    "one could be the spins or a batch": lambda: qt.molecular_hamiltonian(0, [ONE] * 2, [TWO] * 3),
    "two could be the spins or a batch": lambda: qt.molecular_hamiltonian(
        0, (ONE, ONE), np.stack([TWO] * 3)
    ),
    r"ucj: rotations must have shape \(layers, 1, 1\)": lambda: qt.templates.ucj(
        qt.Circuit(2), qt.Parameter("u", (1, 1, 1, 1)), [[[[0]]] * 2], [0]
    ),
    r"one\[1\] must be symmetric": lambda: qt.molecular_hamiltonian(0, (ONE, np.triu(ONE)), TWO),
    "one must be symmetric, or Hermitian": lambda: qt.molecular_hamiltonian(0, 1j * ONE, TWO),
    "one must be symmetric": lambda: qt.molecular_hamiltonian(0, random(3, 3), TWO),
    r"two\[2\] must have shape": lambda: qt.molecular_hamiltonian(0, ONE, (TWO, TWO, TWO[0])),
    "two must have the chemists' .* physicists'": lambda: qt.molecular_hamiltonian(
        0, ONE, COMPLEX.transpose(0, 2, 1, 3)
    ),
    "from physicists' order": lambda: measured(qt.expval(G), g=TWO.transpose(0, 2, 1, 3)),
    "two must have the chemists' .* differ": lambda: measured(qt.expval(G), g=random(3, 3, 3, 3)),
    "ucj: same_spin must be pairs": lambda: qt.templates.ucj(
        qt.Circuit(2), [[[1]]], [[[[0]]] * 2], [0], [(0, 1)]
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
