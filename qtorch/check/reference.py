"""The test circuits of `qtorch check`, and a textbook simulation of them as the reference.

The reference applies dense complex128 matrices under plain autograd, and shares no code with the
simulators. A pure state on n wires is a tensor of shape `(2,) * n`. A density matrix has
`(2,) * 2 n`, row indices first, and evolves by the superoperator `sum(kron(K, conj(K)))` of the
Kraus operators K. `report.py` compares the simulators with this reference.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.circuit.circuit import Circuit
from qtorch.circuit.measurements import expval
from qtorch.circuit.observables import pauli_sum
from qtorch.circuit.parameter import Parameter
from qtorch.qnode.options import Choice
from qtorch.qnode.qnode import QNode

_PAULIS = {
    "I": [[1, 0], [0, 1]],
    "X": [[0, 1], [1, 0]],
    "Y": [[0, -1j], [1j, 0]],
    "Z": [[1, 0], [0, -1]],
}
_LOWER = [[0, 1], [0, 0]]
_COUPLING = {"XX": 0.7, "YZ": -0.4, "ZI": 0.9}
"""The two-wire Hamiltonian of the `evolve` gates, as a weight for each Pauli string."""


def _pauli_matrix(letters: str) -> Tensor:
    return reduce(torch.kron, [torch.tensor(_PAULIS[p], dtype=torch.complex128) for p in letters])


def _kraus(name: str, value: Any) -> list[Tensor]:
    """Return the Kraus operators of a channel, or a list of a gate's one unitary matrix."""
    if name == "depolarizing":
        return [
            (1 - value) ** 0.5 * _pauli_matrix("I"),
            *[(value / 3) ** 0.5 * _pauli_matrix(p) for p in "XYZ"],
        ]
    if name == "amplitude_damping":
        stays, decays = [[1, 0], [0, (1 - value) ** 0.5]], [[0, value**0.5], [0, 0]]
        return [*torch.tensor([stays, decays], dtype=torch.complex128)]
    if name == "decay":  # a rotation about Z commutes with the decay
        (rotation,) = _kraus("rz", 0.8)
        return [rotation @ each for each in _kraus("amplitude_damping", -math.expm1(-value))]
    if name == "evolve":
        return [
            torch.matrix_exp(-1j * value * sum(c * _pauli_matrix(p) for p, c in _COUPLING.items()))
        ]
    if name == "single_excitation":
        return [torch.matrix_exp(0.25j * value * (_pauli_matrix("XY") - _pauli_matrix("YX")))]
    if name.startswith("c"):
        return [torch.block_diag(_pauli_matrix("I"), *_kraus(name[1:], value))]
    word = _pauli_matrix(name.removeprefix("r").upper())
    return [word if value is None else torch.matrix_exp(-0.5j * value * word)]


def _apply(matrix: Tensor, state: Tensor, wires: Sequence[int]) -> Tensor:
    """Apply a (2**k, 2**k) matrix to the k axes `wires` of a state of shape (2, 2, ...)."""
    front = tuple(range(len(wires)))
    moved = state.movedim(tuple(wires), front)
    return (matrix @ moved.reshape(len(matrix), -1)).view(moved.shape).movedim(front, tuple(wires))


