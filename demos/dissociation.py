"""Find a molecule's dissociation curve by UCCSD, beside Hartree-Fock and exact diagonalisation."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from pyscf import ao2mo, fci, gto, scf

import qtorch as qt

MOLECULES = {
    "LiH": ("Li 0 0 0; H 0 0 {r}", 1.0, 4.0),
    "H2O": ("O 0 0 0; H {x} 0 {z}; H -{x} 0 {z}", 0.7, 2.0),
}
"""The geometry, and the shortest and the longest bond, in angstrom."""
HALF_ANGLE = np.radians(104.5 / 2)
CHEMICAL_ACCURACY = 1.6e-3


def hartree_fock(geometry: str, r: float) -> Any:
    atoms = geometry.format(r=r, x=r * np.sin(HALF_ANGLE), z=r * np.cos(HALF_ANGLE))
    return scf.RHF(gto.M(atom=atoms, basis="sto-3g", verbose=0)).run()


def uccsd_energy(field: Any) -> float:
    """Return the lowest energy that L-BFGS finds, starting from the Hartree-Fock state."""
    molecule, orbitals = field.mol, field.mo_coeff
    one, two = orbitals.T @ field.get_hcore() @ orbitals, ao2mo.kernel(molecule, orbitals)
    hamiltonian = qt.molecular_hamiltonian(molecule.energy_nuc(), one, two)
    n, pairs = len(one), range(molecule.nelectron // 2)
    occupied = [*pairs, *[n + orbital for orbital in pairs]]
    w = qt.Parameter("w", len(qt.templates.excitations(2 * n, occupied)))
    circuit = qt.templates.uccsd(qt.Circuit(2 * n), w, occupied)
    energy = qt.QuantumLayer(circuit, qt.expval(hamiltonian), init="zeros", dtype=torch.float64)
    optimizer = torch.optim.LBFGS(
        energy.parameters(), max_iter=300, tolerance_change=1e-10, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        (value := energy()).backward()
        return value

    optimizer.step(loss)
    return float(energy().item())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--molecule", choices=MOLECULES, default="LiH")
    parser.add_argument("--points", type=int, default=16, choices=range(2, 101), metavar="2..100")
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args(argv)
    geometry, *ends = MOLECULES[arguments.molecule]
    bonds = np.linspace(ends[0], ends[1], arguments.points)
    fields = [hartree_fock(geometry, r) for r in bonds]
    exact = np.array([fci.addons.fix_spin(fci.FCI(each), ss=0).kernel()[0] for each in fields])
    began = time.perf_counter()
    found = np.array([uccsd_energy(each) for each in fields])
    seconds, errors, lowest = time.perf_counter() - began, found - exact, exact.argmin()
    print(f"{len(bonds)} geometries by UCCSD in {seconds:.1f} s")
    print(f"near equilibrium, at {bonds[lowest]:.2f} angstrom: error {errors[lowest]:.1e} hartree")
    print(f"largest error on the curve: {errors.max():.1e} hartree")

    figure = Figure((10, 4.2), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    mean_field = np.array([each.e_tot for each in fields])
    curves.plot(bonds, mean_field, "--", label="Hartree-Fock")
    curves.plot(bonds, found, "o", label="UCCSD")
    curves.plot(bonds, exact, "k", label="exact diagonalisation")
    curves.set(title=f"{arguments.molecule} in STO-3G", ylabel="energy, hartree")
    gaps.semilogy(bonds, mean_field - exact, "--", label="Hartree-Fock")
    gaps.semilogy(bonds, abs(errors), "o", label="UCCSD")
    gaps.axhline(CHEMICAL_ACCURACY, color="grey", linestyle=":", label="1.6 millihartree")
    gaps.set(title="Above the exact energy", ylabel="hartree")
    for axes in (curves, gaps):
        axes.set(xlabel="bond length, angstrom")
        axes.legend()
    arguments.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := arguments.output / "dissociation.png")
    print(f"saved {path}")


if __name__ == "__main__":
    main()
