"""The operator product of two observables, and the test that the product is Hermitian.

An observable is a sequence of `paulis.Term`s; see `observables.py`. Terms on distinct wires are
simply joined. On shared wires:

- Pauli strings multiply in the symplectic representation, as bit masks x and z:
    X**x Z**z X**x' Z**z' = (-1)**popcount(z & x') X**(x ^ x') Z**(z ^ z').
- Projectors multiply with Paulis wire by wire, as 2 x 2 matrices.
- Overlapping matrices merge into one of shape `(2**k, 2**k)`, written as A + i B with A and B
  Hermitian.

So weights are complex here. Every factor of a term is Hermitian and every coefficient is real, so
the weights' real parts give a sum's Hermitian part, and their imaginary parts its anti-Hermitian
part. The latter vanishes exactly if the two observables commute.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit import origins
from qtorch.circuit.formula import signed_zeros
from qtorch.circuit.integrals import IntegralCoefficient
from qtorch.circuit.parameter import Expression
from qtorch.devices import torch_private
from qtorch.devices.algebra.paulis import (
    EXPANDED_WIRES,
    PAULIS,
    Matrix,
    PauliString,
    Term,
    expand,
    masks_of,
    phase_of,
    string_from_masks,
)

PAULI_TOLERANCE, MATRIX_TOLERANCE = 1e-12, 1e-6
"""The relative size allowed for an anti-Hermitian part. Matrices may have come from float32."""

MOST_WIRES = 12
"""A product of two terms may be a matrix on this many wires, or 2**MOST_WIRES Pauli strings."""

MOST_TERMS, MOST_PAIRS = 1 << 20, 1 << 26
"""The most pairs of terms in a product of two sums: on distinct wires, and on shared wires."""

_FACTORS = dict(zip("IXYZ01", [*PAULIS, np.diag([1, 0]), np.diag([0, 1])], strict=True))
"""The 2 x 2 factors that a term can have on one wire. "0" and "1" are |0><0| and |1><1|."""


@functools.cache
def _on_one_wire(first: str, second: str) -> list[tuple[complex, str]]:
    """Return the product of two of the _FACTORS, as a weighted sum of them."""
    matrix = _FACTORS[first] @ _FACTORS[second]
    basis = "01" if first + second != "ZZ" and {first, second} <= set("Z01") else "IXYZ"
    weights = (np.trace(_FACTORS[name] @ matrix) * 2 / len(basis) for name in basis)
    return [(complex(weight), name) for weight, name in zip(weights, basis, strict=True) if weight]


def _letters(term: Term) -> dict[int, str]:
    """Return the name in _FACTORS for each wire of a term's Pauli string and projector."""
    letters = dict(term.word)
    for matrix in term.matrices:
        letters.update(zip(matrix.wires, map(str, matrix.bits), strict=False))
    return letters


def _term(letters: Iterable[tuple[int, str]], matrices: Iterable[Matrix]) -> Term:
    """Return a term of weight 1 from (wire, name in _FACTORS) pairs and further matrices."""
    letters, matrices = sorted(letters), list(matrices)
    if held := [(wire, int(name)) for wire, name in letters if name in "01"]:
        wires, bits = zip(*held, strict=True)
        matrices.append(Matrix(wires, bits=bits))
    return Term(1.0, tuple([pair for pair in letters if pair[1] in "XYZ"]), (), tuple(matrices))


def join(a: Term, b: Term) -> Term:
    """Return the product of terms on different wires. Their projectors become one."""
    word, matrices = tuple(sorted(a.word + b.word)), a.matrices + b.matrices
    if sum(bool(matrix.bits) for matrix in matrices) > 1:
        dense = [matrix for matrix in matrices if not matrix.bits]
        matrices = _term((_letters(a) | _letters(b)).items(), dense).matrices
    return Term(a.weight * b.weight, word, a.coefficients + b.coefficients, matrices)


def _as_factor(matrix: Tensor, wires: tuple[int, ...]) -> Matrix:
    if torch_private.is_constant(matrix):
        return Matrix(wires, matrix.numpy(force=True).astype("<c16").tobytes())
    return Matrix(wires, captured=origins.note(matrix))


@origins.recording()
def split_matrix(matrix: Tensor, wires: tuple[int, ...]) -> list[Term]:
    """Return the terms A + i B, with A and B Hermitian, of a complex (2**k, 2**k) matrix."""
    real, imag = (matrix + matrix.mH) / 2, (matrix - matrix.mH) / 2j
    terms = [Term(1.0, matrices=(_as_factor(real, wires),))]
    if torch_private.is_constant(matrix) and imag.abs().max() <= PAULI_TOLERANCE * real.abs().max():
        return terms
    return [*terms, Term(1j, matrices=(_as_factor(imag, wires),))]


