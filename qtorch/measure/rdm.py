"""Plans the spin-summed reduced density matrices (RDMs) of fermions, from Pauli expectations.

    rdm(1)[p, q] = <a^H_q a_p>,    rdm(2)[p, q, r, s] = <a^H_p a^H_r a_s a_q>

Both are summed over the spins, with one spin for p and q and one for r and s, as in PySCF's
`make_rdm12`. Of n orbitals, orbital i is the wires i and i + n. Each entry is a fixed combination
of Pauli strings, so the readout is the expectation of each string, (*batch, strings), and torch
gathers and adds those. The result is complex, of shape (*batch, n, n) or (*batch, n, n, n, n).
Entries that are equal by the symmetry [p, q, r, s] = [r, s, p, q] = conj([q, p, s, r]) are computed
only once.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.integrals import ONE_ELECTRON, TWO_ELECTRON, integral_strings
from qtorch.devices import ir, memory
from qtorch.devices.caches import cached
from qtorch.devices.tensors import add_up, constant, take
from qtorch.measure.requests import MeasurementPlan

MOST_RDM2_ORBITALS = 24
"""`rdm(2)` measures about 5 n**4 Pauli strings, and planning them takes 20 seconds for n = 20."""

_SYMMETRIES: dict[int, list[tuple[int, ...]]] = {
    1: [(0, 1), (1, 0)],
    2: [(0, 1, 2, 3), (2, 3, 0, 1), (1, 0, 3, 2), (3, 2, 1, 0)],
}
"""For each rank, the orders of axes that keep the RDM, and then as many that conjugate it."""


@cached(256 << 20, 8)
def plan_rdm(rank: int, n_wires: int) -> MeasurementPlan:
    """Return the plan of `rdm(rank)` on a circuit of `n_wires`."""
    n, is_odd = divmod(n_wires, 2)
    if is_odd:
        raise ValueError(f"rdm: needs two wires for each orbital, one for each spin; got {n_wires}")
    if rank == 2 and n > MOST_RDM2_ORBITALS:
        raise ValueError(f"rdm(2): takes at most {MOST_RDM2_ORBITALS} orbitals; got {n}")
    size, subject = n ** (2 * rank), f"the tables of rdm({rank}) on {n} orbitals"
    memory.require((6000 + 200 * n) * size, torch.device("cpu"), subject, "use fewer orbitals")
    flat = np.arange(size).reshape((n,) * 2 * rank)
    images = np.stack([flat.transpose(order).ravel() for order in _SYMMETRIES[rank]])
    entries, sources = np.unique(images.min(0), return_inverse=True)
    signs = np.where(images.argmin(0) < rank, 1, -1)
    spins = ONE_ELECTRON["one"] if rank == 1 else TWO_ELECTRON["two"]
    strings, matrix = integral_strings(n, spins, entries)
    matrix = matrix.tocoo()
    # <a^H_q a_p> is the conjugate of <a^H_p a_q>, and the two-electron operators hold a half.
    data = matrix.data.conj() if rank == 1 else 2 * matrix.data
    parts = np.stack([data.real, data.imag], 1)
    kept, is_imaginary = np.nonzero(parts)
    rows, places, weights = matrix.row[kept], 2 * matrix.col[kept] + is_imaginary, parts[parts != 0]

    def finish(values: Tensor, *_: Any) -> Tensor:
        terms = take(values, rows) * constant(weights, values.dtype, values.device)
        pairs = add_up(terms, places, 2 * len(entries))
        imaginary = take(pairs, 2 * sources + 1) * constant(signs, values.dtype, values.device)
        whole = torch.complex(take(pairs, 2 * sources), imaginary)
        return torch.unflatten(whole, -1, (n,) * 2 * rank)

    readout = ir.Expectations(tuple([((1.0, word),) for word in strings]))
    return MeasurementPlan(readout, finish, n_temporaries=3 * len(rows) + 6 * size)
