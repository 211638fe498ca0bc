"""The version of what pickles hold. docs/storage.md describes the format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

FORMAT_VERSION = 4

_ADDED_IN_2: dict[str, dict[str, Any]] = {
    "Circuit": {"registers": {}},
    "measurement": {"registers": None, "base": None},
}

_LATER_FIELDS = (), False, (), ""
"""A gate's controls, inverse and condition, which format 2 added, and format 4's label."""

_ALL_GATES = 35
"""Before format 4, a noise rule for all gates listed their names: at least so many."""


def _migrated(data: dict[str, Any], kind: str, version: int) -> dict[str, Any]:
    if version < 2:
        data = {**data, **_ADDED_IN_2.get(kind, {})}
    if version < 3 and kind == "Circuit" and data["start"]:  # which format 3 has among the gates
        key, normalize = data["start"]
        prepare = "prepare", (), tuple(range(data["n_wires"])), (key, (), normalize)
        data = {**data, "gates": [prepare, *data["gates"]]}
    if version < 4 and kind == "Circuit":
        data = {**data, "gates": [(*g, *_LATER_FIELDS[len(g) - 4 :]) for g in data["gates"]]}
    if version < 4 and kind == "NoiseModel":
        rules = [(r[0], None if len(r[1]) >= _ALL_GATES else r[1], *r[2:]) for r in data["rules"]]
        data = {**data, "rules": rules}
    return data


def stamped(**fields: Any) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **fields}


def require(holds: bool, part: Any) -> None:
    if not holds:
        raise ValueError(f"{str(part)[:120]} does not fit the rest")


@contextmanager
def opened(data: dict[str, Any], kind: str) -> Iterator[dict[str, Any]]:
    """Give stored data in the current format, and report a failure to read it as damage.

    A change of format adds its migration here.
    """
    version = data.get("version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"this {kind} was stored in format {version}, and this release of qtorch reads "
            f"formats up to {FORMAT_VERSION}; upgrade qtorch to open it"
        )
    try:
        require(version in range(1, FORMAT_VERSION + 1), f"the version {version}")
        yield _migrated(data, kind, data["version"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"this stored {kind} is damaged: {cause}") from error