def _dense(term: Term, wires: tuple[int, ...], like: Tensor) -> Tensor:
    """Return a term's factors on k `wires` as one (2**k, 2**k) matrix, typed and placed as `like`.

    Each of the term's Hermitian matrices must lie wholly inside `wires` or wholly outside.
    """
    factors, order, letters = [], list[int](), _letters(term)
    for matrix in term.matrices:
        if not matrix.bits and matrix.wires[0] in wires:
            given = torch.tensor(matrix.array) if matrix.captured is None else matrix.captured
            given = given.to(like)
            if given.ndim > 2:
                raise ValueError("@: a batch of matrices cannot share a wire with another factor")
            factors.append(((given + given.mH) / 2).contiguous())
            order += matrix.wires
    for wire in wires:
        if wire not in order:
            factors.append(torch.tensor(_FACTORS[letters.get(wire, "I")]).to(like))
            order.append(wire)
    axes = [order.index(wire) + half for half in (0, len(wires)) for wire in wires]
    whole = functools.reduce(torch.kron, factors)
    return whole.reshape([2] * len(axes)).permute(axes).reshape(whole.shape)


@origins.recording()
def _multiply_matrices(a: Term, b: Term, block: set[int]) -> list[Term]:
    """Return the product of the two terms' factors on the wires in `block`, as A + i B."""
    wires, matrices = tuple(sorted(block)), a.matrices + b.matrices
    if len(wires) > max(MOST_WIRES, *[len(each.wires) for each in matrices if not each.bits]):
        raise ValueError(f"this product of matrices would be a matrix on {len(wires)} wires")
    like = torch.zeros((), dtype=torch.complex128, device="cpu")
    if captured := [each.captured for each in matrices if each.captured is not None]:
        dtypes = [tensor.dtype for tensor in captured]
        like = like.to(
            captured[0].device, functools.reduce(torch.promote_types, dtypes, torch.cfloat)
        )
    return split_matrix(_dense(a, wires, like) @ _dense(b, wires, like), wires)


def _multiply_factors(a: Term, b: Term) -> Iterator[Term]:
    """Yield the terms of `a @ b`, leaving out the weights and the coefficients of `a` and `b`."""
    # A block is a set of wires that overlapping matrices connect, and becomes one matrix.
    shared, kept, blocks = set(a.wires).intersection(b.wires), [], list[set[int]]()
    for matrix in (each for each in a.matrices + b.matrices if not each.bits):
        if shared.isdisjoint(matrix.wires):
            kept.append(matrix)
        else:
            touched = [block for block in blocks if not block.isdisjoint(matrix.wires)]
            blocks = [block for block in blocks if block not in touched]
            blocks.append(set(matrix.wires).union(*touched))
    first, second = _letters(a), _letters(b)
    letters = {wire: [(1 + 0j, name)] for wire, name in (first | second).items()}
    for wire in first.keys() & second.keys():
        letters[wire] = _on_one_wire(first[wire], second[wire])
    for wire in set[int]().union(*blocks):
        letters.pop(wire, None)
    if (count := math.prod(map(len, letters.values()))) > 1 << MOST_WIRES:
        raise ValueError(
            f"the product of a projector and a Pauli string that flips {count.bit_length() - 1} of "
            f"its wires would be {count} Pauli strings"
        )
    for parts in product(*[_multiply_matrices(a, b, block) for block in blocks]):
        matrices = sorted([*kept, *[part.matrices[0] for part in parts]], key=lambda m: m.wires)
        for chosen in product(*letters.values()):
            term = _term(zip(letters, [name for _, name in chosen], strict=True), matrices)
            yield term._replace(weight=math.prod(each[0] for each in (*parts, *chosen)))


def coefficient_key(coefficient: Any) -> Hashable:
    """Return a hashable key that is equal only for coefficients that are sure to be equal."""
    if isinstance(coefficient, Expression):
        return signed_zeros(coefficient._as_data(id))
    return id(coefficient) if isinstance(coefficient, Tensor) else coefficient


def multiplied_matrices(left: Sequence[Term], right: Sequence[Term]) -> Iterator[Tensor]:
    """Yield the captured matrices on shared wires, whose present values go into `left @ right`."""
    for terms, others in ((left, right), (right, left)):
        if captured := [m for term in terms for m in term.matrices if m.captured is not None]:
            wires = {wire for term in others for wire in term.wires}
            yield from (
                matrix.captured for matrix in captured if not wires.isdisjoint(matrix.wires)
            )


