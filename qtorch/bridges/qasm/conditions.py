"""An `if`'s expression as cases that exclude each other. A Circuit knows only "and" of clauses."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from qtorch.bridges.qasm.classical import CASTS, as_real
from qtorch.bridges.qasm.expressions import LOGIC, Postfix
from qtorch.bridges.qasm.source import MOST_NESTING, Fault, shown
from qtorch.circuit.blueprint import Clause
from qtorch.circuit.parameter import Expression

Case = tuple[tuple[Clause, ...], Any]
"""Clauses, and an expression's value where all of them hold."""

_MOST_CASES = 4096
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_COMPARISONS |= {">": operator.gt, ">=": operator.ge}
_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor, ">>": operator.rshift}


class Word(NamedTuple):
    """Bits of a register, from the least significant on."""

    register: str
    places: Sequence[int]
    is_whole: bool
    width: int | None
    """That of its type, which a cast may widen or take away."""
    is_signed: bool = False

    def clause(self, position: int, bit: int) -> Clause:
        is_register = self.is_whole and len(self.places) == 1
        return self.register, None if is_register else self.places[position], bit, True


class _Table(NamedTuple):
    cases: list[Case]
    width: int | None


def too_many_clauses(token: Any) -> Fault:
    return Fault(token, f"more than {MOST_NESTING} conditions hold here")


def _table(token: Any, cases: Iterable[Case], width: int | None) -> _Table:
    listed = []
    for case in cases:
        listed.append(case)
        if len(case[0]) > MOST_NESTING:
            raise too_many_clauses(token)
        if len(listed) > _MOST_CASES:
            raise Fault(token, f"this condition has more than {_MOST_CASES:,} cases")
    return _Table(listed, width)


def _values(word: Word) -> Iterator[Case]:
    size = len(word.places)
    for value in range(1 << size):
        clauses = tuple(word.clause(i, value >> i & 1) for i in range(size))
        yield clauses, value - (1 << size) if word.is_signed and value >> (size - 1) else value


def _as_table(token: Any, value: Any) -> _Table:
    if isinstance(value, _Table):
        return value
    if isinstance(value, Word):
        return _table(token, _values(value), None if value.is_signed else value.width)
    if isinstance(number := as_real(value), Expression):
        raise Fault(token, "a condition cannot depend on a Parameter; give the input a value")
    return _Table([((), number)], None)


def _excludes(first: Clause, second: Clause) -> bool:
    if first[:2] != second[:2]:
        return False
    return first[3] != second[3] if first[2] == second[2] else first[3] and second[3]


def _within(clauses: tuple[Clause, ...], table: _Table) -> Iterator[Case]:
    """Yield the table's cases that can hold with `clauses`, and joined with them."""
    for own, value in table.cases:
        if not any(itertools.starmap(_excludes, itertools.product(clauses, own))):
            yield tuple(dict.fromkeys(clauses + own)), value


def _against(token: Any, word: Word, number: Any, test: Callable[..., Any]) -> Iterator[Case]:
    """Yield the cases of test(word, number), by the highest bit in which they differ."""
    size, is_equality = len(word.places), test(0, 1) == test(1, 0)
    if not isinstance(number, int):
        raise Fault(token, "bits can be compared only with an integer")
    if word.is_signed:
        # The specification's own examples write int[2](c) == 3 for two ones.
        half = 1 << (size - 1)
        if not -half <= number < (2 * half if is_equality else half):
            raise Fault(token, f"{number} does not fit in int[{size}]; cast to uint[{size}]")
        number %= 2 * half
    if not 0 <= number < 1 << size:
        yield (), int(test(0, number))
    elif is_equality and word.is_whole and size > 1:
        yield ((word.register, None, number, True),), int(test(0, 0))
        yield ((word.register, None, number, False),), int(test(0, 1))
    else:
        same: tuple[Clause, ...] = ()
        for position in reversed(range(size)):
            bit = number >> position & 1
            worth = -1 if word.is_signed and position == size - 1 else 1
            yield (*same, word.clause(position, 1 - bit)), int(test(worth * (1 - bit), worth * bit))
            same += (word.clause(position, bit),)
        yield same, int(test(0, 0))


def _combined(
    token: Any, left: _Table, right: _Table, function: Callable[..., Any], width: int | None
) -> _Table:
    if len(left.cases) * len(right.cases) > 16 * _MOST_CASES:
        raise Fault(token, f"this condition has more than {_MOST_CASES:,} cases")
    cases = ((both, function(a, b)) for own, a in left.cases for both, b in _within(own, right))
    return _table(token, cases, width)


