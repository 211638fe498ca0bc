"""Observables: Pauli sums, whose terms may also hold Hermitian matrices and projectors.

    O = sum(weight * coefficients * Pauli string * matrices)

Each summand is a `paulis.Term`, whose factors act on distinct wires. Its weight is a real number,
and its coefficients are captured tensors, expressions of Parameters or functions of trained
integrals (integrals.py). A matrix on k wires is Hermitian, of shape `(2**k, 2**k)`, or a projector
on a bit string. `products.py` implements `@`.

Addition is lazy: a sum refers to its two operands, and is flattened when its terms are first
needed. So n additions take linear time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from qtorch.circuit import origins, products, storage
from qtorch.circuit.checks import as_matrix, as_number, as_wires, require_shallow, shown
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.integrals import IntegralCoefficient, TrainedIntegrals
from qtorch.circuit.parameter import Expression
from qtorch.devices.algebra.paulis import Matrix, PauliString, Term

IMAGINARY_TOLERANCE = 1e-8
"""Chemistry codes leave imaginary parts up to this size in a Hamiltonian's weights."""

_SHOWN_TERMS = 6

_LONGEST_AS_WRITTEN = 10_000
"""A longer sum has its like terms combined, or each `o = o + o` would double them."""

Coefficient = float | Tensor | Expression


def _describe(term: Term) -> str:
    factors = [f"{letter}({wire})" for wire, letter in term.word]
    for wires, _, _, bits in term.matrices:
        given = f"Projector({''.join(map(str, bits))!r}" if bits else "Hermitian(..."
        factors.append(f"{given}, {list(wires)})")
    parts = [] if term.weight == 1 and factors else [f"{term.weight:g}"]
    for each in term.coefficients:
        text = "tensor" if isinstance(each, Tensor) else repr(each)
        parts.append(f"({text})" if " + " in text or " - " in text else text)
    return " * ".join([*parts, " @ ".join(factors)] if factors else parts)


def _scalar(value: Any, word: PauliString = ()) -> Term:
    """Return a Pauli string, by default the identity, times a number, tensor or expression."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"an observable's coefficient must be real; got {value.dtype}")
        return Term(1.0, word, (origins.note(value),))
    if isinstance(value, Expression):
        value._as_data(id)  # raises for an array of entries
        # Multiplying by 1 turns Entries into a plain Expression, which is the form that is stored.
        return Term(1.0, word, (value * 1,))
    if isinstance(value, Observable):
        raise TypeError("multiply observables with @, as in Z(0) @ Z(1)")
    if isinstance(value, (complex, np.complexfloating)):
        given = complex(value)
        if abs(given.imag) <= IMAGINARY_TOLERANCE * max(1, abs(given.real)):
            value = given.real
    number = as_number(value, "an observable's coefficient")
    if number is None:
        raise TypeError(
            "an observable's coefficient must be a real number or a tensor; "
            f"got {type(value).__name__}. An expression of Parameters also serves"
        )
    return Term(number, word)


def _read_matrix(given: Any, wires: Any) -> Matrix:
    """Rebuild and check a stored matrix: a projector's bits, constant bytes, or a tensor."""
    if isinstance(given, tuple):
        return Projector(given, wires)._terms[0].matrices[0]
    matrix = Matrix(wires, captured=given) if isinstance(given, Tensor) else Matrix(wires, given)
    shape = (matrix.array if matrix.captured is None else matrix.captured).shape
    storage.require(shape[-2:] == (1 << len(wires),) * 2, f"a matrix of shape {shape}")
    return matrix


def _read_coefficient(stored: Any, arrays: Sequence[TrainedIntegrals]) -> Any:
    """Check a tensor or an expression, or rebuild (position in `arrays`, index of a string)."""
    if isinstance(stored, (Tensor, Expression)):
        return stored
    integrals, string = arrays[stored[0]], stored[1]
    storage.require(type(string) is int and 0 <= string < integrals.n_strings, stored)
    return IntegralCoefficient(integrals, string)


