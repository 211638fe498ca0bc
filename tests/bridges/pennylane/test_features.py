"""The PennyLane device under JAX, with mid-circuit measurements, and on other simulators."""

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
import pytest
import torch
from twin import close, derivatives, random

import qtorch as qt

agree = np.testing.assert_allclose


def node(function, name="qtorch.qubit", shots=None, device=None, **options):
    return qml.QNode(function, qml.device(name, **(device or {})), shots=shots, **options)


def _angles(x, w):
    qml.AngleEmbedding(x, range(2), "Y"), qml.CRX(w[0], [0, 1]), qml.IsingXY(w[1] ** 2, [1, 0])
    return qml.expval(qml.Z(0) @ qml.X(1)), qml.probs([1])


def _arrays(x, w):
    qml.AmplitudeEmbedding(x, 0, normalize=True), qml.RY(w[0], 1)
    qml.ControlledQubitUnitary(qml.RX.compute_matrix(w[1]), [0, 1], control_values=[0])
    return qml.expval(qml.Hamiltonian(w, [qml.Z(1), qml.X(0) @ qml.Y(1)])), qml.probs([1])


@pytest.mark.parametrize("function", [_angles, _arrays])
def test_jaxs_transforms_compose(function):
    def transformed(f):
        def one(x, w):
            mean, probabilities = f(x, w)
            return mean**2 + probabilities[0]

        def loss(w, xs):
            return jnp.sin(jax.vmap(one, (1, None))(xs, w)).sum()

        def results(w, xs):
            per_sample = jax.vmap(jax.grad(one, (0, 1)), (1, None))(xs, w)
            _, linear = jax.linearize(lambda w: one(xs[:, 0], w), w)
            transposed = jax.linear_transpose(jax.vmap(linear), xs.T)(xs[0])
            return jax.value_and_grad(loss)(w, xs), jax.hessian(loss)(w, xs), per_sample, transposed

        return jax.jit(results)(jnp.array([0.4, -0.9]), jnp.arange(1.0, 7).reshape(2, 3) / 5)

    with jax.enable_x64():
        results = [transformed(node(function, name)) for name in ("qtorch.qubit", "default.qubit")]
    jax.tree.map(lambda a, b: agree(a, b, atol=1e-10), *results)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_batch_under_jax_is_one_call_each_way(is_mapped, mocker):
    f = node(lambda x, w: (qml.RX(x, 0), qml.RX(w, 0), qml.expval(qml.Z(0)))[-1])
    f, x = jax.vmap(f, (0, None)) if is_mapped else f, jnp.linspace(0, 1, 2048)
    calls = mocker.spy(qt.QNode, "__call__")
    value, gradient = jax.jit(jax.value_and_grad(lambda w: f(x, w).mean()))(0.3)
    agree([value, gradient], [jnp.cos(x + 0.3).mean(), -jnp.sin(x + 0.3).mean()], 1e-5)
    assert calls.call_count == 2


def test_a_jacobian_under_autograd_simulates_forwards_once(mocker):
    x, w = np.array([0.3, 0.5]), qml.numpy.array([0.4, -0.9])
    calls = mocker.spy(qt.QNode, "__call__")
    nodes = [node(_angles, name) for name in ("qtorch.qubit", "default.qubit")]
    agree(*[qml.jacobian(lambda w, f=f: qml.math.hstack(f(x, w)))(w) for f in nodes], atol=1e-12)
    assert calls.call_count == 1


def _dynamic(t, postselect=None):
    qml.RY(t[..., 0], "a"), qml.CRX(t[..., 1], ["a", 1]), qml.H(2)
    first = qml.measure("a", reset=True)
    qml.cond(first, qml.SingleExcitationPlus, qml.CRY)(t[..., 2], [2, 1])
    second = qml.measure(1, postselect=postselect)
    qml.cond(first + second == 1, qml.RX)(t[..., 0], "a"), qml.CRY(1.0, [2, 1])
    finals = qml.expval(qml.Z("a") @ qml.X(2) + qml.Y(2) + 0.5), qml.probs([1, "a"])
    return *finals, qml.expval(first - 2 * second), qml.var(first), qml.probs(op=[second, first])


