"""What one release stores, every later one opens."""

import copy
import io
import math
import pickle
import pickletools
import pkgutil
import sys
import zipfile
from pathlib import Path

import pennylane as qml
import pytest
import torch
import twin
from hypothesis import given, settings
from hypothesis import strategies as st
from twin import RandomCircuit, close, damaged

import qtorch as qt
from qtorch import pickles
from qtorch.devices.ir.gates import GATES

STORED = Path(__file__).parent / "stored"


def through_torch_save(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def make_layer():
    case = RandomCircuit(4, 40, seed=0)
    circuit = case.circuit(start=torch.rand(16)).rx(torch.nn.Parameter(torch.tensor(0.2)), 0)
    hermitian = qt.expval(torch.tensor(0.5) * qt.Hermitian([[1, 2j], [-2j, 0]], 1) @ qt.Z(0))
    measurements = (*case.measurements(), hermitian)
    return qt.QuantumLayer(circuit, measurements, "x", init=lambda w: w.uniform_())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v)), through_torch_save]
)
def test_a_layer_that_has_run_is_duplicated_whole(duplicate):
    layer, x = make_layer().eval(), torch.rand(3, 2)
    expected = layer(x)
    twin.loss(expected).backward()
    other = duplicate(layer)
    assert not other.training
    close(other(x), expected, 0)
    for weight in other.parameters():  # and it has weights of its own
        before = other(x)[3]
        weight.data += 1
        assert not torch.allclose(other(x)[3], before)
    close(layer(x), expected, 0)


def test_a_pickle_holds_no_compiled_program():
    layer = make_layer()
    layer(torch.rand(2))
    names = {arg for _, arg, _ in pickletools.genops(pickle.dumps(layer)) if isinstance(arg, str)}
    assert {name for name in names if name.startswith(("qtorch", "numpy", "numba"))} == {
        "qtorch.circuit.circuit",
        "qtorch.circuit.measurements",
        "qtorch.circuit.observables",
        "qtorch.nn.initializer",
        "qtorch.nn.layer",
        "qtorch.qnode.qnode",
    }


def test_an_initialising_function_survives_a_copy_but_not_a_pickle():
    layer = make_layer()
    copy.deepcopy(layer).reset_parameters()
    with pytest.raises(ValueError, match="was not stored with this layer"):
        pickle.loads(pickle.dumps(layer)).reset_parameters()


def test_parameters_and_expressions_pickle():
    w = qt.Parameter("w", (2, 3))
    assert repr(pickle.loads(pickle.dumps((w, w[1], 2 * w[1, 2] + 1)))) == repr(
        (w, w[1], 2 * w[1, 2] + 1)
    )


def test_a_later_format_is_refused_by_name():
    data = {**qt.Circuit(1).__getstate__(), "version": 99}
    with pytest.raises(ValueError, match="stored in format 99.*upgrade qtorch"):
        qt.Circuit(1).__setstate__(data)


def test_weights_only_opens_a_noisy_dynamic_layer_with_a_generator():
    layer = torch.load(STORED / "format_2.pt", weights_only=False)["layer"]
    close(through_torch_save(layer)(torch.ones(2)), layer(torch.ones(2)), 0)
    f = qt.QNode(qt.Circuit(1).h(0), qt.sample(), shots=50, generator=torch.Generator())
    assert torch.equal(through_torch_save(f)(), f())


@given(st.data())
@settings(max_examples=300)
def test_a_damaged_circuit_or_observable_is_refused_or_stays_whole(data):
    t = qt.Parameter("t", 2)
    circuit = qt.Circuit(2).prepare([0, 1, 0, 0]).ry(t[1], 0).rx(torch.tensor(0.3), 1)
    circuit.append(qt.Circuit(1).pauli_rot(t[0], "X", 0).unitary(torch.eye(2), 0).control())
    circuit.evolve(qt.X(0) + qt.Z(0), t[0]).special_unitary(torch.ones(3), 1).postselect(1, 0)
    circuit.append(qt.from_qasm("qreg q[2]; cu3(1, 2, 3) q[1], q[0];")).delay(t[0], 1)
    with circuit.measure(0, "m").when("m"):
        circuit.x(1)
    observable = qt.Z(0) @ qt.Hermitian(torch.tensor([[1.0, 2.0], [2.0, -3.0]]), 1)
    parts = [circuit, observable]
    index = data.draw(st.integers(0, 1))
    stored, state = copy.copy(parts[index]), damaged(parts[index].__getstate__(), data)
    try:
        stored.__setstate__(state)
    except ValueError as error:
        assert "is damaged" in str(error) or "upgrade qtorch" in str(error)
        return
    parts[index] = stored
    values = {name: torch.ones(each.shape) for name, each in parts[0].parameters.items()}
    measurements = qt.expval(parts[1]), qt.probs([0, 1])
    try:
        mean, probabilities = qt.QNode(parts[0], measurements, "simd")(**values)
    except (ValueError, MemoryError) as error:
        # A tensor whose gate is lost counts as an angle, so its shape becomes a batch shape.
        causes = "is outside", "is free", "norm 1", "never", "broadcast"
        assert any(cause in str(error) for cause in causes), error
        return
    # The kernels do not check their indices. Plain torch does, so it would show a stray read.
    close((mean, probabilities), qt.QNode(parts[0], measurements, "torch")(**values), 1e-4)
    close(probabilities.sum().item(), 1.0, 1e-4)


