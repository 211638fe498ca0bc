"""The shared algebra, judged by dense matrices."""

import itertools
import math

import numpy as np
import pennylane as qml
import pytest

from qtorch.circuit.gates import GATES
from qtorch.devices.algebra import clifford
from qtorch.devices.algebra.paulis import matrix_of


def gate_matrix(name):
    gate = GATES[name]
    if gate.pennylane.startswith("Adjoint"):
        return gate_matrix(name.removesuffix("dg")).conj().T
    operator = getattr(qml, gate.pennylane)
    return operator(*[math.pi / 2] * len(gate.angles), wires=range(len(gate.wires))).matrix()


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", [*clifford.CLIFFORDS, *clifford.QUARTER_TURNS])
def test_conjugation_agrees_with_the_gates_matrix(name, inverse):
    wires = (2, 0)[: len(GATES[name].wires)]
    gate = gate_matrix(name).conj().T if inverse else gate_matrix(name)
    strings = ["".join(each) for each in itertools.product("IXYZ", repeat=len(wires))]
    xs, zs = np.zeros((2, 3, len(strings)), bool)
    xs[wires, :] = np.transpose([[letter in "XY" for letter in each] for each in strings])
    zs[wires, :] = np.transpose([[letter in "YZ" for letter in each] for each in strings])
    negated = clifford.conjugate(name, wires, xs, zs, inverse)
    for j, string in enumerate(strings):
        word = [*zip(wires, string, strict=True), (5, "Y")]
        sign, letters = clifford.conjugate_word(name, wires, word, inverse)
        assert letters.pop(5) == "Y"
        found = sign * matrix_of("".join(letters.values()))
        np.testing.assert_allclose(found, gate @ matrix_of(string) @ gate.conj().T, atol=1e-14)
        assert negated[j] == (sign < 0)
        assert {w: "IXZY"[int(xs[w, j]) + 2 * int(zs[w, j])] for w in wires} == letters
