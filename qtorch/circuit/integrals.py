"""One array of molecular integrals: its packings, its symmetries, and its Pauli coefficients.

One-electron integrals h[p, q] weight a^H_p a_q, and two-electron integrals (pq|rs), in chemists'
order, weight a^H_p a^H_r a_s a_q / 2. The coefficient of each Pauli string in that operator is a
fixed linear function of the entries (devices/algebra/fermions.py). For integrals that are trained
or batched, an observable's terms refer to those coefficients, and each call computes them all with
one gather and one scatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from qtorch.circuit import origins, storage
from qtorch.circuit.parameter import Entries, Expression, Parameter, as_expression, entry_of
from qtorch.devices import memory
from qtorch.devices.algebra.fermions import MOST_ORBITALS, ladder_strings
from qtorch.devices.algebra.paulis import PauliString, Term
from qtorch.devices.caches import cached
from qtorch.devices.checks import refuse_where
from qtorch.devices.tensors import add_up, constant, take

Spins = tuple[tuple[int, ...], ...]
"""The spins that a sum runs over: (s,) for each one-electron operator, or (s, t) for two."""

_PRODUCT_BYTES = 1500
"""About what it takes to expand one product of four ladder operators."""

TRAINED_TOLERANCE = 1e-4
"""How far from symmetric trained integrals may be, relative to the largest, or to 1."""

ONE_ELECTRON: dict[str, Spins] = {"one": ((0,), (1,)), "one[0]": ((0,),), "one[1]": ((1,),)}
TWO_ELECTRON: dict[str, Spins] = {
    "two": ((0, 0), (0, 1), (1, 0), (1, 1)),
    "two[0]": ((0, 0),),
    "two[1]": ((0, 1),),
    "two[2]": ((1, 1),),
}
"""The spins of each array, by the name that errors give it."""

_SPINS = ONE_ELECTRON | TWO_ELECTRON

_OTHER_ORDERS = {"physicists'": (0, 2, 1, 3), "PennyLane's and OpenFermion's": (0, 3, 1, 2)}


def _triangular_index(n: int) -> np.ndarray:
    """Return the position of each (p, q), of shape (n, n), in a lower triangle packed by rows."""
    high, low = np.maximum(*np.indices((n, n))), np.minimum(*np.indices((n, n)))
    return high * (high + 1) // 2 + low


def packings(name: str, n: int) -> list[tuple[int, ...]]:
    """Return the shapes that an array of integrals over n orbitals may have."""
    pairs = n * (n + 1) // 2
    if name in ONE_ELECTRON:
        return [(n, n)]
    shapes = [(n,) * 4, (n * n, n * n), (pairs, pairs), (pairs * (pairs + 1) // 2,)]
    return shapes[:3] if name == "two[1]" else shapes


def unpacked(array: np.ndarray, name: str, n: int) -> np.ndarray:
    """Return an array with one of the `packings` as (n, n) or (n, n, n, n)."""
    if name in ONE_ELECTRON:
        return array
    if array.size == n**4:
        return array.reshape(n, n, n, n)
    if array.ndim == 1:
        array = array[_triangular_index(n * (n + 1) // 2)]
    return array[_triangular_index(n)][..., _triangular_index(n)]


def _integral_strings(n: int, spins: Spins, entries: np.ndarray) -> tuple[list[PauliString], Any]:
    rank = len(spins[0])
    orbitals = np.stack(np.unravel_index(entries, (n,) * 2 * rank), 1)
    order, letters = ([0, 1], "+-") if rank == 1 else ([0, 2, 3, 1], "++--")
    modes = np.concatenate([(orbitals + n * np.repeat(own, 2))[:, order] for own in spins])
    strings, matrix = ladder_strings((letters, each) for each in map(tuple, modes.tolist()))
    spread = scipy.sparse.vstack([scipy.sparse.eye_array(len(entries)) / rank] * len(spins))
    return strings, matrix @ spread


@cached(256 << 20, 16)
def _all_integral_strings(n: int, spins: Spins) -> tuple[list[PauliString], Any]:
    return _integral_strings(n, spins, np.arange(n ** (2 * len(spins[0]))))


def integral_strings(
    n: int, spins: Spins, entries: np.ndarray | None = None
) -> tuple[list[PauliString], Any]:
    """Expand the operators that integrals over n spatial orbitals weight, summed over `spins`.

    They are a^H_p a_q for the entry [p, q], and a^H_p a^H_r a_s a_q / 2 for [p, q, r, s].

    Args:
        entries: the flat indices of the integrals, or None for all.

    Returns:
        The Pauli strings, and their complex weights as a sparse array (strings, entries).
    """
    count = n ** (2 * len(spins[0])) if entries is None else len(entries)
    needed, subject = (
        (_PRODUCT_BYTES + 20 * n) * len(spins) * count,
        f"the Pauli strings of {n} orbitals",
    )
    memory.require(needed, torch.device("cpu"), subject, "use fewer orbitals")
    return (
        _all_integral_strings(n, spins) if entries is None else _integral_strings(n, spins, entries)
    )


def _permuted(pairs: Tensor, order: Sequence[int]) -> Tensor:
    first = pairs.ndim - 1 - len(order)
    return pairs.permute(*range(first), *[first + axis for axis in order], -1)


def require_symmetric(pairs: Tensor, name: str, tolerance: float) -> None:
    """Raise unless unpacked integrals, with a last axis of (real, imaginary), have their symmetry.

    The fourfold symmetry of complex orbitals suffices, since it makes the operator Hermitian. Real
    integrals that lack the eightfold symmetry are refused if another order of their axes has it.
    """
    rank, owner = 2 if name in ONE_ELECTRON else 4, f"molecular_hamiltonian: {name}"
    signs = constant([1, -1], pairs.dtype, pairs.device)

    def largest(values: Tensor) -> Tensor:
        return values.abs().flatten(-1 - rank).amax(-1)

    allowed = tolerance * largest(pairs).clamp(min=1)
    if rank == 2:
        error = largest(pairs - _permuted(pairs, (1, 0)) * signs)
        rule = "must be symmetric, or Hermitian if it is complex; two entries differ by {}"
        return refuse_where(error > allowed, error, f"{owner} {rule}")

    def errors(two: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distance from the symmetry of complex orbitals, and from that of real ones."""
        error = largest(two - _permuted(two, (1, 0, 3, 2)) * signs)
        if name != "two[1]":
            error = error.maximum(largest(two - _permuted(two, (2, 3, 0, 1))))
        is_real = largest(two[..., 1:]) <= allowed
        return error, error.maximum(largest(two - _permuted(two, (1, 0, 2, 3))) * is_real)

    fourfold, error = errors(pairs)
    rule = f"{owner} must have the chemists' symmetry, (pq|rs) = (qp|rs) = (rs|pq)"
    for source, order in _OTHER_ORDERS.items():
        is_meant = (error > allowed) & (errors(_permuted(pairs, order))[1] <= allowed)
        advice = f"; from {source} order, as it seems to be, pass two.transpose{order}"
        refuse_where(is_meant, error, rule + advice)
    advice = ", or (pq|rs) = (rs|pq) = conj((qp|sr)) if it is complex; two entries differ by {}"
    refuse_where(fourfold > allowed, fourfold, rule + advice)


