"""Plans expectations and variances: from Pauli words, from the state, or from a density matrix."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from qtorch.circuit.checks import as_wires
from qtorch.circuit.observables import Observable
from qtorch.devices import memory
from qtorch.devices import program as ir
from qtorch.devices.torch_ops import states
from qtorch.interface.call import Call
from qtorch.interface.function import run
from qtorch.qnode import reduced
from qtorch.qnode.paulis import Term, expand, square
from qtorch.qnode.setting import Hold, Output, Setting

EXPANDED_WIRES, SQUARED_TERMS = 3, 24
"""Past these sizes, a Hermitian matrix or a variance is cheaper to compute from the state."""

MOST_SHIFTED_TERMS = 1 << 22
"""Parameter shift has no state to use, so it expands observables up to this many products."""


def _stack_products(
    products: Sequence[tuple[int, ...]], tensors: Sequence[Tensor], like: Tensor
) -> Tensor:
    """Return each product of coefficients, along a last axis."""
    one = torch.ones((), dtype=like.dtype, device=like.device)
    result = one.expand(len(products))
    for depth in range(max(map(len, products))):
        factors = [tensors[places[depth]] if depth < len(places) else one for places in products]
        result = result * torch.stack(torch.broadcast_tensors(*factors), -1)
    return result


def _from_words(sums: Sequence[Sequence[Term]], is_variance: bool, is_list: bool) -> Output:
    """For variances, the first half of `sums` are the observables and the second their squares."""
    columns: dict[tuple[int, tuple[int, ...]], list[tuple[float, ir.Word]]] = defaultdict(list)
    for index, terms in enumerate(sums):
        for term in terms or [Term(0.0, (), ())]:
            columns[index, term.coefficients].append((term.weight, term.word))
    readout = ir.Expectations(tuple(map(tuple, columns.values())))
    owners, products = zip(*columns, strict=True)
    if not is_variance and not any(products):
        return Output(readout, (len(sums),) * is_list)

    def finish(values: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
        if any(products):
            values = values * _stack_products(products, tensors, values)
            blank = values.new_zeros(*values.shape[:-1], len(sums))
            values = blank.index_add(
                -1, states.constant(owners, torch.int64, values.device), values
            )
        if is_variance:
            means, squares = values.chunk(2, -1)
            values = squares - means * means
        return values if is_list else values.squeeze(-1)

    return Output(readout, (len(columns),), finish)


class _PauliSum:
    """Applies a Pauli sum to states without a matrix, and differentiably to every order.

    The gradient of sum(c[j] <psi|P[j]|psi>) by psi is 2 sum(c[j] P[j]) psi. So this is the gradient
    of an empty circuit that starts from psi, with the coefficients as its cotangents.
    """

    def __init__(self, terms: Sequence[Term], n_wires: int) -> None:
        columns: dict[tuple[int, ...], list[tuple[float, ir.Word]]] = defaultdict(list)
        for term in terms:
            columns[term.coefficients].append((term.weight / 2, term.word))
        readout = ir.Expectations(tuple(map(tuple, columns.values())))
        self._products = list(columns)
        self._program = ir.Program(n_wires, (2 << n_wires,), (), (readout,), start=0)

    def apply(self, pairs: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
        weights = _stack_products(self._products, tensors, pairs).expand(*pairs.shape[:-2], -1)
        task = call.task._replace(program=self._program, shapes=(tuple(weights.shape),))
        return run(Call(call.simulator, task, gradient=True), [pairs, weights])[0]


def _complex(pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind(-1))


def _from_state(
    observables: Sequence[Sequence[Term]], is_variance: bool, is_list: bool, n_wires: int
) -> Output:
    plans = []
    for terms in observables:
        alike: dict[Any, list[Term]] = defaultdict(list)
        for term in terms:
            key = [(m if isinstance(m, int) else ~id(m), wires) for m, wires in term.matrices]
            alike[tuple(key)].append(term)
        plans.append([(_PauliSum(same, n_wires), same[0].matrices) for same in alike.values()])

    def finish(pairs: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
        if isinstance(pairs.numel(), int):  # torch.compile may leave it symbolic
            copies = 4 + 4 * sum(map(len, plans)) * pairs.requires_grad
            needed, subject = copies * pairs.numel() * pairs.itemsize, "this observable's states"
            memory.require(needed, pairs.device, subject, "use a smaller batch")
        state, values = _complex(pairs), []
        for plan in plans:
            images = []
            for pauli_sum, matrices in plan:
                image = _complex(pauli_sum.apply(pairs, tensors, call))
                for matrix, wires in matrices:
                    dense = tensors[matrix] if isinstance(matrix, int) else torch.tensor(matrix)
                    dense = dense.to(state.device, state.dtype)
                    image = states.apply_matrix(image, (dense + dense.mH) / 2, wires)
                images.append(image)
            image = sum(images[1:], images[0])
            value = states.real_product(state, image).sum(-1)
            if is_variance:
                value = states.real_product(image, image).sum(-1) - value * value
            values.append(value)
        return torch.stack(values, -1) if is_list else values[0]

    return Output(ir.Amplitudes(n_wires), (1 << n_wires, 2), finish)


def _from_density(
    observables: Sequence[Sequence[Term]], is_variance: bool, is_list: bool
) -> Output:
    terms = [term for each in observables for term in each]
    used = {wire for term in terms for wire, _ in term.word}
    wires = sorted(used.union(*[own for term in terms for _, own in term.matrices])) or [0]

    def finish(pairs: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
        rho, values = _complex(pairs), []
        for each in observables:
            mean, *second = reduced.moments(rho, wires, each, tensors, 1 + is_variance)
            values.append(second[0] - mean * mean if is_variance else mean)
        return torch.stack(values, -1) if is_list else values[0]

    return Output(ir.Density(tuple(wires)), (1 << len(wires), 1 << len(wires), 2), finish)


def plan_observables(kind: str, given: Any, setting: Setting, hold: Hold) -> Output:
    n_wires, normed = setting.n_wires, setting.normed
    needs_words = setting.shift or setting.misreads
    is_list, is_variance = not isinstance(given, Observable), kind == "var"

    def centred(terms: Iterable[Term]) -> list[Term]:
        """A constant leaves a variance as it is, but its square would swamp the result's digits."""
        if not (is_variance and normed):
            return list(terms)
        return [term if term.word or term.matrices else term._replace(weight=0.0) for term in terms]

    observables = []
    for observable in given if is_list else [given]:
        terms = []
        for term in observable._terms:
            if (wires := term.wires) and max(wires) >= n_wires:
                as_wires(wires, kind, n_wires)
            coefficients = tuple(hold(tensor, 0) for tensor in term.coefficients)
            matrices = tuple(
                (hold(m, 2) if isinstance(m, Tensor) else m, w) for m, w in term.matrices
            )
            terms.append(Term(term.weight, term.word, coefficients, matrices))
        observables.append(centred(terms))
    matrices = tuple(pair for terms in observables for term in terms for pair in term.matrices)

    def without_words() -> Output:
        if setting.is_density:
            return _from_density(observables, is_variance, is_list)
        return _from_state(observables, is_variance, is_list, setting.width)

    if any(isinstance(matrix, int) for matrix, _ in matrices):
        if setting.misreads:
            raise ValueError(
                "with a readout error, a Hermitian's matrix must be constant; detach it"
            )
        if needs_words:
            raise ValueError(
                "parameter shift cannot differentiate a Hermitian's matrix; detach it, or use "
                'diff_method="adjoint" or "backprop", without shots'
            )
        return without_words()
    most_terms = max(
        sum(4 ** sum(len(wires) for _, wires in term.matrices) for term in terms)
        for terms in observables
    )
    is_wide = any(
        sum(len(wires) for _, wires in term.matrices) > EXPANDED_WIRES
        for terms in observables
        for term in terms
    )
    if not needs_words and (is_wide or (is_variance and most_terms > SQUARED_TERMS)):
        return without_words()
    if needs_words and most_terms ** (1 + is_variance) > MOST_SHIFTED_TERMS:
        raise ValueError(
            f"{kind}: {'a readout error' if setting.misreads else 'parameter shift'} would have to "
            "expand this observable into more than "
            f'{MOST_SHIFTED_TERMS} Pauli words; use diff_method="adjoint", without shots'
        )
    sums = [centred(expand(terms)) for terms in observables]
    return _from_words(
        sums + [square(terms) for terms in sums if is_variance], is_variance, is_list
    )
