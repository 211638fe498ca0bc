"""Variational ansatzes, the quantum Fourier transform, and product formulas for time evolution.

- Basic entangling layers: a rotation on each wire and a ring of CNOTs, for weights of shape
  `(layers, wires)`.
- Strongly entangling layers, and data re-uploading: a general rotation on each wire and a ring of
  CNOTs of varying range, for weights of shape `(layers, wires, 3)`.
- The simplified two-design: RY on each wire, then a brick wall of CZs that are each followed by two
  RYs, for weights of shapes `(wires,)` and `(layers, wires - 1, 2)`.
- The quantum Fourier transform: `|j> -> sum(exp(2 pi i j k / 2**n) |k>) / sqrt(2**n)`.
- Trotter-Suzuki formulas: `exp(-i t sum(H[j]))` as a product of Pauli rotations.
- QAOA: the product of `exp(-i beta[l] mixer) exp(-i gamma[l] cost)` over the layers l.

A tensor of weights may have batch dimensions in front. Each function's docstring has its full
definition and, where it has one, its paper.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from qtorch.circuit.broadcasting import entry
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.generators import weighted_pauli_strings
from qtorch.circuit.observables import Observable, X
from qtorch.templates.arguments import (
    ALL,
    Wires,
    as_array,
    as_count,
    empty_subcircuit,
    rotation_about,
)
from qtorch.templates.embeddings import angle_embedding


@untraced
def basic_entangling_layers(
    circuit: Circuit, w: Any, wires: Wires = None, axis: str = "X"
) -> Circuit:
    """Add layers of one rotation on each wire, followed by a ring of `cx`.

    `w` has the shape `(layers, wires)`. Layer l applies `exp(-i w[l, i] P / 2)` to each wire i,
    where P is the Pauli `axis`, and then `cx(i, (i + 1) % wires)` for each i in turn. Two wires get
    only `cx(0, 1)`.

    >>> print(qt.draw(qt.templates.basic_entangling_layers(qt.Circuit(3), [[1, 2, 3]])))
    0: ─RX(1)──●─────X─
               │     │
    1: ─RX(2)──X──●──┼─
                  │  │
    2: ─RX(3)─────X──●─
    """
    block, wires = empty_subcircuit(circuit, wires, "basic_entangling_layers")
    n, rotate = len(wires), rotation_about(block, axis, "basic_entangling_layers")
    w = as_array(w, ["layers", n], "basic_entangling_layers: w")
    for layer in range(w.shape[-2]):
        rotate(entry(w, layer, ALL), range(n))
        for wire in range(n if n > 2 else n - 1):
            block.cx(wire, (wire + 1) % n)
    return circuit.append(block, wires)


def _strongly_entangling_layer(
    block: Circuit, w: Any, layer: int, distance: int | None = None
) -> None:
    n = block.n_wires
    block.rot(*[entry(w, layer, ALL, angle) for angle in range(3)], range(n))
    for wire in range(n if n > 1 else 0):
        block.cx(wire, (wire + (layer % (n - 1) + 1 if distance is None else distance)) % n)


@untraced
def strongly_entangling_layers(
    circuit: Circuit, w: Any, wires: Wires = None, ranges: Sequence[int] | None = None
) -> Circuit:
    """Add layers of a general rotation on each wire, followed by a ring of `cx` of some range.

    `w` has the shape `(layers, wires, 3)`. Layer l applies
    `RZ(w[l, i, 2]) RY(w[l, i, 1]) RZ(w[l, i, 0])` to each wire i, as `rot`, and then
    `cx(i, (i + r) % wires)` for each i in turn. The range r is `ranges[l]`, or else
    `l % (wires - 1) + 1`. The design follows the circuit-centric classifier of Schuld et al.,
    arXiv:1804.00633.

    >>> qt.templates.strongly_entangling_layers(qt.Circuit(4), qt.Parameter("w", (2, 4, 3)))
    Circuit(n_wires=4, gates=16, parameters={'w': (2, 4, 3)})
    """
    block, wires = empty_subcircuit(circuit, wires, "strongly_entangling_layers")
    w = as_array(w, ["layers", len(wires), 3], "strongly_entangling_layers: w")
    if ranges is not None and (
        len(ranges) != w.shape[-3] or any(r % len(wires) == 0 for r in ranges)
    ):
        raise ValueError(
            f"strongly_entangling_layers: needs {w.shape[-3]} ranges, none a multiple of "
            f"{len(wires)}; got {list(ranges)}"
        )
    for layer in range(w.shape[-3]):
        _strongly_entangling_layer(block, w, layer, None if ranges is None else ranges[layer])
    return circuit.append(block, wires)


@untraced
def data_reuploading(
    circuit: Circuit, x: Any, w: Any, wires: Wires = None, axis: str = "X"
) -> Circuit:
    """Add a data re-uploading circuit, `W(w[L - 1]) S(x) ... W(w[0]) S(x)`, of L layers.

    S is `angle_embedding` about `axis`, and each W is one of the `strongly_entangling_layers`. `x`
    has the shape `(features,)`, and `w` has `(layers, wires, 3)`. Alternating the data with
    trainable gates is the idea of Perez-Salinas et al., arXiv:1907.02085.

    >>> x, w = qt.Parameter("x", 2), qt.Parameter("w", (3, 2, 3))
    >>> qt.templates.data_reuploading(qt.Circuit(2), x, w)
    Circuit(n_wires=2, gates=18, parameters={'x': (2,), 'w': (3, 2, 3)})
    """
    block, wires = empty_subcircuit(circuit, wires, "data_reuploading")
    w = as_array(w, ["layers", len(wires), 3], "data_reuploading: w")
    for layer in range(w.shape[-3]):
        _strongly_entangling_layer(angle_embedding(block, x, axis=axis), w, layer)
    return circuit.append(block, wires)


@untraced
def simplified_two_design(circuit: Circuit, initial: Any, w: Any, wires: Wires = None) -> Circuit:
    """Add the simplified two-design: `ry` on each wire, then layers of `cz` and `ry` on neighbours.

    `initial` has the shape `(wires,)`, and gives the first rotations. `w` has the shape
    `(layers, wires - 1, 2)`. Each layer takes the pairs of wires (0, 1), (2, 3), ... and then
    (1, 2), (3, 4), ... In layer l, the k-th of those pairs gets `cz`, and then `RY(w[l, k, 0])` on
    its first wire and `RY(w[l, k, 1])` on its second. Cerezo et al., arXiv:2001.00550, study barren
    plateaus in such alternating layers.

    >>> initial, w = qt.Parameter("initial", 4), qt.Parameter("w", (2, 3, 2))
    >>> qt.templates.simplified_two_design(qt.Circuit(4), initial, w)
    Circuit(n_wires=4, gates=22, parameters={'initial': (4,), 'w': (2, 3, 2)})
    """
    block, wires = empty_subcircuit(circuit, wires, "simplified_two_design")
    n = len(wires)
    initial = as_array(initial, [n], "simplified_two_design: initial")
    w = as_array(w, ["layers", n - 1, 2], "simplified_two_design: w")
    pairs = [(first, first + 1) for start in (0, 1) for first in range(start, n - 1, 2)]
    block.ry(initial, range(n))
    for layer in range(w.shape[-3]):
        for index, pair in enumerate(pairs):
            block.cz(*pair).ry(entry(w, layer, index, ALL), pair)
    return circuit.append(block, wires)


@untraced
def qft(circuit: Circuit, wires: Wires = None) -> Circuit:
    """Add the quantum Fourier transform, with its final swaps.

    On n wires it takes `|j>` to `sum(exp(2 pi i j k / 2**n) |k>) / sqrt(2**n)`, summed over k.

    The first wire is the most significant bit. Every controlled phase is kept, unlike in the
    approximate transform of Coppersmith, arXiv:quant-ph/0201067.

    >>> qt.QNode(qt.templates.qft(qt.Circuit(2).x(1)), qt.probs())()
    tensor([0.2500, 0.2500, 0.2500, 0.2500], dtype=torch.float64)
    """
    block, wires = empty_subcircuit(circuit, wires, "qft")
    n = len(wires)
    for wire in range(n):
        block.h(wire)
        for other in range(wire + 1, n):
            block.cp(math.ldexp(math.pi, wire - other), other, wire)
    for wire in range(n // 2):
        block.swap(wire, n - 1 - wire)
    return circuit.append(block, wires)


def _suzuki(count: int, order: int, fraction: float) -> list[tuple[int, float]]:
    """Return Suzuki's product formula for `count` terms, over this fraction of the time.

    Each factor is (the term's index, its fraction of the time), in the order of application.
    `trotter` gives the recursion.
    """
    if order == 1:
        return [(term, fraction) for term in range(count)]
    if order == 2:
        half = _suzuki(count, 1, fraction / 2)
        return half + half[::-1]
    p = 1 / (4 - 4 ** (1 / (order - 1)))
    outer = 2 * _suzuki(count, order - 2, p * fraction)
    return outer + _suzuki(count, order - 2, (1 - 4 * p) * fraction) + outer


@untraced
def trotter(
    circuit: Circuit, hamiltonian: Observable, time: Any, steps: int = 1, order: int = 1
) -> Circuit:
    """Add `exp(-i time hamiltonian)` as a Trotter-Suzuki product of order 1, 2, 4, 6, 8 or 10.

    The circuit is `S_order(time / steps)`, repeated `steps` times:

    - `S_1(t)` applies `exp(-i t H[j])` for each Pauli term H[j], in the order of the sum.
    - `S_2(t)` is `S_1(t / 2)`, followed by the same factors in reverse.
    - `S_k(t) = S_{k-2}(p t)**2 S_{k-2}((1 - 4 p) t) S_{k-2}(p t)**2`, where
      `p = 1 / (4 - 4**(1 / (k - 1)))`.

    `time` is anything that an angle can be. For bounds on the error, see Childs et al.,
    arXiv:1912.08854.

    >>> circuit = qt.templates.trotter(qt.Circuit(1), qt.X(0) + qt.Z(0), 0.5, order=2)
    >>> [(gate.word, *gate.angles) for gate in circuit.instructions]
    [('X', 0.5), ('Z', 0.5), ('Z', 0.5), ('X', 0.5)]
    """
    block, _ = empty_subcircuit(circuit, None, "trotter")
    terms = weighted_pauli_strings(hamiltonian, "trotter", block._as_factor)
    block._copies |= hamiltonian._copies
    steps = as_count(steps, "trotter: steps")
    if (order := as_count(order, "trotter: the order")) > 1 and (order % 2 or order > 10):
        raise ValueError(f"trotter: the order must be 1, 2, 4, 6, 8 or 10; got {order}")
    time = block._as_factor(time, "trotter: the time")
    for index, fraction in _suzuki(len(terms), order, 1 / steps) * steps:
        weight, word = terms[index]
        wires, letters = zip(*word or ((0, "I"),), strict=True)
        block.pauli_rot(2 * fraction * weight * time, "".join(letters), wires)
    return circuit.append(block)


@untraced
def qaoa(
    circuit: Circuit, cost: Observable, gamma: Any, beta: Any, mixer: Observable | None = None
) -> Circuit:
    """Add the ansatz of the quantum approximate optimisation algorithm (QAOA).

    After `h` on each wire, layer l applies `exp(-i gamma[l] cost)` and then
    `exp(-i beta[l] mixer)`. `gamma` and `beta` have the shape `(layers,)`. Each exponential is one
    first-order Trotter step, which is exact if its terms commute.

    The default mixer is the sum of X on all wires. With another mixer, no `h` is added, so prepare
    the initial state yourself. See Farhi, Goldstone and Gutmann, arXiv:1411.4028.

    >>> gamma, beta = qt.Parameter("gamma", 3), qt.Parameter("beta", 3)
    >>> qt.templates.qaoa(qt.Circuit(2), qt.Z(0) @ qt.Z(1), gamma, beta)
    Circuit(n_wires=2, gates=11, parameters={'gamma': (3,), 'beta': (3,)})
    """
    block, wires = empty_subcircuit(circuit, None, "qaoa")
    gamma = as_array(gamma, ["layers"], "qaoa: gamma")
    beta = as_array(beta, [gamma.shape[-1]], "qaoa: beta")
    if mixer is None:
        mixer = sum(map(X, wires[1:]), X(0))
        block.h(wires)
    for layer in range(gamma.shape[-1]):
        trotter(trotter(block, cost, entry(gamma, layer)), mixer, entry(beta, layer))
    return circuit.append(block)
