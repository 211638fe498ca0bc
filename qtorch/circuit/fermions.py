"""Fermionic observables as Pauli sums: a molecule's Hamiltonian, and any sum of ladder operators.

    H = core + sum(h[p, q] a^H_p a_q) + sum((pq|rs) a^H_p a^H_r a_s a_q) / 2

The sums run over n spatial orbitals and both spins, with one spin for p and q and one for r and s.
This module reads the arguments, and integrals.py checks each array of integrals.
devices/algebra/fermions.py applies the Jordan-Wigner map. For a review, see McArdle et al.,
arXiv:1808.10402.
"""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit import integrals, origins, products
from qtorch.circuit.checks import MOST_WIRES, as_integer, as_tensor, require_shallow, shown
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.integrals import ONE_ELECTRON, TWO_ELECTRON, TrainedIntegrals
from qtorch.circuit.observables import IMAGINARY_TOLERANCE, Observable
from qtorch.circuit.parameter import Entries, Expression
from qtorch.devices import torch_private
from qtorch.devices.algebra.fermions import (
    LONGEST_PRODUCT,
    MOST_ORBITALS,
    ROUNDING,
    jordan_wigner,
    ladder_strings,
)
from qtorch.devices.algebra.paulis import Term

_SYMMETRY_TOLERANCE = 1e-7


def _as_array(value: Any, name: str) -> Tensor | Entries:
    what = f"molecular_hamiltonian: {name}"
    if isinstance(value, Expression) and not isinstance(value, Entries):
        raise TypeError(
            f"{what} must be a Parameter, a part of one or a tensor; compute any other expression "
            "in torch, as a Parameter's value"
        )
    return value if isinstance(value, Entries) else as_tensor(value, what)


def _shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array or, going by their first items, of nested lists."""
    if isinstance(value, list | tuple):
        return (len(value), *_shape(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))


def _by_spin(one: Any, two: Any) -> tuple[dict[str, Tensor | Entries], int]:
    """Return the arrays by their names in ONE_ELECTRON and TWO_ELECTRON, and the orbitals' number.

    A tuple holds an array for each spin, and so does a Parameter's extra axis. The extra axes of
    any other value are a batch.
    """
    require_shallow(one, "molecular_hamiltonian: one")
    require_shallow(two, "molecular_hamiltonian: two")
    n = (_shape(one) or (0,))[-1]
    if _shape(one)[-2:] != (n, n) or not 0 < n <= MOST_ORBITALS:
        raise ValueError(
            f"molecular_hamiltonian: one must have shape (n, n), for 1 to {MOST_ORBITALS} spatial "
            f"orbitals; got {_shape(one)}"
        )
    arrays: dict[str, Any] = {}
    may_be_spins, stacks = 0, []
    for value, (name, *parts) in ((one, ONE_ELECTRON), (two, TWO_ELECTRON)):
        shape, allowed = _shape(value), integrals.packings(name, n)
        is_stack = shape not in allowed and shape[:1] == (len(parts),) and shape[1:] in allowed
        is_tuple = isinstance(value, tuple) and shape not in allowed and len(shape) > 1
        if is_tuple and len(value) != len(parts):
            raise ValueError(
                f"molecular_hamiltonian: as a tuple, {name} holds the spins' {len(parts)} arrays; "
                f"got {len(value)}. Give a batch as a list or an array"
            )
        is_split = is_tuple or (is_stack and isinstance(value, Entries))
        arrays |= dict(zip(parts, value, strict=True)) if is_split else {name: value}
        may_be_spins += is_split or is_stack
        stacks += [(name, parts)] if is_stack and not is_split else []
    if stacks and may_be_spins == 2:
        name, parts = stacks[0]
        raise ValueError(
            f"molecular_hamiltonian: the first axis of {name} could be the spins or a batch; pass "
            f"the tuple ({', '.join(parts)}) for spins, or ({', '.join([name] * len(parts))}) for "
            "a batch"
        )
    return {name: _as_array(value, name) for name, value in arrays.items()}, n


def _packing(array: Tensor | Entries, name: str, n: int) -> tuple[int, ...]:
    """Return the shape of one sample of an array."""
    shape, allowed = tuple(array.shape), integrals.packings(name, n)
    batched = [own for own in allowed if shape[-len(own) :] == own and isinstance(array, Tensor)]
    if shape in allowed or batched:
        return shape if shape in allowed else batched[0]
    packed = f", or be packed as {' or '.join(map(str, allowed[2:]))}" if allowed[2:] else ""
    raise ValueError(
        f"molecular_hamiltonian: for {n} orbitals, {name} must have shape {allowed[0]}{packed}; "
        f"got {shape}"
    )


def _constant(tensor: Tensor, name: str, n: int) -> np.ndarray:
    """Return checked and unpacked integrals, with a real dtype if real orbitals could give them."""
    array = integrals.unpacked(torch_private.peek(tensor, torch.complex128), name, n)
    if not np.isfinite(array).all():
        raise ValueError(f"molecular_hamiltonian: {name} must be finite")
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    tolerance = max(_SYMMETRY_TOLERANCE, 16 * torch.finfo(tensor.dtype).eps if is_inexact else 0)
    pairs = torch.view_as_real(torch.from_numpy(array))
    integrals.require_symmetric(pairs, name, tolerance)
    largest, asymmetry = abs(array).max(), abs(array.real - array.real.swapaxes(0, 1)).max()
    is_real = abs(array.imag).max() <= ROUNDING * largest and asymmetry <= tolerance * largest
    return np.array(array.real) if is_real else array


def _core(core: Any) -> tuple[float, list[Observable]]:
    """Return a constant energy as a number, and any other as an observable."""
    if isinstance(core, Expression):
        return 0.0, [Observable._of(core)]
    tensor = as_tensor(core, "molecular_hamiltonian: core")
    if tensor.numel() != 1 or not torch_private.is_constant(tensor):
        return 0.0, [Observable._of(tensor)]
    if not (
        np.isfinite(value := complex(tensor.item())) and abs(value.imag) <= IMAGINARY_TOLERANCE
    ):
        raise ValueError("molecular_hamiltonian: core must be real and finite")
    return value.real, []


@untraced
def molecular_hamiltonian(core: Any, one: Any, two: Any) -> Observable:
    """Return a molecule's Hamiltonian on `2 n` wires, from its integrals over n spatial orbitals.

    It is `core + sum(one[p, q] a^H_p a_q) + sum(two[p, q, r, s] a^H_p a^H_r a_s a_q) / 2`, over
    both spins, under the Jordan-Wigner map. Orbital i is the wires i and i + n, one for each spin.

    The integrals are in chemists' order, and n is at most 64. `one` has the shape `(n, n)`. `two`
    has `(n, n, n, n)` or `(n * n, n * n)`, or is packed by its fourfold or eightfold symmetry. So
    the results of PySCF's `ao2mo`, `get_h2eff` and `fcidump.read` go in as they come. Integrals in
    another order are refused, with the transposition that fixes them. A Pauli string of constant
    integrals is left out if its weight is under 1e-14 of the largest of them.

    Each argument may be complex, batched, a trained tensor or a Parameter, and unrestricted
    integrals are the tuples `(a, b)` and `(aa, ab, bb)`. See docs/chemistry.md#integrals.

    >>> qt.molecular_hamiltonian(0.5, [[-1.0]], [1.0])
    -0.25 + 0.25 * Z(0) + 0.25 * Z(1) + 0.25 * Z(0) @ Z(1)
    """
    (arrays, n), (energy, added) = _by_spin(one, two), _core(core)
    constants, trained, copied = dict[str, np.ndarray](), list[Term](), [] if added else [core]
    for name, array in arrays.items():
        shape = _packing(array, name, n)
        if isinstance(array, Tensor) and array.shape == shape and torch_private.is_constant(array):
            constants[name] = _constant(array, name, n)
            copied.append(array)
        else:
            trained += TrainedIntegrals.of(array, name, n, shape).terms()
    if all(name in ("one", "two") and a.dtype == float for name, a in constants.items()):
        whole = {"one": np.zeros((n, n)), "two": np.zeros((n,) * 4)} | constants
        terms = jordan_wigner(energy, whole["one"], whole["two"])
    else:
        parts = [t for name, a in constants.items() for t in integrals.constant_terms(a, name)]
        least = ROUNDING * max(abs(array).max() for array in constants.values())
        combined = products.combine_like_terms([Term(energy), *parts])
        terms = tuple([term for term in combined if abs(term.weight) > least])
    given = {id(each) for value in (core, one, two) for each in _tensors_in(value)}
    copies = origins.copies_of(*[each for each in copied if id(each) in given])
    terms += (*[term for each in added for term in each._terms], *trained)
    return Observable(terms or (Term(0.0),), (), copies)


def _tensors_in(value: Any) -> Sequence[Tensor]:
    parts = value if isinstance(value, list | tuple) else [value]
    return [each for each in parts if isinstance(each, Tensor)]


def _as_product(letters: Any, wires: Any) -> tuple[str, tuple[int, ...]]:
    if not isinstance(letters, str):
        raise TypeError(f"the operators must be a string such as '++--'; got {shown(letters)}")
    require_shallow(wires, "its wires")
    listed = wires.tolist() if hasattr(wires, "tolist") else wires
    listed = listed if isinstance(listed, Sequence) else [listed]
    modes = tuple([each if type(each) is int else as_integer(each, "a wire") for each in listed])
    if len(letters) != len(modes) or letters.strip("+-"):
        raise ValueError(f"needs a + or a - for each of the wires {modes}; got {shown(letters)}")
    if len(modes) > LONGEST_PRODUCT:
        raise ValueError(f"may have {LONGEST_PRODUCT} operators; got {len(modes)}")
    if not all(0 <= mode < MOST_WIRES for mode in modes):
        raise ValueError(f"its wires must be from 0 to {MOST_WIRES - 1}; got {modes}")
    return letters, modes


def _as_weight(weight: Any) -> list[tuple[complex, tuple[Any, ...]]]:
    """Return a weight as a sum of complex numbers times real coefficients."""
    if isinstance(weight, Tensor) and weight.is_complex():
        with origins.recording():
            imaginary, sign = integrals.imaginary_part(weight)
            parts = (1 + 0j, weight.real), (sign * 1j, imaginary)
        return [(unit, Observable._of(part)._terms[0].coefficients) for unit, part in parts]
    if isinstance(weight, complex | np.complexfloating) and np.isfinite(weight):
        return [(complex(weight), ())]
    if isinstance(weight, Observable):
        raise TypeError("its weight must be a number, a tensor or an expression")
    (term,) = Observable._of(weight)._terms
    return [(term.weight, term.coefficients)]


def _probe(coefficients: tuple[Any, ...], variables: dict[Hashable, float]) -> Any:
    """Return a coefficient's tensor, or its value at a random value of each Parameter's entry."""
    if not coefficients:
        return 1.0
    if isinstance(coefficients[0], Tensor):
        return coefficients[0]
    (offset, terms), draw = coefficients[0]._as_data(id), random.Random(len(variables)).random
    return offset + sum(
        w * variables.setdefault((key, entry), 1 + draw()) for key, entry, w in terms
    )


def _read_samples(tensors: Sequence[Tensor]) -> np.ndarray | None:
    """Return real weights as (tensors, samples), with those of `vmap`, or None in a trace."""
    if not torch_private.have_memory(tensors):
        return None
    shapes = [*dict.fromkeys(tuple(each.shape) for each in tensors)]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"fermion_sum: the weights' batch shapes must broadcast; got {shown(shapes)}"
        ) from None
    stack = torch.stack([each.detach().cpu().double().expand(shape) for each in tensors], -1)
    # vmap hides its axes anywhere, so each number carries its tensor's index as an imaginary part.
    indices = torch.arange(len(tensors), dtype=stack.dtype, device=stack.device)
    if (read := torch_private.peek(torch.complex(stack, indices), torch.complex128)) is None:
        return None
    return read.real.ravel()[read.imag.ravel().argsort(stable=True)].reshape(len(tensors), -1)


def _not_hermitian(terms: Sequence[Any], index: int) -> ValueError:
    weight, letters, modes = terms[index]
    adjoint = letters[::-1].translate(str.maketrans("+-", "-+"))
    return ValueError(
        f"fermion_sum: the sum is not Hermitian: term {index}, ({shown(weight)}, {letters!r}, "
        f"{list(modes)}), needs its adjoint {adjoint!r} on {list(modes[::-1])}, with the "
        "conjugate weight"
    )


def _occupation_changes(term: Sequence[Any], sign: str) -> frozenset[Any]:
    """Return each (mode, nonzero change of its occupation), if the letter `sign` adds one."""
    _, letters, modes = term
    changes = dict.fromkeys(modes, 0)
    for letter, mode in zip(letters, modes, strict=True):
        changes[mode] += 1 if letter == sign else -1
    return frozenset(each for each in changes.items() if each[1])


def _require_hermitian(matrix: Any, parts: Sequence[tuple[Any, ...]], terms: Sequence[Any]) -> None:
    """Raise unless each Pauli string's weight is real, and each tensor's term has an adjoint.

    Args:
        matrix: the strings' weights in each part, a sparse array (strings, parts).
        parts: for each part, the index of its term, its number and its coefficients.
    """
    variables: dict[Hashable, float] = {}
    probes = [_probe(coefficients, variables) for _, _, coefficients in parts]
    values = np.array([[0.0 if isinstance(each, Tensor) else each] for each in probes])
    epsilons, sizes = np.full_like(values, np.finfo(float).eps), abs(matrix)
    if tensors := {i: each for i, each in enumerate(probes) if isinstance(each, Tensor)}:
        # A tensor may be 0 now, so look for a term that undoes its change of the occupations.
        nonzero = {i: parts[i][0] for i in np.flatnonzero(sizes.sum(0)).tolist()}
        undone = {_occupation_changes(terms[index], "-") for index in nonzero.values()}
        for i, index in nonzero.items():
            if i in tensors and _occupation_changes(terms[index], "+") not in undone:
                raise _not_hermitian(terms, index)
        if (samples := _read_samples([*tensors.values()])) is None:
            return
        values = values.repeat(samples.shape[1], 1)
        values[[*tensors]] = samples
        single = [i for i, each in tensors.items() if each.dtype != torch.float64]
        epsilons[single] = np.finfo(np.float32).eps
    # In its own precision, a weight may carry its rounding error and that of the largest weight.
    rounding = sizes @ (epsilons * (100 * abs(values) + 4 * abs(values).max(0)))
    allowed = rounding + IMAGINARY_TOLERANCE * np.maximum(1, sizes @ abs(values))
    strings, samples = np.nonzero(abs((matrix @ values).imag) > allowed)
    if len(strings):
        shares = matrix[strings[:1]].toarray()[0].imag * values[:, samples[0]]
        raise _not_hermitian(terms, parts[(shares * np.sign(shares.sum())).argmax()][0])


@untraced
def fermion_sum(terms: Iterable[tuple[Any, str, int | Sequence[int]]]) -> Observable:
    """Return a Hermitian sum of `(weight, operators, wires)` terms, by the Jordan-Wigner map.

    `operators` has a `+` for a creation operator or a `-` for an annihilation operator on each of
    the wires, which may repeat. They multiply as written, so `(w, "+-", [p, q])` is `w a^H_p a_q`.
    A weight is a complex number, a real or complex tensor, or an expression of Parameters.
    Expressions are real, so for `1j * a`, multiply a sum with the weights `1j` and `-1j` by `a`.

    The sum must be Hermitian at the tensors' present values, and for all values of the Parameters.
    A term with a tensor needs its adjoint even while the tensor is 0. If a tensor changes later,
    the sum's Hermitian part is measured.

    >>> qt.fermion_sum([(1, "+-", [0, 2]), (1, "+-", [2, 0])])
    0.5 * Y(0) @ Z(1) @ Y(2) + 0.5 * X(0) @ Z(1) @ X(2)
    """
    checked, parts = [], list[tuple[int, complex, tuple[Any, ...]]]()
    for index, term in enumerate(terms):
        try:
            if not isinstance(term, tuple | list) or len(term) != 3:
                raise ValueError(f"expected (weight, operators, wires); got {shown(term)}")
            checked.append((term[0], *_as_product(term[1], term[2])))
            parts += [(index, *each) for each in _as_weight(term[0])]
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"fermion_sum: term {index}: {error}") from None
    if not parts:
        return Observable((Term(0.0),))
    strings, matrix = ladder_strings([checked[index][1:] for index, _, _ in parts])
    matrix = matrix.multiply(np.array([number for _, number, _ in parts], complex)).tocsr()
    _require_hermitian(matrix, parts, checked)
    is_constant = np.array([not coefficients for _, _, coefficients in parts])
    weights = matrix.real @ is_constant
    (kept,) = np.nonzero(abs(weights) > ROUNDING * (abs(matrix) @ is_constant))
    found = [
        Term(weight, strings[i]) for weight, i in zip(weights[kept].tolist(), kept, strict=True)
    ]
    entries = matrix.real.multiply(~is_constant).tocoo()
    varying = zip(entries.data.tolist(), entries.row.tolist(), entries.col.tolist(), strict=True)
    combined = products.combine_like_terms(
        Term(w, strings[i], parts[j][2]) for w, i, j in varying if w
    )
    return Observable((*found, *combined) or (Term(0.0),))
