"""Plans the spin-summed reduced density matrices (RDMs) of fermions, from Pauli expectations.

    rdm(1)[p, q] = <a^H_q a_p>,    rdm(2)[p, q, r, s] = <a^H_p a^H_r a_s a_q>

Both are summed over the spins, with one spin for p and q and one for r and s, as in PySCF's
`make_rdm12`. Of n orbitals, orbital i is the wires i and i + n. Each entry is a fixed combination
of Pauli strings, so the readout is the expectation of each string, (*batch, strings), and torch
gathers and adds those. The result is complex, of shape (*batch, n, n) or (*batch, n, n, n, n).
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.integrals import ONE_ELECTRON, TWO_ELECTRON, integral_strings
from qtorch.devices import ir
from qtorch.devices.caches import cached
from qtorch.devices.tensors import add_up, constant, take, to_complex
from qtorch.measure.requests import MeasurementPlan


@cached(256 << 20, 8)
def plan_rdm(rank: int, n_wires: int) -> MeasurementPlan:
    """Return the plan of `rdm(rank)` on a circuit of `n_wires`."""
    n, is_odd = divmod(n_wires, 2)
    if is_odd:
        raise ValueError(f"rdm: needs two wires for each orbital, one for each spin; got {n_wires}")
    strings, matrix = integral_strings(n, ONE_ELECTRON["one"] if rank == 1 else TWO_ELECTRON["two"])
    matrix = matrix.tocoo()
    # <a^H_q a_p> is the conjugate of <a^H_p a_q>, and the two-electron operators hold a half.
    data = matrix.data.conj() if rank == 1 else 2 * matrix.data
    parts = np.stack([data.real, data.imag], 1)
    kept, is_imaginary = np.nonzero(parts)
    rows, places, weights = matrix.row[kept], 2 * matrix.col[kept] + is_imaginary, parts[parts != 0]

    def finish(values: Tensor, *_: Any) -> Tensor:
        terms = take(values, rows) * constant(weights, values.dtype, values.device)
        pairs = add_up(terms, places, 2 * n ** (2 * rank))
        return torch.unflatten(to_complex(pairs), -1, (n,) * 2 * rank)

    return MeasurementPlan(ir.Expectations(tuple([((1.0, word),) for word in strings])), finish)
