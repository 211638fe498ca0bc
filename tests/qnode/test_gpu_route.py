"""Where a job with inputs on a GPU computes."""

import sys

import pytest
import torch
from twin import RandomCircuit, close, derivatives, random, scrambled

import qtorch as qt
from qtorch.compiler.compile import compile_for
from qtorch.devices import gpu_costs, memory
from qtorch.devices.registry import SIMULATORS
from qtorch.devices.simulator import ADJOINT, Task

pytestmark = pytest.mark.gpu

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
T = qt.Parameter("t")


def two_particles(n_wires):
    circuit = qt.Circuit(n_wires).x(0).x(1)
    for distance in (1, 7, 19):
        for wire in range(n_wires):
            circuit.single_excitation(T, wire, (wire + distance) % n_wires)
    return circuit, qt.expval(sum(qt.Z(wire) for wire in range(0, n_wires, 2)))


def molecule(n_wires):
    occupied = [*range(n_wires // 4), *range(n_wires // 2, 3 * n_wires // 4)]
    count = len(qt.templates.excitations(n_wires, occupied))
    circuit = qt.templates.uccsd(qt.Circuit(n_wires), [T] * count, occupied)
    return circuit, qt.expval(sum(qt.Z(0) @ qt.Z(wire) for wire in range(1, n_wires)))


def chain(n_wires):
    circuit = qt.Circuit(n_wires)
    for wire in [*range(n_wires - 1)] * 2:
        circuit.ry(T, wire).cx(wire, wire + 1)
    return circuit, qt.expval(sum(qt.Z(wire) for wire in range(n_wires)))


def step(f, device):
    return derivatives(
        lambda t: f(t=t), [torch.tensor(0.3).double().to(device).requires_grad_()], 1
    )


SPECIALISTS = [(two_particles, 50, "fermion"), (molecule, 16, "fermion"), (chain, 100, "mps")]


@pytest.mark.parametrize(("build", "n_wires", "name"), SPECIALISTS)
def test_a_cpu_kernel_runs_where_it_is_faster(build, n_wires, name):
    f = qt.QNode(*build(n_wires))
    explanation = f.explain(t=torch.ones((), device=GPU))
    assert (explanation.simulator, explanation.device) == (name, CPU)
    assert "copied from cuda:0 to cpu" in str(explanation)
    value, (gradient,) = actual = step(f, GPU)
    assert value.device == gradient.device == GPU
    close(actual, step(f, CPU), check_device=False)


@pytest.mark.emulated
@pytest.mark.parametrize(("build", "n_wires", "name"), SPECIALISTS)
def test_it_then_takes_a_few_launches(build, n_wires, name):
    backend, f = sys.modules["emulated_gpus"].backend, qt.QNode(*build(n_wires))
    t = torch.ones((), device=GPU, requires_grad=True)
    before = backend.count_launches()
    f(t=t).backward()
    assert backend.count_launches() - before <= 10


def test_a_large_dense_job_stays_on_the_gpu(monkeypatch):
    monkeypatch.setattr("qtorch.devices.triton_kernels.trial._compare", lambda *_: None)
    monkeypatch.setattr("qtorch.devices.triton_kernels.trial._faults", {})
    t = torch.ones(64, device=GPU)
    for circuit, name in [
        (scrambled(18, T), "triton"),
        (qt.NoiseModel().add("depolarizing", 0.1, after="cx").apply(scrambled(10, T)), "density"),
    ]:
        explanation = qt.QNode(circuit, qt.probs([0, 1])).explain(t=t)
        assert (explanation.simulator, explanation.device) == (name, GPU)
        assert "copied" not in str(explanation)


def test_the_choice_counts_a_vmap_and_ignores_a_gradient_that_nobody_wants(monkeypatch):
    monkeypatch.setattr("qtorch.devices.triton_kernels.trial._compare", lambda *_: None)
    monkeypatch.setattr("qtorch.devices.triton_kernels.trial._faults", {})
    monkeypatch.setattr(memory, "free_bytes", lambda device: (24 if device == GPU else 256) << 30)
    small, seen = qt.QNode(scrambled(10, T), qt.expval(qt.Z(0))), []
    t = torch.ones((), device=GPU, requires_grad=True)
    torch.func.vmap(lambda t: seen.append(small.explain(t=t).device) or t)(t.expand(8192))
    assert [small.explain(t=t).device, *seen] == [CPU, GPU]
    large = qt.QNode(scrambled(31, T), qt.expval(qt.Z(0)))
    assert [large.explain(t=each).device for each in (t, t.detach())] == [CPU, GPU]


@pytest.mark.parametrize("name", ["auto", "torch", "mps", "density"])
def test_a_job_that_fits_only_on_the_cpu_runs_there(monkeypatch, stay_on_the_gpu, name):
    monkeypatch.setattr("qtorch.devices.triton_kernels.simulator.is_installed", lambda: False)
    f, t = qt.QNode(scrambled(4, T), qt.probs(), name), torch.ones((), device=GPU)
    monkeypatch.setattr(memory, "ALWAYS_FITS", 1000)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000 if device == GPU else 1 << 30)
    batch = t.expand(12)
    assert f.explain(t=batch).device == CPU
    close(f(t=batch), f(t=batch.cpu()).to(GPU), 1e-6)
    with pytest.raises(MemoryError, match="the results on cuda:0 need"):
        monkeypatch.setattr(memory, "ALWAYS_FITS", 100)
        f(t=t.expand(100))


@pytest.mark.parametrize("name", ["torch", "mps", "density"])
def test_a_named_simulator_computes_on_the_inputs_device(name):
    f = qt.QNode(scrambled(4, T), qt.probs(), name)
    assert f.explain(t=torch.ones((), device=GPU)).device == GPU


def test_compiled_and_exported_graphs_may_compute_on_the_cpu():
    case = RandomCircuit(3, 6, seed=0)
    layer = qt.QuantumLayer(case.circuit(), case.measurements()[0], "x").to(GPU, torch.float64)
    x = random(4, 2).detach().to(GPU).requires_grad_()
    assert layer.explain(x).device == CPU
    expected = derivatives(layer, [x], 1)
    close(derivatives(torch.compile(layer, backend="aot_eager", fullgraph=True), [x], 1), expected)
    close(derivatives(torch.export.export(layer, (x,)).module(), [x], 1), expected)


@pytest.mark.parametrize(
    ("name", "constant", "slower"),
    [
        *((name, "LAUNCH_SECONDS", 1e3) for name in ("torch", "mps", "density")),
        *((name, "MEMORY_BYTES_PER_SECOND", 1e-3) for name in ("torch", "mps", "density")),
        ("mps", "MULTIPLY_ADDS_PER_SECOND", 1e-3),
    ],
)
def test_a_gpus_figures_enter_only_its_own_estimates(monkeypatch, name, constant, slower):
    program, simulator = qt.QNode(*chain(4))._evaluator.program, SIMULATORS[name]
    program = compile_for(program, simulator.capabilities.accepted(ADJOINT, program))

    def seconds(device):
        return simulator.estimate(Task(program, 2, 1, torch.float64, device), ADJOINT).seconds

    before = seconds(CPU), seconds(GPU)
    monkeypatch.setattr(gpu_costs, constant, slower)
    assert seconds(CPU) == before[0]
    assert seconds(GPU) > 1e3 * before[1]


def test_slow_copies_keep_a_job_on_the_gpu(monkeypatch):
    monkeypatch.setattr("qtorch.devices.triton_kernels.simulator.is_installed", lambda: False)
    t = torch.ones((), device=GPU)
    assert qt.QNode(*chain(3)).explain(t=t).device == CPU
    monkeypatch.setattr(gpu_costs, "COPY_BYTES_PER_SECOND", 1e-3)
    assert qt.QNode(*chain(4)).explain(t=t).device == GPU
