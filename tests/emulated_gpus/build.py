"""Compiles backend.cpp against the installed torch, without importing torch.

As a script, it exits with the reason if the emulator cannot be built on this machine.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("backend.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def missing_requirement():
    if sys.platform != "linux":
        return "Linux"
    if any(TORCH.glob("lib/libtorch_cuda.*")) or any(TORCH.glob("lib/libtorch_hip.*")):
        return "a CPU build of torch"
    if shutil.which("g++") is None:
        return "g++"
    return None if importlib.util.find_spec("triton") else "Triton"


def build():
    """Return the path of the shared library, which is compiled once for each torch."""
    version = importlib.metadata.version("torch")
    key = hashlib.sha256(f"{SOURCE.read_text()}{TORCH}{version}".encode()).hexdigest()
    library = SOURCE.with_name("__pycache__") / f"backend-{key[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-shared", "-fPIC", "-w", SOURCE, f"-I{TORCH}/include"]
        linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *compiling, *linking, "-o", partial], check=True)
        partial.replace(library)
    return library


if __name__ == "__main__":
    if requirement := missing_requirement():
        sys.exit(f"The emulated GPUs need {requirement}, so their tests do not run.")
    build()
