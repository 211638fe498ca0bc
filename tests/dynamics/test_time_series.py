"""Snapshots and batches of times, judged by separate runs. The conformance suite has more."""

import copy
import pickle

import mixed_twin
import numpy as np
import pytest
import scipy
import torch
import twin
from mixed_twin import RandomProcess, call
from torch import func
from twin import close, derivatives, random

import qtorch as qt
from qtorch.devices import chebyshev, checkpointing


def by_prefixes(steps, measure, *options, **named):
    """Return a function that runs each prefix alone, and one that runs the time series."""
    whole, nodes = qt.Circuit(steps[0].n_wires), []
    declared = [parameter for step in steps for parameter in step.parameters.values()]
    for step in steps:
        whole.append(step).snapshot("t")
        nodes.append(qt.QNode(copy.copy(whole).declare(*declared), measure(None)))
    series = qt.QNode(whole, measure("t"), *options, **named)

    def separately(x):
        results = zip(*[node(x=x) for node in nodes], strict=True)
        return tuple(torch.stack(each, x.ndim - 1) for each in results)

    return separately, lambda x: series(x=x), series


def bricks(n_wires, n_steps, noise=0.0, batch=None):
    x, steps = qt.Parameter("x", n_steps), []
    for step in range(n_steps):
        circuit = qt.Circuit(n_wires).ry(x[step], range(n_wires))
        for wire in range(step % 2, n_wires - 1, 2):
            circuit.cx(wire, wire + 1).rx(0.3, wire)
        steps.append(circuit.amplitude_damping(noise, range(n_wires)) if noise else circuit)
    return steps


def every_kind(at):
    hermitian = qt.Hermitian(np.diag(np.arange(16.0)), [0, 1, 2, 3])
    return (
        qt.expval([qt.Z(0), qt.X(1) @ qt.Y(3) + 1], at=at),
        qt.var(hermitian + qt.X(0), at=at),
        qt.probs([3, 1], at=at),
        qt.density_matrix([2, 0], at=at),
        qt.purity([0, 1, 2], at=at),
        qt.entropy([0], at=at),
    )


@pytest.mark.parametrize(
    ("simulator", "method", "noise"),
    [
        *[(name, "adjoint", 0) for name in ("simd", "sparse", "mps", "network")],
        *[(name, "backprop", 0) for name in ("torch", "mps")],
        *[("density", method, 0.1) for method in ("adjoint", "backprop")],
    ],
)
def test_every_measurement_and_its_hessian(simulator, method, noise):
    separately, f, _ = by_prefixes(bricks(6, 3, noise), every_kind, simulator, method)
    close(derivatives(f, [x := random(2, 3)], 2), derivatives(separately, [x], 2), 1e-8)


@pytest.mark.parametrize("simulator", ["simd", "density"])
def test_long_series_use_checkpoints(monkeypatch, simulator):
    separately, f, series = by_prefixes(bricks(5, 9), every_kind, simulator)
    whole = series.explain(x=(x := random(9))).bytes
    monkeypatch.setattr(checkpointing, "KEPT_BYTES", 0)
    monkeypatch.setattr("qtorch.devices.density.schedule.KEPT_BYTES", 0)
    assert series.explain(x=x).bytes <= whole
    close(derivatives(f, [x], 2), derivatives(separately, [x], 2), 1e-8)
    close(func.jacrev(lambda x: f(x)[0])(x), func.jacfwd(lambda x: separately(x)[0])(x))


def test_a_gradient_keeps_about_the_square_root_of_the_states():
    *_, series = by_prefixes(
        [*bricks(22, 100)][:1] * 100, lambda at: (qt.expval(qt.Z(9), at=at),), "simd"
    )
    assert series.explain(x=random(100)).bytes < 50 * 16 * 2**22


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("simulator", ["density", "simd"])
def test_measurements_conditions_and_registers(simulator, seed):
    case = RandomProcess(3, 6, seed, noisy=simulator == "density", dynamic=True)
    circuit, prefixes, steps = qt.Circuit(3), [], case.steps
    for first, last in ((0, 3), (3, 6), (6, len(steps))):
        case.steps = steps[first:last]
        circuit.append(case.circuit()).snapshot("t")
        prefixes.append(copy.copy(case))
        prefixes[-1].steps = steps[:last]
    sums = [twin.observable(terms) for terms in case.case.sums]
    series = qt.expval(sums, at="t"), qt.var(sums[1], at="t"), qt.probs(case.case.marginal, at="t")
    f = qt.QNode(circuit, (*series, qt.probs(register="c", at="t")), simulator)

    def expected(*values):
        results = zip(*[each.outputs(*values, False) for each in prefixes], strict=True)
        return tuple(torch.stack(each, 1) for each in results)

    values = mixed_twin.leaves(2)
    close(mixed_twin.derivatives(call(f), values, 2), mixed_twin.derivatives(expected, values, 2))


