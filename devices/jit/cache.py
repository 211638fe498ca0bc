"""Guards Numba's files on disk against damage.

Numba checks nothing that it loads: a short file raises on every run, and a changed byte is run as
machine code. So an empty file, named for the checksum of a function's files, vouches for them.
Processes that compile at the same time each leave their own, and cannot spoil one another's.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache


class CacheFiles:
    """The index and the data of a function whose qualified name no other has."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._folder, self._name = Path(FunctionCache(function).cache_path), function.__qualname__

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob(f"*.{self._name}-*.nb[ic]"))

    def _checksum_path(self) -> Path:
        digest = hashlib.sha256()
        for path in self._paths():
            digest.update(path.read_bytes())
        return self._folder / f"{self._name}.{digest.hexdigest()[:16]}.checksum"

    def discard_if_damaged(self) -> None:
        with contextlib.suppress(OSError):  # unreadable is damaged too
            if self._checksum_path().exists():
                return
        for path in self._paths():
            path.unlink(missing_ok=True)

    def record_checksum(self) -> None:
        with contextlib.suppress(OSError):  # which only costs the next run a compilation
            self._checksum_path().touch()
