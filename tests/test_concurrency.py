"""Threads and forks. Numba's and OpenMP's pools abort or hang under these if used naively."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import finish, start
from twin import RandomCircuit, close, derivatives, random

import qtorch as qt


@pytest.mark.parametrize(("n_wires", "rows"), [(3, 200), (9, 20), (15, 1)])
def test_threads_that_call_one_layer_each_get_their_own_result(n_wires, rows):
    case = RandomCircuit(n_wires, 30, seed=0)
    layer = qt.QuantumLayer(case.circuit(), case.measurements(), "x", dtype=torch.float64)
    inputs = [random(rows + index % 2, 2) for index in range(24)]

    def work(x):
        return derivatives(lambda x, _: layer(x), (x, layer.w), 1)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, inputs))
    close(together, [work(x) for x in inputs], 1e-12)


def test_threads_that_run_one_backward_pass():
    case, w = RandomCircuit(10, 30, seed=1), random(3)
    f, x = qt.QNode(case.circuit(), case.measurements()[0]), random(30, 2)
    expected, total = torch.autograd.grad(f(x=x, w=w).sum(), w), f(x=x, w=w).sum()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: torch.autograd.grad(total, w, retain_graph=True), range(8))
    close(list(results), [expected] * 8, 1e-12)


def test_the_number_of_threads_may_change_before_backward():
    case, leaves = RandomCircuit(15, 40, seed=2), (random(2), random(3))
    f = qt.QNode(case.circuit(), case.measurements()[1])
    expected = torch.autograd.grad(f(x=leaves[0], w=leaves[1]), leaves)
    torch.set_num_threads(8)
    result = f(x=leaves[0], w=leaves[1])
    torch.set_num_threads(1)
    close(torch.autograd.grad(result, leaves), expected, 1e-12)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_forked_workers_after_the_parent_has_used_its_threads():
    code = """
        import multiprocessing, torch, qtorch as qt

        torch.set_num_threads(2)
        circuit = qt.Circuit(12)
        for wire in range(12):
            circuit.ry(qt.Parameter("t"), wire)
        f = qt.QNode(circuit, qt.expval(qt.Z(11)))

        def error(angle):
            t = torch.full((16,), angle / 10, dtype=torch.float64)
            return (f(t=t) - t.cos()).abs().max().item()

        errors = [error(1)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            errors += pool.map(error, range(4))
        errors += torch.utils.data.DataLoader(
            range(4), None, num_workers=2, collate_fn=error, multiprocessing_context="fork"
        )
        print(len(errors), max(errors) < 1e-12)
    """
    assert finish(start(code))[0].split() == ["9", "True"]