@pytest.mark.parametrize("method", ["adjoint", "parameter-shift"])
def test_readout_errors_postselection_and_wide_projectors(method):
    steps = bricks(5, 3)
    steps[0] = qt.Circuit(5).readout_error(0.1, 0.2, wires=[0, 3]).append(steps[0])
    if method == "adjoint":
        steps[1].postselect(4, 1)
    projector = qt.Projector([1, 0, 0, 1], [0, 1, 2, 3]) @ qt.X(4)

    def measure(at):
        return qt.expval([qt.Z(0) @ qt.X(3), projector], at=at), qt.probs([3, 0], at=at)

    separately, f, _ = by_prefixes(steps, measure, "auto", method)
    close(derivatives(f, [x := random(2, 3)], 1), derivatives(separately, [x], 1))


@pytest.mark.parametrize("method", ["adjoint", "parameter-shift"])
def test_each_moment_has_shots_of_its_own(method):
    def measure(at):
        return qt.var(qt.X(0) + qt.Z(1), at=at), qt.probs([1], at=at)

    separately, f, _ = by_prefixes(bricks(2, 3), measure, "auto", method, shots=10**10)
    close(derivatives(f, [x := random(2, 3)], 1), derivatives(separately, [x], 1), 1e-3)


def test_wide_circuits_choose_between_a_sweep_and_light_cones():
    def measure(at):
        return qt.expval(qt.Z(50), at=at), qt.entropy(range(50), at=at)

    separately, f, series = by_prefixes(bricks(100, 4), measure)
    x = random(4)
    assert series.explain(x=x).simulator == "mps"
    close(derivatives(f, [x], 1), derivatives(separately, [x], 1), 1e-8)
    separately, f, series = by_prefixes(bricks(100, 3, 0.1), lambda at: measure(at)[:1])
    close(derivatives(f, [x := random(3)], 1), derivatives(separately, [x], 1))


def test_labels_preparations_and_transformations():
    circuit = qt.Circuit(2).snapshot("a").prepare([0, 1], wires=1).x(0).snapshot("b").snapshot("a")
    circuit.h(0)
    z = qt.expval([qt.Z(0), qt.Z(1)], at="a")
    f = pickle.loads(pickle.dumps(qt.QNode(circuit, (z, qt.probs(0, at="b"), qt.probs(0)))))
    close([each.tolist() for each in f()], [[[1.0, 1.0], [-1.0, -1.0]], [[0.0, 1.0]], [0.5, 0.5]])
    assert (repr(z), circuit.instructions[0].word) == ("expval([Z(0), Z(1)], at='a')", "a")
    block = qt.Circuit(1).x(0).snapshot("a").h(0)
    assert qt.QNode(block.inverse(), qt.probs(at="a"))().tolist() == [pytest.approx([0.5, 0.5])]
    assert qt.QNode(block.control([0]), qt.probs(1, at="a"))().tolist() == [pytest.approx([0, 1])]
    noisy = qt.NoiseModel().add("bit_flip", 0.25).apply(block)
    assert qt.QNode(noisy, qt.probs(at="a"))().tolist() == [pytest.approx([0.25, 0.75])]
    assert qt.QNode(block, qt.probs(at="a"))().shape == (1, 2)


@pytest.mark.parametrize("simulator", ["simd", "density", "sparse", "mps"])
def test_layers_export_and_compile(simulator):
    *_, series = by_prefixes(bricks(4, 3), lambda at: every_kind(at)[:3:2])
    layer = qt.QuantumLayer(series.circuit, every_kind("t")[:3:2], "x", simulator=simulator)
    expected = series(x=(x := random(5, 3).detach()))
    batch = {0: torch.export.Dim("batch")}
    close(torch.export.export(layer, (x[:3],), dynamic_shapes=((batch,),)).module()(x), expected)
    close(torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x), expected)
    close(func.vmap(layer)(x), expected)
    assert layer(x[:0])[0].shape == (0, 3, 2)


def test_bad_labels_are_refused():
    circuit = qt.Circuit(1).snapshot("step").measure(0, "m")
    with pytest.raises(ValueError, match=r"probs: .* no snapshot 'stop', only \['step'\]"):
        qt.QNode(circuit, qt.probs(at="stop"))
    for make in (circuit.snapshot, lambda label: qt.purity(at=label)):
        with pytest.raises(TypeError, match="label must be a string; got 3"):
            make(3)
    with circuit.when("m"), pytest.raises(ValueError, match="snapshot: .* cannot be in when"):
        circuit.snapshot("step")


def xxz(n_wires, hop, twist):
    pairs = [(i, i + 1) for i in range(n_wires - 1)]
    hops = sum(qt.X(i) @ qt.X(j) + qt.Y(i) @ qt.Y(j) for i, j in pairs)
    return hop * hops + twist * sum(qt.Z(i) @ qt.Z(j) for i, j in pairs) + 0.5


