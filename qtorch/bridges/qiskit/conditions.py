"""Qiskit's conditions as cases of `Circuit.when`, of which at most one holds at a time."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from qiskit.circuit import CASE_DEFAULT, ClassicalRegister, Clbit
from qiskit.circuit.classical import expr, types

from qtorch.circuit.blueprint import Clause

MOST_BITS = 12
"""A condition other than one register's value is tried on all values of its bits."""

Bit = tuple[str, int]
Case = tuple[Clause, ...]

_BINARY = {
    **dict.fromkeys(("BIT_AND", "LOGIC_AND"), operator.and_),
    **dict.fromkeys(("BIT_OR", "LOGIC_OR"), operator.or_),
    "BIT_XOR": operator.xor,
    "EQUAL": operator.eq,
    "NOT_EQUAL": operator.ne,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "SHIFT_LEFT": operator.lshift,
    "SHIFT_RIGHT": operator.rshift,
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
}


def _clbits(variable: Any) -> list[Any]:
    if not isinstance(variable.var, Clbit | ClassicalRegister):
        raise ValueError(f"the classical variable {variable.name!r} is not supported")
    return [variable.var] if isinstance(variable.var, Clbit) else list(variable.var)


def _value(node: Any, held: Mapping[Any, int]) -> int:
    if node.type.kind not in (types.Bool, types.Uint):
        raise ValueError(f"a condition on a value of type {node.type} is not supported")
    if isinstance(node, expr.Var):
        value = sum(held[bit] << place for place, bit in enumerate(_clbits(node)))
    elif isinstance(node, expr.Value):
        value = node.value
    elif isinstance(node, expr.Cast):
        value = _value(node.operand, held)
    elif isinstance(node, expr.Index):
        value = _value(node.target, held) >> _value(node.index, held) & 1
    elif isinstance(node, expr.Unary) and node.op.name in ("BIT_NOT", "LOGIC_NOT"):
        operand = _value(node.operand, held)
        value = ~operand if node.type.kind is types.Uint else not operand
    elif isinstance(node, expr.Binary) and node.op.name in _BINARY:
        value = _BINARY[node.op.name](_value(node.left, held), _value(node.right, held))
    else:
        raise ValueError(f"the operation {node.op.name} in a condition is not supported")
    return int(bool(value)) if node.type.kind is types.Bool else value % (1 << node.type.width)


def _as_comparison(node: Any) -> tuple[Any, int, bool] | None:
    """Return a variable, a value, and whether they must be equal, if that is all that it says."""
    if not isinstance(node, expr.Binary) or node.op.name not in ("EQUAL", "NOT_EQUAL"):
        return None
    if isinstance(node.left, expr.Var) and isinstance(node.right, expr.Value):
        return node.left, int(node.right.value), node.op.name == "EQUAL"
    return None


def of_switch(switch: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each block's condition, and the block."""
    target, earlier = expr.lift(switch.target), expr.lift(False)
    kind = bool if target.type.kind is types.Bool else int
    for values, block in switch.cases_specifier():
        holds = expr.lift(False)
        for value in values:
            is_default = value is CASE_DEFAULT
            match = expr.logic_not(earlier) if is_default else expr.equal(target, kind(value))
            holds = expr.logic_or(holds, match)
        earlier = expr.logic_or(earlier, holds)
        yield holds, block


def cases(
    condition: Any, bits: Mapping[Any, Bit], sizes: Mapping[str, int]
) -> tuple[Sequence[Case], Sequence[Case]]:
    """Return the cases in which it holds, and those in which it does not."""
    if isinstance(condition, tuple):
        target, value = condition
        if isinstance(target, ClassicalRegister) and value >> len(target):
            return [], [()]
        condition = expr.equal(target, bool(value) if isinstance(target, Clbit) else value)
    if (comparison := _as_comparison(condition)) is not None:
        variable, value, equal = comparison
        own = [bits[bit] for bit in _clbits(variable)]
        if len(own) > 1 and own == [(name := own[0][0], i) for i in range(sizes[own[0][0]])]:
            return [((name, None, value, equal),)], [((name, None, value, not equal),)]
    read = list({bit: None for each in expr.iter_vars(condition) for bit in _clbits(each)})
    if len(read) > MOST_BITS:
        raise ValueError(f"a condition other than a register's value may read {MOST_BITS} bits")
    found: tuple[list[Case], list[Case]] = [], []
    for values in product((0, 1), repeat=len(read)):
        held = dict(zip(read, values, strict=True))
        found[not _value(condition, held)].append(
            tuple((*bits[bit], value, True) for bit, value in held.items())
        )
    return found