@pytest.mark.parametrize("postselect", [None, 1])
def test_mid_circuit_measurements(postselect):
    t = torch.tensor([[1.9, 2.2, 0.7], [1.2, 1.5, -2.0]], dtype=torch.float64, requires_grad=True)
    ours, theirs = node(_dynamic, mcm_method="tree-traversal"), node(_dynamic, "default.qubit")
    close(*[derivatives(lambda t, f=f: f(t, postselect), [t], 2) for f in (ours, theirs)])
    for mode in ("hw-like", "fill-shots"):
        options = {"mcm_method": "one-shot"} if mode == "hw-like" else {}
        f = node(_dynamic, shots=[40_000] * 2, device={"seed": 0}, postselect_mode=mode, **options)
        for drawn in f(t.detach().numpy(), postselect):
            for actual, expected in zip(drawn, ours(t.detach(), postselect), strict=True):
                agree(actual, expected, atol=0.06)  # four standard errors


def test_a_measurement_collapses_its_wire_and_can_condition_noise():
    def function():
        qml.H(0), qml.cond(qml.measure(0), qml.BitFlip)(0.2, 1)
        return qml.expval(qml.X(0)), qml.expval(qml.Z(1))

    agree(node(function)(), [0, 0.8], atol=1e-12)
    circuit = qt.from_pennylane(function)
    agree(qt.QNode(circuit, qt.expval([qt.X(0), qt.Z(1)]))(), [0, 0.8], atol=1e-12)


def test_forty_measurements_need_no_further_wires():
    def function():
        for _ in range(40):
            qml.CNOT([0, 1]), qml.measure(1, reset=True)
        return qml.counts(wires=0)

    assert node(function, shots=10)() == {"0": 10}


def test_postselection_drops_shots_unless_they_are_to_be_filled():
    def function():
        qml.H(0), qml.CNOT([0, 1])
        outcome = qml.measure(0, postselect=1)
        return qml.sample(qml.Z(1)), qml.sample(outcome)

    values, outcomes = node(function, shots=1000, device={"seed": 0})()
    assert 430 < len(values) == len(outcomes) < 570 and {*values, *outcomes} == {-1, 1}
    assert node(function, shots=1000, postselect_mode="fill-shots")()[0].tolist() == [-1] * 1000


@pytest.mark.parametrize("shots", [10, [10, 10]])
@pytest.mark.parametrize("measure", [qml.expval, qml.var, qml.sample, qml.counts, qml.probs])
def test_no_shot_survives_postselection(measure, shots):
    def function():
        qml.RX(1e-5, 0), qml.measure(0, postselect=1)
        return measure(op=qml.Z(0))

    with pytest.raises(ValueError, match="none of the 10 shots survived postselection"):
        node(function, shots=shots)()


@pytest.mark.parametrize("embed", [qml.BasisEmbedding, qml.BasisState])
def test_bits_that_are_a_parameter_convert(embed):
    def function(x):
        qml.H(2), embed(x[:2], [1, 0]), qml.ctrl(embed([x[2], 1], [0, 1]), 2)
        return qml.state()

    f = qt.QNode(qt.from_pennylane(function, qt.Parameter("x", 3)), qt.state())
    rows = np.array([[1, 0, 1], [0, 1, 0], [1, 1, 1]])
    judge = node(function, "default.qubit", device={"wires": 3})
    agree(f(x=rows.astype(float)), [judge(row) for row in rows], atol=1e-12)
    with pytest.raises(ValueError, match="one entry for each wire"):
        qt.from_pennylane(embed, qt.Parameter("x"), range(3))
    with pytest.raises(ValueError, match="only consist of 0s and 1s"):
        qt.from_pennylane(embed, [2], [0])


def test_shots_on_a_hundred_wires_keep_their_correlations():
    def function():
        qml.H(0), [qml.CNOT([wire, wire + 1]) for wire in range(99)]
        return qml.sample(), qml.sample(qml.Z(99)), qml.expval(qml.Z(3) @ qml.Z(70) + 2)

    bits, values, mean = node(function, shots=50, device={"seed": 1})()
    assert set(bits.sum(-1)) == {0, 100} and mean == 3
    agree(values, 1 - 2 * bits[:, 0])


def test_the_other_simulators():
    def function(t, noise):
        qml.StatePrep(np.array([0.6, 0.8]), 30)
        for wire in range(59):
            qml.RY(t, wire), qml.CZ([wire, wire + 1])
        if noise:
            qml.BitFlip(noise, 7)
        return qml.expval(qml.Z(7))

    t = qml.numpy.array(0.3)
    for simulator in ("auto", "mps", qt.MPS(4), "pauli", qt.PauliPropagation(3, 1e-6)):
        agree(qml.grad(node(function, device={"simulator": simulator}))(t, 0), -np.sin(t))
    options = {"simulator": qt.Trajectories(10_000), "seed": 3}
    first, second = (node(function, device=options)(t, 0.1) for _ in range(2))
    assert first == second == pytest.approx(0.8 * np.cos(t), abs=0.024)  # four standard errors