@pytest.mark.parametrize("simulator", ["simd", "torch", "fermion"])
@pytest.mark.parametrize("is_controlled", [False, True])
def test_a_batch_of_times_shares_its_series(monkeypatch, simulator, is_controlled):
    t, w = qt.Parameter("t"), qt.Parameter("w", 3)
    block = qt.Circuit(5).evolve(xxz(5, w[0], 2 * w[1]), 0.5 * t + 0.1)
    circuit = qt.Circuit(7).x([0, 2, 5]).single_excitation(w[2], 0, 6).snapshot("t")
    circuit.append(block.control() if is_controlled else block).snapshot("t").cp(t, 1, 2)
    f = qt.QNode(circuit, (qt.density_matrix([1, 2]), qt.probs([3], at="t")), simulator)
    leaves = torch.tensor([-0.2, -3.0, 0.4, 5.0], dtype=torch.float64).requires_grad_(), random(3)

    def separately(t, w):
        results = [f.with_options(simulator="density", diff_method="backprop")(t=s, w=w) for s in t]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    if is_controlled:
        reference = f.with_options(simulator="simd")
        expected = derivatives(lambda t, w: reference(t=t, w=w.expand(4, 3)), leaves, 2)
    else:
        expected = derivatives(separately, leaves, 2)
        monkeypatch.setattr(chebyshev.ChebyshevPropagator, "__init__", None)
    close(derivatives(lambda t, w: f(t=t, w=w), leaves, 2), expected, 1e-8)


@pytest.mark.parametrize("twist", [0, 0.7])
def test_a_conserved_count_runs_in_its_sector(twist):
    n, times = 14, torch.linspace(0, 2, 5, dtype=torch.float64)
    circuit = qt.Circuit(n).x(range(0, n, 2)).evolve(xxz(n, 1.0, twist), times)
    f = qt.QNode(circuit, qt.expval(qt.Z(3)))
    assert f.explain().simulator == "fermion"
    bond = twin.word_matrix("XX") + twin.word_matrix("YY") + twist * twin.word_matrix("ZZ")
    eye, kron = scipy.sparse.eye_array, scipy.sparse.kron
    matrix = sum(kron(kron(eye(2**i), bond), eye(2 ** (n - 2 - i))) for i in range(n - 1))
    start = np.eye(1, 2**n, int("10" * (n // 2), 2), complex)[0]
    states = scipy.sparse.linalg.expm_multiply(-1j * matrix.tocsr(), start, 0, 2, 5)
    close(f(), twin.probs(torch.tensor(states), [3]) @ torch.tensor([1.0, -1.0]).double())


def test_slices_in_a_sector_have_the_derivatives_of_the_whole_space():
    w, circuit = qt.Parameter("w", (3, 2)), qt.Circuit(6).x([0, 3, 4])
    for step, width in enumerate((6, 3, 6)):
        circuit.evolve(xxz(width, w[step, 0], w[step, 1]), 0.4).snapshot("t")
    f = qt.QNode(circuit, (qt.expval(qt.Z(1), at="t"), qt.var(xxz(6, 1, 1), at="t"), qt.state()))
    leaves = [random(2, 3, 2)]
    found = [
        derivatives(lambda w, s=s: f.with_options(simulator=s)(w=w), leaves, 2)
        for s in ("fermion", "simd")
    ]
    close(*found, 1e-8)
    broken = qt.Circuit(6).x(0).evolve(xxz(6, 1, 1) + qt.X(2), 1.0)
    with pytest.raises(ValueError, match="evolve .* changes the number of particles"):
        qt.QNode(broken, qt.probs(), "fermion")()


@pytest.mark.parametrize("n_wires", [3, 6])
def test_odd_times_and_coefficients_keep_the_sector(n_wires):
    t, w = qt.Parameter("t"), qt.Parameter("w")
    twists = sum(w * (qt.X(i) @ qt.Y(i + 1) - qt.Y(i) @ qt.X(i + 1)) for i in range(n_wires - 1))
    for hamiltonian, time in [
        (xxz(n_wires, 1, 1), 0.0),
        (twists, 0 * t + 0.3),
        (twists, 3 * t * t),
    ]:
        circuit = qt.Circuit(n_wires).declare(t, w).x(0).evolve(hamiltonian, time)
        close(*[qt.QNode(circuit, qt.probs(), s)(t=0.4, w=0.7) for s in ("fermion", "simd")])


def test_a_repeated_parameter_is_not_mistaken_for_the_time():
    t, times = qt.Parameter("t"), random(3)
    f = qt.QNode(qt.Circuit(5).h(0).evolve(xxz(5, t + t, t), 0.5), qt.density_matrix(0), "simd")
    close(f(t=times), torch.stack([f(t=each) for each in times]))
