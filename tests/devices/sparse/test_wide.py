"""The sparse simulator on more wires than one machine word has bits."""

import functools
import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from twin import RandomCircuit, close, derivatives, random

import qtorch as qt
from qtorch.devices.algebra import bitstrings
from qtorch.devices.sparse import simulator
from qtorch.devices.subspace import sampling


def plan_of(f, **values):
    call = f._evaluator.bind(list(values.values()), ()).runner.call
    assert call.simulator.name == "sparse"
    return simulator._plan(call.task.program)


class Hopping:
    """Free fermions: layers of hops between random pairs of wires, then a phase on each wire."""

    def __init__(self, n_wires, occupied, depth):
        rng, w = np.random.default_rng(0), qt.Parameter("w", (depth + 1, n_wires))
        self.n_wires, self.occupied, self.circuit = n_wires, occupied, qt.Circuit(n_wires)
        self.layers = [rng.permutation(n_wires)[: n_wires // 2 * 2] for _ in range(depth)]
        for wire in occupied:
            self.circuit.x(wire)
        for layer, wires in enumerate(self.layers):
            for index, modes in enumerate(wires.reshape(-1, 2).tolist()):
                self.circuit.fermionic_excitation(w[layer, index], modes)
        for wire in range(n_wires):
            self.circuit.rz(w[depth, wire], wire)

    def orbitals(self, w):
        """Return the Slater determinant's orbitals, of shape (wires, particles)."""
        rows = torch.eye(self.n_wires, dtype=w.dtype)[:, self.occupied]
        for angles, wires in zip(w, self.layers, strict=False):
            p, q = torch.from_numpy(wires).reshape(-1, 2).T
            cos, sin = (f(angles[: len(p), None] / 2) for f in (torch.cos, torch.sin))
            turned = torch.cat([cos * rows[p] - sin * rows[q], cos * rows[q] + sin * rows[p]])
            rows = rows.index_copy(0, torch.cat([p, q]), turned)
        return torch.exp(1j * w[-1, :, None]) * rows

    def correlations(self, w):
        """Return <a^H_p a_q>."""
        orbitals = self.orbitals(w)
        return orbitals.conj() @ orbitals.T


def hop(p, q):
    """Return a^H_p a_q + a^H_q a_p, for p < q."""
    words = [end + "Z" * (q - p - 1) + end for end in "XY"]
    return qt.pauli_sum([(0.5, word, range(p, q + 1)) for word in words])


@pytest.mark.parametrize("n_wires, occupied, depth", [(65, [1, 64], 8), (130, [2], 11)])
def test_every_readout_of_free_fermions_to_third_order(n_wires, occupied, depth):
    model, w, last = Hopping(n_wires, occupied, depth), random(depth + 1, n_wires), n_wires - 1
    weights = torch.linspace(-1, 2, n_wires, dtype=torch.float64)
    energy = qt.pauli_sum([(-c / 2, "Z", [i]) for i, c in enumerate(weights.tolist())])
    energy = energy + hop(0, last)
    bits = [int(wire in occupied) for wire in range(n_wires)]
    readouts = (
        qt.expval([*map(qt.Z, range(n_wires)), qt.X(1) @ qt.Y(2), qt.Z(0) @ qt.Z(last)]),
        qt.expval(energy),
        qt.var(energy),
        qt.probs([last]),
        qt.density_matrix([last - 1, last]),
        qt.expval(qt.Projector(bits, range(n_wires))),
    )
    f = qt.QNode(model.circuit, readouts)

    def run(w):
        *others, rho, overlap = f(w=w)
        return *others, torch.view_as_real(rho[1, 2]), overlap

    def plain(w):
        c = model.correlations(w)
        filled, h = c.diagonal().real, torch.diag(weights + 0j)
        h[0, last] = h[last, 0] = 1
        both = filled[0] * filled[last] - (c[0, last] * c[last, 0]).real
        others = torch.stack([2 * c[1, 2].imag, 1 - 2 * filled[0] - 2 * filled[last] + 4 * both])
        determinant = torch.linalg.det(model.orbitals(w)[occupied])
        return (
            torch.cat([1 - 2 * filled, others]),
            (h @ c).trace().real - weights.sum() / 2,
            (h @ h @ c - h @ c @ h @ c).trace().real,
            torch.stack([1 - filled[last], filled[last]]),
            torch.view_as_real(c[last - 1, last]),
            determinant.real**2 + determinant.imag**2,
        )

    close(derivatives(run, [w], 3), derivatives(plain, [w], 3))
    close(run(w.float()), tuple(each.float() for each in plain(w)), 1e-4)
    assert plan_of(f, w=w).size <= 2 * math.comb(n_wires, len(occupied))


def test_one_particle_on_a_thousand_wires_has_tables_in_proportion():
    n = 1030
    w, circuit = qt.Parameter("w", n), qt.Circuit(n).x(0)
    for wire in range(n - 1):
        circuit.single_excitation(w[wire], wire, wire + 1).rz(w[wire], wire)
    f = qt.QNode(circuit, qt.expval([*map(qt.Z, range(n))]), "sparse")
    w = (3 + 0.1 * random(n)).detach().requires_grad_()

    def plain(w):
        passing = (w[:-1] / 2).sin() ** 2
        arrived = torch.cat([w.new_ones(1), passing]).cumprod(0)
        return 1 - 2 * arrived * torch.cat([1 - passing, w.new_ones(1)])

    close(derivatives(lambda w: f(w=w), [w], 1), derivatives(plain, [w], 1))
    plan = plan_of(f, w=w)
    assert plan.size < 2 * n and plan.n_pairs < 3 * n
    assert len(plan.sums[0]._lines_in(torch.float64).data) <= 2 * plan.size


def test_overlaps_and_shots_of_two_particles():
    n, shots = 70, 20000
    model, w = Hopping(n, [0, 69], 8), random(3, 9, n)
    orbitals = [model.orbitals(each) for each in w]
    overlaps = [torch.linalg.det(a.mH @ b).abs() ** 2 for a in orbitals for b in orbitals]
    close(qt.fidelity_kernel(model.circuit, "w", w), torch.stack(overlaps).reshape(3, 3))
    w, c = w.detach(), torch.stack([model.correlations(each) for each in w.detach()])
    p, q = divmod(int(c[0].real.triu(1).abs().argmax()), n)
    f = qt.QNode(model.circuit, (qt.sample(), qt.counts(), qt.expval(hop(p, q))), shots=shots)
    bits, counts, hopping = f(w=w)
    assert (bits.sum(2) == 2).all() and c[0, p, q].real.abs() > 0.05
    close(bits.double().mean(1), c.diagonal(0, 1, 2).real, 0.015)
    close(hopping, 2 * c[:, p, q].real, 0.025)
    outcome, count = max(counts[1].items(), key=lambda item: item[1])
    amplitude = orbitals[1][[i for i, bit in enumerate(outcome) if bit == "1"]].det()
    assert len(outcome) == n and count / shots == pytest.approx(
        amplitude.abs().item() ** 2, abs=0.01
    )


def test_a_cat_state_of_many_wires_has_even_parity_in_the_x_basis():
    circuit = qt.Circuit(n := 1100).h(0)
    for wire in range(1, n):
        circuit.cx(wire - 1, wire)
    parity = qt.pauli_sum([(1.0, "YY" + "X" * (n - 2), range(n))])
    assert qt.QNode(circuit, qt.expval(parity), "sparse", shots=20)().item() == -1


@given(seed=st.integers(0, 2**31), n_wires=st.sampled_from([64, 127, 128, 200]))
@settings(max_examples=15)
def test_any_gates_act_alike_on_wires_far_apart(seed, n_wires):
    rng, narrow = np.random.default_rng(seed), RandomCircuit(5, 12, seed).circuit()
    wires = rng.choice(sorted({0, 1, 31, 62, 63, n_wires - 64, n_wires - 2, n_wires - 1}), 5, False)
    words = ["".join(rng.choice(list("IXYZZ"), 5)) for _ in range(30)]
    values = {name: random(*each.shape) for name, each in narrow.parameters.items()}

    def run(circuit, wires, name):
        terms = [qt.pauli_sum([(1.0 + i, word, wires)]) for i, word in enumerate(words)]
        # The string on all wires keeps the idle ones from being pruned.
        idle = sorted({*range(circuit.n_wires)} - {*wires})
        total = sum(terms[1:], terms[0]) + qt.pauli_sum([(1.0, "Z" * len(idle), idle)])
        readouts = qt.expval(terms), qt.expval(total), qt.var(total), qt.density_matrix(wires[:3])
        return qt.QNode(circuit, readouts, name)(**values)

    wide = qt.Circuit(n_wires).append(narrow, wires := wires.tolist()).id(0)
    close(
        run(wide, wires, "sparse"), run(qt.Circuit(6).append(narrow, range(5)), range(5), "torch")
    )


def test_a_hamiltonian_of_over_32_orbitals():
    """One electron feels the one-electron integrals, and two on one site the repulsion too."""
    n, rng = 34, np.random.default_rng(0)
    one, two = rng.normal(size=(n, n)), np.zeros((n,) * 4)
    one, two[(range(n),) * 4] = one + one.T, 4.0
    energy = qt.expval(qt.molecular_hamiltonian(0.5, one, two))
    circuit = qt.Circuit(2 * n).x(n - 1).x(2 * n - 1).fermionic_excitation(0.8, [2 * n - 1, n])
    orbital = np.zeros(n)
    orbital[[-1, 0]] = math.cos(0.4), math.sin(0.4)
    expected = 0.5 + one[-1, -1] + orbital @ one @ orbital + 4 * orbital[-1] ** 2
    assert qt.QNode(circuit, energy, "sparse")().item() == pytest.approx(expected, abs=1e-10)


@given(data=st.data(), n_words=st.integers(1, 7))
def test_bit_strings_behave_as_ints(data, n_words):
    numbers = st.sets(st.integers(0, 64 * n_words - 1)).map(lambda bits: sum(1 << b for b in bits))
    listed, mask = data.draw(st.lists(numbers, max_size=5)), data.draw(numbers)
    listed += listed[:2]
    strings = bitstrings.pack(listed, n_words)
    unique, places = bitstrings.distinct(strings)
    assert [*map(bitstrings.as_int, unique)] == sorted({*listed})
    assert (unique[places] == strings).all()
    assert bitstrings.parity(strings, mask).tolist() == [(x & mask).bit_count() % 2 for x in listed]


@settings(max_examples=8)
@given(seed=st.integers(0, 999), letters=st.text("XYZ", min_size=6, max_size=6))
def test_shots_in_any_basis_have_the_exact_means(seed, letters):
    model = Hopping(6, [0, 4], 2)
    w = 4 * torch.rand(2, 3, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    circuit, paulis = model.circuit.cry(1.0, 1, 2), [getattr(qt, a) for a in letters]
    words = [
        functools.reduce(operator.matmul, [paulis[i](i) for i in bitstrings.set_bits(mask)])
        for mask in range(1, 64)
    ]
    generator = torch.Generator().manual_seed(seed)
    f = qt.QNode(circuit, qt.expval(words), "sparse", shots=10**6, generator=generator)
    close(f(w=w), qt.QNode(circuit, qt.expval(words), "simd")(w=w), 0.005)


def test_branches_share_the_amplitudes_that_no_wire_has_changed(monkeypatch):
    n, shots, sizes, split = 40, 100, [], sampling._split_at
    monkeypatch.setattr(
        sampling, "_split_at", lambda own, *rest: sizes.append(len(own.places)) or split(own, *rest)
    )
    chain = qt.expval(sum(qt.X(wire) @ qt.X(wire + 1) for wire in range(n - 1)))
    qt.QNode(Hopping(n, [0, n - 1], 8).circuit, chain, "sparse", shots=shots)(w=random(9, n))
    assert 0 < max(sizes) <= 2 * n * shots