def _read_term(stored: Any, arrays: Sequence[TrainedIntegrals]) -> Term:
    """Rebuild and check a stored term."""
    weight, word, coefficients, matrices = stored
    found = tuple([_read_matrix(*each) for each in matrices])
    factors = tuple([_read_coefficient(each, arrays) for each in coefficients])
    term = Term(float(weight), tuple(sorted(word)), factors, found)
    if term.wires:
        as_wires(term.wires, "an observable")
    storage.require({letter for _, letter in word} <= set("XYZ"), word)
    storage.require(sum(bool(matrix.bits) for matrix in found) <= 1, matrices)
    return term


class Observable:
    """A Hermitian operator, built from X, Y, Z, Hermitian, Projector and pauli_sum.

    Observables combine by `@`, `+`, `-` and `*`. A coefficient is a number, a tensor or an
    expression of Parameters, and a tensor's shape is a batch shape. Adding a bare coefficient adds
    that multiple of the identity.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave the arithmetic to these methods

    def __init__(
        self,
        terms: tuple[Term, ...],
        parts: tuple[Observable, ...] = (),
        copies: origins.Copies | None = None,
    ) -> None:
        # A lazy sum has parts and no terms. One attribute holds all three, so that flattening
        # replaces them atomically.
        self._content = terms, parts, copies or {}

    def _flattened(self) -> tuple[tuple[Term, ...], origins.Copies]:
        """Return the terms and the copied tensors, flattening a lazy sum first."""
        if self._content[1]:
            self._content = _flatten_sum(self)
        terms, _, copies = self._content
        return terms, copies

    @property
    def _terms(self) -> tuple[Term, ...]:
        return self._flattened()[0]

    @property
    def _copies(self) -> origins.Copies:
        """The tensors that the matrices were copied or computed from; see `origins.py`."""
        return self._flattened()[1]

    @staticmethod
    def _of(value: Observable | Coefficient) -> Observable:
        return value if isinstance(value, Observable) else Observable((_scalar(value),))

    @untraced
    def __matmul__(self, other: Observable) -> Observable:
        if not isinstance(other, Observable):
            raise TypeError(f"@ joins two observables; got {type(other).__name__}")
        (left, first), (right, second) = self._flattened(), other._flattened()
        copies = first | second
        if any([term.matrices for term in left + right]):
            copies |= origins.copies_of(*products.multiplied_matrices(left, right))
        return Observable(products.hermitian_product(left, right), (), copies)

    def __mul__(self, other: Coefficient) -> Observable:
        scale, _, added, _ = _scalar(other)
        terms = [Term(scale * w, word, own + added, rest) for w, word, own, rest in self._terms]
        if added:
            products.require_few_coefficients(terms)
        return Observable(tuple(terms), (), self._copies)

    def __truediv__(self, other: Any) -> Observable:
        if isinstance(other, Tensor):  # 1 / other would not follow the tensor's updates
            raise TypeError(
                "an observable is divided by numbers only, or by expressions of Parameters; "
                "multiply it by a tensor"
            )
        return self * (1 / other)

    def __add__(self, other: Observable | Coefficient) -> Observable:
        if type(other) is int and other == 0:  # sum() starts from 0
            return self
        return Observable((), (self, self._of(other)))

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> Observable:
        return self * -1

    def __sub__(self, other: Observable | Coefficient) -> Observable:
        return self + -self._of(other)

    def __rsub__(self, other: Coefficient) -> Observable:
        return -self + other

    def __getstate__(self) -> dict[str, Any]:
        def stored(matrix: Matrix) -> tuple[Any, ...]:
            return matrix.bits or matrix.constant or matrix.captured, matrix.wires

        def factor(each: Any) -> Any:
            if not isinstance(each, IntegralCoefficient):
                return each
            return arrays.setdefault(each.integrals, len(arrays)), each.string

        arrays: dict[TrainedIntegrals, int] = {}
        terms = [
            (t.weight, t.word, tuple(map(factor, t.coefficients)), [*map(stored, t.matrices)])
            for t in self._terms
        ]
        trained = {"integrals": [each.stored() for each in arrays]} if arrays else {}
        return storage.stamped(terms=terms, **trained, **origins.store(self._copies))

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "observable") as data:
            arrays = [TrainedIntegrals.restore(*each) for each in data.get("integrals", ())]
            terms = tuple(_read_term(term, arrays) for term in data["terms"])
            self._content = terms, (), origins.restore(data)

    def __repr__(self) -> str:
        shown = [*map(_describe, self._terms[:_SHOWN_TERMS])]
        if hidden := len(self._terms) - len(shown):
            shown.append(f"... ({hidden} more terms)")
        return " + ".join(shown)


def _flatten_sum(total: Observable) -> tuple[tuple[Term, ...], tuple[()], origins.Copies]:
    """Return a lazy sum's content as (terms, no parts, copied tensors).

    A short sum keeps its terms as written. In a long sum, an operand that recurs is read once and
    scaled by its count, and like terms are combined.
    """
    terms, copies, waiting = list[Term](), origins.Copies(), [total]
    while waiting and len(terms) <= _LONGEST_AS_WRITTEN:
        own, parts, copied = waiting.pop()._content
        terms += own
        copies |= copied
        waiting += reversed(parts)
    if len(terms) <= _LONGEST_AS_WRITTEN:
        return tuple(terms), (), copies
    terms = []
    for (own, _, copied), count in _count_parts(total):
        terms += own if count == 1 else [term._replace(weight=count * term.weight) for term in own]
        copies |= copied
    return products.combine_like_terms(terms), (), copies


def _count_parts(total: Observable) -> list[tuple[Any, float]]:
    """Return (content, number of occurrences) for each distinct operand, from left to right.

    The operands form a directed acyclic graph, in which this counts the paths from `total`.
    """
    contents: dict[Observable, Any] = {}
    finished, waiting = list[Observable](), [(total, False)]
    while waiting:
        part, is_finished = waiting.pop()
        if is_finished:
            finished.append(part)
        elif part not in contents:
            contents[part] = content = part._content
            waiting += [(part, True), *[(inner, False) for inner in reversed(content[1])]]
    counts = dict.fromkeys(contents, 0.0) | {total: 1.0}
    for part in reversed(finished):  # a sum comes before all of its parts
        for inner in contents[part][1]:
            counts[inner] += counts[part]
    return [(contents[part], count) for part, count in counts.items()]


def _pauli(letter: str, wire: int) -> Observable:
    (wire,) = as_wires((wire,), letter)
    return Observable((Term(1.0, ((wire, letter),)),))


def X(wire: int) -> Observable:
    """Return the Pauli X matrix, `[[0, 1], [1, 0]]`, on a wire."""
    return _pauli("X", wire)


def Y(wire: int) -> Observable:
    """Return the Pauli Y matrix, `[[0, -i], [i, 0]]`, on a wire."""
    return _pauli("Y", wire)


def Z(wire: int) -> Observable:
    """Return the Pauli Z matrix, `[[1, 0], [0, -1]]`, on a wire.

    >>> 0.5 * qt.Z(0) @ qt.Z(1) - qt.X(2)
    0.5 * Z(0) @ Z(1) + -1 * X(2)
    """
    return _pauli("Z", wire)


@untraced
def Hermitian(matrix: Any, wires: int | Sequence[int]) -> Observable:
    """Return the observable of a Hermitian matrix of shape `(2**k, 2**k)` on k wires.

    `evolve` also takes a batch of matrices, of shape `(*batch, 2**k, 2**k)`.

    The first of `wires` is the most significant bit. A matrix that requires grad is differentiated,
    except by parameter shift. Any other matrix is copied, and a call raises if the tensor that it
    was copied from has changed.

    >>> qt.QNode(qt.Circuit(1).h(0), qt.expval(qt.Hermitian([[1, 2], [2, 0]], 0)))()
    tensor(2.5000, dtype=torch.float64)
    """
    wires = as_wires(wires, "Hermitian")
    checked = as_matrix(matrix, len(wires), "Hermitian", "Hermitian")
    if isinstance(checked, Tensor):
        return Observable((Term(1.0, matrices=(Matrix(wires, captured=checked),)),))
    term = Term(1.0, matrices=(Matrix(wires, checked.astype("<c16").tobytes()),))
    return Observable((term,), (), origins.copies_of(matrix))


@untraced
def Projector(bits: str | Sequence[int], wires: int | Sequence[int]) -> Observable:
    """Return the projector `|bits><bits|`, in which `wires[i]` holds `bits[i]`.

    `bits` are given as `[0, 1]` or `"01"`. For wide ones, see docs/observables.md#projectors.

    >>> qt.Projector([0, 1], [2, 0])
    Projector('10', [0, 2])
    """
    wires = as_wires(wires, "Projector")
    given: Any = bits.tolist() if hasattr(bits, "tolist") else bits
    listed = list(given) if isinstance(given, Sequence) else [given]
    if len(listed) != len(wires) or any(bit not in (0, 1, "0", "1") for bit in listed):
        raise ValueError(
            f"Projector: needs a 0 or a 1 for each of the wires {wires}; got {shown(bits)}"
        )
    wires, held = zip(*sorted(zip(wires, map(int, listed), strict=True)), strict=True)
    return Observable((Term(1.0, matrices=(Matrix(wires, bits=held),)),))


def _as_pauli_string(letters: Any, wires: Any) -> PauliString:
    """Return sorted (wire, letter) pairs, without the identities."""
    if isinstance(letters, (list, tuple)) and all(isinstance(each, str) for each in letters):
        letters = "".join(letters)
    if not isinstance(letters, str):
        raise TypeError(f"the letters must be a string such as 'XYZ'; got {shown(letters)}")
    if not letters:
        require_shallow(wires, "its wires")
        if not np.size(wires):
            return ()
    is_plain = type(wires) in (list, tuple) and set(map(type, wires)) == {int}
    if not (is_plain and min(wires) >= 0 and len(set(wires)) == len(wires)):
        wires = as_wires(wires, "its wires")
    if len(letters) != len(wires) or letters.strip("IXYZ"):
        raise ValueError(
            f"needs one of I, X, Y and Z for each of the wires {tuple(wires)}; got {shown(letters)}"
        )
    word = sorted(zip(wires, letters, strict=True))
    return tuple([pair for pair in word if pair[1] != "I"] if "I" in letters else word)


@untraced
def pauli_sum(terms: Iterable[tuple[Coefficient, str, int | Sequence[int]]]) -> Observable:
    """Return the sum of `(weight, letters, wires)` terms, with one of I, X, Y and Z for each wire.

    A weight is a number, a tensor or an expression of Parameters. No letters give the identity.

    >>> qt.pauli_sum([(0.5, "XZ", [2, 0]), (-1, "", [])])
    0.5 * Z(0) @ X(2) + -1
    """
    found, pairs = [], dict[tuple[int, str], tuple[int, str]]()
    for index, term in enumerate(terms):
        try:
            if not isinstance(term, (tuple, list)) or len(term) != 3:
                raise ValueError(f"expected (weight, letters, wires); got {shown(term)}")
            weight, word = term[0], _as_pauli_string(term[1], term[2])
            word = tuple(map(pairs.setdefault, word, word))  # shared pairs take far less memory
            is_plain = type(weight) is float and math.isfinite(weight)
            found.append(Term(weight, word) if is_plain else _scalar(weight, word))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"pauli_sum: term {index}: {error}") from None
    return Observable(tuple(found) or (Term(0.0),))
