"""Fermions from their definitions, as dense matrices, and random circuits that conserve them."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from twin import N_INPUTS, N_WEIGHTS, RandomCircuit

from qtorch.devices.ir.gates import GATES

DIAGONAL = "z", "s", "sdg", "t", "rz", "p", "cz", "crz", "cp", "rzz"
MOVING = "swap", "iswap", "cswap", "single_excitation", "double_excitation"


@functools.cache
def lowering(mode, n_wires):
    factors = [np.diag([1, -1])] * mode + [[[0, 1], [0, 0]]] + [np.eye(2)] * (n_wires - mode - 1)
    return functools.reduce(np.kron, factors, np.eye(1))


def product(letters, modes, n_wires):
    factors = [
        lowering(m, n_wires).T if s == "+" else lowering(m, n_wires)
        for s, m in zip(letters, modes, strict=True)
    ]
    return functools.reduce(np.matmul, factors, np.eye(2**n_wires))


def conserves(matrix):
    counts = np.bitwise_count(np.arange(len(matrix)))
    return abs(np.asarray(matrix)[counts[:, None] != counts]).max(initial=0) < 1e-12


def rotate_orbitals(state, u, wires):
    """Replace each determinant's creation operators, which is a polynomial in u: (..., k, k)."""
    n_wires = state.shape[-1].bit_length() - 1
    raising = [torch.tensor(lowering(wire, n_wires), dtype=state.dtype) for wire in range(n_wires)]
    u, images = u.to(state.dtype), torch.eye(2**n_wires, dtype=state.dtype)[:1]
    for wire in reversed(range(n_wires)):
        created = images @ raising[wire]
        if wire in wires:
            column = u[..., list(wires).index(wire), None, None].unbind(-3)
            created = sum(c * (images @ raising[w]) for c, w in zip(column, wires, strict=True))
        images = torch.cat(torch.broadcast_tensors(images, created), -2)
    return (state[..., None, :] @ images)[..., 0, :]


def densities(state):
    """Return <a^H_p a_q> at [..., spin, p, q], and <a^H_p a^H_r a_s a_q> with two spin axes."""
    n_wires = state.shape[-1].bit_length() - 1
    a = torch.tensor(np.array([lowering(w, n_wires) for w in range(n_wires)]), dtype=state.dtype)
    a = a.unflatten(0, (2, -1))
    once = torch.einsum("xqij,...j->...xqi", a, state)
    twice = torch.einsum("ysij,...xqj->...xyqsi", a, once)
    one = torch.einsum("...xpi,...xqi->...xpq", once.conj(), once)
    return one, torch.einsum("...xypri,...xyqsi->...xypqrs", twice.conj(), twice)


def energy(state, one, two):
    """Return the energy for restricted integrals, or for the tuples (a, b) and (aa, ab, bb)."""
    first, second = densities(state)
    a, b = one if isinstance(one, tuple) else (one, one)
    aa, ab, bb = two if isinstance(two, tuple) else (two, two, two)
    ba = torch.as_tensor(ab).movedim((-2, -1), (-4, -3)) if isinstance(two, tuple) else ab
    total = sum(
        (torch.as_tensor(h) * first[..., s, :, :]).sum((-1, -2)) for s, h in enumerate((a, b))
    )
    for (s, t), g in zip(itertools.product((0, 1), (0, 1)), (aa, ab, ba, bb), strict=True):
        total = (
            total + (torch.as_tensor(g) * second[..., s, t, :, :, :, :]).sum((-1, -2, -3, -4)) / 2
        )
    return total.real


def integrals(n, seed=0, is_complex=False):
    rng = np.random.default_rng(seed)
    factors = rng.normal(0, 0.2, (4, n, n)) + (
        0.2j * rng.normal(size=(4, n, n)) if is_complex else 0
    )
    factors = factors + factors.transpose(0, 2, 1).conj()
    return 0.7, 5 * factors[0], np.einsum("kpq,krs->pqrs", factors[1:], factors[1:])


