"""Idle wires, independent parts and light cones change no result."""

import math
from functools import partial
from itertools import pairwise

import mixed_twin
import numpy as np
import pytest
import torch
from free_twin import FreeCircuit
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed_twin import RandomProcess
from torch import func
from twin import RandomCircuit, close, derivatives, random

import qtorch as qt

T = qt.Parameter("t")
seeds = st.integers(0, 2**31)


def is_cut(f, **values):
    return "light cones" in str(f.explain(**values)).splitlines()[1]


def ising(n_wires, depth, w, edges=None):
    """`w[layer]` has the angles of the edges, then those of the wires."""
    circuit = qt.Circuit(n_wires)
    for wire in range(n_wires):
        circuit.h(wire)
    for layer in range(depth):
        for index, edge in enumerate(edges or [(i, (i + 1) % n_wires) for i in range(n_wires)]):
            circuit.rzz(w(layer, 0, index), *edge)
        for wire in range(n_wires):
            circuit.rx(w(layer, 1, wire), wire)
    return circuit


@given(n_wires=st.integers(4, 10), is_zero=st.booleans(), seed=seeds)
@settings(max_examples=15)
def test_sparse_random_circuits_to_second_order(always_cut, n_wires, is_zero, seed):
    torch.manual_seed(seed)
    case = RandomCircuit(n_wires, n_wires // 2, seed)
    if is_zero:
        case.gates = [(g, [(0.0, a[1]) for a in angles], *r) for g, angles, *r in case.gates]
    f = qt.QNode(case.circuit(), case.measurements(False))
    leaves = [
        (leaf * (not is_zero)).detach().requires_grad_() for leaf in (random(3, 2), random(3))
    ]
    assert is_cut(f, x=leaves[0], w=leaves[1])
    expected = derivatives(partial(case.outputs, with_state=False), leaves, 2)
    close(derivatives(lambda x, w: f(x=x, w=w), leaves, 2), expected)


@given(noisy=st.booleans(), dynamic=st.booleans(), seed=seeds)
@settings(max_examples=15)
def test_channels_measurements_and_conditions(always_cut, noisy, dynamic, seed):
    torch.manual_seed(seed)
    case = RandomProcess(5, 2, seed, noisy or not dynamic, dynamic)
    f, leaves = qt.QNode(case.circuit(), case.measurements()), mixed_twin.leaves(2)
    expected = mixed_twin.derivatives(case.outputs, leaves, 2)
    close(mixed_twin.derivatives(mixed_twin.call(f), leaves, 2), expected)


@given(seed=seeds)
@settings(max_examples=10)
def test_matrices_and_postselection_outside_a_cone_still_count(always_cut, seed):
    torch.manual_seed(seed)
    case = FreeCircuit(8, 3, seed, ("matrix", "evolve", "postselect", "special_unitary"), 2)
    leaves = case.leaves((2,))
    expected = derivatives(partial(case.outputs, with_state=False), leaves, 2)
    close(derivatives(case.node("auto", False), leaves, 2), expected, 1e-8)


def test_postselection_reaches_a_wire_outside_its_cone():
    circuit = qt.Circuit(50).ry(T, 3).cx(3, 40).ry(1.0, 40).postselect(40, 0)
    t = torch.tensor(0.7, dtype=torch.float64)
    zero, one = ((t / 2).cos() * math.cos(0.5)) ** 2, ((t / 2).sin() * math.sin(0.5)) ** 2
    close(qt.QNode(circuit, qt.expval(qt.Z(3)))(t=t), (zero - one) / (zero + one))


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_device_circuit_that_uses_five_of_127_wires(noise):
    wires, circuit = [126, 14, 60, 0, 77], qt.Circuit(127).ry(T, 126)
    for pair in pairwise(wires):
        circuit.cx(*pair)
    if noise:
        circuit.bit_flip(noise, 77)
    f = qt.QNode(circuit, (qt.probs([77, 5]), qt.density_matrix([14]), qt.var(qt.Z(0))))
    assert "wires that matter" in str(f.explain(t=0.4))
    probs, matrix, variance = f(t=0.4)
    one = math.sin(0.2) ** 2
    flipped = one * (1 - noise) + (1 - one) * noise
    assert probs.tolist() == pytest.approx([1 - flipped, 0, flipped, 0])
    assert matrix.flatten().tolist() == pytest.approx([1 - one, 0, 0, one])
    assert variance.item() == pytest.approx(math.sin(0.4) ** 2)


def test_qaoa_on_400_nodes_has_its_closed_form():
    """Wang, Hadfield, Jiang and Rieffel's, for one layer on a graph without triangles."""
    n, rng = 400, np.random.default_rng(0)
    edges = sorted(
        {(i, 200 + int(j)) for _ in range(3) for i, j in enumerate(rng.permutation(200))}
    )
    degrees = torch.tensor(np.bincount(np.ravel(edges))[edges])
    w = qt.Parameter("w", 2)
    cost = qt.pauli_sum((1.0, "ZZ", edge) for edge in edges)
    f = qt.QNode(ising(n, 1, lambda _, kind, __: w[kind], edges), qt.expval(cost))

    def closed(w):
        return (2 * w[1]).sin() * w[0].sin() * (w[0].cos() ** (degrees - 1)).sum() / 2

    leaves = [random(2)]
    assert is_cut(f, w=leaves[0])
    close(derivatives(lambda w: f(w=w), leaves, 2), derivatives(closed, leaves, 2), 1e-8)


@pytest.mark.parametrize("diff_method", ["auto", "parameter-shift", "backprop"])
def test_a_noisy_ring_of_200_with_an_angle_for_each_gate(diff_method):
    n, w, p = 200, qt.Parameter("w", (1, 2, 200)), 0.03
    circuit = ising(n, 1, lambda *place: w[place])
    for wire in range(n):
        circuit.depolarizing(p, wire)
    f = qt.QNode(circuit, qt.expval([*map(qt.X, range(n))]), diff_method=diff_method)

    def closed(w):
        return (1 - 4 * p / 3) * w[:, 0, 0].cos() * w[:, 0, 0].roll(1, -1).cos()

    leaves = [random(2, 1, 2, n)]
    close(derivatives(lambda w: f(w=w), leaves, 1), derivatives(closed, leaves, 1))


def test_batches_without_a_gradient_need_the_memory_of_one():
    circuit = qt.Circuit(40 * 22)
    for part in range(40):
        block = qt.Circuit(22)
        for layer, wire in np.ndindex(6, 22):
            block.ry(T, wire).cx(wire, (wire + 1 + (part + 7 * layer) % 21) % 22)
        circuit.append(block.ry(0.1 * part, 0), range(22 * part, 22 * part + 22))
    f = qt.QNode(circuit, qt.expval([qt.Z(22 * part) for part in range(40)]), "simd")
    assert is_cut(f, t=0.3) and f.explain(t=0.3).bytes < 4 * 16 << 22


def test_a_probability_outside_every_cone_is_still_checked():
    with pytest.raises(ValueError, match="between 0 and 1; got 3"):
        qt.QNode(qt.Circuit(6).h(0).bit_flip(T, 4), qt.probs([0]))(t=3.0)


def test_cones_of_one_shape_are_one_batch():
    w = qt.Parameter("w", (2, 2, 300))
    terms = [(1.0, "ZZ", [i, (i + 1) % 300]) for i in range(300)]
    f = qt.QNode(ising(300, 2, lambda *place: w[place]), qt.expval(qt.pauli_sum(terms)), "simd")
    assert "light cones: 300 of up to 6 wires, in batches: 1" in str(f.explain(w=random(2, 2, 300)))


@pytest.mark.parametrize("noise", [0, 0.25])
def test_shots_of_independent_parts_are_independent(noise):
    circuit = qt.Circuit(80)
    for wire in range(40):
        circuit.ry(T, wire).cx(wire, 79 - wire)
        if noise:
            circuit.bit_flip(noise, wire)
    f = qt.QNode(circuit, (qt.sample(), qt.counts([0, 79, 1])), "simd", shots=4000)
    samples, counts = f(t=torch.tensor([math.pi / 2, 0]))
    assert (samples[..., :40] != samples.flip(-1)[..., :40]).double().mean() == pytest.approx(
        noise, abs=0.01
    )
    assert (samples[0, :, 40:].double().T.corrcoef() - torch.eye(40)).abs().max() < 0.08
    assert not samples[1, :, 40:].any()
    for row, own in zip(samples, counts, strict=True):
        bits = ["".join(str(int(bit)) for bit in shot) for shot in row[:, [0, 79, 1]]]
        assert own == {each: bits.count(each) for each in set(bits)}


@pytest.mark.parametrize("name", ["simd", "mps"])
def test_transforms_compile_and_export_on_many_wires(name):
    x, circuit = qt.Parameter("x", 40), qt.Circuit(40)
    for wire in range(40):
        circuit.ry(x[wire] + T, wire)
    for wire in range(0, 40, 2):
        circuit.cx(wire, wire + 1)
    readout = qt.expval([qt.Z(wire) for wire in range(1, 40, 2)])
    layer = qt.QuantumLayer(circuit, readout, "x", simulator=name, dtype=torch.float64)

    def closed(x):
        return (x + layer.t).cos().unflatten(-1, (20, 2)).prod(-1)

    x = random(3, 40)
    for transform in (
        lambda f: func.vmap(func.jacfwd(f)),
        lambda f: func.vmap(func.hessian(lambda x: f(x).sum())),
        lambda f: lambda x: torch.autograd.grad(torch.compile(f, backend="aot_eager")(x).sum(), x),
    ):
        close(transform(layer)(x), transform(closed)(x))
    shapes = (({0: torch.export.Dim("batch")},),)
    exported = torch.export.export(layer, (x.detach(),), dynamic_shapes=shapes).module()
    close(exported(x := random(5, 40)), closed(x))
    assert layer(x[:0]).shape == (0, 20)
