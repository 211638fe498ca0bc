"""Gives a CPU build of torch two emulated CUDA devices. Import it before torch.

    python -m pytest -p emulated_gpus -m gpu

It shows where tensors and gradients land, and counts launches and waits for the device. Triton's
kernels run in its interpreter, and NCCL's collectives on gloo. It says nothing of speed, streams or
races.
"""

import ctypes
import os
import sys
from unittest import mock

from emulated_gpus.build import build

assert "torch" not in sys.modules, "torch looks for CUDA once, when it loads"

backend = ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
"""The functions that backend.cpp exports, such as `count_launches` and `forbid_float64`."""

for counter in ("syncs", "launches", "live_bytes", "peak_bytes"):
    getattr(backend, f"count_{counter}").restype = ctypes.c_long

# Triton's own library of functions is defined for the interpreter only if this is set on import.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    from emulated_gpus import cuda, interpreter, nccl

cuda.install(backend)
interpreter.install()
nccl.install()
