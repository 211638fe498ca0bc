"""Random circuits of matrices, evolutions, preparations and postselections, in plain torch too."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
import twin
from twin import RandomCircuit

import qtorch as qt

KINDS = ("matrix", "matrix", "special_unitary", "evolve", "series", "postselect")


def random_unitaries(*shape):
    return torch.linalg.qr(torch.randn(shape, dtype=torch.complex128))[0]


def generator(words, weights):
    """Return -i sum(weight word), with A + i B as the real matrix [[A, -B], [B, A]]."""
    weights = torch.stack(torch.broadcast_tensors(*weights), -1)[..., None, None]
    generators = torch.tensor(-1j * np.array([twin.word_matrix(word) for word in words]))
    real, imag = ((weights * part).sum(-3) for part in (generators.real, generators.imag))
    return torch.cat([torch.cat([real, -imag], -1), torch.cat([imag, real], -1)], -2)


def exponential(words, weights):
    whole = torch.linalg.matrix_exp(generator(words, weights).contiguous())
    return torch.complex(*whole[..., : whole.shape[-1] // 2].chunk(2, -2))


def taylor_exponential(words, weights):
    """The same for small matrices, at a cost that grows less with the order of a derivative."""
    whole = generator(words, weights) / 8
    total = identity = torch.eye(whole.shape[-1], dtype=whole.dtype)
    for power in range(14, 0, -1):
        total = identity + whole @ total / power
    for _ in range(3):
        total = total @ total
    return torch.complex(*total[..., : len(identity) // 2].chunk(2, -2))


def controlled(matrix):
    blank = torch.zeros_like(matrix)
    identity = blank + torch.eye(matrix.shape[-1])
    return torch.cat([torch.cat([identity, blank], -1), torch.cat([blank, matrix], -1)], -2)


@dataclass
class FreeCircuit:
    """Its Parameters are x (2 entries), w (3), and stacks of two matrices for some widths."""

    n_wires: int
    n_steps: int
    seed: int
    kinds: tuple = KINDS
    widest: int = 4
    exponential: object = exponential

    def __post_init__(self):
        rng, n = np.random.default_rng(self.seed), self.n_wires
        self.opening = RandomCircuit(n, 3, self.seed, ("cx", "rot"))
        self.prepared = rng.permutation(n)[: rng.integers(0, min(n, 2) + 1)].tolist()
        self.steps = []
        for kind in itertools.islice(itertools.cycle(rng.permutation(self.kinds)), self.n_steps):
            width = rng.integers(1, min(n, 2 if kind == "special_unitary" else self.widest) + 1)
            width = {"series": min(n, 5), "postselect": 1}.get(kind, width)
            wires = rng.permutation(n).tolist()
            is_controlled = width < n and kind != "postselect" and rng.random() < 0.3
            if kind == "special_unitary":
                words = ["".join(word) for word in itertools.product("IXYZ", repeat=width)][1:]
            else:
                words = ["".join(rng.choice(list("IXYZ"), width)) for _ in range(3)]
                words += ["X" * width, "Z" + "I" * (width - 1)]
            picks = [(int(rng.integers(3)), float(rng.normal(0, 0.4))) for _ in words]
            flags = bool(is_controlled), rng.random() < 0.3, int(rng.integers(2))
            self.steps.append((kind, wires[: width + is_controlled], words, picks, *flags))
        self.widths = sorted({len(step[2][0]) for step in self.steps if step[0] == "matrix"})
        self.names = ["x", "w", *[f"u{width}" for width in self.widths]]

    def leaves(self, batch=(), matrix_batch=(), dtype=torch.float64):
        stacks = [random_unitaries(*matrix_batch, 2, 2**k, 2**k) for k in self.widths]
        angles = twin.random(*batch, 2, dtype=dtype), twin.random(3, dtype=dtype)
        return [*angles, *[each.to(dtype.to_complex()).requires_grad_() for each in stacks]]

    def circuit(self):
        x, w = qt.Parameter("x", 2), qt.Parameter("w", 3)
        circuit = qt.Circuit(self.n_wires).declare(x, w)
        for wire, amplitudes in zip(self.prepared, (x, w[1:]), strict=False):
            circuit.prepare(amplitudes, True, wire)
        circuit.append(self.opening.circuit())
        for kind, wires, words, picks, is_controlled, is_inverted, bit in self.steps:
            own, weights = range(len(words[0])), [w[i] * scale + 0.1 for i, scale in picks]
            block = qt.Circuit(len(own))
            if kind == "postselect":
                circuit.ry(1.0, *wires).postselect(*wires, bit)
                continue
            if kind == "matrix":
                block.unitary(qt.Parameter(f"u{len(own)}", (2, *[2 ** len(own)] * 2))[bit], own)
            elif kind == "special_unitary":
                block.special_unitary(weights, own)
            else:
                terms = [(c, word, own) for c, word in zip(weights, words, strict=True)]
                block.evolve(qt.pauli_sum(terms), torch.tanh(x[bit]))
            block = block.inverse() if is_inverted else block
            circuit.append(block.control() if is_controlled else block, wires)
        return circuit

    def measurements(self, with_state):
        return self.opening.measurements(with_state)

    def node(self, simulator, with_state, **options):
        f = qt.QNode(self.circuit(), self.measurements(with_state), simulator, **options)
        return lambda *values: f(**dict(zip(self.names, values, strict=True)))

    def state(self, x, w, *stacks):
        x, w, state = x.double(), w.double(), twin.zero_state(self.n_wires)
        for wire, pair in zip(self.prepared, (x, w[1:]), strict=False):
            column = (pair / (pair * pair).sum(-1, keepdim=True).sqrt())[..., None]
            state = twin.apply(state, torch.cat([column, column], -1), [wire])
        for gate in self.opening.bound(x, w):
            state = twin.apply_gate(state, *gate)
        for kind, wires, words, picks, is_controlled, is_inverted, bit in self.steps:
            weights = [w[i] * scale + 0.1 for i, scale in picks]
            if kind == "postselect":
                state = twin.apply_gate(state, "ry", [1.0], wires)
                state = twin.apply(state, np.diag([1 - bit, bit]), wires)
                norm = twin.inner(state, state).sqrt()[..., None]
                state = torch.complex(state.real / norm, state.imag / norm)
                continue
            if kind == "matrix":
                matrix = stacks[self.widths.index(len(words[0]))][..., bit, :, :]
            else:
                time = -1 if kind == "special_unitary" else x[..., bit].tanh()
                matrix = self.exponential(words, [time * weight for weight in weights])
            matrix = torch.complex(matrix.real, -matrix.imag).mT if is_inverted else matrix
            state = twin.apply(state, controlled(matrix) if is_controlled else matrix, wires)
        return state

    def outputs(self, *values, with_state=True):
        state, case = self.state(*values), self.opening
        means = torch.stack([twin.expval(state, terms) for terms in case.sums], -1)
        smooth = means, twin.var(state, case.sums[1]), twin.probs(state, case.marginal)
        return (*smooth, state) if with_state else smooth
