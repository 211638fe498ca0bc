"""Arithmetic in a program. It is kept in postfix order and run on a stack, never as Python."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from qtorch.circuit import formula
from qtorch.circuit.parameter import Expression
from qtorch.qasm.source import Fault, shown

CONSTANTS: dict[str, float] = {"pi": math.pi, "π": math.pi, "true": 1, "false": 0}
CONSTANTS |= {"tau": math.tau, "\N{GREEK SMALL LETTER TAU}": math.tau, "euler": math.e, "ℇ": math.e}

_FUNCTIONS = {name: name for name in ("sin", "cos", "tan", "asin", "acos", "atan", "exp", "log")}
_FUNCTIONS |= {"abs": "abs", "sqrt": "sqrt"}
_FUNCTIONS |= {"ln": "log", "arcsin": "asin", "arccos": "acos", "arctan": "atan"}

_UNARY: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    **{name: partial(formula.apply, ours) for name, ours in _FUNCTIONS.items()},
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    **dict.fromkeys(("^", "**"), partial(formula.apply, "pow")),
}
_LONGEST = 20_000
_LARGEST_INTEGER = 1 << 4096


class LoopValue(int):
    """Qiskit writes i/2 for half of a loop's variable, and not for an integer division."""


def _literal(token: Any) -> int | float:
    return int(token) if token.isdigit() and len(token) < 1000 else float(token)


def _is_finite(value: Any) -> bool:
    if isinstance(value, Expression):
        offset, terms = value._affine()
        return math.isfinite(offset) and all(math.isfinite(weight) for _, _, weight in terms)
    return abs(value) < _LARGEST_INTEGER if isinstance(value, int) else math.isfinite(value)


class Postfix:
    """Tokens, each with its number of operands."""

    def __init__(self, token: Any) -> None:
        self.token, self.steps, self.depth = token, [(token, 0)], 0

    def applied(self, function: Any) -> Postfix:
        if function not in _UNARY:
            raise Fault(function, f"there is no function {shown(function)}")
        self.steps.append((function, 1))
        return self

    def joined(self, operation: Any, right: Postfix) -> Postfix:
        self.steps += [*right.steps, (operation, 2)]
        self.depth = max(self.depth, right.depth + 1)
        if len(self.steps) > _LONGEST:
            raise Fault(operation, f"this expression has more than {_LONGEST} parts")
        return self

    def names(self) -> list[Any]:
        return [token for token, arity in self.steps if not arity and token.type == "NAME"]

    def evaluate(self, scope: Mapping[str, Any], version: int) -> Any:
        """Return an integer, a float or, if it depends on an input, a Symbol."""
        stack: list[Any] = []
        for token, arity in self.steps:
            if not arity and token.type == "NAME" and token not in scope:
                raise Fault(token, f"{shown(token)} is not a known number or parameter")
            try:
                if not arity:
                    value = scope[token] if token.type == "NAME" else _literal(token)
                elif arity == 1:
                    value = _UNARY[token](stack.pop())
                else:
                    right, left = stack.pop(), stack.pop()
                    value = _BINARY[token](left, right)
                    if isinstance(left, int) and isinstance(right, int) and value == int(value):
                        value = int(value)
                    elif type(left) is type(right) is int and version == 3 and token == "/":
                        raise Fault(
                            token,
                            f"{left}/{right} is an integer division in OpenQASM 3; "
                            f"write {left}.0/{right} for the fraction",
                        )
                if not _is_finite(value):
                    raise OverflowError
            except ZeroDivisionError:
                raise Fault(token, "this divides by zero") from None
            except OverflowError:
                raise Fault(token, "this number is too large") from None
            except ValueError as error:
                cause = (
                    error if "affine" in str(error) else f"{shown(token)} has no real value here"
                )
                raise Fault(token, str(cause)) from None
            stack.append(value)
        return stack[0]

    def integer(self, scope: Mapping[str, Any], version: int) -> int:
        value = self.evaluate(scope, version)
        if not isinstance(value, int):
            raise Fault(self.token, "expected an integer")
        return value
