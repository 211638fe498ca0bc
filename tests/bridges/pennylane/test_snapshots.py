"""Snapshots and density matrices in PennyLane, against `default.qubit` and `default.mixed`."""

import jax
import numpy as np
import pennylane as qml
import pytest
import torch
from twin import close, derivatives, random

import qtorch as qt

OURS = "qtorch.qubit"


def node(function, name=OURS, device=None, **options):
    return qml.QNode(function, qml.device(name, **(device or {})), **options)


def agree(ours, theirs):
    """Assert the same keys, nesting, shapes and values."""
    if isinstance(theirs, dict):
        assert [*ours] == [*theirs]
        ours, theirs = [*ours.values()], [*theirs.values()]
    if isinstance(theirs, list | tuple):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            agree(*pair)
    else:
        ours, theirs = (qml.math.toarray(qml.math.detach(each)) for each in (ours, theirs))
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def both(function, *args, theirs="default.qubit", **options):
    return [qml.snapshots(node(function, name, **options))(*args) for name in (OURS, theirs)]


def _every_kind(x, a=0, b=1, c=2):
    qml.Snapshot(), qml.H(b), qml.Snapshot("t", qml.probs()), qml.RY(0.4, c)
    qml.Snapshot("t", qml.expval(qml.X(b))), qml.CRX(x, [b, a]), qml.Snapshot("t")
    for process in (
        qml.var(qml.Z(a) + qml.Y(c)),
        qml.expval(qml.Y(a) @ qml.Z(b)),
        qml.density_matrix([b, a]),
        qml.purity(a),
        qml.vn_entropy(a, 2),
        qml.mutual_info(a, b),
        qml.probs(op=qml.Y(a)),
    ):
        qml.Snapshot(measurement=process)
    qml.adjoint(qml.Snapshot("inverted")), qml.CNOT([a, c])
    return qml.expval(qml.Z(c)), qml.state()


@pytest.mark.parametrize("x", [0.7, np.array([0.7, 1.3]), torch.tensor([0.7], dtype=torch.float64)])
@pytest.mark.parametrize("labels, wires", [(range(3), None), ("cab", None), ("cab", [*"abcd"])])
def test_snapshots_are_those_of_default_qubit(x, labels, wires):
    agree(*both(lambda x: _every_kind(x, *labels), x, device={"wires": wires}))


def test_snapshots_have_no_effect_outside_the_transform():
    qml.snapshots(f := node(_every_kind))(0.3)
    agree(f(0.7), node(_every_kind, "default.qubit")(0.7))


def _series(x):
    for _ in range(3):
        qml.RY(x[0], 0), qml.CRX(x[1], [0, 1])
        qml.Snapshot("t", qml.expval(qml.s_prod(x[1], qml.Z(1))))
    qml.Snapshot("state")
    return qml.expval(qml.Z(0))


def test_snapshots_have_derivatives():
    def total(name):
        def f(x):
            found = qml.snapshots(node(_series, name))(x)
            last = found["execution_results"] * qml.math.imag(found["state"][3])
            return found["t"][0] * found["t"][2] + last

        return f

    x, theirs = random(2), total("default.qubit")
    close(derivatives(total(OURS), [x], 2), derivatives(theirs, [x], 2))
    expected = torch.autograd.functional.jacobian(theirs, x)
    agree(qml.grad(total(OURS))(qml.numpy.array(x.tolist())), expected)
    with jax.enable_x64():
        agree(jax.jit(jax.grad(total(OURS)))(np.array(x.tolist())), expected)


def test_a_time_series_is_one_run(mocker):
    def function():
        for _ in range(200):
            qml.RX(0.01, 0), qml.Snapshot("t", qml.expval(qml.Z(0)))
        return qml.probs(0)

    calls = mocker.spy(qt.QNode, "__call__")
    agree(qml.snapshots(node(function))()["t"], [*np.cos(0.01 * np.arange(1, 201))])
    assert calls.call_count == 1


@pytest.mark.parametrize("method", ["best", "adjoint"])
def test_snapshots_with_shots(method):
    def function(x):
        qml.X(0), qml.Snapshot("counts", qml.counts()), qml.Snapshot("few", qml.sample(), shots=3)
        qml.RY(x, 1), qml.Snapshot(), qml.Snapshot("exact", qml.expval(qml.Z(1)), shots=None)
        return qml.expval(qml.Z(1))

    x = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    ours = qml.snapshots(f := node(function, shots=2000, diff_method=method))(x)
    theirs = qml.snapshots(node(function, "default.qubit", shots=2000))(x)
    ours.pop("execution_results").backward(), theirs.pop("execution_results")
    agree(ours, theirs)
    slope = jax.grad(lambda x: qml.snapshots(f)(x)["execution_results"])(0.7)
    assert abs(x.grad + np.sin(0.7)) < 0.1 and abs(slope + np.sin(0.7)) < 0.1


