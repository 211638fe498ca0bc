"""Device logic with fake devices, which need no GPU. test_gpu.py has the real thing."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from twin import RandomCircuit

import qtorch as qt

CPU, FIRST, SECOND = map(torch.device, ("cpu", "meta:0", "meta:1"))


def test_cpu_tensors_come_back_as_they_are():
    tensors = torch.ones(2), torch.ones(3, requires_grad=True)
    result = qt.match_gpu_device(iter(tensors))
    assert type(result) is list
    assert list(map(id, result)) == list(map(id, tensors))
    assert qt.match_gpu_device([]) == []


@pytest.mark.parametrize(
    ("devices", "chosen"),
    [
        (["cpu", "cuda:1", "cuda:0"], "cuda:1"),
        (["meta:1", "cpu", "cuda:0"], "cuda:0"),
        (["cpu", "meta:1", "meta:0"], "meta:1"),
    ],
)
def test_the_first_cuda_tensor_decides_and_then_the_first_accelerator(devices, chosen):
    # Stand-ins, because even a fake tensor cannot be on the second GPU of a machine with one.
    tensors = [
        mock.Mock(torch.Tensor, device=d, is_cpu=d == CPU, is_cuda=d.type == "cuda", to=lambda d: d)
        for d in map(torch.device, devices)
    ]
    assert qt.match_gpu_device(tensors) == [torch.device(chosen)] * 3


def test_moves_are_differentiable():
    with FakeTensorMode():
        leaves = [torch.ones(2, device=device, requires_grad=True) for device in (CPU, SECOND)]
        first, second = qt.match_gpu_device(leaves)
        gradients = torch.autograd.grad((first * second).sum(), leaves)
    assert [gradient.device for gradient in gradients] == [CPU, SECOND]


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
@pytest.mark.parametrize("devices", [(FIRST, FIRST), (SECOND, CPU), (CPU, FIRST), (SECOND, FIRST)])
def test_each_path_lands_on_the_right_device(simulator, diff_method, devices):
    case = RandomCircuit(3, 5, seed=0)
    f = qt.QNode(case.circuit(), case.measurements(False), simulator, diff_method)
    expected = next(device for device in devices if device != CPU)
    with FakeTensorMode():
        x = torch.ones(4, 2, device=devices[0], requires_grad=True)
        w = torch.ones(3, device=devices[1], requires_grad=True)
        outputs = f(x=x, w=w)
        assert {output.device for output in outputs} == {expected}
        total = sum(output.sin().sum() for output in outputs)
        for _ in range(3):
            gradients = torch.autograd.grad(total, (x, w), create_graph=True)
            assert [(g.device, g.shape) for g in gradients] == [(t.device, t.shape) for t in (x, w)]
            total = sum(g.sin().sum().to(expected) for g in gradients)
