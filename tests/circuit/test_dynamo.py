"""Circuits and observables whose builders use NumPy or SciPy, built inside a compiled function."""

import numpy as np
import pytest
import torch

import qtorch as qt

FLIP = np.array([[0, 1], [1, 0]])


def mean(circuit, observable):
    return qt.QNode(circuit, qt.expval(observable))()


def matrices(t):
    block = qt.Circuit(1).unitary(qt.Parameter("u", (2, 2)), 0)
    circuit = qt.Circuit(1).rx(t, 0).unitary(FLIP, 0).append(block, u=FLIP).kraus([FLIP], 0)
    return mean(circuit, qt.Z(0))


def products(t):
    twice = qt.Hermitian(FLIP, 0) + qt.X(0)
    circuit = qt.templates.trotter(qt.Circuit(1), qt.Hermitian(FLIP, 0), t, 1)
    return mean(circuit, twice @ twice + qt.Z(0))


def decay(t):
    return mean(qt.Circuit(1).x(0).evolve(qt.Z(0), 1, jumps=[(t, [[0, 1], [0, 0]], 0)]), qt.Z(0))


def fermions(t):
    molecule = qt.molecular_hamiltonian(0.5, t.reshape(1, 1), np.ones((1, 1, 1, 1)))
    circuit = qt.Circuit(2).x(0).orbital_rotation(FLIP, [0, 1])
    return mean(circuit, molecule + qt.fermion_sum([(t * t, "+-", [1, 1])]))


@pytest.mark.parametrize(
    ("build", "closed_form"),
    [
        (matrices, lambda t: -t.cos()),
        (products, lambda t: 4 + (2 * t).cos()),
        (decay, lambda t: 1 - 2 * (-t).exp()),
        (fermions, lambda t: 0.5 + t + t * t),
    ],
    ids=["matrices", "products", "decay", "fermions"],
)
def test_each_call_builds_with_its_own_values(build, closed_form):
    torch.compiler.reset()
    compiled = torch.compile(build, backend="eager")
    for value in 0.4, 0.7:
        t = torch.tensor(value, dtype=torch.float64, requires_grad=True)
        result, expected = compiled(t), closed_form(t)
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(torch.autograd.grad(result, t), torch.autograd.grad(expected, t))
