"""On CUDA devices, real or emulated. These need neither PennyLane nor a network."""

import mixed_twin
import pytest
import torch
from fermion_twin import ConservingCircuit
from free_twin import FreeCircuit
from mixed_twin import RandomProcess
from torch import func, nn
from torch.autograd import functional
from twin import IS_EMULATED, RandomCircuit, close, derivatives, loss, random, scrambled

import qtorch as qt
from qtorch.devices.registry import SIMULATORS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_tiles")]

ROUTES = [
    *[("auto", method) for method in ("adjoint", "backprop", "parameter-shift")],
    *[
        (name, method)
        for name, each in SIMULATORS.items()
        for method in each.capabilities.operations
    ],
]
MIXES = [
    ("cpu", "cpu"),
    ("cuda:0", "cuda:0"),
    ("cuda:0", "cpu"),
    ("cpu", "cuda:0"),
    pytest.param(("cuda:1", "cuda:1"), marks=pytest.mark.multi_gpu),
    pytest.param(("cuda:1", "cuda:0"), marks=pytest.mark.multi_gpu),
]


def make_case(route, *sizes, seed):
    return (ConservingCircuit if route[0] == "fermion" else RandomCircuit)(*sizes, seed)


def assert_placed(results, devices):
    """Outputs land on one of the inputs' GPUs, and each gradient on its input's device."""
    outputs, *gradients = results
    (home,) = {str(each.device) for each in outputs}
    assert home in (set(devices) - {"cpu"} or {"cpu"})
    assert {tuple(str(each.device) for each in pair) for pair in gradients} == {devices}


def moved(leaves, devices):
    return [leaf.detach().to(d).requires_grad_() for leaf, d in zip(leaves, devices, strict=True)]


def test_match_gpu_device():
    host, gpu = random(3), random(3).detach().cuda()
    first, second = qt.match_gpu_device([host, gpu])
    assert first.device == gpu.device
    assert second is gpu
    (first * second).sum().backward()
    close(host.grad, gpu.cpu(), 0)


@pytest.mark.parametrize("route", ROUTES, ids="-".join)
@pytest.mark.parametrize("devices", MIXES, ids="-".join)
def test_derivatives_and_their_devices(route, devices):
    case, leaves = make_case(route, 3, 5, seed=1), (random(2, 2), random(3))
    order = 2 if route[1] == "parameter-shift" else 3
    with_state = route[1] != "parameter-shift" and route[0] not in ("density", "network", "pauli")
    f = qt.QNode(case.circuit(), case.measurements(with_state), *route)
    actual = derivatives(lambda x, w: f(x=x, w=w), moved(leaves, devices), order)
    assert_placed(actual, devices)
    expected = derivatives(lambda x, w: case.outputs(x, w, None, with_state), leaves, order)
    close(actual, expected, check_device=False)


@pytest.mark.filterwarnings("ignore::qtorch.TruncationWarning")
@pytest.mark.parametrize("method", ["adjoint", "parameter-shift"])
@pytest.mark.parametrize(
    "name", ["cones", qt.MPS(2), qt.PauliPropagation(3), qt.Trajectories(5)], ids=str
)
@pytest.mark.parametrize("devices", MIXES[1:], ids="-".join)
def test_cones_and_approximations_give_what_the_cpu_gives(request, name, method, devices):
    case, leaves = RandomCircuit(5, 8, seed=3), (random(2, 2), random(3))
    circuit = case.circuit()
    if name == "cones":
        name = request.getfixturevalue("always_cut") or "torch"
    elif isinstance(name, qt.Trajectories):
        circuit.depolarizing(0.3, 0).amplitude_damping(0.3, 4)
    f = qt.QNode(circuit, (qt.probs([0, 4]),), name, method)

    def run(devices):
        torch.manual_seed(0)
        return derivatives(lambda x, w: f(x=x, w=w), moved(leaves, devices), 1)

    assert_placed(actual := run(devices), devices)
    close(actual, run(["cpu"] * 2), 1e-7, check_device=False)


