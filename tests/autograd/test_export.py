"""Graphs that are shared between layers and batch sizes, and that run in another process."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from fermion_twin import integrals, unitaries
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import finish, start
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad, functional
from twin import RandomCircuit, close, damaged, random

import qtorch as qt
from qtorch.devices import registry
from qtorch.devices.ir import serial

CASE = RandomCircuit(3, 25, seed=0)
STORED = [
    sample
    for path in sorted((Path(__file__).parents[1] / "stored").glob("programs_*.json"))
    for sample in json.loads(path.read_text())
]
EMPTY = torch.empty(0, dtype=torch.float64)


def make_layer(**options):
    return qt.QuantumLayer(CASE.circuit(), CASE.measurements()[0], "x", **options).double()


def export(layer):
    batch = {0: torch.export.Dim("batch")}
    return torch.export.export(layer, (random(4, 2).detach(),), dynamic_shapes=((batch,),))


def test_one_graph_serves_every_batch_size_and_every_equal_layer():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for rows in range(4, 16):
        layer, x = make_layer(), random(rows, 2)
        result = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)(x)
        expected = CASE.outputs(x, layer.w)[0]
        close(*(torch.autograd.grad(each.sum(), (x, layer.w)) for each in (result, expected)))
    assert counter.frame_count == 1


def test_an_exported_layer_runs_in_another_process_at_any_batch(tmp_path):
    noisy = qt.NoiseModel(0.02).add("depolarizing", 0.1, "cx").apply(CASE.circuit())
    sampled = qt.QuantumLayer(noisy, qt.probs([0]), "x", shots=10**9).double()
    exact, x = make_layer(), random(7, 2).detach()
    for name, layer in (("exact", exact), ("sampled", sampled)):
        torch.export.save(export(layer), tmp_path / f"{name}.pt2")
    torch.save(x, tmp_path / "x.pt")
    code = f"""
        import os, torch, qtorch
        os.chdir({str(tmp_path)!r})
        # An export may also be what first loads Numba.
        circuit = qtorch.Circuit(1).rx(qtorch.Parameter("x"), 0)
        torch.export.export(qtorch.QuantumLayer(circuit, qtorch.probs(), "x"), (torch.ones(2),))
        modules = [torch.export.load(f"{{name}}.pt2").module() for name in ("exact", "sampled")]
        x = torch.load("x.pt")
        torch.save([[each(x), each(x[:1])] for each in modules], "results.pt")
    """
    finish(start(code))
    results, sampled.shots = torch.load(tmp_path / "results.pt"), None
    close(results[0], [CASE.outputs(rows, exact.w)[0] for rows in (x, x[:1])])
    close(results[1], [sampled(x), sampled(x[:1])], 1e-3)


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
def test_an_exported_layer_has_exact_derivatives_or_raises(diff_method):
    layer, x = make_layer(diff_method=diff_method), random(2, 2).detach()

    def derivatives(f):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent
        return tangent, functional.hessian(lambda x: f(x).sin().sum(), x)

    module = export(layer).module()
    close(derivatives(module), derivatives(layer))
    with pytest.raises(NotImplementedError, match="torch.func cannot differentiate an exported"):
        torch.func.jacrev(module)(x)


def test_an_exported_orbital_rotation_runs_on_fermion():
    x, u = qt.Parameter("x", 2), unitaries(3, 3)
    circuit = qt.Circuit(6).x(0).x(3).fermionic_excitation(x[0], [0, 3, 2, 5])
    circuit.orbital_rotation(u, [0, 1, 2]).cp(x[1], 0, 3).orbital_rotation(u, [3, 4, 5])
    hamiltonian = qt.molecular_hamiltonian(*integrals(3))
    layer, rows = (
        qt.QuantumLayer(circuit, qt.expval(hamiltonian), "x", simulator="fermion"),
        random(5, 2),
    )
    expected = qt.QNode(circuit, qt.expval(hamiltonian), "torch")(x=rows)
    close(export(layer.double()).module()(rows), expected)


def test_the_operator_is_kept_out_of_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.qtorch.simulate.default.tags


def run_stored(sample, fields):
    inputs = [torch.tensor(each, dtype=torch.float64) for each in sample["inputs"]]
    return torch.ops.qtorch.simulate(inputs, EMPTY, json.dumps(fields), 1, 1, False)


@pytest.mark.parametrize("sample", STORED, ids=lambda sample: sample["text"]["simulator"])
def test_each_format_runs(sample):
    """The results agreed with those of PennyLane or of plain torch. Never write the files again."""
    for output, expected in zip(run_stored(sample, sample["text"]), sample["outputs"], strict=True):
        close(output.flatten(), torch.tensor(expected, dtype=torch.float64), sample["tolerance"])
    with pytest.raises(ValueError, match="exported in format 4.*upgrade qtorch"):
        run_stored(sample, {**sample["text"], "version": serial.FORMAT_VERSION + 1})


def test_stored_names_and_the_order_of_fields_stay():
    """Files hold these. Renaming a field changes its entry here, but nothing may move."""
    pinned = {
        "Program": "n_wires input_sizes operations readouts start n_bits outcome_wires "
        "shifts shots is_random",
        "Angle": "offset terms",
        "Turn": "axis angle",
        "Block": "target rotations controls",
        "Flip": "target control",
        "Phase": "wires angle",
        "Dense": "targets matrix controls",
        "Rotation": "word angle controls",
        "InputMatrix": "targets source place controls",
        "Evolution": "targets words angles controls scaling",
        "Product": "targets factors controls",
        "Preparation": "targets source is_normalized",
        "Postselection": "wire bit written",
        "Noise": "targets transfer strength",
        "Depolarizing": "targets strength",
        "Kraus": "targets matrices",
        "InputKraus": "targets source",
        "Misreading": "wire angles",
        "Collapse": "wire bit angles",
        "Conditional": "cases operations",
        "Expectations": "sums",
        "Probabilities": "wires",
        "Amplitudes": "n_wires",
        "Slots": "count",
        "Density": "wires only_spectrum",
        "Samples": "wires shots",
        "Transfers": "held steps may_keep gathers",
        "MixedPreparation": "targets source is_normalized",
        "Lindblad": "targets words angles jumps",
        "Lindbladian": "generator varies",
        "Snapshot": "targets readouts",
        "PauliFeatures": "wires",
        "OrbitalRotation": "targets strings source place blocks controls",
        "PhasedState": "count",
        "SectorImage": "count sums source",
        "PauliTransfer": "targets controls keeps_trace generators",
    }
    for name, fields in pinned.items():
        own = inspect.signature(serial.RECORDS[name]).parameters
        assert [*own][: len(fields.split())] == fields.split(), name
    assert {"simd", "triton", "torch", "sparse", "mps", "density"} <= registry.SIMULATORS.keys()
    for name, option, stored in (
        ("MPS", qt.MPS(3), {"max_bond": 3}),
        ("PauliPropagation", qt.PauliPropagation(3), {"max_weight": 3, "min_coefficient": 0.0}),
        ("Trajectories", qt.Trajectories(3), {"count": 3}),
        ("Sharded", qt.Sharded(), {"group": None}),
    ):
        assert (option.stored_name, option.settings()) == (name, stored)
        assert registry.find_exported(name, stored).option == option


@pytest.mark.parametrize("name", ["MPS(max_bond=8)", "Sharded()", "Sharded(group='7')"])
def test_format_2_had_an_options_setting_in_its_name(name):
    sample = next(each for each in STORED if each["text"]["version"] == 2)
    exported = serial.loads(json.dumps({**sample["text"], "simulator": name}))
    assert repr(registry.find_exported(exported.simulator, exported.settings).option) == name


@pytest.mark.parametrize("shots", [0, [], 7])
def test_shots_in_a_program_without_a_seed_are_refused(shots):
    sample = STORED[0]
    *others, _ = sample["text"]["program"]["Program"]  # format 1 has the shots last
    with pytest.raises(ValueError, match="damaged"):
        run_stored(sample, {**sample["text"], "program": {"Program": [*others, shots]}})


@given(st.data())
@settings(max_examples=300)
def test_a_damaged_program_is_refused_or_agrees_with_the_torch_simulator(data):
    sample = STORED[0]
    fields = damaged(sample["text"], data)
    try:
        outputs = run_stored(sample, fields)
    except (ValueError, MemoryError) as error:
        assert any(cause in str(error) for cause in ("damaged", "upgrade", "expected", "free"))
    else:
        assert all(output.isfinite().all() for output in outputs)
        expected = run_stored(sample, {**fields, "simulator": "torch"})
        torch.testing.assert_close(outputs, expected, rtol=1e-7, atol=1e-7)
