"""Random noisy and dynamic circuits, and a judge: a density matrix for each classical value."""

import contextlib
from dataclasses import dataclass

import numpy as np
import scipy.stats
import torch
import twin

import qtorch as qt

ID, X, Y, Z = (torch.tensor(twin.PAULI[letter], dtype=torch.complex128) for letter in "IXYZ")
ZERO, ONE, LOWER = (ID + Z) / 2, (ID - Z) / 2, (X + 1j * Y) / 2
KRAUS = {
    "depolarizing": lambda p: [(1 - p).sqrt() * ID, *[(p / 3).sqrt() * m for m in (X, Y, Z)]],
    "bit_flip": lambda p: [(1 - p).sqrt() * ID, p.sqrt() * X],
    "phase_flip": lambda p: [(1 - p).sqrt() * ID, p.sqrt() * Z],
    "amplitude_damping": lambda p: [ZERO + (1 - p).sqrt() * ONE, p.sqrt() * LOWER],
    "phase_damping": lambda p: [ZERO + (1 - p).sqrt() * ONE, p.sqrt() * ONE],
}
N_BITS = 3


def conjugate(rho, act):
    """Return K rho K^H, where `act` applies K to the last axis."""
    return act(act(rho.mT).mH).conj().resolve_conj()


def channel(rho, matrices, wires):
    return sum(conjugate(rho, lambda s, m=m: twin.apply(s, m, wires)) for m in matrices)


def reduce(rho, wires):
    n = rho.shape[-1].bit_length() - 1
    order = [*wires, *[wire for wire in range(n) if wire not in wires]]
    grid = rho.reshape([2] * 2 * n).permute(*order, *[n + wire for wire in order])
    sizes = 2 ** len(wires), 2 ** (n - len(wires))
    return torch.einsum("iaja->ij", grid.reshape(sizes * 2))


def random_kraus(n_wires, rng):
    size = 2**n_wires
    return scipy.stats.unitary_group.rvs(2 * size, random_state=rng)[:, :size].reshape(
        2, size, size
    )


@dataclass
class RandomProcess:
    """A RandomCircuit with channels of strength p, or measurements, resets and conditions."""

    n_wires: int
    n_gates: int
    seed: int
    noisy: bool = True
    dynamic: bool = False

    def __post_init__(self):
        self.case = twin.RandomCircuit(self.n_wires, self.n_gates, self.seed)
        rng, self.steps = np.random.default_rng(self.seed), []
        kinds = [*KRAUS, "kraus"] * self.noisy + (["measure"] * 4 + ["reset"] * 2) * self.dynamic

        def condition():
            clauses = []
            while self.dynamic and rng.random() < 0.35:
                index = None if rng.random() < 0.4 else int(rng.integers(N_BITS))
                value = int(rng.integers(3 if index is None else 2))
                clauses.append((value, index, bool(rng.random() < 0.6)))
            return clauses

        for position in range(len(self.case.gates) + 1):
            if position < len(self.case.gates):
                self.steps.append(("gate", position, None, condition()))
            if position >= len(self.case.gates) - 1 or rng.random() < 0.5:
                kind, wires = str(rng.choice(kinds)), rng.permutation(self.n_wires).tolist()
                wires = wires[: rng.integers(1, 4) if kind == "kraus" else 1]
                detail = (
                    random_kraus(len(wires), rng) if kind == "kraus" else int(rng.integers(N_BITS))
                )
                self.steps.append((kind, detail, wires, condition()))

    def circuit(self):
        x, w, p = qt.Parameter("x", 2), qt.Parameter("w", 3), qt.Parameter("p", 2)
        circuit, gates = qt.Circuit(self.n_wires).declare(p), list(self.case.bound(x, w))
        if self.dynamic:
            circuit.register("c", N_BITS)
        for kind, detail, wires, clauses in self.steps:
            with contextlib.ExitStack() as stack:
                for value, index, equal in clauses:
                    stack.enter_context(circuit.when("c", value, index, equal=equal))
                if kind == "gate":
                    name, angles, wires, extra = gates[detail]
                    getattr(circuit, name)(*angles, *(wires if extra is None else (extra, wires)))
                elif kind == "kraus":
                    circuit.kraus(detail, wires)
                elif kind in KRAUS:
                    getattr(circuit, kind)([*p, 0.15][detail], *wires)
                else:
                    circuit.measure(*wires, "c", detail) if kind == "measure" else circuit.reset(
                        *wires
                    )
        return circuit

    def branches(self, x, w, p):
        """Return the unnormalised density matrix of each value of the register, for one row."""
        start, gates = twin.zero_state(self.n_wires), list(self.case.bound(x, w))
        branches = {0: torch.outer(start, start)}
        for kind, detail, wires, clauses in self.steps:
            results = []
            for c, rho in branches.items():
                if not all(((c if i is None else c >> i & 1) == v) == eq for v, i, eq in clauses):
                    results.append((c, rho))
                elif kind == "gate":
                    gate = gates[detail]
                    results.append((c, conjugate(rho, lambda s, g=gate: twin.apply_gate(s, *g))))
                elif kind == "measure":
                    results.append((c & ~(1 << detail), channel(rho, [ZERO], wires)))
                    results.append((c | 1 << detail, channel(rho, [ONE], wires)))
                elif kind in KRAUS:
                    strength = [*p, torch.tensor(0.15, dtype=torch.float64)][detail]
                    results.append((c, channel(rho, KRAUS[kind](strength), wires)))
                else:
                    results.append(
                        (c, channel(rho, [ZERO, LOWER] if kind == "reset" else detail, wires))
                    )
            branches = {c: sum(rho for key, rho in results if key == c) for c, _ in results}
        return branches

    def measurements(self, with_matrix=True):
        smooth = (*self.case.measurements(False), *[qt.probs(register="c")] * self.dynamic)
        return (*smooth, qt.density_matrix(self.case.marginal)) if with_matrix else smooth

    def outputs(self, x, w, p, with_matrix=True):
        if x.ndim > 1:
            rows = [self.outputs(row, w, p, with_matrix) for row in x]
            return tuple(map(torch.stack, zip(*rows, strict=True)))
        branches = self.branches(x, w, p)
        rho, sums = sum(branches.values()), self.case.sums
        means = torch.stack([twin.apply_sum(rho.mT, terms).trace().real for terms in sums])
        square = twin.apply_sum(twin.apply_sum(rho.mT, sums[1]), sums[1]).trace().real
        matrix = reduce(rho, self.case.marginal)
        values = torch.stack([branches.get(c, 0 * rho).trace().real for c in range(2**N_BITS)])
        smooth = means, square - means[1] ** 2, matrix.diagonal().real, *[values] * self.dynamic
        return (*smooth, matrix) if with_matrix else smooth


def leaves(*batch):
    p = torch.tensor([0.1, 0.3], dtype=torch.float64, requires_grad=True)
    return twin.random(*batch, 2), twin.random(3), p


def call(f):
    return lambda x, w, p: f(x=x, w=w, p=p)


def derivatives(function, given, order):
    """As twin's, for leaves that a circuit may not use."""

    def padded(*values):
        return (*function(*values), sum(value.sin().sum() for value in values))

    return twin.derivatives(padded, given, order)
