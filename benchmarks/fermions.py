"""LUCJ and a Hubbard model, beside ffsim. A builder returns a step, which gives the energy.

qtorch's step includes the gradient by all weights. ffsim has no gradient, so its step has none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from contestants import Step, Unsupported
from workloads import Hubbard, Lucj, Molecule

FFSIM = "ffsim without a gradient"


def _with_gradient(energy: Callable[..., Any], arrays: Any, device: str, dtype: str) -> Step:
    import torch

    leaves = [torch.from_numpy(each.astype(dtype)).to(device).requires_grad_() for each in arrays]

    def step() -> list[Any]:
        torch.autograd.grad(value := energy(*leaves), leaves)
        return [value.detach().cpu()]

    return step


def _import_ffsim(device: str, dtype: str) -> Any:
    if device != "cpu" or dtype != "float64":
        raise Unsupported("it computes in float64 on the CPU")
    import ffsim

    return ffsim


def qtorch_lucj(job: Lucj, dtype: str) -> Step:
    import torch

    import qtorch as qt

    n, (generators, phases) = job.orbitals, job.weights()
    u, w = qt.Parameter("u", generators.shape), qt.Parameter("w", phases.shape)
    circuit = qt.Circuit(2 * n).x([first + i for first in (0, n) for i in range(job.pairs)])
    for layer in range(job.rotations):
        for angle, wires in zip(w[layer - 1], job.couplings(), strict=True) if layer else ():
            circuit.cp(angle, *wires)
        circuit.orbital_rotation(u[layer], range(n)).orbital_rotation(u[layer], range(n, 2 * n))
    f = qt.QNode(circuit, qt.expval(qt.molecular_hamiltonian(*Molecule(n).integrals())))

    def energy(k: Any, w: Any) -> Any:
        return f(u=torch.matrix_exp(torch.complex(k - k.mT, k + k.mT)), w=w)

    return _with_gradient(energy, (generators, phases), job.device, dtype)


def ffsim_lucj(job: Lucj, dtype: str) -> Step:
    """With each layer of phases as one diagonal Coulomb evolution."""
    ffsim = _import_ffsim(job.device, dtype)
    from pyscf import ao2mo
    from scipy.linalg import expm

    n, electrons, (generators, phases) = job.orbitals, (job.pairs,) * 2, job.weights()
    core, one, two = Molecule(n).integrals()
    hamiltonian = ffsim.MolecularHamiltonian(one, ao2mo.restore(1, two, n), core)
    operator = ffsim.linear_operator(hamiltonian, n, electrons)

    def step() -> list[Any]:
        state = ffsim.hartree_fock_state(n, electrons)
        for layer, k in enumerate(generators):
            if layer:
                couplings = np.zeros((2 * n, 2 * n))
                couplings[*np.transpose(job.couplings())] = phases[layer - 1]
                couplings += couplings.T
                blocks = couplings[:n, :n], couplings[:n, n:], couplings[n:, n:]
                state = ffsim.apply_diag_coulomb_evolution(
                    state, blocks, -1, n, electrons, copy=False
                )
            u = expm(k - k.T + 1j * (k + k.T))
            state = ffsim.apply_orbital_rotation(state, u, n, electrons, copy=False)
        return [np.vdot(state, operator @ state).real]

    return step


def qtorch_hubbard(job: Hubbard, dtype: str) -> Step:
    """From Pauli strings alone, so that it has to find the structure itself."""
    import qtorch as qt

    n, angles = job.side**2, job.angles()
    hops = [(letter + "Z" * (q - p - 1) + letter, p, q) for p, q in job.edges() for letter in "XY"]
    w = qt.Parameter("w", angles.shape)
    circuit = qt.Circuit(2 * n).x([first + i for first in (0, n) for i in job.occupied()])
    for layer in w:
        for first in (0, n):
            for index, (word, p, q) in enumerate(hops):
                circuit.pauli_rot(layer[index // 2], word, range(first + p, first + q + 1))
        for site, angle in enumerate(layer[-n:]):
            for word, sign in (("ZI", 1), ("IZ", 1), ("ZZ", -1)):
                circuit.pauli_rot(sign * angle / 2, word, [site, site + n])
    terms = [
        (-0.5, word, range(first + p, first + q + 1)) for first in (0, n) for word, p, q in hops
    ]
    signs = {"II": 1, "ZI": -1, "IZ": -1, "ZZ": 1}
    terms += [
        (s * job.repulsion / 4, word, range(i, 2 * n, n))
        for i in range(n)
        for word, s in signs.items()
    ]
    f = qt.QNode(circuit, qt.expval(qt.pauli_sum(terms)))
    return _with_gradient(lambda w: f(w=w), [angles], job.device, dtype)


def ffsim_hubbard(job: Hubbard, dtype: str) -> Step:
    """With each layer's hops multiplied into one orbital rotation, which is its fastest way."""
    ffsim, n, angles = _import_ffsim(job.device, dtype), job.side**2, job.angles()
    electrons, hopping = (len(job.occupied()),) * 2, np.zeros((n, n))
    hopping[*np.transpose(job.edges())] = -1
    on_site = np.stack([np.zeros((n, n)), job.repulsion * np.eye(n)])
    hamiltonian = ffsim.DiagonalCoulombHamiltonian(hopping + hopping.T, on_site)
    operator = ffsim.linear_operator(hamiltonian, n, electrons)

    def step() -> list[Any]:
        state = ffsim.slater_determinant(n, (job.occupied(),) * 2)
        for layer in angles:
            u = np.eye(n, dtype=complex)
            for (p, q), angle in zip(job.edges(), layer, strict=False):
                u[[p, q]] = np.cos(angle) * u[[p, q]] - 1j * np.sin(angle) * u[[q, p]]
            state = ffsim.apply_orbital_rotation(state, u, n, electrons, copy=False)
            blocks = None, np.diag(layer[-n:]), None
            state = ffsim.apply_diag_coulomb_evolution(state, blocks, -1, n, electrons, copy=False)
        return [np.vdot(state, operator @ state).real]

    return step


CONTESTANTS: dict[type, dict[str, Callable[[Any, str], Step]]] = {
    Lucj: {"qtorch": qtorch_lucj, FFSIM: ffsim_lucj},
    Hubbard: {"qtorch": qtorch_hubbard, FFSIM: ffsim_hubbard},
}
