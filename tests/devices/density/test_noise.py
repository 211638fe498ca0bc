"""Channels and the noise model, judged by Kraus operators in plain autograd, and by PennyLane."""

import pickle

import numpy as np
import pennylane as qml
import pytest
import torch
import twin
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed_twin import RandomProcess, call, channel, derivatives, leaves, random_kraus
from torch import func
from torch.autograd import functional
from twin import close, loss, random

import qtorch as qt
from qtorch.circuit.channels import CHANNELS

seeds = st.integers(0, 2**31)
P, T, Z0 = qt.Parameter("p"), qt.Parameter("t"), qt.expval(qt.Z(0))
THEIRS = {
    "depolarizing": qml.DepolarizingChannel,
    "bit_flip": qml.BitFlip,
    "phase_flip": qml.PhaseFlip,
    "amplitude_damping": qml.AmplitudeDamping,
    "phase_damping": qml.PhaseDamping,
}


def number(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", CHANNELS)
def test_each_channel_is_pennylanes(name):
    @qml.qnode(qml.device("default.mixed", wires=2), diff_method="backprop")
    def theirs(t, p):
        qml.Rot(0.3, t, 0.5, 0)
        qml.CRX(2 * t, [0, 1])
        THEIRS[name](p, 0)
        qml.RY(t, 0)
        return qml.density_matrix([1, 0]), qml.purity([0]), qml.vn_entropy([1]), qml.var(qml.X(0))

    circuit = getattr(qt.Circuit(2).rot(0.3, T, 0.5, 0).crx(2 * T, 0, 1), name)(P, 0).ry(T, 0)
    f = qt.QNode(circuit, (qt.density_matrix([1, 0]), qt.purity(0), qt.entropy(1), qt.var(qt.X(0))))
    values = number(0.8), number(0.2)
    close(
        twin.derivatives(lambda t, p: f(t=t, p=p), values, 1), twin.derivatives(theirs, values, 1)
    )


@given(n_wires=st.integers(1, 5), batch=st.sampled_from([(), (2,)]), seed=seeds)
@settings(max_examples=15)
def test_random_circuits_to_second_order(n_wires, batch, seed):
    torch.manual_seed(seed)
    case, values = RandomProcess(n_wires, 10, seed), leaves(*batch)
    f = qt.QNode(case.circuit(), case.measurements())
    close(derivatives(call(f), values, 2), derivatives(case.outputs, values, 2), 1e-8)


@pytest.mark.parametrize(("rows", "is_large"), [(1, False), (2, False), (5, False), (2, True)])
def test_the_kernel_on_threads_and_with_checkpoints(monkeypatch, rows, is_large):
    torch.set_num_threads(2)
    monkeypatch.setattr("qtorch.devices.density.launcher._NUMBERS_PER_THREAD", 16)
    for name in (
        "launcher.ROW_PARALLEL_BYTES",
        "schedule.KEPT_BYTES",
        "checkpointing.checkpointing.KEPT_BYTES",
    ) * is_large:
        monkeypatch.setattr(f"qtorch.devices.density.{name}", 0)
    x, w, p = qt.Parameter("x", 2), qt.Parameter("w", 3), qt.Parameter("p", 2)
    circuit = qt.Circuit(7).rx(x[0], 6).cry(x[1], 6, 0).measure(6, "m")
    for step in range(17 + rows):
        first, second = step % 6, (step + 1 + step // 6) % 6
        circuit.rot(w[0], x[1], step, first).cx(first, second).amplitude_damping(p[step % 2], first)
        if is_large and step % 8 == 1:
            circuit.ccx(0, 2, 4)
    words = qt.expval([qt.X(0) @ qt.Y(1), qt.Z(2) @ qt.Y(5), qt.X(5) @ qt.Z(3), qt.Y(1)])
    f, values = qt.QNode(circuit, (words,), "density"), leaves(rows)
    expected = derivatives(call(f.with_options(diff_method="backprop")), values, 2)
    close(derivatives(call(f), values, 2), expected)
    close(derivatives(call(f), values, 1), expected[:2])


def test_fourth_order_and_float32():
    case, values = RandomProcess(2, 5, seed=1), leaves()
    f = qt.QNode(case.circuit(), case.measurements())
    close(derivatives(call(f), values, 4), derivatives(case.outputs, values, 4), 1e-8)
    singles = call(f)(*[value.float() for value in values])
    assert [out.dtype for out in singles] == [torch.float32] * 3 + [torch.complex64]
    close(singles, case.outputs(*values), 1e-5, check_dtype=False)


TRANSFORMS = {
    "vectorized": lambda f, t: functional.hessian(f, t, vectorize=True),
    "forward over reverse": lambda f, t: functional.hessian(
        f, t, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "jacfwd twice": lambda f, t: func.jacfwd(func.jacfwd(f))(t),
    "vmap": lambda f, t: func.vmap(func.hessian(f))(t.expand(2, -1))[1],
    "compile": lambda f, t: (
        func.jacrev(func.grad(f))(t)
        + (torch.compile(f, backend="aot_eager", fullgraph=True)(t) - f(t))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    case, t = RandomProcess(3, 3, seed=4), torch.rand(7, dtype=torch.float64)
    f = call(qt.QNode(case.circuit(), case.measurements()))
    expected = functional.hessian(lambda t: loss(case.outputs(*t.split([2, 3, 2]))), t)
    close(TRANSFORMS[name](lambda t: loss(f(*t.split([2, 3, 2]))), t), expected)


@pytest.mark.parametrize("p", [0.0, 0.75, 1.0])
def test_gradients_where_a_channel_has_no_inverse_or_no_effect(p):
    t, p = number(0.4), number(p)
    f = qt.QNode(qt.Circuit(1).ry(T, 0).depolarizing(P, 0).ry(T, 0), Z0)
    close(
        twin.derivatives(lambda t, p: f(t=t, p=p), (t, p), 2),
        twin.derivatives(lambda t, p: (1 - 4 * p / 3) * (2 * t).cos(), (t, p), 2),
    )


def test_damping_at_its_ends():
    t, p = number(0.4), number(0.0)
    f = qt.QNode(qt.Circuit(1).ry(T, 0).amplitude_damping(P, 0), qt.expval([qt.X(0), qt.Z(0)]))
    close(f.jacobian("p", t=t, p=p), torch.stack([-t.sin() / 2, 1 - t.cos()]))
    close(f.jacobian("t", t=t, p=1.0), torch.zeros(2, dtype=torch.float64))
    near = 1 - 2.0**-40
    close(f.jacobian("p", t=t, p=near), torch.stack([-t.sin() * 2**19, 1 - t.cos()]))
    with pytest.raises(ValueError, match="can be infinite at 1"):
        f.jacobian("p", t=t, p=1.0)
    with torch.no_grad():
        close(f(t=t, p=number(1.0)), torch.tensor([0.0, 1.0]).double())


def test_kraus_operators_that_training_has_moved_are_refused():
    matrices = torch.nn.Parameter(torch.stack([0.8 * torch.eye(2), 0.6 * torch.eye(2).flip(0)]))
    layer = qt.QuantumLayer(qt.Circuit(1).kraus(matrices, 0), qt.probs())
    matrices.data += 0.1 * torch.autograd.grad(layer()[0], matrices)[0]
    with pytest.raises(ValueError, match="do not preserve the trace"):
        layer()


def test_the_noise_model_knows_inverted_and_controlled_gates():
    model = qt.NoiseModel().add("bit_flip", 0.1, after=["sdg", "cx"])
    for circuit in (qt.Circuit(1).s(0).inverse(), qt.Circuit(1).x(0).control()):
        assert qt.QNode(model.apply(circuit), Z0)().item() == pytest.approx(0.8)


def test_a_start_state_captured_matrices_and_wide_observables():
    rng, a, c = np.random.default_rng(0), random(2, 16, dtype=torch.complex128), random(2)
    kraus = torch.tensor(random_kraus(2, rng), requires_grad=True)
    unitary = torch.tensor(twin.FIXED["iswap"], requires_grad=True)
    hermitian = random(16, 16, dtype=torch.complex128)

    def ours(a, kraus, unitary, hermitian, c):
        undone = qt.Circuit(2).unitary(unitary, [1, 0]).inverse().control([0])
        circuit = (
            qt.Circuit(4).prepare(a, True).kraus(list(kraus), [3, 1]).append(undone, [2, 0, 1])
        )
        observable = qt.Hermitian(hermitian + hermitian.mH, range(4)) + c * qt.Y(1)
        return qt.QNode(circuit, (qt.expval(observable), qt.var(observable)))()

    def plain(a, kraus, unitary, hermitian, c):
        results = []
        for row, scale in zip(a / a.norm(dim=1, keepdim=True), c, strict=True):
            rho = channel(torch.outer(row, row.conj()), kraus, [3, 1])
            rho = channel(rho, [torch.block_diag(unitary.mH, torch.eye(4))], [2, 1, 0])
            matrix = hermitian + hermitian.mH + scale * torch.tensor(twin.word_matrix("IYII"))
            mean = (matrix @ rho).trace().real
            results.append((mean, (matrix @ matrix @ rho).trace().real - mean**2))
        return tuple(map(torch.stack, zip(*results, strict=True)))

    values = a, kraus, unitary, hermitian, c
    close(twin.derivatives(ours, values, 1), twin.derivatives(plain, values, 1), 1e-8)


def test_parameter_shift_and_shots():
    case, (x, w, p) = RandomProcess(3, 6, seed=2), leaves(2)

    def results(function, order):
        return derivatives(lambda x, w: function(x, w, p.detach()), (x, w), order)

    expected = results(lambda *values: case.outputs(*values, False), 2)
    shifted = qt.QNode(case.circuit(), case.measurements(False), diff_method="parameter-shift")
    close(results(call(shifted), 2), expected)
    sampled = qt.QNode(case.circuit(), case.measurements(False), shots=10**7)
    close(results(call(sampled), 1), expected[:2], 0.05)
    with pytest.raises(ValueError, match="cannot differentiate the strength of noise"):
        qt.QNode(qt.Circuit(1).bit_flip(P, 0), Z0, shots=10)(p=number(0.1)).backward()


def test_batches_of_strengths_empty_ones_nan_and_autocast():
    f = qt.QNode(qt.Circuit(2).ry(T, 0).bit_flip(P, 0).cx(0, 1), qt.expval(qt.Z(1)))
    t, p = torch.tensor([0.3, torch.nan]), torch.tensor([[0.1], [0.2], [0.9]])
    close(f(t=t, p=p), (1 - 2 * p) * t.cos(), 1e-6, equal_nan=True)
    assert f(t=t[:0], p=0.1).shape == (0,)
    t = torch.tensor(0.3, requires_grad=True)
    with torch.autocast("cpu"):
        close(torch.autograd.grad(f(t=t, p=0.1), t)[0], -0.8 * t.sin(), 1e-6)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_noisy_layer_can_be_traced():
    circuit = qt.Circuit(2).ry(T, 0).bit_flip(0.1, 0).cx(0, 1)
    layer, t = qt.QuantumLayer(circuit, qt.expval(qt.Z(1)), "t"), torch.rand(3)
    close(torch.jit.trace(layer, torch.zeros(3))(t), 0.8 * t.cos(), 1e-6)


def test_wires_take_memory_only_while_they_are_in_use():
    circuit = qt.Circuit(60).x(0)
    for wire in range(59):
        circuit.cx(wire, wire + 1).bit_flip(0.01, wire + 1)
    assert qt.QNode(circuit, qt.expval(qt.Z(59)))().item() == pytest.approx(-(0.98**59))


def test_the_noise_model_puts_channels_after_the_chosen_gates():
    strength, matrices = number(0.2), random_kraus(1, np.random.default_rng(0))
    model = qt.NoiseModel().add("depolarizing", P, after="cx").add("bit_flip", strength, wires=1)
    model.add("kraus", matrices, after=["ry", "h"], wires=[0])
    t = number(0.7)
    clean = qt.Circuit(2).ry(t, 0).cx(0, 1).rx(0.3, 1)
    by_hand = qt.Circuit(2).ry(t, 0).kraus(matrices, 0).cx(0, 1).depolarizing(P, 0)
    by_hand.depolarizing(P, 1).bit_flip(strength, 1).rx(0.3, 1).bit_flip(strength, 1)
    nodes = [qt.QNode(circuit, qt.density_matrix()) for circuit in (model.apply(clean), by_hand)]
    values = t, number(0.1), strength
    close(*[twin.derivatives(lambda _, p, __, f=f: f(p=p), values, 1) for f in nodes])
    assert repr(clean) == "Circuit(n_wires=2, gates=3, parameters={})"
    stored = pickle.loads(pickle.dumps(model)).apply(clean)
    close(qt.QNode(stored, qt.density_matrix())(p=0.1), nodes[1](p=0.1))


def test_a_readout_error_is_a_last_bit_flip_and_leaves_the_state_alone():
    clean = qt.Circuit(2).rot(0.3, 0.9, 0.5, 0).cx(0, 1).rx(0.4, 1).cx(1, 0)
    noisy = qt.NoiseModel(readout_error=0.1).apply(clean)

    def theirs(measure):
        @qml.qnode(qml.device("default.mixed", wires=2))
        def run():
            qml.Rot(0.3, 0.9, 0.5, 0), qml.CNOT([0, 1]), qml.RX(0.4, 1), qml.CNOT([1, 0])
            qml.BitFlip(0.1, 0), qml.BitFlip(0.1, 1)
            return measure()

        return torch.tensor(run())

    close(qt.QNode(noisy, qt.probs())(), theirs(lambda: qml.probs([0, 1])))
    word = qt.expval(qt.X(0) @ qt.Y(1))
    close(qt.QNode(noisy, word)(), 0.64 * qt.QNode(clean, word)())
    close(*[qt.QNode(circuit, qt.density_matrix())() for circuit in (noisy, clean)])


@pytest.mark.parametrize(("shots", "tolerance"), [(None, 1e-12), (10**6, 5e-3)])
def test_a_readout_error_that_differs_for_0_and_1(shots, tolerance):
    circuit = qt.Circuit(3).readout_error(0.1, 0.3).x(0).h(1).measure(0, "m")
    with circuit.when("m"):
        circuit.x(2)
    results = qt.QNode(
        circuit, (qt.probs(register="m"), qt.expval([qt.Z(0), qt.X(1), qt.Z(2)])), shots=shots
    )()
    expected = [0.3, 0.7, -0.4, 0.8, 0.3 * 0.8 - 0.7 * 0.4]
    assert torch.cat(results).tolist() == pytest.approx(expected, abs=tolerance)


def test_a_layer_learns_the_strength_of_noise():
    layer = qt.QuantumLayer(
        qt.Circuit(1).ry(T, 0).phase_flip(P, 0), qt.expval(qt.X(0)), "t", init=0.4
    )
    t = torch.linspace(0, 3, 8)
    for _ in range(30):
        error = (layer(t) - 0.7 * t.sin()).square().mean()
        layer.p.data -= 0.2 * torch.autograd.grad(error, layer.p)[0]
    assert layer.p.item() == pytest.approx(0.15, abs=1e-5)


def _entangled(n_wires):
    """Return a noisy circuit that is too wide for a tensor network too."""
    return qt.Circuit(n_wires).bit_flip(0.1, 0).append(twin.scrambled(n_wires, 0.3, 8))


NOISY = qt.Circuit(1).bit_flip(0.1, 0).phase_damping(2 * P, 0)
BAD = {
    "bit_flip: a probability must be between 0 and 1; got 1.5": lambda: qt.Circuit(1).bit_flip(
        1.5, 0
    ),
    "phase_damping: a probability .* got 1.2": lambda: qt.QNode(NOISY, Z0)(p=[0.1, 0.6]),
    "got -0.2": lambda: func.vmap(lambda p: qt.QNode(NOISY, Z0)(p=p))(number([0.1, -0.1])),
    "readout_error: a probability": lambda: qt.NoiseModel(readout_error=(0.1, -1)),
    "has one already": lambda: qt.NoiseModel(0.1).apply(qt.Circuit(1).readout_error(0.1)),
    "do not preserve the trace": lambda: qt.Circuit(1).kraus([np.eye(2), np.eye(2)], 0),
    r"must have shape \(count, 4, 4\)": lambda: qt.Circuit(2).kraus([np.eye(2)], [0, 1]),
    "with bit_flip has no statevector; use density_matrix": lambda: qt.QNode(NOISY, qt.state()),
    "there is no channel 'white'": lambda: qt.NoiseModel().add("white", 0.1),
    "there is no gate 'CNOT'": lambda: qt.NoiseModel().add("bit_flip", 0.1, after="CNOT"),
    "inverse: needs a circuit of gates alone; this one has bit_flip": NOISY.inverse,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


@pytest.mark.parametrize("n_wires", [40, 80])
@pytest.mark.parametrize("readout", [Z0, qt.purity()], ids=repr)
def test_a_density_matrix_too_large_is_refused(n_wires, readout):
    advice = "qt.Trajectories" if readout is Z0 else ""  # which has no such purity
    with pytest.raises(
        MemoryError, match=f"density matrices of {n_wires} qubits .* need .*{advice}"
    ):
        qt.QNode(_entangled(n_wires), readout)()