class ReferenceCircuit(NamedTuple):
    """`ry(x)` on each wire, layers with the weights `w`, and three Pauli expectation values."""

    kind: str
    """What follows the rotations in each layer.

    - "gates": a chain of CNOTs, and a rotation between the last wire and the first.
    - "matrices": those gates and an `evolve`.
    - "noise": those gates, and depolarizing and amplitude damping channels.
    - "jumps": those gates, and an `evolve` with decay.
    - "echoes": three rounds of `rzz` on neighbours and Y on each wire, to test MPS truncation.
    - "hops": instead of any `rx` and `ry`, X on every other wire, and excitations of neighbours.
    """
    n_wires: int
    depth: int = 2
    batch: int = 1

    def _operations(self, x: Any, w: Any) -> Iterator[tuple[str, Any, tuple[int, ...]]]:
        """Yield (method name, angle or None, wires), for Parameters or one sample's tensors."""
        n = self.n_wires
        if self.kind == "hops":
            yield from (("x", None, (wire,)) for wire in range(0, n, 2))
            for angles in (x, *w.reshape(-1, n)):
                yield from (("single_excitation", angles[i], (i, (i + 1) % n)) for i in range(n))
                yield "rzz", angles[0], (0, n // 2)
            return
        yield from (("ry", x[wire], (wire,)) for wire in range(n))
        for layer in range(self.depth):
            for wire in range(n):
                yield "rz", w[layer, 0, wire], (wire,)
                yield "rx", w[layer, 1, wire], (wire,)
            # The bond dimension doubles only once, though a bound from the gates doubles thrice.
            if self.kind == "echoes":
                for _ in range(3):
                    yield from (("rzz", w[layer, 0, i], (i, i + 1)) for i in range(n - 1))
                    yield from (("y", None, (wire,)) for wire in range(n))
                continue
            yield from (("cx", None, (wire, wire + 1)) for wire in range(n - 1))
            yield "cry" if layer % 2 else "rzz", w[layer, 0, 0], (n - 1, 0)
            if self.kind == "matrices":
                yield "evolve", w[layer, 1, 0], (2, 0)
            if self.kind == "jumps":
                yield "decay", 0.3, (layer % n,)
            if self.kind == "noise":
                yield "depolarizing", 0.1, (layer % n,)
                yield "amplitude_damping", 0.3, (n - 1,)

    def _pauli_strings(self) -> list[str]:
        n = self.n_wires
        return ["Z" * n, "Y" + "X" * (n - 1), "I" * (n - 1) + "Z"]

    def values(self) -> tuple[Tensor, Tensor]:
        """Return seeded inputs x, of shape (batch, n_wires), and w, of (depth, 2, n_wires)."""
        random = torch.Generator().manual_seed(0)
        x = torch.rand(self.batch, self.n_wires, generator=random, dtype=torch.float64)
        return x, torch.rand(self.depth, 2, self.n_wires, generator=random, dtype=torch.float64)

    def node(self, simulator: Choice) -> QNode:
        """Return the circuit as a QNode of x and w, on this simulator."""
        n, circuit = self.n_wires, Circuit(self.n_wires)
        x, w = Parameter("x", n), Parameter("w", (self.depth, 2, n))
        for name, value, wires in self._operations(x, w):
            if name == "evolve":
                circuit.evolve(pauli_sum((c, p, wires) for p, c in _COUPLING.items()), value)
            elif name == "decay":
                circuit.evolve(pauli_sum([(0.4, "Z", wires)]), 1.0, [(value, _LOWER, wires)])
            else:
                getattr(circuit, name)(*([] if value is None else [value]), *wires)
        readout = expval([pauli_sum([(1.0, word, range(n))]) for word in self._pauli_strings()])
        return QNode(circuit, readout, simulator, generator=torch.Generator().manual_seed(0))

    def _expectations(self, x: Tensor, w: Tensor) -> Tensor:
        """Return the expectation values, of shape (3,), for one sample x of shape (n_wires,)."""
        n, is_mixed = self.n_wires, self.kind in ("noise", "jumps")
        state = torch.zeros([2] * (2 * n if is_mixed else n), dtype=torch.complex128)
        state.view(-1)[0] = 1
        for name, value, wires in self._operations(x, w):
            if is_mixed:
                matrix = torch.stack([torch.kron(k, k.conj()) for k in _kraus(name, value)]).sum(0)
                state = _apply(matrix, state, [*wires, *[n + wire for wire in wires]])
            else:
                state = _apply(_kraus(name, value)[0], state, wires)
        means = []
        for word in self._pauli_strings():
            image = state
            for wire, letter in enumerate(word):
                image = _apply(_pauli_matrix(letter), image, [wire])
            means.append(
                image.reshape(1 << n, -1).trace() if is_mixed else (state.conj() * image).sum()
            )
        return torch.stack(means).real

    def reference(self, x: Tensor, w: Tensor) -> Tensor:
        """Return the expected results of `node`, of shape (batch, 3), without qtorch's code."""
        return torch.stack([self._expectations(row, w) for row in x])