def test_snapshots_of_mixed_states_and_around_preparations():
    def function(amplitudes, prepare=qml.StatePrep):
        qml.H(1), qml.GlobalPhase(0.2), qml.Snapshot(), qml.Snapshot(measurement=qml.probs())
        prepare(amplitudes, 0), qml.Snapshot(measurement=qml.probs())
        qml.QubitDensityMatrix(np.diag([0.3, 0.7]), 2), qml.AmplitudeDamping(0.2, 0), qml.Snapshot()
        return qml.purity([0, 2])

    amplitudes = torch.tensor([0.6, 0.8], dtype=torch.float64, requires_grad=True)
    # default.mixed takes a StatePrep only as its first operation.
    theirs = qml.snapshots(node(function, "default.mixed"))(
        amplitudes, qml.MottonenStatePreparation
    )
    agree(qml.snapshots(node(function))(amplitudes), theirs)
    series = qt.QNode(qt.from_pennylane(function, amplitudes), qt.probs(at="snapshot"))()
    agree([*series[1:3]], [theirs[1], theirs[2]])


def test_snapshots_around_a_mid_circuit_measurement():
    def function():
        qml.RY(1.0, 0), qml.Snapshot(), qml.cond(m := qml.measure(0), qml.X)(1)
        qml.Snapshot("m", qml.probs(op=m)), qml.Snapshot("z", qml.expval(qml.Z(1))), qml.Snapshot()
        return qml.expval(qml.Z(0))

    c, s, z = np.cos(0.5), np.sin(0.5), np.cos(1.0)
    expected = {0: np.array([c, 0, s, 0]), "m": np.array([c, s]) ** 2, "z": z}
    expected |= {3: np.diag([c * c, 0, 0, s * s]), "execution_results": z}
    agree(qml.snapshots(node(function))(), expected)


def _mixed_start(rho):
    qml.RY(0.4, 0), qml.GlobalPhase(0.2), qml.QubitDensityMatrix(rho, [2, 1])
    qml.CRX(0.9, [1, 0]), qml.IsingXY(0.5, [2, 0])
    return qml.density_matrix([0, 1, 2])


def _of_rank(t, rank):
    root = torch.complex(t[0], t[1])[:, :rank]
    return root @ root.mH / root.abs().square().sum()


@pytest.mark.parametrize("rank", [1, 2, None])
def test_a_density_matrix_has_derivatives_at_any_rank(rank):
    t = random(2, 4, 4) if rank else torch.eye(4).double().repeat(2, 1, 1).requires_grad_()
    converted = qt.from_pennylane(_mixed_start, qt.Parameter("rho", (4, 4)))
    exported = qt.to_pennylane(converted)
    assert converted.instructions[0].name == "prepare_mixed"
    functions = [
        node(_mixed_start, "default.mixed"),
        node(_mixed_start),
        lambda rho: qt.QNode(converted, qt.density_matrix())(rho=rho),
        node(lambda rho: exported(rho=rho) or qml.density_matrix([0, 1, 2]), "default.mixed"),
    ]
    expected, *found = [derivatives(lambda t, f=f: f(_of_rank(t, rank)), [t], 2) for f in functions]
    for each in found:
        close(each, expected)


def test_density_matrices_in_a_batch_and_with_shots():
    def function(rho, x):
        qml.QubitDensityMatrix(rho, 0), qml.RY(x, 0)
        return qml.expval(qml.Z(0))

    batch = np.array([np.diag([0.8, 0.2]), np.diag([0, 1])])
    agree(node(function)(batch, 0.0), np.array([0.6, -1]))
    agree(qml.grad(node(function))(qml.numpy.array(batch[1]), 0.0), np.diag([1, -1]))
    assert abs(qml.grad(node(function, shots=2000))(batch[1], qml.numpy.array(1.0)) - 0.84) < 0.1


@pytest.mark.parametrize("simulator, n", [("auto", 40), ("pauli", 3)])
def test_a_density_matrix_on_other_simulators(simulator, n):
    def function(rho, span):
        qml.QubitDensityMatrix(rho, 0), [qml.CNOT([wire, wire + 1]) for wire in range(n - 1)]
        return qml.expval(qml.Z(span))

    f = node(function, device={"simulator": simulator})
    agree(f(np.diag([0.8, 0.2]), n - 1), 0.6)
    if simulator == "auto":
        agree(qml.grad(f)(qml.numpy.array([[1.0, 0], [0, 0]]), 1), np.diag([1, -1]))


def test_a_density_matrix_on_all_wires_is_exported_in_their_order():
    circuit = qt.Circuit(3).prepare_mixed(np.diag(np.arange(8) / 28), [1, 2, 0])
    exported = node(lambda: qt.to_pennylane(circuit)() or qml.probs(range(3)), "default.mixed")
    agree(exported(), qt.QNode(circuit, qt.probs())())


def test_snapshots_are_exported_in_their_places():
    circuit = qt.Circuit(2).h(0).snapshot("t").prepare([0.6, 0.8], wires=1).snapshot("t").cx(1, 0)
    function = qt.to_pennylane(circuit)
    found = qml.snapshots(node(lambda: function() or qml.probs(), "default.qubit"))()
    expected = qt.QNode(circuit, qt.probs(at="t"))()
    agree(abs(np.array(found["t"])) ** 2, expected)
    agree(qt.QNode(qt.from_pennylane(function), qt.probs(at="t"))(), expected)
