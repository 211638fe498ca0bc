"""The version of what pickles hold. docs/storage.md describes the format."""

from __future__ import annotations

from typing import Any

FORMAT_VERSION = 2

_ADDED_IN_2: dict[str, dict[str, Any]] = {
    "Circuit": {"registers": {}},
    "measurement": {"registers": None, "base": None},
}
"""Format 2 also gave gates three more fields, which have defaults."""


def stamped(**fields: Any) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **fields}


def opened(data: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return stored data in the current format. A change of format adds its migration here."""
    if data.get("version") == 1:
        data = {**data, **_ADDED_IN_2.get(kind, {}), "version": 2}
    if data.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"this {kind} was stored in format {data.get('version')}, and this release of qtorch "
            f"reads formats up to {FORMAT_VERSION}; upgrade qtorch to open it"
        )
    return data
