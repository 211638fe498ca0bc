"""Several processes on loopback: DistributedDataParallel, and spawned workers."""

import socket

import pytest
import torch
from torch import distributed, multiprocessing, nn
from twin import RandomCircuit, close

import qtorch as qt


def hybrid():
    torch.manual_seed(0)
    case = RandomCircuit(3, 10, seed=0)
    circuit = case.circuit(start=torch.randn(8, dtype=torch.complex128))
    layer = qt.QuantumLayer(circuit.declare(qt.Parameter("idle")), case.measurements()[0], "x")
    return nn.Sequential(nn.Linear(3, 2), layer, nn.Linear(2, 1)).double()


def gradients(model, x):
    """Of two steps, since DistributedDataParallel finds an unused weight only in the second."""
    x = x.clone().requires_grad_()
    for _ in range(2):
        model.zero_grad()
        y = model(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (y.square().mean() + slope.square().mean()).backward()
    return [weight.grad.cpu() for weight in model.parameters()]


def work(rank, backend, port, model, x, folder):
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    address = f"tcp://127.0.0.1:{port}"
    distributed.init_process_group(backend, address, rank=rank, world_size=2)
    shared = nn.parallel.DistributedDataParallel(torch.load(model, weights_only=False).to(device))
    torch.save(gradients(shared, x[rank::2].to(device)), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    "backend", ["gloo", pytest.param("nccl", marks=[pytest.mark.gpu, pytest.mark.multi_gpu])]
)
def test_two_processes_give_the_gradients_of_one(backend, tmp_path):
    model, x = hybrid(), torch.randn(6, 3, dtype=torch.float64)
    torch.save(model, path := tmp_path / "model.pt")
    expected = gradients(model, x)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    multiprocessing.spawn(work, (backend, port, path, x, tmp_path), 2)
    close([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], [expected] * 2)


def test_a_layer_that_has_run_works_in_a_spawned_worker():
    model, x = hybrid(), torch.randn(6, 3, dtype=torch.float64)
    expected = gradients(model, x)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        close(pool.apply(gradients, (model, x)), expected)