def imaginary_part(tensor: Tensor) -> tuple[Tensor, int]:
    """Return a view and a sign, whose product is a complex tensor's imaginary part.

    The `imag` of a lazy conjugate is a lazy negation, which `vmap` does not support.
    """
    return (tensor.conj().imag, -1) if tensor.is_conj() else (tensor.imag, 1)


class IntegralLayout(NamedTuple):
    """All that an array of trained integrals is, but for its values."""

    name: str
    """A key of ONE_ELECTRON or TWO_ELECTRON."""
    n: int
    shape: tuple[int, ...]
    """One of the `packings`."""
    is_complex: bool
    entries: tuple[int, ...] = ()
    """The flat entries that are read of a Parameter, or () for all of a Parameter or a tensor."""

    def places(self) -> np.ndarray:
        """Return where each integral, (n, n) or (n, n, n, n), lies in the flattened array."""
        flat = np.array(self.entries) if self.entries else np.arange(math.prod(self.shape))
        return unpacked(flat.reshape(self.shape), self.name, self.n)

    def require_symmetric(self, pairs: Tensor) -> None:
        """Check values of shape (..., entries, 2), where 2 is (real, imaginary)."""
        places = self.places()
        whole = take(pairs.detach().mT, places.ravel()).mT.unflatten(-2, places.shape)
        require_symmetric(whole, self.name, TRAINED_TOLERANCE)

    def coefficients(self, pairs: Tensor) -> Tensor:
        """Map values (..., entries, 2) to the coefficients of the Pauli strings, (..., strings)."""
        self.require_symmetric(pairs)
        strings, rows, columns, weights = _linear_map(self)
        terms = take(pairs.flatten(-2), columns) * constant(weights, pairs.dtype, pairs.device)
        return add_up(terms, rows, len(strings))

    @property
    def n_strings(self) -> int:
        return len(_linear_map(self)[0])

    @property
    def n_temporaries(self) -> int:
        """About how many real numbers `coefficients` and its gradient hold for each sample."""
        return 3 * len(_linear_map(self)[1]) + 8 * self.places().size


