"""Runs test code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(code, cwd=ROOT, **environment):
    """The child sees the emulated GPUs if this process does."""
    tests = f"import sys; sys.path.append({str(ROOT / 'tests')!r})"
    prelude = f"{tests}; import emulated_gpus\n" * ("emulated_gpus" in sys.modules)
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Return its output and its errors, once it has succeeded."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors
