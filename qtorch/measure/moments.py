"""Plans expectations and variances: as Pauli words where they are few, and otherwise whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from qtorch.circuit.checks import as_wires
from qtorch.devices import program as ir
from qtorch.devices.paulis import Term, expand, square
from qtorch.devices.tensors import constant, stack_products
from qtorch.measure.setting import Output, Request, Setting

EXPANDED_WIRES, SQUARED_TERMS = 3, 24
"""Past these sizes, a Hermitian matrix or a variance is cheaper to compute whole."""

MOST_SHIFTED_TERMS = 1 << 22
"""Parameter shift needs Pauli words, so it expands observables up to this many products."""


def _from_words(sums: Sequence[Sequence[Term]], is_variance: bool, is_list: bool) -> Output:
    """For variances, the first half of `sums` are the observables and the second their squares."""
    columns: dict[tuple[int, tuple[int, ...]], list[tuple[float, ir.Word]]] = defaultdict(list)
    for index, terms in enumerate(sums):
        for term in terms or [Term(0.0)]:
            columns[index, term.coefficients].append((term.weight, term.word))
    readout = ir.Expectations(tuple(map(tuple, columns.values())))
    owners, products = zip(*columns, strict=True)
    if not is_variance and not any(products):
        return Output(readout, is_scalar=not is_list)

    def finish(values: Tensor, live: Sequence[Tensor], batch: Any) -> Tensor:
        if any(products):
            values = values * stack_products(products, live, values).to(values.dtype)
            blank = values.new_zeros(*values.shape[:-1], len(sums))
            values = blank.index_add(-1, constant(owners, torch.int64, values.device), values)
        if is_variance:
            means, squares = values.chunk(2, -1)
            values = squares - means * means
        return values if is_list else values.squeeze(-1)

    return Output(readout, finish)


def _whole(observables: Sequence[Sequence[Term]], is_variance: bool, is_list: bool) -> Output:
    def finish(moments: Tensor, *_: Any) -> Tensor:
        mean, *second = moments.unbind(-1)
        values = second[0] - mean * mean if is_variance else mean
        return values if is_list else values.squeeze(-1)

    return Output(ir.Moments(tuple(map(tuple, observables)), 2 if is_variance else 1), finish)


def plan_observables(request: Request, setting: Setting) -> Output:
    kind, is_list, is_variance = request.kind, request.is_list, request.kind == "var"
    needs_words = setting.shift or setting.misreads

    def centred(terms: Iterable[Term]) -> list[Term]:
        """Return the terms less a constant, whose square would swamp a variance's digits."""
        if not (is_variance and setting.normed):
            return list(terms)
        return [term if term.word or term.matrices else term._replace(weight=0.0) for term in terms]

    observables = [centred(terms) for terms in request.observables]
    every = [term for terms in observables for term in terms]
    for wires in (term.wires for term in every):
        if wires and max(wires) >= setting.n_wires:
            as_wires(wires, kind, setting.n_wires)
    if any(matrix.live is not None for term in every for matrix in term.matrices):
        if setting.misreads:
            raise ValueError(
                "with a readout error, a Hermitian's matrix must be constant; detach it"
            )
        if needs_words:
            raise ValueError(
                "parameter shift cannot differentiate a Hermitian's matrix; detach it, or use "
                'diff_method="adjoint" or "backprop", without shots'
            )
        return _whole(observables, is_variance, is_list)
    widths = [[sum(len(m.wires) for m in term.matrices) for term in each] for each in observables]
    most_terms = max(sum(4**width for width in each) for each in widths)
    is_wide = any(width > EXPANDED_WIRES for each in widths for width in each)
    if not needs_words and (is_wide or (is_variance and most_terms > SQUARED_TERMS)):
        return _whole(observables, is_variance, is_list)
    if needs_words and most_terms ** (1 + is_variance) > MOST_SHIFTED_TERMS:
        raise ValueError(
            f"{kind}: {'a readout error' if setting.misreads else 'parameter shift'} would have to "
            "expand this observable into more than "
            f'{MOST_SHIFTED_TERMS} Pauli words; use diff_method="adjoint", without shots'
        )
    sums = [centred(expand(terms)) for terms in observables]
    squares = [square(terms) for terms in sums if is_variance]
    return _from_words(sums + squares, is_variance, is_list)