@pytest.mark.parametrize("name", ["auto", "simd", "triton", "torch", "density"])
def test_matrices_evolutions_and_postselection(name):
    case = FreeCircuit(3 if name == "triton" and IS_EMULATED else 6, 6, 0)
    leaves = case.leaves((3,))
    actual = derivatives(case.node(name, False), moved(leaves, ["cuda"] * len(leaves)), 2)
    expected = derivatives(lambda *v: case.outputs(*v, with_state=False), leaves, 2)
    assert actual[0][0].is_cuda
    close(actual, expected, 1e-8, check_device=False)


@pytest.mark.parametrize("name", ["auto", "triton", "sparse", "mps"])
def test_excitations_expressions_and_coefficients_give_what_the_cpu_gives(name):
    x, w = qt.Parameter("x", 2), qt.Parameter("w", 3)
    circuit = qt.Circuit(6).x(0).x(3).fermionic_excitation(torch.tanh(x[0]) * w[0], [0, 3, 2, 5])
    circuit.fermionic_excitation(w[1], [0, 1]).ecr(1, 4).id(2)
    f = qt.QNode(circuit, qt.expval(x[1] * qt.Z(2) + w[2] * qt.Projector([1, 0], [0, 1])), name)
    on_cpu, leaves = f.with_options(simulator="simd"), (random(3, 2), random(3))
    actual = derivatives(lambda x, w: f(x=x, w=w), moved(leaves, ["cuda"] * 2), 2)
    assert actual[0].is_cuda
    close(actual, derivatives(lambda x, w: on_cpu(x=x, w=w), leaves, 2), check_device=False)


@pytest.mark.parametrize("seed", range(6))
def test_random_circuits_in_float32(stay_on_the_gpu, seed):
    case = RandomCircuit(4 + 2 * seed, 40, seed)
    f = qt.QNode(case.circuit(start=qt.Parameter("a", 2**case.n_wires)), case.measurements())
    leaves = random(3, 2), random(3), random(2**case.n_wires)
    singles = moved([leaf.float() for leaf in leaves], ["cuda"] * 3)
    actual = derivatives(lambda x, w, a: f(x=x, w=w, a=a), singles, 1)
    assert actual[0][0].dtype == torch.float32
    close(actual, derivatives(case.outputs, leaves, 1), 2e-4, check_device=False, check_dtype=False)


@pytest.mark.parametrize("route", ROUTES, ids="-".join)
@pytest.mark.parametrize(
    "hessian",
    [
        functional.hessian,
        lambda f, t: functional.hessian(f, t, vectorize=True),
        lambda f, t: func.hessian(f)(t),
    ],
    ids=["functional", "vectorized", "func"],
)
def test_hessians(route, hessian):
    case, t = make_case(route, 3, 8, seed=2), random(5).detach()
    f = qt.QNode(case.circuit(), case.measurements()[0], *route)
    actual = hessian(lambda t: loss(f(x=t[:2].tanh(), w=t[2:])), t.cuda())
    assert actual.is_cuda
    close(actual.cpu(), hessian(lambda t: loss(case.outputs(t[:2].tanh(), t[2:])[0]), t))


@pytest.mark.multi_gpu
def test_torch_func_follows_inputs_on_two_gpus():
    case, x, w = RandomCircuit(3, 8, seed=2), random(2).detach(), random(3).detach()
    f = qt.QNode(case.circuit(), case.measurements()[0], "torch")
    actual = func.jacrev(lambda x, w: f(x=x, w=w), (0, 1))(x.to("cuda:0"), w.to("cuda:1"))
    expected = func.jacrev(lambda x, w: case.outputs(x, w)[0], (0, 1))(x, w)
    close(actual, expected, check_device=False)


def test_whole_derivatives_and_shots(stay_on_the_gpu):
    case, values = (
        RandomCircuit(3, 8, seed=3),
        {"x": random(4, 2).detach(), "w": random(3).detach()},
    )
    on_gpu = {name: value.cuda() for name, value in values.items()}
    f = qt.QNode(case.circuit(), case.measurements()[0])
    for function in (
        f.jacobian,
        f.hessian,
        lambda *a, **k: qt.metric_tensor(case.circuit(), *a, **k),
    ):
        close(function("w", **on_gpu), function("w", **values).cuda())
    means, bits = qt.QNode(case.circuit(), (case.measurements()[0], qt.sample()), shots=10**5)(
        **on_gpu
    )
    assert bits.is_cuda
    close(means, f(**on_gpu), 0.05)


