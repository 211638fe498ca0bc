"""qt.Trajectories, judged by density matrices. With fixed seeds, an estimate must lie within five
standard errors, which come from 16 repeats: by Student's t, a right one does so 99.98% of the time.
"""

import math
import pickle

import numpy as np
import pytest
import torch
from mixed_twin import RandomProcess, call, leaves, random_kraus
from open_twin import density
from torch import func
from torch.utils.checkpoint import checkpoint
from twin import close, random

import qtorch as qt
from qtorch.devices import kernels
from qtorch.devices.trajectories import plan, sampling, simulator

P, T, Z0 = qt.Parameter("p"), qt.Parameter("t"), qt.expval(qt.Z(0))
REPEATS = 16


def number(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def results(function, given):
    """Return the outputs and the gradient of a fixed mixture of them, as one vector."""
    outputs = function(*given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    parts = [torch.stack([o.real, o.imag]) if o.is_complex() else o for o in outputs]
    flat = torch.cat([part.flatten() for part in parts])
    mixed = flat @ torch.arange(1, len(flat) + 1).to(flat).sin()
    slopes = torch.autograd.grad(mixed, given, materialize_grads=True)
    slopes = [torch.stack([s.real, s.imag]) if s.is_complex() else s for s in slopes]
    return torch.cat([flat.detach(), *[slope.flatten() for slope in slopes]])


def assert_unbiased(make, given, count, largest=0.1, unseen=1e-9):
    """`make` gives the function for a simulator. `unseen` allows for events too rare to occur."""
    exact, sampled = results(make("density"), given), make(qt.Trajectories(count))
    repeats = torch.stack([results(sampled, given) for _ in range(REPEATS)])
    errors = repeats.std(0) / math.sqrt(REPEATS)
    assert errors.max() < largest
    assert ((repeats.mean(0) - exact).abs() <= 5 * errors + unseen).all()
    return exact, errors


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_gpu_runs_the_trajectories_that_the_cpu_runs(few_tiles, dynamic):
    case, given = RandomProcess(3, 6, 1, dynamic=dynamic), leaves(2)
    f = call(qt.QNode(case.circuit(), case.measurements(False), qt.Trajectories(20)))

    def on(device):
        torch.manual_seed(0)
        return results(
            lambda *given: tuple(r.cpu() for r in f(*[t.to(device) for t in given])), given
        )

    close(on("cuda"), on("cpu"))


def of_t_and_p(circuit, measurements, **options):
    def make(name):
        f = qt.QNode(circuit, measurements, name, **options)
        return lambda t, p: f(t=t, p=p)

    return make


@pytest.mark.parametrize("seed", range(4))
def test_random_processes(seed):
    case = RandomProcess(2 + seed % 2, 6, seed, dynamic=seed > 1)
    circuit, p = case.circuit(), qt.Parameter("p", 2)
    circuit.depolarizing(p[1], range(case.n_wires)).thermal_relaxation(1.0, 0.7, p[0], 1)
    if seed % 2:
        circuit.readout_error(p[0], 0.2).readout_error(0.05, p[1], wires=0)

    def make(name):
        return call(qt.QNode(circuit, case.measurements(), name))

    assert_unbiased(make, leaves(*[2] * (seed == 0)), 300, largest=0.2, unseen=1e-3)


def test_damping_where_fixed_normalised_jumps_are_wrong():
    """<Z> is 1 after a jump, and (c - s) / (c + s) without one.

    Here c = cos(t / 2)**2 and s = (1 - p) sin(t / 2)**2. Differentiating those normalised values
    with the jumps' probabilities held fixed gives the biased gradient of `naive`.
    """
    circuit, t, p = qt.Circuit(1).ry(T, 0).amplitude_damping(P, 0), number(2.2), number(0.6)
    exact, errors = assert_unbiased(of_t_and_p(circuit, Z0), (t, p), 2000, 0.01)
    zero, one = (t / 2).cos() ** 2, (1 - p) * (t / 2).sin() ** 2
    naive = (zero + one).detach() * (zero - one) / (zero + one) * math.sin(1)
    assert (
        (torch.stack(torch.autograd.grad(naive, (t, p))) - exact[1:]).abs() > 20 * errors[1:]
    ).all()


@pytest.mark.parametrize("name", ["depolarizing", "amplitude_damping", "phase_damping", "misread"])
def test_a_strength_of_zero_has_its_derivative(name):
    circuit = qt.Circuit(2).ry(T, 0).cx(0, 1).rx(0.3, 0)
    if name == "misread":
        with circuit.readout_error(P, wires=1).measure(1, "m").when("m"):
            circuit.x(0)
    else:
        getattr(circuit, name)(P, 0)
    make = of_t_and_p(circuit.rx(1.1, 0), Z0)
    exact, errors = assert_unbiased(make, (number(2.2), number(0.0)), 4000)
    assert exact[-1].abs() > 10 * errors[-1]


def test_trainable_operators_matrices_start_states_and_evolution():
    kraus = torch.tensor(random_kraus(2, np.random.default_rng(0)), requires_grad=True)
    wide = sum(qt.X(i) @ qt.X(i + 1) + qt.Z(i) for i in range(4))

    def make(name):
        def run(kraus, a, theta, hermitian):
            circuit = (
                qt.Circuit(5).prepare(a, True, [1, 3]).kraus(kraus, [3, 0]).evolve(wide, theta[0])
            )
            circuit.special_unitary(theta, 1).amplitude_damping(0.3, 1).kraus(kraus, [1, 2])
            observable = qt.Hermitian(hermitian + hermitian.mH, 2) + qt.Y(1)
            return qt.QNode(circuit, (qt.expval(observable), qt.var(observable)), name)()

        return run

    given = kraus, random(2, 4), random(3), random(2, 2, dtype=torch.complex128)
    assert_unbiased(make, given, 100, largest=1)


def test_squares_are_unbiased_on_one_trajectory():
    circuit = qt.Circuit(1).ry(T, 0).bit_flip(0.3, 0)
    f = qt.QNode(circuit, (qt.var(qt.Z(0)), qt.purity()), qt.Trajectories(1))
    for values, expected in zip(f(t=torch.zeros(20_000)), (1 - 0.4**2, 0.58), strict=True):
        assert abs(values.mean() - expected) < 5 * values.std() / math.sqrt(len(values)) < 0.04


def test_light_cones_long_pauli_strings_and_final_measurements(always_cut):
    circuit = qt.Circuit(10).register("c", 2).readout_error(P, 0.05)
    for wire in range(0, 10, 2):
        circuit.ry(T, wire).cx(wire, wire + 1).amplitude_damping(0.1, wire)
    circuit.measure(9, "c", 0).measure(8, "c", 1)
    words = qt.pauli_sum([(1.0, "XX" + "Z" * 7, range(9)), (0.5, "ZZ", [0, 2])])
    make = of_t_and_p(circuit, (qt.expval(words), qt.probs(register="c")))
    assert_unbiased(make, (number(0.9), number(0.02)), 100)


def test_results_do_not_depend_on_how_the_work_is_cut(monkeypatch):
    case, given = RandomProcess(3, 8, seed=3, dynamic=True), leaves(3)

    def run():
        torch.manual_seed(1)
        f = call(qt.QNode(case.circuit(), case.measurements(False)[::2], qt.Trajectories(12)))
        return results(lambda x, w: f(x, w, given[2].detach()), given[:2])

    expected = run()
    monkeypatch.setattr(sampling, "NUMBERS_AT_ONCE", 1000)
    monkeypatch.setattr(plan, "SEGMENT_RATE", 2)
    monkeypatch.setattr(simulator, "KEPT_BYTES", 0)
    monkeypatch.setitem(simulator.WORKING_BYTES, "cpu", 20_000)
    close(run(), expected)
    monkeypatch.setattr(kernels, "SIMD", kernels.GENERAL)
    close(run(), expected)


NOISY = qt.Circuit(2).ry(T, 0).depolarizing(0.2, 0).cx(0, 1).amplitude_damping(0.3, 1).rx(T, 1)


def test_seeds_generators_and_transforms(tmp_path):
    generator, t = torch.Generator(), random(3)
    f = qt.QNode(NOISY, qt.probs(), qt.Trajectories(20))
    layer = qt.QuantumLayer(NOISY, qt.probs(), "t", simulator=qt.Trajectories(20))
    exported = torch.export.export(layer, (t.detach(),)).module()  # before anything is cached

    def seeded(function):
        torch.manual_seed(5)
        return function(t)

    def plain(t):
        return f(t=t)

    close(f.with_options(generator=generator.manual_seed(5))(t=t), seeded(plain))
    assert not torch.equal(f(t=t), f(t=t))
    jacobian = seeded(lambda t: torch.autograd.functional.jacobian(plain, t))
    close(seeded(func.jacrev(plain)), jacobian)
    close(seeded(lambda t: f.jacobian("t", t=t)), jacobian.sum(-1))
    close(seeded(func.vmap(plain, randomness="different")), seeded(plain))
    compiled = torch.compile(plain, backend="aot_eager", fullgraph=True)
    for other in (compiled, lambda t: checkpoint(plain, t, use_reentrant=False)):
        close(torch.autograd.grad(seeded(other)[:, 1].sum(), t)[0], jacobian[:, 1].sum(0))
    close(seeded(lambda t: pickle.loads(pickle.dumps(f))(t=t)), seeded(plain))
    close(seeded(exported), seeded(plain))
    assert f(t=torch.zeros(0)).shape == (0, 4) and f(t=t.float()).dtype == torch.float32


def test_parameter_shift_gives_the_second_order():
    f = qt.QNode(NOISY, qt.expval(qt.Z(1)), qt.Trajectories(200), "parameter-shift")
    values = f.hessian("t", t=torch.full((100,), 0.7, dtype=torch.float64))
    exact = f.with_options(simulator="density").hessian("t", t=0.7)
    assert abs(values.mean() - exact) < 5 * values.std() / 10 < 0.05


@pytest.mark.parametrize("count", [50, 5000])
def test_shots(count):
    circuit = qt.Circuit(3).append(NOISY).readout_error(0.1, 0.2).measure(0, "a")
    with circuit.when("a"):
        circuit.h(2)
    circuit.measure(2, "b")
    measurements = qt.probs(register=["b", "a"]), qt.expval([qt.X(1), qt.Z(1)])
    f = qt.QNode(circuit, (*measurements, qt.counts([1])), qt.Trajectories(count), shots=333)
    *estimates, counts = f(t=torch.full((100,), 0.9))
    assert {sum(each.values()) for each in counts} == {333}
    for values, exact in zip(estimates, qt.QNode(circuit, measurements)(t=0.9), strict=True):
        assert ((values.mean(0) - exact).abs() <= 5 * values.std(0) / 10).all()


def test_the_standard_error():
    layer = qt.QuantumLayer(qt.Circuit(1).bit_flip(P, 0), Z0, "p", simulator=qt.Trajectories(640))
    p = torch.full((50,), 0.2)
    assert layer.standard_error(p).mean() == pytest.approx(0.8 / math.sqrt(640), rel=0.1)
    layer.simulator = "auto"
    assert not layer.standard_error(p).any()
    layer.shots = 100
    assert layer.standard_error(p).mean() == pytest.approx(0.08, rel=0.1)


def test_without_noise_it_is_exact_and_nan_stays_in_its_row():
    f = qt.QNode(qt.Circuit(1).ry(T, 0), Z0, qt.Trajectories(3))
    assert f.hessian("t", t=0.3).item() == pytest.approx(-math.cos(0.3))
    f = qt.QNode(qt.Circuit(1).ry(T, 0).amplitude_damping(P, 0), Z0, qt.Trajectories(9))
    values = f(t=[0.1, math.nan, math.pi], p=[math.nan, 0.5, 1])
    assert values.tolist() == pytest.approx([math.nan, math.nan, 1], nan_ok=True)


def sampled(circuit, measurement=Z0, **options):
    return qt.QNode(circuit, measurement, qt.Trajectories(5), **options)


BAD = {
    "count must be at least 1; got 0": lambda: qt.Trajectories(0),
    "entropy: qt.Trajectories has no unbiased": lambda: sampled(NOISY, qt.entropy(0)),
    "only first derivatives": lambda: sampled(NOISY, qt.expval(qt.Z(1))).hessian("t", t=0.1),
    "cannot run postselect": lambda: sampled(qt.Circuit(1).bit_flip(0.1, 0).postselect(0, 0)),
    'no diff_method="backprop"': lambda: sampled(NOISY, diff_method="backprop"),
    "damping only below 1": lambda: sampled(qt.Circuit(1).thermal_relaxation(1, 1, P, 0))(
        p=number(50.0)
    ),
    r"counts\(\) is no mean": lambda: sampled(NOISY, qt.counts(), shots=3).standard_error(t=0.1),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


def test_a_constant_term_adds_no_noise_to_a_gradient():
    circuit = qt.Circuit(1).ry(qt.Parameter("t"), 0).amplitude_damping(0.3, 0)
    results = []
    for offset in (0, 100):
        f, t = qt.QNode(circuit, qt.expval(qt.Z(0) + offset), qt.Trajectories(9)), torch.ones(4)
        torch.manual_seed(0)
        value = f(t=t.requires_grad_())
        results.append((value - offset, *torch.autograd.grad(value.sum(), t)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_a_time_series_has_unbiased_gradients_by_later_and_earlier_noise():
    t, p, circuit = qt.Parameter("t"), qt.Parameter("p"), qt.Circuit(2).register("m")
    for _ in range(2):
        circuit.ry(t, 0).cx(0, 1).amplitude_damping(p, 0).bit_flip(p, 1).snapshot("t")
        circuit.measure(1, "m")
    series = (
        qt.expval(qt.Z(0), at="t"),
        qt.probs(register="m", at="t"),
        qt.density_matrix(0, at="t"),
    )
    make = of_t_and_p(circuit, (*series, qt.probs(register="m")))
    assert_unbiased(make, (number(1.9), number(0.4)), 300)


@pytest.mark.parametrize("n_wires", [1, 4])
def test_lindblad_evolutions_are_unravelled_without_bias(n_wires):
    t, p, last = qt.Parameter("t"), qt.Parameter("p"), n_wires - 1
    matrix = torch.tensor([[0.2j, 1], [0.1, 0]], dtype=torch.complex128, requires_grad=True)
    jumps = [(p, matrix, 0), (0.5, [[0, 1], [0, 0]], last)]
    hamiltonian = t * qt.X(0) + qt.Y(last) + qt.Z(0) @ qt.Z(last)
    circuit = qt.Circuit(n_wires).ry(t, last).evolve(hamiltonian, 0.8, jumps).snapshot("t")
    circuit.measure(0, "m")
    with circuit.when("m"):
        circuit.evolve(hamiltonian, p, jumps)
    measurements = qt.expval(qt.X(last), at="t"), qt.probs([0])

    def make(name):
        f = qt.QNode(circuit, measurements, name)
        return lambda t, p, _: f(t=t, p=p)

    assert_unbiased(make, (number(1.1), number(0.7), matrix), 300)
    with pytest.raises(ValueError, match="rate times its time only above 0"):
        make(qt.Trajectories(5))(number(1.1), number(0.0), matrix)
    sampled = qt.QNode(circuit, qt.probs([0]), qt.Trajectories(4000), shots=4000)(t=1.1, p=0.7)
    close(sampled, make("density")(1.1, 0.7, matrix)[1], 0.04)


def test_a_mixed_start_is_sampled_without_bias():
    circuit = qt.Circuit(3).prepare_mixed(qt.Parameter("rho", (4, 4)), [2, 0])
    circuit.crx(qt.Parameter("t"), 0, 1).h(2)

    def make(name):
        f = qt.QNode(circuit, qt.density_matrix([1, 2]), name)
        return lambda a, t: f(rho=density(a), t=t)

    factors = torch.eye(4) + 0.3 * torch.randn(2, 4, 4, dtype=torch.complex128)
    assert_unbiased(make, (factors.requires_grad_(), number(0.8)), 300)
    pure = torch.ones(4, 1, dtype=torch.complex128)
    close(make(qt.Trajectories(3))(pure, number(0.8)), make("density")(pure, 0.8), 1e-7)
    with pytest.raises(ValueError, match="only at full rank"):
        make(qt.Trajectories(3))(pure.requires_grad_(), 0.8)
    sampled = qt.QNode(circuit, qt.probs([0]), qt.Trajectories(2000), shots=2000)
    close(
        sampled(rho=torch.diag(torch.tensor([0.8, 0.2, 0, 0])), t=0), torch.tensor([0.8, 0.2]), 0.04
    )
