"""The version of what pickles hold. docs/storage.md describes the format."""

from __future__ import annotations

from typing import Any

FORMAT_VERSION = 1


def stamped(**fields: Any) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **fields}


def opened(data: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return stored data in the current format. A change of format adds its migration here."""
    if data.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"this {kind} was stored in format {data.get('version')}, and this release of qtorch "
            f"reads formats up to {FORMAT_VERSION}; upgrade qtorch to open it"
        )
    return data
