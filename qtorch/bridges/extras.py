"""The check for a library that is not among the core's dependencies."""

from __future__ import annotations

from importlib.util import find_spec


def require(library: str, owner: str) -> None:
    """Its module and its extra have its name, in lower case."""
    if find_spec(extra := library.lower()) is None:
        raise ModuleNotFoundError(f"{owner} needs {library}: install the extra `{extra}`")