@cached(256 << 20, 32)
def _linear_map(
    layout: IntegralLayout,
) -> tuple[list[PauliString], np.ndarray, np.ndarray, np.ndarray]:
    """Return the strings, and the rows, columns and values of the map from pairs to their weights.

    Only the operator's Hermitian part is kept, whose weights are the real parts.
    """
    strings, matrix = integral_strings(layout.n, _SPINS[layout.name])
    matrix = matrix.tocoo()
    parts = np.stack([matrix.data.real, -matrix.data.imag * layout.is_complex], 1)
    kept, is_imaginary = np.nonzero(parts)
    used, rows = np.unique(matrix.row[kept], return_inverse=True)
    columns = 2 * layout.places().ravel()[matrix.col[kept]] + is_imaginary
    scale = 2.0 if layout.name == "two[1]" else 1.0  # it stands for beta-alpha too
    return [strings[i] for i in used.tolist()], rows, columns, scale * parts[kept, is_imaginary]


def constant_terms(array: np.ndarray, name: str) -> list[Term]:
    """Return the Pauli sum of constant, unpacked integrals."""
    (entries,) = np.nonzero(array.ravel())
    is_dense = 4 * len(entries) > array.size  # then the cached table of all entries serves
    strings, matrix = integral_strings(len(array), _SPINS[name], None if is_dense else entries)
    weights = (matrix @ (array.ravel() if is_dense else array.ravel()[entries])).real
    return [*map(Term, (weights * (2 if name == "two[1]" else 1)).tolist(), strings)]


class TrainedIntegrals:
    """An array of integrals that each call reads: a captured tensor, or a Parameter."""

    def __init__(self, source: Tensor | Parameter, layout: IntegralLayout) -> None:
        self.source, self.layout, self.n_strings = source, layout, layout.n_strings

    @staticmethod
    def of(given: Tensor | Entries, name: str, n: int, shape: tuple[int, ...]) -> TrainedIntegrals:
        if isinstance(given, Entries):
            entries = () if isinstance(given, Parameter) else given._positions.ravel().tolist()
            return TrainedIntegrals(
                given._parameter, IntegralLayout(name, n, shape, True, (*entries,))
            )
        layout = IntegralLayout(name, n, shape, given.is_complex())
        flat = given.detach().flatten(given.ndim - len(shape))
        flat = flat.to(torch.promote_types(flat.dtype, torch.complex64)).resolve_conj()
        layout.require_symmetric(torch.view_as_real(flat))
        return TrainedIntegrals(origins.note(given), layout)

    def terms(self) -> list[Term]:
        strings = _linear_map(self.layout)[0]
        return [Term(1.0, word, (IntegralCoefficient(self, i),)) for i, word in enumerate(strings)]

    @cached_property
    def expressions(self) -> list[Expression]:
        """Each string's coefficient as an expression. A Parameter's entries count as real there."""
        strings, rows, columns, weights = _linear_map(self.layout)
        source, entries = self.source, dict[int, Expression]()
        with origins.recording():
            for column in np.unique(columns).tolist():
                entry, is_imaginary = divmod(column, 2)
                if isinstance(source, Tensor):
                    part, sign = imaginary_part(source) if is_imaginary else (source.real, 1)
                    index: Any = map(int, np.unravel_index(entry, self.layout.shape))
                    entries[column] = sign * as_expression(part[(..., *index)])
                elif not is_imaginary:
                    entries[column] = entry_of(source, entry)
        totals = [as_expression(0.0)] * len(strings)
        for row, column, weight in zip(rows.tolist(), columns.tolist(), weights, strict=True):
            if column in entries:
                totals[row] = totals[row] + float(weight) * entries[column]
        return totals

    def stored(self) -> tuple[Any, ...]:
        return self.source, *self.layout

    @staticmethod
    def restore(source: Any, *fields: Any) -> TrainedIntegrals:
        """Undo `stored`, and check what a file holds."""
        name, n, shape, _, entries = layout = IntegralLayout(*fields)
        hash(layout)
        storage.require(name in _SPINS and 0 < n <= MOST_ORBITALS, layout)
        storage.require(
            shape in packings(name, n) and isinstance(source, Tensor | Parameter), layout
        )
        if entries:
            storage.require(
                isinstance(source, Parameter) and len(entries) == math.prod(shape), name
            )
            storage.require(all(each in range(source._n_entries) for each in entries), name)
        else:
            own = source.shape[-len(shape) :] if isinstance(source, Tensor) else source.shape
            storage.require(tuple(own) == shape, layout)
        return TrainedIntegrals(source, layout)


class IntegralCoefficient(NamedTuple):
    """The coefficient of one Pauli string, in the operator of some trained integrals."""

    integrals: TrainedIntegrals
    string: int

    @property
    def expression(self) -> Expression:
        return self.integrals.expressions[self.string]

    def __repr__(self) -> str:
        return f"f({self.integrals.layout.name})"