def combine_like_terms(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Return the terms with the weights of like ones added, in the order of their first use."""
    combined: dict[Hashable, Term] = {}
    cached_key = functools.cache(coefficient_key)
    for term in terms:
        key: Hashable = term.word
        if term.coefficients or term.matrices:
            matrices = tuple([m._replace(captured=id(m.captured)) for m in term.matrices])
            key = term.word, tuple(map(cached_key, term.coefficients)), matrices
        like = combined.get(key)
        combined[key] = term if like is None else like._replace(weight=like.weight + term.weight)
    return tuple(combined.values())


def require_few_coefficients(terms: Sequence[Term]) -> None:
    """Raise for products of coefficients that a loop such as `o = o @ o` has let grow."""
    if sum([len(term.coefficients[1:]) for term in terms]) > MOST_TERMS:
        raise ValueError(
            f"an observable's terms may hold {MOST_TERMS} products of coefficients in all; "
            "multiply the coefficients first, as in (a * b) * Z(0)"
        )


def multiply(left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    """Return the terms of `left @ right`, with complex weights and with like terms combined."""
    known: dict[Hashable, tuple[int, Any]] = {}

    def prepared(terms: Sequence[Term]) -> Iterator[tuple[Any, ...]]:
        """Yield (term, weight of X**x Z**z, x, z, its coefficients' positions in `known`)."""
        for given in terms:
            places = [
                known.setdefault(coefficient_key(c), (len(known), c))[0] for c in given.coefficients
            ]
            # Small matrices are expanded, since only Pauli strings can be recognised as alike.
            is_small = sum(len(m.wires) for m in given.matrices if not m.bits) <= EXPANDED_WIRES
            for term in expand([given], 0) if is_small else [given]:
                x, z = masks_of(term.word)
                yield term, term.weight * phase_of(x, z), x, z, tuple(sorted(places))

    # These are the weights of X**x Z**z, so a product's only phase is a sign for each Z that passes
    # an X.
    weights: dict[tuple[Any, ...], complex] = defaultdict(complex)
    for (a, u, ax, az, first), (b, v, bx, bz, second) in product(prepared(left), prepared(right)):
        places = tuple(sorted(first + second)) if first and second else first or second
        if a.matrices or b.matrices:
            for weight, word, _, matrices in _multiply_factors(a, b):
                x, z = masks_of(word)
                weights[x, z, places, matrices] += a.weight * b.weight * weight * phase_of(x, z)
        else:
            weights[ax ^ bx, az ^ bz, places, ()] += -u * v if (az & bx).bit_count() & 1 else u * v
    coefficients = [coefficient for _, coefficient in known.values()]
    return [
        Term(
            weight * phase_of(x, z).conjugate(),
            string_from_masks(x, z),
            tuple([coefficients[place] for place in places]),
            matrices,
        )
        for (x, z, places, matrices), weight in weights.items()
        if weight
    ]


def _values(matrix: Matrix) -> np.ndarray | None:
    """Return a matrix's entries as they are now, unless a transform hides them."""
    if matrix.captured is None:
        return matrix.array
    array = torch_private.peek(matrix.captured, torch.complex128)
    return array if array is not None and array.ndim == 2 else None


def largest(terms: Iterable[Term]) -> float:
    """Return the largest magnitude of a term, ignoring the identity, which commutes with all."""
    sizes = [0.0]
    for weight, word, _, matrices in terms:
        arrays = [_values(matrix) for matrix in matrices if not matrix.bits]
        if word or matrices:
            sizes.append(abs(weight) * math.prod(abs(a).max() for a in arrays if a is not None))
    return max(sizes)


def _monomials(coefficients: Sequence[Any]) -> Iterator[tuple[float, Hashable]]:
    """Yield a product of coefficients as a weighted sum of products of independent variables."""
    sums = []
    for each in coefficients:
        each = each.expression if isinstance(each, IntegralCoefficient) else each
        offset, terms = (
            each._as_data(id) if isinstance(each, Expression) else (0, [(id(each), 0, 1)])
        )
        sums.append([(offset, ""), *[(weight, repr((key, entry))) for key, entry, weight in terms]])
    for parts in product(*[[part for part in each if part[0]] for each in sums]):
        yield math.prod(weight for weight, _ in parts), "".join(sorted(name for _, name in parts))


def _anti_hermitian_part(terms: Iterable[Term]) -> Iterator[Term]:
    """Yield the terms with the imaginary parts of their weights.

    A trainable leaf matrix stays symbolic. Any other captured matrix is replaced by its values,
    since it cannot get new ones, or its term is dropped if the values cannot be read.
    """
    for term in terms:
        weight, matrices = term.weight.imag, []
        for matrix in term.matrices if weight else ():
            if matrix.captured is None or (
                matrix.captured.is_leaf and matrix.captured.requires_grad
            ):
                matrices.append(matrix)
            elif (array := _values(matrix)) is not None:
                matrices.append(Matrix(matrix.wires, array.astype("<c16").tobytes()))
            else:
                weight = 0.0
        if weight:
            yield Term(weight, term.word, term.coefficients, tuple(matrices))


def is_hermitian(terms: Iterable[Term], tolerance: float) -> bool:
    """Return whether the anti-Hermitian part vanishes, for all values of the coefficients.

    The part is expanded in monomials of the coefficients, each of whose weights must cancel to
    within the absolute `tolerance`.
    """
    total: dict[tuple[PauliString, Hashable], float] = defaultdict(float)
    for term in expand(_anti_hermitian_part(terms), 0):
        letters = tuple(sorted(_letters(term).items()))
        captured = frozenset((m.wires, id(m.captured)) for m in term.matrices if not m.bits)
        for weight, variables in _monomials(term.coefficients):
            total[letters, (variables, captured)] += weight * term.weight
    # Pauli strings are linearly independent of each other, but not of projectors. So while a
    # projector remains, restrict the sum to each bit of one of its wires in turn.
    waiting = [total]
    while waiting:
        left = {key: weight for key, weight in waiting.pop().items() if abs(weight) > tolerance}
        wire = next((w for letters, _ in left for w, name in letters if name in "01"), -1)
        if left and wire < 0:
            return False
        for bit in (0, 1) if left else ():
            total = defaultdict(float)
            waiting.append(total)
            for (letters, rest), weight in left.items():
                if (name := dict(letters).get(wire, "I")) in "Z01":
                    letters = tuple([pair for pair in letters if pair[0] != wire])
                    weight *= _FACTORS[name][bit, bit].real
                total[letters, rest] += weight
    return True


def hermitian_part(terms: Sequence[Term], sources: Iterable[Term] = ()) -> tuple[Term, ...]:
    """Return the terms with the real parts of their weights. There is always at least one term.

    A coefficient of `sources` whose terms have all cancelled is kept with weight 0, so that its
    Parameter still takes a value.
    """
    kept = [Term(t.weight.real, t.word, t.coefficients, t.matrices) for t in terms if t.weight.real]
    lost = {coefficient_key(each): each for term in sources for each in term.coefficients}
    for each in (each for term in kept for each in term.coefficients) if lost else ():
        lost.pop(coefficient_key(each), None)
    return (*kept, *[Term(0.0, (), (each,)) for each in lost.values()]) or (Term(0.0),)


def hermitian_product(left: Sequence[Term], right: Sequence[Term]) -> tuple[Term, ...]:
    """Return the terms of `left @ right`, and raise unless it is Hermitian."""
    wires = [{wire for term in terms for wire in term.wires} for terms in (left, right)]
    most = MOST_PAIRS if (shared := wires[0] & wires[1]) else MOST_TERMS
    if len(left) * len(right) > most and min(len(left), len(right)) > 1:
        raise ValueError(
            f"@: a product of sums may have {most} pairs of terms; got {len(left)} by "
            f"{len(right)}. Write a factor on a few wires as one Hermitian or Projector, and "
            "measure a square with var"
        )
    terms = multiply(left, right) if shared else [join(a, b) for a in left for b in right]
    require_few_coefficients(terms)
    if not shared:
        return tuple(terms)
    both = (*left, *right)
    has_matrix = any(not matrix.bits for term in both for matrix in term.matrices)
    tolerance = MATRIX_TOLERANCE if has_matrix else PAULI_TOLERANCE
    if not is_hermitian(terms, tolerance * largest(left) * largest(right)):
        has_coefficient = any(term.coefficients for term in both)
        raise ValueError(
            f"@: wire {min(shared)} is repeated, and the product is not Hermitian: the factors "
            f"must commute{' for all values of their coefficients' if has_coefficient else ''}. "
            "Each @ is checked on its own, so write A @ B + B @ A as "
            "(A + B) @ (A + B) - A @ A - B @ B"
        )
    return hermitian_part(terms, both)
