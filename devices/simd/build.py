"""Compiles the kernel, once per precision, and keeps the machine code on disk."""

from __future__ import annotations

import hashlib
import sys
import threading
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from qtorch.devices.simd import host, tables
from qtorch.devices.simd.driver import run_job
from qtorch.devices.simd.formula import Precision, RecordType

_lock = threading.Lock()
_kernels: dict[Precision, Any] = {}


def _compile(precision: Precision) -> Any:
    # Numba notices a change only in the file that holds the function, and processes that add to one
    # cache index at the same time can mix up its entries. A name of its own for each build, made
    # from all that it depends on, avoids both.
    digest = hashlib.sha256(f"{numba.__version__} {host.cpu_features()}".encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    function = FunctionType(run_job.__code__, run_job.__globals__)
    function.__qualname__ = f"float{precision.bits}x{precision.lanes}_{digest.hexdigest()[:16]}"
    signature = numba.types.void(RecordType(tables.Job, precision))
    return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(function)


def get_kernel(bits: int, lanes: int) -> Any:
    """Return a C function that takes the address of a Job."""
    precision = Precision(bits, lanes)
    with _lock:
        if precision not in _kernels:
            _kernels[precision] = _compile(precision)
        return _kernels[precision]
