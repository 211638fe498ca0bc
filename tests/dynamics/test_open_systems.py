"""prepare_mixed and evolve with jumps, judged by torch.matrix_exp of the Liouvillian."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed_twin import KRAUS, channel, reduce
from open_twin import LOWER, RandomPulse, dense, density, evolved
from torch import func
from twin import close, derivatives, loss, random

import qtorch as qt
from qtorch.devices.lindblad import faber, products


def number(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def chain(n_wires, drive):
    couplings = sum(qt.Z(i) @ qt.Z(i + 1) for i in range(n_wires - 1))
    return couplings + drive * sum(map(qt.X, range(n_wires)))


def pulse(n_wires, n_slices, snapshots=False):
    u, circuit = qt.Parameter("u", n_slices), qt.Circuit(n_wires).h(0)
    for index in range(n_slices):
        circuit.evolve(chain(n_wires, u[index]), 0.2, [(0.1, LOWER, i) for i in range(n_wires)])
        circuit = circuit.snapshot("t") if snapshots else circuit
    return circuit


@given(st.integers(1, 3), st.integers(0, 2**31), st.booleans())
@settings(max_examples=8)
def test_random_pulses_and_their_hessians(n_wires, seed, is_batched):
    case = RandomPulse(n_wires, seed)
    leaves = case.leaves(*[2] * is_batched)
    close(derivatives(case.node(), leaves, 2), derivatives(case.output, leaves, 2), 1e-9)


def test_third_derivatives_float32_and_function_transforms():
    case = RandomPulse(2, 0, 1)
    leaves, f = case.leaves(), case.node()
    close(derivatives(f, leaves, 3), derivatives(case.output, leaves, 3), 1e-9)
    singles = [each.to(torch.complex64 if each.is_complex() else torch.float32) for each in leaves]
    close(f(*singles), case.output(*leaves), 1e-5, check_dtype=False)
    h, times, *others = [each.detach() for each in case.leaves(3)]

    def hessians(f):
        return func.vmap(func.hessian(lambda t: loss(f(h, t, *others))))(times)

    expected = [
        torch.autograd.functional.hessian(lambda t: loss(case.output(h, t, *others)), t)
        for t in times
    ]
    close(hessians(f), torch.stack(expected))


@pytest.mark.parametrize(("rate", "time"), [(0, 1), (0.3, 0), (1e-3, 300), (400, 2), (3, 20)])
def test_zero_long_and_stiff_evolutions(rate, time):
    h, jumps = qt.X(0) @ qt.Y(1) + 0.4 * qt.Z(0), [(LOWER, 0), (np.diag([1, -1]), 1)]
    matrix, start = (
        dense("XY") + 0.4 * dense("ZI"),
        torch.full((4, 4), 0.25, dtype=torch.complex128),
    )

    def actual(rate, time):
        circuit = qt.Circuit(2).h([0, 1]).evolve(h, time, [(rate, *each) for each in jumps])
        return qt.QNode(circuit, qt.density_matrix())()

    def expected(rate, time):
        return evolved(start, matrix, time, [(rate, *each) for each in jumps])

    leaves = number(rate), number(time)
    close(derivatives(actual, leaves, 1), derivatives(expected, leaves, 1), 1e-8)


def test_collective_decay_has_dickes_rate():
    collective = sum(np.kron(np.kron(np.eye(2**i), LOWER), np.eye(2 ** (5 - i))) for i in range(6))
    circuit = qt.Circuit(6).x(range(6)).evolve(qt.Z(0) * 0, 0.3, [(0.5, collective, range(6))])
    close(qt.QNode(circuit, qt.probs())()[-1].item(), math.exp(-6 * 0.5 * 0.3))


@pytest.mark.parametrize("rows", [(), (3,)])
@pytest.mark.parametrize("change", ["threads", "checkpoints", "torch"])
def test_each_way_of_running_the_series(monkeypatch, change, rows):
    f, u = qt.QNode(pulse(6, 5), qt.probs([0, 5])), random(*rows, 5)
    expected = derivatives(lambda u: f(u=u), [u], 1 + (not rows))
    if change == "threads":
        torch.set_num_threads(2)
        monkeypatch.setattr(products, "_WORK_PER_THREAD", 16)
    elif change == "checkpoints":
        monkeypatch.setattr(faber, "KEPT_BYTES", 0)
        monkeypatch.setattr("qtorch.devices.density.lindblad.WORKING_BYTES", {"cpu": 1 << 16})
    else:
        monkeypatch.setattr(
            products.XorProducts, "_run_compiled", products.XorProducts._run_in_torch
        )
    close(derivatives(lambda u: f(u=u), [u], 1 + (not rows)), expected)


def test_six_spins_agree_with_a_closed_evolution_without_decay():
    def f(jumps):
        circuit = qt.Circuit(6).h(0).evolve(chain(6, qt.Parameter("u")) + qt.Y(3), 1.3, jumps)
        return lambda u: qt.QNode(circuit, qt.density_matrix([0, 3, 5]))(u=u)

    close(derivatives(f([(0, LOWER, 2)]), [u := random(2)], 2), derivatives(f([]), [u], 2))


@pytest.mark.parametrize("is_controlled", [False, True])
def test_a_wide_evolution_among_noise_is_a_series(is_controlled):
    t, p = number(0.7), number(0.2)
    block = qt.Circuit(5).evolve(chain(5, 0.6), qt.Parameter("t"))
    circuit = qt.Circuit(5 + is_controlled).h(0).append(block.control() if is_controlled else block)
    f = qt.QNode(
        qt.Circuit(circuit.n_wires).append(circuit).amplitude_damping(p, 2),
        qt.density_matrix(),
        "density",
    )

    def expected(t, p):
        state = qt.QNode(circuit, qt.state())(t=t)
        return channel(torch.outer(state, state.conj()), KRAUS["amplitude_damping"](p), [2])

    close(derivatives(lambda t, _: f(t=t), [t, p], 2), derivatives(expected, [t, p], 2))
    assert (
        f.explain(t=t).bytes < 2 * f.with_options(diff_method="backprop").explain(t=t).bytes + 2**23
    )


def test_ten_spins_under_a_hundred_slices_fit_in_two_gigabytes():
    assert qt.QNode(pulse(10, 100), qt.expval(qt.Z(0))).explain(u=random(100)).bytes < 2**30


def test_jumps_among_gates_conditions_and_light_cones():
    circuit = qt.Circuit(40).h(range(40)).measure(0, "m").x(0)
    with circuit.when("m", 0):
        circuit.evolve(qt.Z(0), 1.0, [(number(0.5), LOWER, 0)])
    for wire in range(1, 40):
        circuit.evolve(0.0 * qt.Z(wire), 1.0, [(0.1 * wire, LOWER, wire)])
    f = qt.QNode(circuit, qt.expval([qt.Z(wire) for wire in range(40)]))
    close(f(), 1 - torch.exp(-0.1 * torch.tensor([5, *range(1, 40)], dtype=torch.float64)))


def test_a_state_is_carried_from_call_to_call():
    x, rho = qt.Parameter("x"), qt.Parameter("rho", (4, 4))
    step = qt.Circuit(3).ry(x, 0).cx(0, 1).crx(0.7, 1, 2).rxx(0.3, 0, 2).reset(0)
    f = qt.QNode(qt.Circuit(3).prepare_mixed(rho, [2, 1]).append(step), qt.density_matrix([2, 1]))

    def carried(xs):
        state = torch.diag(torch.tensor([1.0, 0, 0, 0]))
        for each in xs.unbind(-1):
            state = f(x=each, rho=state)
        return state

    def whole(xs):
        circuit = qt.Circuit(3)
        for each in xs.unbind(-1):
            circuit.append(step, x=each)
        return qt.QNode(circuit, qt.density_matrix([2, 1]))()

    close(derivatives(carried, [xs := random(2, 4)], 2), derivatives(whole, [xs], 2))


def test_mixed_and_pure_preparations_combine():
    factor, amplitudes = random(3, 2, 1, dtype=torch.complex128), random(2)

    def f(factor, amplitudes):
        circuit = qt.Circuit(8).x(7).prepare_mixed(density(factor), 5)
        circuit.prepare(amplitudes, True, 1).prepare_mixed([[0.5, 0.1j], [-0.1j, 0.5]], 0)
        return qt.QNode(circuit, qt.density_matrix([1, 5]))()

    def expected(factor, amplitudes):
        return torch.stack(
            [torch.kron(density(amplitudes[:, None] + 0j), rho) for rho in density(factor)]
        )

    close(derivatives(f, [factor, amplitudes], 2), derivatives(expected, [factor, amplitudes], 2))
    rho = density(random(4, 4, dtype=torch.complex128)).detach().requires_grad_()
    f = qt.QNode(qt.Circuit(7).prepare_mixed(rho, [0, 6]), qt.expval(qt.Z(0) + qt.Z(3) + 2))
    close(torch.autograd.grad(f(), rho)[0], dense("ZI") + 3 * dense("II"))
    close(qt.QNode(f.circuit, qt.density_matrix(6))(), reduce(rho, [1]))


def test_shots_layers_pickles_and_exports():
    matrix = torch.nn.Parameter(torch.tensor(LOWER + 0.2j))
    circuit = qt.Circuit(2).prepare_mixed(torch.eye(2) / 2, 1).rx(qt.Parameter("x"), 0)
    circuit.evolve(chain(2, qt.Parameter("u")), 0.5, [(0.4, matrix, 0), (0.2, LOWER, 1)])
    layer, x = qt.QuantumLayer(circuit, qt.probs(), "x").double(), random(3).detach()
    expected = layer(x)
    assert torch.autograd.grad(expected[0, 0], matrix)[0].any()
    close(pickle.loads(pickle.dumps(layer))(x), expected)
    batch = {0: torch.export.Dim("batch")}
    close(torch.export.export(layer, (x[:2],), dynamic_shapes=((batch,),)).module()(x), expected)
    close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)
    *_, record = circuit.instructions
    assert (record.name, [each.array is matrix for each in record.body]) == (
        "evolve",
        [True, False],
    )
    layer.shots = 10**9
    close(layer(x), expected, 1e-3)
    with pytest.raises(ValueError, match="parameter shift cannot differentiate"):
        layer(x)[0, 0].backward()


@pytest.mark.parametrize(
    ("rho", "cause"),
    [
        ([[0.5, 0.2], [0, 0.5]], "not Hermitian.*0.2"),
        ([[0.5, 0], [0, 0.6]], "trace is 1.1"),
        ([[0.5, 0.7], [0.7, 0.5]], "eigenvalue is negative; got -0.2"),
        ([[math.nan, 0], [0, 1]], "not Hermitian.*nan"),
        ([1, 0], r"shape \(2, 2\).*prepare takes amplitudes"),
    ],
)
def test_a_matrix_that_is_no_density_matrix_is_refused(rho, cause):
    with pytest.raises(ValueError, match=f"prepare_mixed: .*{cause}"):
        qt.QNode(qt.Circuit(1).prepare_mixed(rho), qt.probs())()


@pytest.mark.parametrize(
    ("time", "jumps", "cause"),
    [
        (1.0, [(-0.1, LOWER, 0)], "rate cannot be negative; got -0.1"),
        (-1.0, [(0.1, LOWER, 0)], "time cannot be negative; got -1"),
        (torch.tensor([1, -2.0]), [(0, LOWER, 0)], "time cannot be negative; got -2"),
        (0.0, [(torch.tensor(-3.0), LOWER, 0)], "rate cannot be negative; got -3"),
        (1.0, (0.1, LOWER, 0), "list of triples"),
        (1.0, [(0.1, LOWER, [0, 1])], r"must have shape \(4, 4\)"),
        (1.0, [(0.1, LOWER, 5)], "wire 5"),
        (1.0, [(0.1, LOWER * math.nan, 0)], "NaN"),
        (1.0, [(0.1, torch.zeros(16, 16, requires_grad=True), range(4))], "may have 3 wires"),
        (1.0, [(0.1, np.random.default_rng(0).random((32, 32)), range(5))], "256 Pauli strings"),
        (1.0, [(1e9, LOWER, 0)], r"multiply to 1e\+06"),
    ],
)
def test_bad_jumps_are_refused(time, jumps, cause):
    with pytest.raises((ValueError, TypeError), match=f"evolve: .*{cause}"):
        qt.QNode(qt.Circuit(5).evolve(qt.X(0), time, jumps), qt.probs())()


def test_what_an_open_system_cannot_do():
    circuit = qt.Circuit(1).evolve(qt.X(0), 1.0, [(1, LOWER, 0)])
    for call, cause in [
        (circuit.inverse, "evolve with jumps"),
        (lambda: qt.QNode(circuit, qt.state()), "jumps has no statevector"),
        (lambda: qt.QNode(circuit, qt.probs(), diff_method="backprop"), "evolve with jumps"),
        (lambda: circuit.prepare_mixed([[1, 0], [0, 0]]), "wire 0 is in use"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.gpu
def test_a_gpu_gives_what_the_cpu_gives():
    f, u = qt.QNode(pulse(3, 2, True), qt.probs([0], at="t"), "density"), random(2, 2)
    actual = derivatives(lambda u: f(u=u), [u.detach().cuda().requires_grad_()], 2)
    assert actual[0].is_cuda
    close(actual, derivatives(lambda u: f(u=u), [u], 2), check_device=False)


def test_a_wide_thermal_state_decays_in_its_light_cones():
    x, n = qt.Parameter("x"), 30
    circuit, excited = qt.Circuit(n), torch.linspace(0.1, 0.9, n, dtype=torch.float64)
    for wire, p in enumerate(excited.tolist()):
        circuit.prepare_mixed([[1 - p, 0], [0, p]], wire)
    hamiltonian = sum(map(qt.Z, range(n))) + qt.X(n - 2) @ qt.Z(n - 1) + 1
    circuit.evolve(hamiltonian, 2.0, [(0.1, LOWER, wire) for wire in range(n - 2)]).ry(x, range(n))
    f, angle = qt.QNode(circuit, qt.expval([qt.Z(wire) for wire in range(n - 2)])), random(3)

    def expected(angle):
        return angle.cos()[:, None] * (1 - 2 * math.exp(-0.2) * excited[:-2])

    close(derivatives(lambda x: f(x=x), [angle], 2), derivatives(expected, [angle], 2))


def test_substituted_values_are_checked_too():
    block = qt.Circuit(1).evolve(qt.X(0), qt.Parameter("t"), [(qt.Parameter("g"), LOWER, 0)])
    for name, cause in (("t", "time"), ("g", "rate")):
        with pytest.raises(ValueError, match=f"{cause} cannot be negative"):
            qt.Circuit(1).append(block, **{name: -1.0})
