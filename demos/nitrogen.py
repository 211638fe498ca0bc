"""Break the triple bond of N2 by ADAPT-VQE with optimised orbitals, and find the force by autograd.

Six electrons in six orbitals are active. ADAPT-VQE (Grimsley et al., arXiv:1812.11173) grows the
circuit by the excitations whose gradients are largest, and a trained orbital rotation ends it. At
a minimum, the energy's derivative by the bond length is its gradient by the integrals, contracted
with their own derivatives. That is the Hellmann-Feynman theorem.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from copy import deepcopy
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from pyscf import ao2mo, gto, mcscf, scf
from torch import Tensor

import qtorch as qt

N, OCCUPIED = 6, [0, 1, 2, 6, 7, 8]
POOL = [
    [*emptied, *filled]
    for count in (1, 2)
    for emptied, filled in combinations(combinations(range(2 * N), count), 2)
    if [w // N for w in emptied] == [w // N for w in filled] and not {*emptied} & {*filled}
]
"""All single and double excitations that conserve each spin."""
PER_ROUND, STEP = 6, 1e-3
"""How many excitations each round adds, and the step of finite differences, in angstrom."""


class ActiveSpace:
    """PySCF's integrals and CASCI energy, in active orbitals as close as can be to `nearby`'s."""

    def __init__(self, bond: float, nearby: ActiveSpace | None = None) -> None:
        molecule = gto.M(atom=f"N 0 0 0; N 0 0 {bond}", basis="sto-3g", symmetry="D2h", verbose=0)
        field = scf.RHF(molecule)
        field.irrep_nelec = {"Ag": 6, "B1u": 4, "B2u": 2, "B3u": 2}
        casci = mcscf.CASCI(field.run(conv_tol=1e-12), N, N).fix_spin_(ss=0).run()
        self.mean_field, self.exact, orbitals = field.e_tot, casci.e_tot, field.mo_coeff.copy()
        self.active: np.ndarray = orbitals[:, casci.ncore :]
        if nearby:
            left, _, right = np.linalg.svd(self.active.T @ field.get_ovlp() @ nearby.active)
            self.active[:] = self.active @ left @ right
        (one, core), two = casci.get_h1eff(orbitals), ao2mo.restore(1, casci.get_h2eff(orbitals), N)
        self.integrals = [torch.tensor(each, dtype=torch.float64) for each in (core, one, two)]


class Ansatz:
    """The chosen excitations with their angles, and the generator of the orbital rotation."""

    def __init__(self) -> None:
        self.excitations: list[list[int]] = []
        self.angles = torch.zeros(0, dtype=torch.float64)
        self.generator = torch.zeros(N, N, dtype=torch.float64)

    def energy(self, hamiltonian: Any, pool: Sequence[list[int]] = ()) -> Any:
        """Return the energy as a function of the angles and the generator."""
        listed, u = [*self.excitations, *pool], qt.Parameter("u", (N, N))
        w = qt.Parameter("w", len(listed))
        circuit = qt.templates.uccsd(qt.Circuit(2 * N), w, OCCUPIED, listed)
        circuit.orbital_rotation(u, range(N)).orbital_rotation(u, range(N, 2 * N))
        f = qt.QNode(circuit, qt.expval(hamiltonian))
        return lambda angles, k: f(w=angles, u=torch.matrix_exp(k - k.T))

    def minimise(self, hamiltonian: Any, iterations: int) -> float:
        energy = self.energy(hamiltonian)
        leaves = [self.angles.requires_grad_(), self.generator.requires_grad_()]
        optimizer = torch.optim.LBFGS(
            leaves, max_iter=iterations, tolerance_change=1e-12, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            (value := energy(*leaves)).backward()
            return value

        optimizer.step(loss)
        return float(energy(*leaves).item())

    def grow(self, hamiltonian: Any, threshold: float) -> bool:
        """Add the pool's steepest excitations, and return False if none is steep enough."""
        angles = torch.nn.functional.pad(self.angles, (0, len(POOL))).detach().requires_grad_()
        (gradient,) = torch.autograd.grad(
            self.energy(hamiltonian, POOL)(angles, self.generator), angles
        )
        slopes, indices = gradient[len(self.excitations) :].abs().topk(PER_ROUND)
        self.excitations += [POOL[index] for index in indices[slopes > threshold]]
        self.angles = angles.detach()[: len(self.excitations)].clone()
        return bool(slopes[0] > threshold)


def solve(bond: float, space: ActiveSpace, ansatz: Ansatz, threshold: float) -> list[float]:
    """Return the energy, the force by autograd, and the force by the slope of the energy."""
    hamiltonian = qt.molecular_hamiltonian(*space.integrals)
    while ansatz.grow(hamiltonian, threshold):
        ansatz.minimise(hamiltonian, 30)
    energy = ansatz.minimise(hamiltonian, 1000)
    shorter, longer = (ActiveSpace(bond + step, space).integrals for step in (-STEP, STEP))
    length = torch.tensor(bond, dtype=torch.float64, requires_grad=True)
    moving = [
        here + (length - bond) * (after - before) / (2 * STEP)
        for here, before, after in zip(space.integrals, shorter, longer, strict=True)
    ]
    value = ansatz.energy(qt.molecular_hamiltonian(*moving))(ansatz.angles, ansatz.generator)
    (gradient,) = torch.autograd.grad(value, length)
    ends = [deepcopy(ansatz).minimise(qt.molecular_hamiltonian(*e), 100) for e in (shorter, longer)]
    return [energy, -gradient.item(), (ends[0] - ends[1]) / (2 * STEP)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10, choices=range(1, 101), metavar="1..100")
    parser.add_argument("--threshold", type=float, default=5e-4, help="the least slope to add")
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    if not arguments.threshold >= 1e-5:
        parser.error("--threshold must be at least 1e-5")
    bonds, rows, began = np.linspace(0.95, 2.3, arguments.points), [], time.perf_counter()
    print("angstrom  excitations  error, hartree  force by autograd  by the slope")
    for bond in bonds.tolist():
        space, ansatz = ActiveSpace(bond), Ansatz()
        energy, force, slope = solve(bond, space, ansatz, arguments.threshold)
        rows.append([space.mean_field, space.exact, energy, force, slope])
        count, error = len(ansatz.excitations), energy - space.exact
        print(f"{bond:8.2f}  {count:11}  {error:14.1e}  {force:17.5f}  {slope:12.5f}")
    mean_field, exact, energies, forces, slopes = np.transpose(rows)
    print(f"largest error: {abs(energies - exact).max():.1e} hartree")
    print(
        f"largest difference of the forces: {abs(forces - slopes).max():.1e} hartree per angstrom"
    )
    print(f"{time.perf_counter() - began:.0f} s")

    figure = Figure((10, 4.2), layout="constrained")
    curves, pulls = figure.subplots(1, 2)
    curves.plot(bonds, mean_field, "--", label="Hartree-Fock")
    curves.plot(bonds, energies, "o", label="ADAPT-VQE")
    curves.plot(bonds, exact, "k", label="CASCI")
    curves.set(title="N2 in STO-3G, with 6 active orbitals", ylabel="energy, hartree")
    pulls.plot(bonds, forces, "o", color="C1", label="autograd")
    pulls.plot(bonds, slopes, "k", label="slope of the curve")
    pulls.set(title="The force between the atoms", ylabel="hartree per angstrom")
    for axes in (curves, pulls):
        axes.set(xlabel="bond length, angstrom")
        axes.legend()
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "nitrogen.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
