"""Bad input is refused with its cause."""

import math
import re

import numpy as np
import pytest
import torch

import qtorch as qt

X, W, A = qt.Parameter("x", 4), qt.Parameter("w", (6, 4)), qt.Parameter("a", 2)
Z0 = qt.expval(qt.Z(0))
GOOD = {"x": torch.zeros(4), "w": torch.zeros(6, 4)}


def circuit():
    return qt.Circuit(4).ry(X[0], 0).ry(W[0, 0], 1)


def call(**values):
    return qt.QNode(circuit(), Z0)(**{**GOOD, **values})


def prepared(amplitudes, **options):
    return qt.QNode(qt.Circuit(1).prepare(A, **options), Z0)(a=amplitudes)


VALUE_ERRORS = {
    "ry: wire 4 is outside this circuit's wires 0..3": lambda: circuit().ry(0.1, 4),
    "h: wire -1 is outside": lambda: circuit().h(-1),
    "ccx: wire 1 is repeated": lambda: circuit().ccx(1, 0, 1),
    "unitary: wire 0 is repeated": lambda: circuit().unitary(np.eye(4), [0, 0]),
    "expval: wire 7 is outside": lambda: qt.QNode(circuit(), qt.expval(qt.Z(0) + qt.X(7))),
    "var: wire 4 is outside": lambda: qt.QNode(circuit(), qt.var(qt.Hermitian(np.eye(2), 4))),
    "probs: wire 4 is outside": lambda: qt.QNode(circuit(), qt.probs([4])),
    "probs: wire 1 is repeated": lambda: qt.probs([1, 1]),
    "probs: needs at least one wire": lambda: qt.probs([]),
    "Z: wire -1 is negative": lambda: qt.Z(-1),
    "@: wire 0 is repeated": lambda: qt.X(0) @ qt.Z(0),
    "expval: needs at least one observable": lambda: qt.expval([]),
    "at least one measurement": lambda: qt.QNode(circuit(), ()),
    "Circuit: needs at least one wire": lambda: qt.Circuit(0),
    "rx: an angle must be finite; got nan": lambda: circuit().rx(math.nan, 0),
    "for each of the wires (0, 1); got 'XYZ'": lambda: circuit().pauli_rot(0.1, "XYZ", [0, 1]),
    "got 'XQ'": lambda: circuit().pauli_rot(0.1, "XQ", [0, 1]),
    "unitary: the matrix is not unitary": lambda: circuit().unitary([[1, 1], [0, 1]], 0),
    "not unitary: it holds NaN": lambda: circuit().unitary(np.full((2, 2), np.nan), 0),
    "U^H U - I has an entry of size 3": lambda: circuit().unitary(
        2 * torch.eye(2, requires_grad=True), 0
    ),
    "on 2 wires must have shape (4, 4); got (2, 2)": lambda: circuit().unitary(np.eye(2), [0, 1]),
    "the matrix is not Hermitian": lambda: qt.Hermitian([[0, 1e-9], [0, 0]], 0),
    "Parameter 'w' has shape (6, 4), so its value must end in (6, 4); got (4, 6)": lambda: call(
        w=torch.zeros(4, 6)
    ),
    "must end in (4,); got ()": lambda: call(x=0.5),
    "rows of different lengths": lambda: call(x=[[0, 1], [2]]),
    "Parameter 'w' has no value": lambda: qt.QNode(circuit(), Z0)(x=GOOD["x"]),
    "there is no Parameter 'y'; this circuit's Parameters are 'x', 'w'": lambda: call(y=1),
    "do not broadcast: Parameter 'x' has batch shape (3,), Parameter 'w' has batch shape (2,)": (
        lambda: call(x=torch.zeros(3, 4), w=torch.zeros(2, 6, 4))
    ),
    "a tensor angle has batch shape (2,)": lambda: qt.QNode(
        qt.Circuit(1).rx(torch.zeros(3), 0).rx(torch.zeros(2), 0), Z0
    )(),
    "Parameter 'w' has shape (6, 4): index 6 is out of bounds": lambda: W[6, 0],
    "this part of Parameter 'w' has shape (4,); index it": lambda: circuit().rx(W[0], 0),
    "cannot have shape (5,)": lambda: circuit().rx(qt.Parameter("x", 5)[0], 0),
    "must be a Python identifier": lambda: qt.Parameter("a.b"),
    "sizes cannot be negative": lambda: qt.Parameter("a", -1),
    "prepare must come once, before any gate": lambda: circuit().prepare(torch.ones(16)),
    "2 wires take amplitudes of shape (4,); got (2,)": lambda: qt.Circuit(2).prepare(A),
    "must have norm 1; got 1.41421. Pass normalize=True": lambda: prepared([[1, 0], [1, 1]]),
    "amplitudes that are all zero": lambda: prepared([[1, 0], [0, 0]], normalize=True),
    "simulator must be one of 'auto', 'fermion', 'sparse'": lambda: qt.QNode(circuit(), Z0, "fast"),
    "diff_method must be one of": lambda: qt.QNode(circuit(), Z0, diff_method="finite-diff"),
    'needs simulator="mps" or "torch"': lambda: qt.QNode(circuit(), Z0, "simd", "backprop"),
    "shots must be at least 1": lambda: qt.QNode(circuit(), Z0, shots=0),
    'use diff_method="parameter-shift"': lambda: qt.QNode(circuit(), Z0, "auto", "backprop", 10),
    "sample() needs a number of shots": lambda: qt.QNode(circuit(), qt.sample()),
    "state() is exact": lambda: qt.QNode(circuit(), qt.state(), shots=10),
    "no Parameter 'y' to differentiate by": lambda: qt.QNode(circuit(), Z0).hessian("y", **GOOD),
    "inputs: there is no Parameter 'y'": lambda: qt.QuantumLayer(circuit(), Z0, "y"),
    "inputs: Parameter 'x' is repeated": lambda: qt.QuantumLayer(circuit(), Z0, ["x", X]),
    "this layer's inputs are []; got 1": lambda: qt.QuantumLayer(circuit(), Z0)(GOOD["x"]),
    "this layer's inputs are ['x']; got 0": lambda: qt.QuantumLayer(circuit(), Z0, "x")(),
    "a weight cannot be named 'type'": lambda: qt.QuantumLayer(
        qt.Circuit(1).rx(qt.Parameter("type"), 0), Z0
    ),
    "a layer cannot hold a tensor that was computed": lambda: qt.QuantumLayer(
        qt.Circuit(1).rx(torch.nn.Parameter(torch.ones(2))[0], 0), Z0
    ),
    "init must be 'uniform'": lambda: qt.QuantumLayer(circuit(), Z0, init="xavier"),
    "init: there is no weight 'x'": lambda: qt.QuantumLayer(circuit(), Z0, "x", init={"x": 0}),
    "init: weight 'w' has shape (6, 4); got (4,)": lambda: qt.QuantumLayer(
        circuit(), Z0, "x", init=torch.zeros(4)
    ),
}