WRITTEN_NAMES = {
    "qtorch.bridges.pennylane.device.QtorchQubit",
    "qtorch.bridges.pennylane.execution.Executor",
    "qtorch.circuit.circuit.Circuit",
    "qtorch.circuit.measurements.Measurement",
    "qtorch.circuit.noise.NoiseModel",
    "qtorch.circuit.observables.Observable",
    "qtorch.circuit.parameter.Entries",
    "qtorch.circuit.parameter.Expression",
    "qtorch.circuit.parameter.ExpressionArray",
    "qtorch.circuit.parameter.Parameter",
    "qtorch.nn.initializer.Initializer",
    "qtorch.nn.layer.QuantumLayer",
    "qtorch.optim.NaturalGradient",
    "qtorch.parallel.module.DataParallel",
    "qtorch.qnode.options.MPS",
    "qtorch.qnode.options.PauliPropagation",
    "qtorch.qnode.options.SPSA",
    "qtorch.qnode.options.Sharded",
    "qtorch.qnode.options.Trajectories",
    "qtorch.qnode.qnode.QNode",
}
FORMER_NAMES = {"qtorch.plugin.device.QtorchQubit", "qtorch.plugin.execution.Executor"}


def names_in(data):
    found = (arg for opcode, arg, _ in pickletools.genops(data) if opcode.name == "GLOBAL")
    return {name.replace(" ", ".") for name in found if name.startswith("qtorch")}


def test_the_names_in_pickles_are_pinned():
    """If a name has changed, move it to FORMER_NAMES and follow qtorch/pickles.py."""
    w = qt.Parameter("w", 2)
    layer = qt.QuantumLayer(qt.Circuit(1).rx(w[0], 0), qt.expval(w[1] * qt.Z(0)))
    plain = [layer, w, w[:1], 2 * w, 2 * w[0], qt.NoiseModel()]
    plain += [qt.MPS(2), qt.PauliPropagation(2), qt.Trajectories(2), qt.Sharded(), qt.SPSA()]
    others = [qt.NaturalGradient(layer), qt.DataParallel(layer, ["cpu"])]
    assert names_in(pickle.dumps([*plain, *others, qml.device("qtorch.qubit")], 2)) == WRITTEN_NAMES
    assert pickles.NAMES.keys() == WRITTEN_NAMES | FORMER_NAMES
    assert [*map(type, through_torch_save(plain))] == [*map(type, plain)]


@pytest.mark.parametrize("stored", pickles.NAMES)
def test_each_name_that_was_ever_written_opens(stored):
    module, _, name = stored.rpartition(".")
    found = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert isinstance(found, type) and found is pkgutil.resolve_name(pickles.NAMES[stored])


@pytest.mark.parametrize("former", ["qtorch.gone.away.Old", "qtorch.devices.ir.gates.Old"])
def test_a_class_that_has_moved_needs_only_its_row(former, monkeypatch):
    torch.save(qt.MPS(3), buffer := io.BytesIO())
    current, renamed = (name.rpartition(".") for name in (f"{qt.MPS.__module__}.MPS", former))
    current, renamed = (f"{module}\n{name}\n".encode() for module, _, name in (current, renamed))
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(old := io.BytesIO(), "w") as target:
        for member in source.namelist():
            target.writestr(member, source.read(member).replace(current, renamed))
    assert renamed in old.getvalue()
    monkeypatch.setitem(pickles.NAMES, former, "qtorch:MPS")
    monkeypatch.setitem(pickles.WEIGHTS_ONLY, former, "qtorch:MPS")
    try:
        pickles.register()
        for weights_only in (True, False):
            assert torch.load(io.BytesIO(old.getvalue()), weights_only=weights_only) == qt.MPS(3)
    finally:
        vars(sys.modules[former.rpartition(".")[0]]).pop("__getattr__")
        sys.modules.pop("qtorch.gone.away", None), sys.modules.pop("qtorch.gone", None)


