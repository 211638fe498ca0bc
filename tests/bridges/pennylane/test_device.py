"""The PennyLane device, against `default.qubit`, and under PennyLane's own suite."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.autograd import functional
from twin import RandomCircuit, close, derivatives, random

from qtorch.bridges.pennylane.conserving import CONSERVING_RULES
from qtorch.devices.ir.gates import GATES

METHODS = [
    {},
    {"diff_method": "backprop"},
    {"diff_method": "adjoint"},
    {"diff_method": "adjoint", "device_vjp": True, "grad_on_execution": False},
    {"diff_method": "device", "interface": "torch", "max_diff": 2},
]
LABELS = ["a", 7, ("b", 1), -2]


def both(function, wires=None, judge="default.qubit"):
    return [qml.QNode(function, qml.device(name, wires)) for name in ("qtorch.qubit", judge)]


def rx(x):
    qml.RX(qml.math.tanh(x), 0)
    return qml.expval(qml.Z(0))


@pytest.mark.parametrize("gate", [g for g in CONSERVING_RULES if g.ndim_params == (0,)])
@pytest.mark.parametrize("simulator", ["auto", "fermion"])
def test_conserving_gates_are_broadcast(gate, simulator):
    def function(t):
        qml.BasisState(np.array([1, 1, 0, 0, 0]), range(5))
        for k in range(8):
            qml.SingleExcitation(1 + k, [k % 5, (k + 2) % 5])
        gate(t, wires := [3, 0, 2, 1][: gate.num_wires])
        qml.ctrl(qml.adjoint(gate(2 * t, wires)), 4)
        return qml.state()

    ours = qml.QNode(function, qml.device("qtorch.qubit", 5, simulator=simulator))
    theirs, leaves = qml.QNode(function, qml.device("default.qubit", 5)), [random(3)]
    for angles in (np.array([0.1, 0.2, 0.3]), np.array([0.4])):
        close(ours(angles), np.stack([*map(theirs, angles)]))
    close(
        derivatives(ours, leaves, 1),
        derivatives(lambda t: torch.stack([*map(theirs, t)]), leaves, 1),
    )


@pytest.mark.parametrize("options", METHODS, ids=str)
def test_the_second_derivative_that_adjoint_methods_get_wrong(options):
    f, x = qml.QNode(rx, qml.device("qtorch.qubit"), **options), torch.tensor(0.3).double()
    assert functional.hessian(f, x).item() == pytest.approx(-0.6491, abs=1e-4)
    assert func.hessian(f)(x).item() == pytest.approx(-0.6491, abs=1e-4)
    leaves = [random(3)]
    close(derivatives(f, leaves, 3), derivatives(lambda x: x.tanh().cos(), leaves, 3))
    if "interface" not in options:
        assert qml.grad(qml.grad(f))(qml.numpy.array(0.3)) == pytest.approx(-0.6491, abs=1e-4)


@given(batch=st.sampled_from([(), (1,), (3,)]), has_wires=st.booleans(), seed=st.integers(0, 2**31))
@settings(max_examples=10)
def test_random_circuits_on_any_labels(batch, has_wires, seed):
    torch.manual_seed(seed)
    case = RandomCircuit(4, 10, seed, tuple(GATES))

    def function(x, w):
        for name, angles, wires, _ in case.bound(x, w):
            theirs, labels = GATES[name].pennylane, [LABELS[wire] for wire in wires]
            gate = getattr(qml, theirs.removeprefix("Adjoint(").rstrip(")"))
            (qml.adjoint(gate) if "(" in theirs else gate)(*angles, wires=labels)
        word = qml.X("a") @ qml.Y(-2)
        return qml.expval(word), qml.probs([7, "a"]), qml.var(word + qml.Z(7)), qml.state()

    leaves = random(*batch, 2), random(3)
    close(*[derivatives(f, leaves, 2) for f in both(function, LABELS[::-1] if has_wires else None)])


def _hermitian(t):
    return torch.outer(t[:2], t[:2]) + torch.tensor([[0, 1j], [-1j, 1]])


OPERATIONS = {
    "template": lambda t: qml.StronglyEntanglingLayers(t.repeat(3).reshape(1, 3, 3), range(3)),
    "controlled template": lambda t: qml.ctrl(qml.AngleEmbedding(t[:2], [2, 0]), 1, [0]),
    "controlled phase": lambda t: qml.ctrl(qml.GlobalPhase(t[0]), [0, 2], [1, 0]),
    "decomposed": lambda t: (qml.IsingXY(t[0], [0, 1]), qml.PSWAP(t[1], [2, 1]), qml.U1(t[2], 0)),
    "words": lambda t: (qml.PauliRot(t[0], "XIY", range(3)), qml.MultiRZ(t[1], [2, 0])),
    "wide not": lambda t: qml.MultiControlledX([2, 0, 1], [0, 1]),
    "special unitary": lambda t: qml.SpecialUnitary(t, 1),
    "captured unitary": lambda t: qml.adjoint(
        qml.ControlledQubitUnitary((1j * _hermitian(t)).matrix_exp(), [2, 0])
    ),
    "batched unitary": lambda t: qml.QubitUnitary(qml.RX.compute_matrix(t), 1),
    "diagonal": lambda t: qml.DiagonalQubitUnitary((1j * t[:2]).exp(), 2),
    "exponential": lambda t: qml.evolve(qml.X(0) @ qml.Y(1) + qml.Z(0), t[0]),
    "one word": lambda t: qml.ctrl(qml.adjoint(qml.evolve(t[1] * qml.X(0) @ qml.Y(1), t[0])), 2),
    "power": lambda t: (qml.pow(qml.RX(t[0], 0), 3), qml.pow(qml.SWAP([0, 1]), 0.5)),
    "measurement": lambda t: qml.cond(qml.measure(0, reset=True), qml.RY)(t[0], 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    def function(t):
        qml.AmplitudeEmbedding(torch.cat([t, t.cos(), t[:2] * 1j]), [1, 2, 0], normalize=True)
        OPERATIONS[name](t)
        qml.Barrier(), qml.H(0)
        return qml.density_matrix([0, 1, 2])

    leaves = [random(3)]
    close(*[derivatives(f, leaves, 2) for f in both(function)], 1e-8)


MEASUREMENTS = {
    "trainable sum": lambda t: qml.expval(qml.Hamiltonian(t * 2, [qml.X(0), qml.Z(1), qml.I(0)])),
    "zero coefficient": lambda t: qml.expval((t[0] - 0.5) * qml.X(0) + qml.Z(1)),
    "product on one wire": lambda t: qml.expval(qml.X(0) @ qml.Y(0) @ qml.X(0) @ qml.Z(1)),
    "hermitian": lambda t: qml.expval(t[2] * qml.Hermitian(_hermitian(t), 1) @ qml.H(0) + qml.Y(0)),
    "projector": lambda t: qml.var(qml.Projector([1, 0], [1, 0])),
    "rotated probabilities": lambda t: qml.probs(op=qml.X(1) @ qml.Y(0)),
    "all probabilities": lambda t: qml.probs(),
    "entropies": lambda t: (qml.vn_entropy([0], 2), qml.mutual_info([0], [2]), qml.purity([1])),
}


@pytest.mark.parametrize("judge", ["default.qubit", "default.mixed"])
@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurements_with_and_without_noise(name, judge):
    def function(t):
        qml.StronglyEntanglingLayers(t.repeat(6).reshape(2, 3, 3), range(3))
        if judge == "default.mixed":
            qml.AmplitudeDamping(t[0].sigmoid(), 0)
            # As a tensor: default.mixed would round a Python float to float32.
            qml.ResetError(t.new_tensor(0.1), t[1].sigmoid() / 2, 1)
        return MEASUREMENTS[name](t)

    leaves = [torch.tensor([0.5, -1.2, 0.8], dtype=torch.float64, requires_grad=True)]
    ours, theirs = both(function, 4, judge)
    close(ours(*leaves), theirs(*leaves), check_dtype=False)
    # By differences, since PennyLane drops the gradient by a Hermitian's matrix in a product.
    assert torch.autograd.gradcheck(ours, leaves, atol=1e-8, rtol=1e-7)


def test_an_evolution_is_differentiated_by_a_coefficient_of_zero():
    def function(c):
        qml.evolve(c[0] * qml.X(0) + c[1] * qml.Z(0), 0.7), qml.evolve(c[0] * qml.X(0), 0.2)
        return qml.expval(qml.Y(0))

    leaves = [torch.tensor([0, 0.5], dtype=torch.float64, requires_grad=True)]
    assert torch.autograd.gradcheck(both(function)[0], leaves, atol=1e-8, rtol=1e-7)
    close(*[derivatives(f, leaves, 2) for f in both(function)], 1e-8)


def test_a_sparse_observable_has_derivatives():
    observable = qml.X(0) @ qml.Y(1) + 0.5 * qml.Z(0)

    def function(t, observable):
        qml.Rot(*t, 0), qml.CRX(t[0], [0, 1])
        return qml.expval(observable), qml.var(observable)

    (ours, theirs), leaves = both(function), [random(3)]
    sparse = qml.SparseHamiltonian(observable.sparse_matrix([1, 0]), [1, 0])
    close(
        derivatives(lambda t: ours(t, sparse), leaves, 2),
        derivatives(lambda t: theirs(t, observable), leaves, 2),
    )


def test_a_torch_layer_trains_as_on_the_default_device():
    def function(inputs, weights):
        qml.AngleEmbedding(inputs, range(3)), qml.BasicEntanglerLayers(weights, range(3))
        return [qml.expval(qml.Z(wire)) for wire in range(3)]

    results = []
    for node in both(function, 3):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(2, 3), qml.qnn.TorchLayer(node, {"weights": (2, 3)})
        )
        output = copy.deepcopy(model)(torch.ones(2)) + model(torch.randn(4, 5, 2))
        results.append((output, torch.autograd.grad(output.square().mean(), [*model.parameters()])))
        results[-1] += (node(torch.ones(3), model[1].weights)[0],)
    close(*results, 1e-6)


def test_tapes_of_one_structure_share_a_program(monkeypatch):
    def function(x):
        qml.RX(x, 0), qml.CRZ(2 * x, [0, 1]), qml.RY(0.123, 1)
        return qml.expval(qml.Y(0))

    both(function)[0](0.1)
    qml.grad(both(function)[0].update(diff_method="parameter-shift"))(qml.numpy.array(0.1))
    monkeypatch.setattr("qtorch.qnode.evaluator.translate", None)
    ours, theirs = both(function)
    assert ours(0.7) == pytest.approx(theirs(0.7))
    ours = ours.update(diff_method="parameter-shift")
    assert qml.grad(ours)(x := qml.numpy.array(0.2)) == pytest.approx(qml.grad(theirs)(x))


@pytest.mark.parametrize("noisy", [False, True])
def test_shots_and_shot_vectors_on_a_batch(noisy):
    def function(x):
        qml.RY(x, "a"), qml.CNOT(["a", 0])
        if noisy:
            qml.PhaseFlip(0.1, 0)
        return qml.expval(qml.Z(0)), qml.sample(wires=[0, "a"]), qml.probs(wires="a")

    def node():
        return qml.QNode(function, qml.device("qtorch.qubit", ["a", 0], seed=1), shots=[10, 10**5])

    x = random(2)
    (_, few, _), (mean, many, _) = node()(x)
    assert (few.shape, many.shape) == ((2, 10, 2), (2, 10**5, 2))
    assert torch.equal(many[..., 0], many[..., 1]) and torch.equal(node()(x)[1][1], many)
    close(mean, x.cos(), 0.02)
    x = random()
    close(torch.autograd.grad(qml.set_shots(node(), 10**5)(x)[0], x)[0], -x.sin(), 0.02)


def _layered(x):
    qml.AmplitudeEmbedding(qml.math.cos(x[:, :2] + 1j), 0, normalize=True)
    qml.AngleEmbedding(qml.math.tanh(x), range(3)), qml.evolve(x[0, 0] * qml.Y(1), 0.7)
    return qml.expval(qml.Z(0) @ qml.X(1)), qml.probs([2, 0]), qml.state()


@pytest.mark.parametrize("options", METHODS[::3], ids=str)
def test_jax_gets_every_order(options):
    import jax

    with jax.enable_x64():
        f, plain = qml.QNode(rx, qml.device("qtorch.qubit"), **options), jax.numpy.cos
        second = jax.hessian if not options else lambda f: jax.grad(jax.grad(f))
        assert second(f)(0.3) == pytest.approx(-0.6491, abs=1e-4)
        third = [jax.grad(second(g))(0.3) for g in (f, lambda x: plain(jax.numpy.tanh(x)))]
        np.testing.assert_allclose(*third, atol=1e-10)
        ours, theirs = both(_layered)
        x = jax.numpy.arange(6.0).reshape(2, 3) / 5

        def total(node):
            return lambda x: sum((part**2 + part).real.sum() for part in node(x))

        actual = jax.jit(jax.vmap(jax.grad(total(qml.QNode(_layered, ours.device, **options)))))(
            x[None]
        )[0]
        np.testing.assert_allclose(actual, jax.jit(jax.grad(total(theirs)))(x), atol=1e-10)


@pytest.mark.parametrize("shots", [None, 3])
@pytest.mark.parametrize("wires", [range(3), "abc"])
def test_wires_that_a_decomposition_leaves_idle_keep_their_places(wires, shots):
    def function():
        qml.BasisState(np.array([0, 1, 0]), list(wires)), qml.Permute([5, 4], [5, 4])
        return qml.probs()

    np.testing.assert_allclose(*[qml.set_shots(f, shots)() for f in both(function)])


def test_bad_input():
    with pytest.raises(qml.exceptions.WireError, match="not found on the device"):
        qml.QNode(rx, qml.device("qtorch.qubit", ["a"]))(0.1)
    with pytest.raises(ValueError, match="postselect.*probability"):
        qml.QNode(lambda: qml.expval(qml.measure(0, postselect=1)), qml.device("qtorch.qubit"))()
    with pytest.raises(ValueError, match="simulator must be one of"):
        qml.device("qtorch.qubit", simulator="fast")


@pytest.mark.long
@pytest.mark.parametrize(("shots", "fewest"), [("None", 389), ("20000", 330)])
def test_pennylanes_own_suite(shots, fewest, tmp_path):
    """This is the command that `pl-device-test` starts, once it has imported PennyLane itself."""
    suite = Path(qml.__file__).parent / "devices" / "tests"
    command = [sys.executable, "-m", "pytest", suite, "--device=qtorch.qubit", f"--shots={shots}"]
    result = subprocess.run(
        [*command, "--no-flaky-report", "-q", "-p", "no:cacheprovider"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= fewest
