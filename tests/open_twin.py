"""Lindblad's equation by torch.matrix_exp of the Liouvillian, and random open evolutions."""

from dataclasses import dataclass

import numpy as np
import torch
import twin

import qtorch as qt

LOWER = np.array([[0, 1], [0, 0]])


def embedded(matrix, wires, n_wires):
    identity = torch.eye(2**n_wires, dtype=torch.complex128)
    return twin.apply(identity, matrix, wires).mT


def kron(a, b):
    return (a[:, None, :, None] * b[None, :, None, :]).flatten(2).flatten(0, 1)


def evolved(rho, hamiltonian, time, jumps=()):
    """Return exp(time L) rho, for a dense Hamiltonian and (rate, matrix, wires) triples."""
    size = len(rho)
    one = torch.eye(size, dtype=torch.complex128)
    generator = -1j * (kron(hamiltonian, one) - kron(one, hamiltonian.mT))
    for rate, matrix, wires in jumps:
        jump = embedded(matrix, np.atleast_1d(wires).tolist(), size.bit_length() - 1)
        loss = jump.mH @ jump
        sandwich = kron(jump, jump.conj())
        generator = generator + rate * (sandwich - (kron(loss, one) + kron(one, loss.mT)) / 2)
    # One scaling first keeps matrix_exp's derivatives accurate.
    propagator = torch.linalg.matrix_power(torch.matrix_exp(generator * time / 8), 8)
    return (propagator @ rho.flatten()).reshape(size, size)


def dense(word):
    return torch.as_tensor(twin.word_matrix(word)).to(torch.complex128)


def density(factor):
    rho = factor @ factor.mH
    return rho / rho.diagonal(0, -2, -1).sum(-1)[..., None, None].real


@dataclass
class RandomPulse:
    """Slices of random Pauli sums with jumps, of which one is trained, from a mixed state."""

    n_wires: int
    seed: int
    n_slices: int = 2

    def __post_init__(self):
        rng, n = np.random.default_rng(self.seed), self.n_wires
        self.words = ["".join(rng.choice([*"IXYZZ"], n)) for _ in range(4)]
        self.wires = [rng.permutation(n)[:width].tolist() for width in (1, min(n, 2), min(n, 3))]
        self.fixed = rng.normal(0, 0.3, (2 ** min(n, 3),) * 2 + (2,)).view(complex)[..., 0]
        self.rank = int(rng.choice([1, 2**n]))

    def leaves(self, *batch):
        """Return the coefficients, the times, the rates, the matrix and the start's factor."""
        sizes = (2 ** len(self.wires[1]),) * 2, (2**self.n_wires, self.rank)
        positive = (0.1 + torch.rand(shape, dtype=torch.float64) for shape in ((*batch, 1), 2))
        complexes = (0.5 * torch.randn(size, dtype=torch.complex128) for size in sizes)
        found = twin.random(self.n_slices, 3), *positive, *complexes
        return tuple(each.detach().requires_grad_() for each in found)

    def jumps(self, rates, matrix):
        matrices = LOWER, matrix, self.fixed
        return [*zip((rates[0], rates[1], 0.3), matrices, self.wires, strict=True)]

    def circuit(self):
        h, t, rates = (
            qt.Parameter("h", (self.n_slices, 3)),
            qt.Parameter("t", 1),
            qt.Parameter("g", 2),
        )
        matrix = qt.Parameter("matrix", (2 ** len(self.wires[1]),) * 2)
        circuit = qt.Circuit(self.n_wires)
        circuit.prepare_mixed(qt.Parameter("rho", (2**self.n_wires,) * 2))
        for index in range(self.n_slices):
            strings = [qt.pauli_sum([(1.0, word, range(self.n_wires))]) for word in self.words]
            hamiltonian = sum(w * p for w, p in zip([*h[index], 0.7], strings, strict=True))
            circuit.evolve(hamiltonian, t[0], self.jumps(rates, matrix))
        return circuit

    def node(self, *options):
        f = qt.QNode(self.circuit(), qt.density_matrix(), *options)
        return lambda h, t, g, matrix, factor: f(h=h, t=t, g=g, matrix=matrix, rho=density(factor))

    def output(self, h, t, g, matrix, factor):
        if t.ndim > 1:
            return torch.stack([self.output(h, row, g, matrix, factor) for row in t])
        rho = density(factor)
        for weights in h:
            hamiltonian = sum(
                w * dense(p) for w, p in zip([*weights, 0.7], self.words, strict=True)
            )
            rho = evolved(rho, hamiltonian, t[0], self.jumps(g, matrix))
        return rho
