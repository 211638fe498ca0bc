"""The grammars of OpenQASM. Lark's LALR parser does not recurse, whatever the input."""

from __future__ import annotations

from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken

from qtorch.bridges.qasm.expressions import Postfix
from qtorch.bridges.qasm.source import MOST_NESTING, Fault, Node, shown

_COMMON = r"""
start: _statement*
_statement: header | include | qreg | creg | gate | opaque | _action | ";"
_action: call | measure | reset | barrier | branch

header: OPENQASM NUMBER ";"
include: INCLUDE STRING ";"
qreg: "qreg" NAME size ";"
creg: "creg" NAME size ";"
gate: "gate" NAME ["(" names ")"] names "{" (call | barrier | ";")* "}"
opaque: "opaque" NAME ["(" names ")"] names ";"
measure: MEASURE operand ["->" operand] ";"
reset: RESET operand ";"
barrier: BARRIER operands ";"
body: _action | "{" (_action | ";")* "}"

size: "[" sum "]"
names: (NAME ("," NAME)* ","?)?
expressions: (sum ("," sum)* ","?)?
operands: (operand ("," operand)* ","?)?

?sum: product | sum (PLUS | MINUS) product -> binary
?product: unary | product (TIMES | OVER) unary -> binary
?unary: power | (PLUS | MINUS) unary -> signed
?power: atom | atom POWER unary -> binary
?atom: (NUMBER | NAME) -> leaf
     | NAME "(" sum ")" -> function
     | "(" sum ")"

OPENQASM: "OPENQASM"
INCLUDE: "include"
MEASURE: "measure"
RESET: "reset"
BARRIER: "barrier"
IF: "if"
EQUAL: "=="
PLUS: "+"
MINUS: "-"
TIMES: "*"
OVER: "/"
NAME: /[^\W\d]\w*/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
STRING: /"[^"\n]*"|'[^'\n]*'/
%ignore /(\s|\u200b)+/
COMMENT.2: /\/\/[^\n]*|\/\*(?s:.*?)(\*\/|\Z)/
%ignore COMMENT
"""

_GRAMMARS = {
    2: r"""
call: NAME ["(" expressions ")"] operands ";"
operand: NAME [size]
branch: IF "(" condition ")" body
condition: clause
clause: operand EQUAL sum -> comparison
POWER: "^" | "**"
""",
    3: r"""
%extend _action: assignment | loop | box | delay | UNSUPPORTED
%extend _statement: qubit | bit | input | constant | alias
qubit: "qubit" [size] NAME ";"
bit: "bit" [size] NAME ["=" MEASURE operand] ";"
input: "input" type NAME ";"
constant: "const" type NAME "=" sum ";"
alias: "let" NAME "=" operand ("++" operand)* ";"
type: NAME [size]
assignment: operand "=" MEASURE operand ";"
delay: DELAY "[" NUMBER [NAME] "]" operands ";"
box: BOX body
loop: FOR [type] NAME "in" (("[" range "]") | set) body
call: [modifiers] NAME ["(" expressions ")"] operands ";"
modifiers: modifier+
modifier: (INV | POW | CTRL | NEGCTRL) ["(" sum ")"] "@"
operand: NAME [size | "[" range "]" | "[" set "]"] | PHYSICAL
range: sum ":" sum [":" sum]
set: "{" expressions "}"
branch: IF "(" condition ")" body ["else" body]
condition: clause ("&&" clause)*
clause: operand (EQUAL | UNEQUAL) sum -> comparison
      | [NOT] operand -> truth
POWER: "**"
UNEQUAL: "!="
NOT: "!"
BOX: "box"
FOR: "for"
DELAY: "delay"
INV: "inv"
POW: "pow"
CTRL: "ctrl"
NEGCTRL: "negctrl"
PHYSICAL: /\$[0-9]{1,9}/
UNSUPPORTED.1: /(while|switch|def|defcal|defcalgrammar|cal|break|continue|end|extern|return)\b/
             | /(output|array|bool|int|uint|float|angle|complex|duration|stretch|#?pragma)\b/
""",
}

_DESCRIPTIONS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a file name in quotes"}


class _Builder(Transformer[Token, Any]):
    def __default__(self, data: Any, children: list[Any], meta: Any) -> Any:
        if data[0] == "_":
            return super().__default__(data, children, meta)
        return Node(str(data), children)

    def _listed(self, parts: list[Any]) -> list[Any]:
        return parts

    start = names = expressions = operands = modifiers = condition = body = _listed

    def call(self, parts: list[Any]) -> Node:
        *modifiers, name, angles, operands = parts
        return Node("call", [(modifiers and modifiers[0]) or [], name, angles, operands])

    def size(self, parts: list[Postfix]) -> Postfix:
        return parts[0]

    def leaf(self, parts: list[Token]) -> Postfix:
        return Postfix(parts[0])

    def signed(self, parts: list[Any]) -> Postfix:
        return parts[1].applied(parts[0]) if parts[0] == "-" else parts[1]

    def function(self, parts: list[Any]) -> Postfix:
        return parts[1].applied(parts[0])

    def binary(self, parts: list[Any]) -> Postfix:
        left, operator, right = parts
        if right.depth >= MOST_NESTING:
            raise Fault(operator, f"this expression is nested more than {MOST_NESTING} deep")
        return left.joined(operator, right)


def _refuse(token: Token) -> Token:
    raise Fault(token, f"{shown(token)} is not supported")


def _check_comment(token: Token) -> Token:
    if token.startswith("/*") and (len(token) < 4 or not token.endswith("*/")):
        raise Fault(token, "this comment is never closed")
    return token


@cache
def _parser(version: int) -> Lark:
    callbacks = {"COMMENT": _check_comment, **({"UNSUPPORTED": _refuse} if version == 3 else {})}
    grammar = _COMMON + _GRAMMARS[version]
    return Lark(grammar, parser="lalr", transformer=_Builder(), lexer_callbacks=callbacks)


def parse(text: str, version: int) -> list[Node]:
    parser = _parser(version)
    try:
        statements: Any = parser.parse(text)
    except UnexpectedCharacters as error:
        if error.char in "|&<>~%^":
            raise Fault(error, f"the operator {shown(error.char)} is not supported here") from None
        hint = "" if " " <= error.char <= "~" else "; if the file shows another, save it as UTF-8"
        raise Fault(error, f"unexpected character {shown(error.char)}{hint}") from None
    except UnexpectedToken as error:
        found = "the end of the file" if error.token.type == "$END" else shown(error.token)
        names = error.accepts or error.expected
        options = sorted(
            _DESCRIPTIONS.get(name) or repr(parser.get_terminal(name).pattern.value)
            for name in names - {"$END", "PHYSICAL", "UNSUPPORTED", "POWER"}
        )
        wanted = "a statement" if "MEASURE" in names and len(options) > 1 else " or ".join(options)
        raise Fault(error.token, f"expected {wanted}, but found {found}") from None
    return statements