def test_weights_named_like_methods_open():
    """Release 0.3.0 wrote the file, and allowed those names. Never write it again."""
    layer = torch.load(STORED / "weight_names_3.pt", weights_only=True)
    assert list(layer.state_dict()) == ["explain", "circuit", "standard_error"]
    layer().backward()
    assert [w.grad.item() for w in layer.parameters()] == pytest.approx([-math.sin(0.7)] * 3)
    doubled = {name: 2 * weight for name, weight in layer.state_dict().items()}
    assert torch.func.functional_call(layer, doubled, ()).item() == pytest.approx(math.cos(1.4))
    layer.load_state_dict(doubled, assign=True)
    assert through_torch_save(layer)().item() == pytest.approx(math.cos(1.4))
    layer.reset_parameters()
    assert layer().item() == pytest.approx(math.cos(0.7))
    assert (layer.explain().diff_method, layer.circuit.n_wires) == ("adjoint", 1)


def test_format_4_opens():
    """It holds imported gates, delays and noise, with Aer's result. Never write it again."""
    stored = torch.load(STORED / "format_4.pt", weights_only=True)
    noisy = stored["noise"].apply(stored["circuit"])
    close(qt.QNode(noisy, qt.density_matrix([1, 0]))(), stored["expected"], 1e-8)
    assert [(each.name, each.label) for each in stored["circuit"].instructions] == [
        *[("reset", None), ("x", "ideal"), ("sx", None), ("rzx", None)],
        *[("delay", None), ("delay", None)],
    ]
    assert "relaxation(inf, 2, 3)" in qt.draw(stored["own"].apply(qt.Circuit(1).delay(3, 0)))


def test_format_4_opens_with_dynamics():
    """It holds a layer of a mixed start, jumps and snapshots, with the results of torch.matrix_exp.

    Never write it again.
    """
    stored = torch.load(STORED / "dynamics_4.pt", weights_only=True)
    close(stored["layer"](stored["x"]), stored["expected"])


def test_a_rule_for_all_gates_in_format_3_follows_imported_ones():
    names = *GATES, "pauli_rot", "unitary", "special_unitary", "evolve", "fermionic_excitation"
    rule = qt.Circuit(1).bit_flip(0.1, 0), names, None, None, False, False
    (model := qt.NoiseModel()).__setstate__(
        {"version": 3, "rules": [rule], "readout": qt.Circuit(1)}
    )
    noisy = model.apply(qt.from_qasm("qreg q[1]; u3(1, 2, 3) q; h q;"))
    assert [each.name for each in noisy.instructions] == ["u3", "bit_flip", "h", "bit_flip"]


def test_format_3_opens():
    """It holds a layer of all that it added, with a plain twin's results. Never write it again."""
    stored = torch.load(STORED / "format_3.pt", weights_only=True)
    close(stored["layer"](stored["x"]), stored["expected"])


def test_format_2_opens():
    """It holds a noisy dynamic layer with a plain torch twin's results. Never write it again."""
    stored = torch.load(STORED / "format_2.pt", weights_only=False)
    close(stored["layer"](stored["x"]), stored["expected"])
    close(qt.QNode(stored["composed"], stored["entropy"])(x=[0.3, 0.8]), stored["bits"])
    noisy = stored["noise"].apply(qt.Circuit(1).x(0))
    assert qt.QNode(noisy, qt.probs())().tolist() == pytest.approx([0.34, 0.66])
    model, optimizer = stored["training"]
    model().backward()
    optimizer.step()
    assert model.w.item() == pytest.approx(1 + math.sin(1))


def test_format_1_opens():
    """The file holds objects as the first release saved them, and a plain torch twin's results.

    Never write it again: a new format gets a new file beside it.
    """
    stored = torch.load(STORED / "format_1.pt", weights_only=True)
    layer, circuit, x = stored["layer"], stored["circuit"], stored["x"]
    assert {each.name for each in circuit.instructions} <= {
        *GATES,
        "pauli_rot",
        "unitary",
        "prepare",
    }
    close(layer(x), stored["expected"])
    close(qt.QNode(circuit, qt.state())(x=x, w=layer.w), stored["expected"][3])
    assert stored["sampler"]() == {"10": 25}
    assert repr(stored["expression"]) == "2 * w[1] + 0.5"
    layer.reset_parameters()
    layer.load_state_dict(stored["state_dict"])
    close(layer(x), stored["expected"])
