"""Compiles a kernel, once per precision, and keeps the machine code on disk."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
import threading
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import event

from qtorch.devices.jit import host
from qtorch.devices.jit.cache import CacheFiles
from qtorch.devices.jit.formula import Precision, RecordType

_logger = logging.getLogger("qtorch")
_lock = threading.Lock()
_kernels: dict[tuple[Any, Precision], Any] = {}


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # another thread may have held it
    os.register_at_fork(after_in_child=_renew_lock)


class _Announcer(event.Listener):
    """Says why the call waits. Numba's compiler starts only if the cache had no answer."""

    def __init__(self, message: str) -> None:
        self._message = message

    def on_start(self, _: object) -> None:
        if self._message:
            _logger.warning(self._message)
        self._message = ""

    def on_end(self, _: object) -> None:
        pass


def _compile(entry: Any, job: Any, precision: Precision, what: str) -> Any:
    # Numba notices a change only in the file that holds the function, and processes that add to one
    # cache index at the same time can mix up its entries. A name of its own for each build, made
    # from all that it depends on, avoids both.
    digest = hashlib.sha256(
        f"{sys.version_info[:2]} {numba.__version__} {host.cpu_features()}".encode()
    )
    folders = {Path(__file__).parent, Path(entry.__globals__["__file__"]).parent}
    for path in sorted(path for folder in folders for path in folder.glob("*.py")):
        digest.update(path.read_bytes())
    function = FunctionType(entry.__code__, entry.__globals__)
    function.__qualname__ = f"float{precision.bits}x{precision.lanes}_{digest.hexdigest()[:16]}"
    signature = numba.types.void(RecordType(job, precision))

    def build(cache: bool, outlook: str) -> Any:
        message = f"qtorch is compiling its {what}. {outlook}"
        with event.install_listener("numba:run_pass", _Announcer(message)):
            return numba.cfunc(signature, cache=cache, error_model="numpy", _nrt=False)(function)

    try:
        files = CacheFiles(function)
        files.discard_if_damaged()
        compiled = build(True, "They are kept on disk for later runs.")
    except (RuntimeError, OSError):  # no folder that can be written to, or a full disk
        return build(False, "Its cache is unusable: set NUMBA_CACHE_DIR to a writable folder.")
    if not compiled.cache_hits:
        files.record_checksum()
    return compiled


def get_function(entry: Any, job: Any, precision: Precision, what: str) -> Any:
    """Return `entry` as a C function that takes the address of a record of the type `job`."""
    with _lock:
        if (entry, precision) not in _kernels:
            _kernels[entry, precision] = _compile(entry, job, precision, what)
        return _kernels[entry, precision]
