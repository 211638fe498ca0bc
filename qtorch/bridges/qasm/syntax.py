"""Parses OpenQASM into statements."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

_HEADER = re.compile(r"\bOPENQASM\s+([0-9]{1,9})")
_SIGNS_OF_3 = re.compile(r"stdgates\.inc|(^|;)[ \t]*(qubit|bit|input)\b[ \t]*[\[\w]", re.MULTILINE)
_COMMENTS = re.compile(r"//[^\n]*|/\*.*?(\*/|\Z)", re.DOTALL)


class Node(NamedTuple):
    """A statement, or a part of one, with its parts in the order of the grammar's rule."""

    kind: str
    parts: list[Any]


def guess_version(text: str) -> int:
    """Without a header, a program is OpenQASM 2 unless it declares something in the way of 3."""
    code = _COMMENTS.sub(" ", text)
    if header := _HEADER.search(code):
        return 3 if header[1] == "3" else 2
    return 3 if _SIGNS_OF_3.search(code) else 2


def parse(text: str, version: int) -> list[Node]:
    from qtorch.bridges.qasm import grammar  # here, so that importing qtorch does not load Lark

    return grammar.parse(text, version)