def unitaries(*shape):
    return torch.linalg.qr(torch.randn(shape, dtype=torch.complex128))[0]


def conserving_matrix(width, rng):
    matrix, counts = np.zeros((2**width,) * 2, complex), np.bitwise_count(np.arange(2**width))
    for count in range(width + 1):
        (members,) = np.nonzero(counts == count)
        block = scipy.linalg.qr(rng.normal(size=(len(members),) * 2 + (2,)).view(complex)[..., 0])[
            0
        ]
        matrix[np.ix_(members, members)] = block
    return matrix


@dataclass
class ConservingCircuit(RandomCircuit):
    """A RandomCircuit that conserves particles, in gates of the table and in decompositions."""

    names: tuple = (*DIAGONAL, *MOVING, *MOVING[3:] * 3, "unitary", *["hop", "ladder", "crx"] * 2)

    def __post_init__(self):
        rng, n = np.random.default_rng(self.seed), self.n_wires
        widths = {
            "cswap": 3,
            "double_excitation": 4,
            **dict.fromkeys(DIAGONAL[:6], 1),
            "unitary": 1,
        }

        def some_wires(count):
            return rng.choice(n, count, replace=False).tolist()

        def angle():
            entries = rng.choice(N_INPUTS + N_WEIGHTS, rng.choice([0, 1, 1, 1, 2]))
            return float(rng.normal()), [(int(entry), float(rng.normal())) for entry in entries]

        def plain(name, *wires, angles=()):
            return name, list(angles), list(wires), None

        first = (0.2, [(0, 1.0), (N_INPUTS, 0.7)])
        self.gates = [
            plain("x", wire) for wire in range(n) if wire == 0 or (wire > 1 and rng.random() < 0.5)
        ]
        self.gates.append(
            plain(*(("single_excitation", 0, 1) if n > 1 else ("rz", 0)), angles=[first])
        )
        for name in rng.choice(
            [k for k in self.names if widths.get(k, 2) <= n], self.n_gates
        ).tolist():
            wires, t = some_wires(widths.get(name, 2)), angle()
            if name == "unitary":
                wires = some_wires(rng.integers(1, min(n, 3) + 1))
                self.gates.append((name, [], wires, conserving_matrix(len(wires), rng)))
            elif name == "hop":
                wires = some_wires(rng.integers(2, n + 1))
                negated = -t[0], [(entry, -weight) for entry, weight in t[1]]
                words = (
                    [("XX", t), ("YY", t)] if rng.random() < 0.5 else [("XY", t), ("YX", negated)]
                )
                self.gates += [
                    ("pauli_rot", [a], wires, w.ljust(len(wires), "Z")) for w, a in words
                ]
            elif name == "ladder":  # the same hop, by basis changes and CNOTs
                for change, back in (("h", "h"), ("sx", "sxdg")):
                    ladder = [*[plain(change, wire) for wire in wires], plain("cx", *wires)]
                    undone = [ladder[2], *[plain(back, wire) for wire in wires]]
                    self.gates += [*ladder, plain("rz", wires[1], angles=[t]), *undone]
            elif name == "crx":
                self.gates += [
                    plain("cx", *wires),
                    plain("crx", *wires[::-1], angles=[t]),
                    plain("cx", *wires),
                ]
            else:
                self.gates.append(plain(name, *wires, angles=[t] * len(GATES[name].angles)))

        def term():
            wires = some_wires(rng.integers(1, min(n, 5) + 1))
            flips = 2 * rng.integers(len(wires) // 2 + 1) if rng.random() < 0.8 else 1
            letters = [str(rng.choice(list("XY"))) if i < flips else "Z" for i in range(len(wires))]
            return float(rng.normal()), dict(zip(wires, letters, strict=True))

        self.sums = [[(1.0, {n - 1: "Z"})], [term() for _ in range(4)]]
        self.marginal = some_wires(rng.integers(1, min(n, 5) + 1))