def _compare(token: Any, left: Any, right: Any, test: Callable[..., Any]) -> _Table:
    if isinstance(left, Word) and not isinstance(right, (Word, _Table)):
        return _table(token, _against(token, left, right, test), 1)
    if isinstance(right, Word) and not isinstance(left, (Word, _Table)):
        return _compare(token, right, left, lambda a, b: test(b, a))
    tables = _as_table(token, left), _as_table(token, right)
    return _combined(token, *tables, lambda a, b: int(test(a, b)), 1)


def _truth(token: Any, value: Any) -> _Table:
    return _compare(token, value, 0, operator.ne)


def _connected(token: Any, left: _Table, right: _Table) -> Iterator[Case]:
    """Yield the cases of && or ||. The right side splits only those that the left leaves open."""
    for clauses, value in left.cases:
        yield from [(clauses, value)] if value == (token == "||") else _within(clauses, right)


def _cast(token: Any, value: Word | _Table, size: Any = None) -> Word | _Table:
    if token == "bool":
        return _truth(token, value)
    is_signed = isinstance(value, Word) and value.is_signed
    size = 1 if size is None and token == "bit" else size
    if token in ("int", "uint", "bit") and not is_signed:
        if size is None and (token == "int" or value.width is not None):
            return value._replace(width=None)
        if isinstance(size, int) and value.width is not None:
            if size >= value.width + int(token == "int"):
                return value._replace(width=None if token == "int" else size)
            if isinstance(value, Word) and size == value.width == len(value.places) > 0:
                return value._replace(is_signed=True)
    raise Fault(token, "bits can be cast only to bool, or to an int, uint or bit that holds them")


def _bitwise(token: Any, left: _Table, right: _Table | None = None) -> _Table:
    tables = [left] if right is None else [left, right]
    if not all(isinstance(v, int) and v >= 0 for table in tables for _, v in table.cases):
        raise Fault(token, f"{shown(token)} takes bits, and integers that are not negative")
    if right is not None and token != "<<":
        known = [table.width for table in tables if table.width is not None]
        largest = max(value for table in tables for _, value in table.cases)
        width = max(*known, largest.bit_length()) if known else None
        return _combined(
            token, left, right, _BITWISE[token], left.width if token == ">>" else width
        )
    if (size := left.width) is None:
        raise Fault(token, f"{shown(token)} takes bits, whose number it must know")
    mask = (1 << size) - 1
    if right is None:
        return _Table([(clauses, value ^ mask) for clauses, value in left.cases], size)
    return _combined(token, left, right, lambda a, b: a << min(b, size) & mask, size)


def _apply(token: Any, operands: Sequence[Any], arithmetic: Callable[..., Any]) -> Word | _Table:
    if token in _COMPARISONS:
        return _compare(token, operands[0], operands[1], _COMPARISONS[token])
    if token == "!":
        return _compare(token, operands[0], 0, operator.eq)
    if token in ("&&", "||"):
        return _table(token, _connected(token, *[_truth(token, each) for each in operands]), 1)
    if token in CASTS and isinstance(operands[0], (Word, _Table)):
        return _cast(token, *operands)
    tables = [_as_table(token, each) for each in operands]
    if token.type in LOGIC:
        return _bitwise(token, *tables)
    if any(table.width is not None for table in tables):
        raise Fault(token, f"{shown(token)} on bits could overflow; cast them, as in int(c)")
    if len(tables) == 1:
        return _Table([(clauses, arithmetic(value)) for clauses, value in tables[0].cases], None)
    return _combined(token, tables[0], tables[1], arithmetic, None)


def cases(
    condition: Postfix,
    word_of: Callable[[Any], Word | None],
    scope: Mapping[str, Any],
    version: int,
    spend: Callable[[Any, int], None],
) -> list[Case]:
    """Return cases of value 0 or 1, of which exactly one holds whatever the registers are.

    `word_of` gives the bits that a name stands for, if any, and `spend` is told of the work.
    """
    operate = condition.operator(scope, version, truncate=True)
    stack: list[Any] = []
    for token, arity in condition.steps:
        operands = [stack.pop() for _ in range(arity)][::-1]
        if not arity and (word := word_of(token)) is not None:
            stack.append(word)
        elif token.type in LOGIC or any(isinstance(each, (Word, _Table)) for each in operands):
            stack.append(_apply(token, operands, partial(operate, token)))
        else:
            stack.append(operate(token, *operands))
        spend(token, len(stack[-1].cases) // 4 if isinstance(stack[-1], _Table) else 0)
    return _truth(condition.token, stack[0]).cases