def test_probabilities_in_another_basis_need_only_their_own_wires():
    def function(t):
        qml.RX(t, 59), qml.Hadamard(7)
        for wire in range(60):
            qml.T(wire), qml.adjoint(qml.T(wire))
        return qml.probs(op=qml.Y(59) @ qml.X(7))

    expected = [(1 - np.sin(0.3)) / 2, 0, (1 + np.sin(0.3)) / 2, 0]
    agree(node(function, device={"simulator": "pauli"})(qml.numpy.array(0.3)), np.array(expected))


def test_a_density_matrix_replaces_its_wires_state():
    def function(t):
        root = torch.complex(t[0], t[1])
        qml.H(0), qml.CNOT([0, 1]), qml.RY(1.0, 0)
        qml.QubitDensityMatrix(root @ root.mH / root.abs().square().sum(), [2, 1])
        qml.CRX(t[0, 0, 0], [1, 0])
        return qml.density_matrix([0, 1, 2])

    def constant(rho):
        qml.H(0), qml.QubitDensityMatrix(rho, 0)
        return qml.expval(qml.Z(0))

    t = random(2, 4, 4)
    close(*[derivatives(node(function, n), [t], 2) for n in ("qtorch.qubit", "default.mixed")])
    f = node(constant)
    agree([f(np.diag([0.8, 0.2])), f(np.diag([0, 1]))], [0.6, -1])
    with pytest.raises(ValueError, match="no derivative by a matrix with an eigenvalue of 0"):
        qml.grad(f)(qml.numpy.array([[1.0, 0], [0, 0]]))
    with pytest.raises(ValueError, match="must be positive"):
        f(np.diag([1.5, -0.5]))


def test_a_key_of_jaxs_is_a_seed():
    def draw(key, shots=40):
        return node(lambda: (qml.H(0), qml.probs(0))[1], shots=shots, device={"seed": key})()

    assert len({tuple(draw(jax.random.PRNGKey(0))) for _ in range(3)}) == 1
    assert len({tuple(draw(jax.random.key(seed))) for seed in range(5)}) > 1
    agree(jax.jit(lambda key: draw(key, None))(jax.random.key(0)), 0.5)


def test_a_pulse():
    def function(c):
        qml.evolve(qml.pulse.constant * qml.X(0) + qml.Z(0))([c], 1.0)
        return qml.expval(qml.Z(0))

    def closed_form(c):
        return 1 - 2 * c**2 * jnp.sin(jnp.sqrt(1 + c**2)) ** 2 / (1 + c**2)

    assert node(function)(0.4) == pytest.approx(0.7861, abs=1e-4)
    agree(jax.grad(node(function))(0.4), jax.grad(closed_form)(0.4), 1e-4)


def test_a_long_pulse_in_float32():
    def function(c, **options):
        qml.evolve(qml.pulse.constant * qml.X(0) + qml.Z(0), **options)([c], 300.0)
        return qml.expval(qml.Z(0))

    expected = 1 - np.sin(300 * 2**0.5) ** 2
    assert node(function)(1.0) == pytest.approx(expected, abs=1e-4)
    value, slope = jax.jit(jax.value_and_grad(node(function)))(1.0)
    assert value == pytest.approx(expected, abs=1e-4)
    angle = 300 * 2**0.5
    assert slope == pytest.approx(-(np.sin(angle) ** 2) - np.sin(2 * angle) * angle / 2, rel=1e-3)
    with pytest.raises(ValueError, match="smaller atol and rtol"):
        node(function)(1.0, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("trainable", [[1], [0, 2]])
@pytest.mark.parametrize("count", [1, 2])
def test_the_devices_own_jacobians(trainable, count):
    gates = [qml.RX(0.3, 0), qml.IsingXY(0.5, [0, 1]), qml.RY(0.7, 1)]
    means = [qml.expval(qml.Z(1)), qml.expval(qml.Y(0))][:count]
    tape = qml.tape.QuantumScript(gates, means, trainable_params=trainable)
    devices, cotangents = map(qml.device, ("qtorch.qubit", "default.qubit")), (0.5, -2.0)[:count]
    results = [
        (each.execute_and_compute_derivatives(tape), each.compute_vjp(tape, cotangents))
        for each in devices
    ]
    jax.tree.map(lambda a, b: agree(a, b, atol=1e-12), *results)