@pytest.mark.parametrize("simulator", ["auto", "triton"])
def test_a_model_trains_as_it_does_on_the_cpu(simulator):
    case = RandomCircuit(4, 15, seed=4)

    def train(device):
        torch.manual_seed(0)
        layer = qt.QuantumLayer(case.circuit(), case.measurements()[0], "x", simulator=simulator)
        model = nn.Sequential(nn.Linear(3, 2), layer, nn.Linear(2, 2)).to(device, torch.float64)
        x, optimizer = random(8, 3).detach().to(device), torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(5):
            optimizer.zero_grad()
            loss(model(x)).backward()
            optimizer.step()
        return model.state_dict()

    close(train("cuda"), train("cpu"), check_device=False)


def test_a_state_too_large_for_the_gpu_is_refused():
    f = qt.QNode(scrambled(36, qt.Parameter("t")), qt.expval(qt.Z(0)))
    before = torch.cuda.memory_reserved()
    with pytest.raises(MemoryError, match="36 qubits in float32 need"):
        f(t=torch.zeros((), device="cuda"))
    assert torch.cuda.memory_reserved() - before < 1 << 26


def test_triton_runs_on_the_callers_stream_and_never_waits_for_it(stay_on_the_gpu):
    case = RandomCircuit(12, 30, seed=5)
    f, leaves = qt.QNode(case.circuit(), case.measurements()[0]), (random(3, 2), random(3))
    expected = torch.autograd.grad(f(x=leaves[0], w=leaves[1]).sum(), leaves)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x, w = moved(leaves, ["cuda"] * 2)
        torch.autograd.grad(f(x=x, w=w).sum(), (x, w))
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.cuda._sleep(10**8)  # a launch on another stream would overtake the next line
            actual = torch.autograd.grad(f(x=x * 1, w=w * 1).sum(), (x, w))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    close(actual, expected, check_device=False)
    simulators = [type(b.runner.call.simulator).__name__ for b in f._evaluator._bound.values()]
    assert simulators == ["SimdSimulator", "TritonSimulator"]


@pytest.mark.real_gpu("24 wires take hours in Triton's interpreter")
def test_a_gradient_takes_two_states_at_any_depth():
    t = torch.ones((), device="cuda", requires_grad=True)
    for depth in (2, 20):
        circuit = qt.Circuit(24)
        for wire in [*range(24)] * depth:
            circuit.ry(qt.Parameter("t"), wire).cx(wire, (wire + 1) % 24)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        qt.QNode(circuit, qt.expval(qt.Z(0)), "triton")(t=t).backward()
        assert torch.cuda.max_memory_allocated() - before < 2.5 * (8 << 24)


@pytest.mark.parametrize(("noisy", "dynamic"), [(True, False), (False, True), (True, True)])
def test_noise_and_mid_circuit_measurement(stay_on_the_gpu, noisy, dynamic):
    case, leaves = RandomProcess(3, 8, 0, noisy, dynamic), mixed_twin.leaves(2)
    on_gpu, expected = moved(leaves, ["cuda"] * 3), mixed_twin.derivatives(case.outputs, leaves, 2)
    f = mixed_twin.call(qt.QNode(case.circuit(), case.measurements()))
    close(mixed_twin.derivatives(f, on_gpu, 2), expected, 1e-8, check_device=False)
    sampled = mixed_twin.call(qt.QNode(case.circuit(), case.measurements(False), shots=10**9))
    close(sampled(*on_gpu), expected[0][:-2], 2e-3, check_device=False)


def test_kernels_entropy_and_natural_gradient(stay_on_the_gpu):
    x, w = qt.Parameter("x", 3), qt.Parameter("w", (2, 3, 3))
    circuit = qt.templates.data_reuploading(qt.templates.iqp_embedding(qt.Circuit(3), x), x, w)

    def results(device):
        torch.manual_seed(0)
        layer = qt.QuantumLayer(circuit, qt.entropy(0), "x").to(device, torch.float64)
        batch = random(4, 3).detach().to(device)
        layer(batch).sum().backward()
        qt.NaturalGradient(layer, damping=0.01).step(x=batch)
        return qt.fidelity_kernel(circuit, "x", batch, w=layer.w)

    close(results("cuda"), results("cpu").cuda())