TYPE_ERRORS = {
    "rx: a wire must be an integer; got 0.3": lambda: circuit().rx(0, 0.3),
    "h: a wire must be an integer; got True": lambda: circuit().h(True),
    "cx: a wire must be an integer; got [0, 1]": lambda: circuit().cx([0, 1], 2),
    "rx takes (angle, wire): missing": lambda: circuit().rx(0),
    "rx: an angle must be a tensor, an array or numbers; got str": lambda: circuit().rx("pi", 0),
    "rx: an angle must be real": lambda: circuit().rx(1j, 0),
    "give a list and not a set": lambda: qt.probs({0, 1}),
    "divided by numbers only": lambda: qt.Z(0) / torch.ones(()),
    "multiply observables with @": lambda: qt.Z(0) * qt.Z(1),
    "coefficient must be a real number or a tensor; got complex": lambda: 1j * qt.Z(0),
    "expected an observable such as Z(0)": lambda: qt.expval("Z"),
    "expected a measurement such as expval(Z(0))": lambda: qt.QNode(circuit(), qt.Z(0)),
    "expected a Circuit; got function": lambda: qt.QNode(circuit, Z0),
    "by name, as in f(x=..., w=...)": lambda: qt.QNode(circuit(), Z0)(*GOOD.values()),
    "Parameter 'x' must be real": lambda: call(x=torch.zeros(4, dtype=torch.complex64)),
    "Parameter 'x' must be a tensor, an array or numbers; got NoneType": lambda: call(x=None),
    "join them with torch.stack": lambda: call(x=list(torch.zeros(4))),
    "must be a dense tensor": lambda: call(x=torch.zeros(4).to_sparse()),
    "shots must be an integer": lambda: qt.QNode(circuit(), Z0, shots=1e3),
    "must be real floating point": lambda: qt.QuantumLayer(circuit(), Z0, dtype=torch.int64),
    "takes a list of tensors": lambda: qt.match_gpu_device(torch.ones(2)),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_error(message):
    with pytest.raises(
        ValueError if message in VALUE_ERRORS else TypeError, match=re.escape(message)
    ):
        {**VALUE_ERRORS, **TYPE_ERRORS}[message]()


def test_a_refused_gate_leaves_the_circuit_as_it_was():
    built = circuit()
    before = repr(built)
    with pytest.raises(TypeError):
        built.rot(qt.Parameter("new"), torch.zeros(7), "bad", 0)
    with pytest.raises(ValueError, match="cannot have shape"):
        built.rot(qt.Parameter("new"), torch.zeros(7), qt.Parameter("x"), 0)
    assert repr(built) == before
    assert qt.QNode(built, Z0)(**GOOD).shape == ()
