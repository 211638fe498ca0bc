"""The report of `qtorch check`: one line for each simulator and device, with its error and times.

Each simulator's results, of shape `(batch, 3)`, their gradient and, where it is supported, their
Hessian are compared with the textbook simulation in `reference.py`. Then a gradient step is timed
on a small circuit and on a large one. Under torchrun, only `qt.Sharded` is checked.
"""

from __future__ import annotations

import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from qtorch.check.reference import ReferenceCircuit
from qtorch.devices import hardware
from qtorch.devices.jit import host
from qtorch.qnode.options import MPS, Choice, Sharded, Trajectories

CPU = torch.device("cpu")
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3}
TRAJECTORIES = 1000

_LINE = "{:<25} {:<7} {:<6} {:<28} {:<32} {}"


class SimulatorCheck(NamedTuple):
    """The circuits on which one simulator is verified and timed."""

    simulator: Choice
    checked: tuple[ReferenceCircuit, ...]
    """The circuits compared with the reference. The first also tests the Hessian, and is timed."""
    large: ReferenceCircuit
    """A circuit that is only timed."""
    order: int = 2
    """The highest order of derivative to compare."""
    sampling_error: float = 0.0
    """What is added to the tolerance for a simulator that samples."""


def _simulator_checks(device: torch.device) -> Iterator[SimulatorCheck]:
    n_global_wires = distributed.get_world_size().bit_length() - 1 if _is_under_torchrun() else 0
    small = (
        ReferenceCircuit("gates", 4 + n_global_wires, batch=2),
        ReferenceCircuit("matrices", 3 + n_global_wires),
    )
    dense = *small, ReferenceCircuit("gates", 13)  # 13 wires exceed one tile of the kernels
    if _is_under_torchrun():
        large = 24 if distributed.get_backend() == "nccl" else 20
        yield SimulatorCheck(Sharded(), dense, ReferenceCircuit("gates", large + n_global_wires, 4))
        return
    large = 20 if device == CPU else 24
    if device != CPU:
        yield SimulatorCheck("auto", dense, ReferenceCircuit("gates", large, 4))
    yield SimulatorCheck("simd", dense, ReferenceCircuit("gates", 20, 4))
    if device.type in ("cpu", "cuda") and torch.cuda.is_available() and find_spec("triton"):
        yield SimulatorCheck("triton", dense, ReferenceCircuit("gates", 24, 4))
    yield SimulatorCheck("torch", dense, ReferenceCircuit("gates", large - 4, 4))
    hops = ReferenceCircuit("hops", 4, batch=2), ReferenceCircuit("hops", 6, batch=8)
    yield SimulatorCheck("fermion", hops, ReferenceCircuit("hops", 20, 4))
    yield SimulatorCheck("sparse", small, ReferenceCircuit("gates", 12, 4))
    yield SimulatorCheck("mps", small, ReferenceCircuit("gates", 100, 2))
    yield SimulatorCheck(
        MPS(4), (ReferenceCircuit("echoes", 6, 1),), ReferenceCircuit("echoes", 30, 1), 1
    )
    noisy = ReferenceCircuit("noise", 3, batch=2)
    jumps = ReferenceCircuit("jumps", 3, batch=2)
    yield SimulatorCheck("density", (noisy, jumps, *small), ReferenceCircuit("noise", 9, 4))
    yield SimulatorCheck("network", (*small, noisy), ReferenceCircuit("gates", 100, 2))
    yield SimulatorCheck("pauli", (*small, noisy), ReferenceCircuit("gates", 100, 1))
    error = 4 / TRAJECTORIES**0.5
    yield SimulatorCheck(
        Trajectories(TRAJECTORIES), (noisy,), ReferenceCircuit("noise", 10, 4), 1, error
    )


def _derivatives(f: Callable[..., Tensor], x: Tensor, w: Tensor, order: int) -> list[Tensor]:
    """Return the results, their mean's gradient by x and w, and its Hessian by w if asked."""
    outputs = f(x=x.requires_grad_(), w=w.requires_grad_())
    results = [outputs, *torch.autograd.grad(outputs.mean(), (x, w), create_graph=order > 1)]
    if order > 1:
        results += [torch.autograd.grad(g, w, retain_graph=True)[0] for g in results[2].flatten()]
    return [result.detach() for result in results]


@cache
def _expected(case: ReferenceCircuit, order: int) -> list[Tensor]:
    return _derivatives(case.reference, *case.values(), order)


def _compare(spec: SimulatorCheck, device: torch.device) -> float:
    """Return the largest error in the widest precision. Raise if any result is wrong."""
    first, *others = spec.checked
    widest, worst = hardware.widest_dtype(device), 0.0
    runs = [(first, spec.order, widest, device), (first, 1, torch.float32, device)]
    runs += [(case, 1, widest, device) for case in others]
    if device != CPU:
        runs.append((first, spec.order, widest, CPU))
    for case, order, dtype, w_device in runs:
        x, w = (v.to(dtype).to(d) for v, d in zip(case.values(), (device, w_device), strict=True))
        actual = _derivatives(case.node(spec.simulator), x, w, order)
        what = (
            f"{case.kind} on {case.n_wires} wires in {dtype}, with x on {device}, w on {w_device}"
        )
        if [each.device for each in actual[:3]] != [device, device, w_device]:
            raise ArithmeticError(f"{what}: a result or a gradient is on another device")
        pairs = zip(actual, _expected(case, order), strict=True)
        differences = torch.cat([(own.cpu() - right).flatten() for own, right in pairs])
        error = differences.abs().max().item()
        if not error <= TOLERANCES[dtype] + spec.sampling_error:
            raise ArithmeticError(f"{what}: off by {error:.1e}")
        if dtype == widest:
            worst = max(worst, error)
    return worst


def _time(simulator: Choice, case: ReferenceCircuit, device: torch.device) -> str:
    """Return the best of four times for a float32 gradient step, as text for the report."""
    f, best = case.node(simulator), math.inf
    x, w = (value.float().to(device) for value in case.values())
    # The count is fixed, since ranks would disagree on one that depended on the clock.
    for _ in range(4):
        start = time.perf_counter()
        _derivatives(f, x, w, 1)[2].cpu()
        best = min(best, time.perf_counter() - start)
    return f"{case.n_wires} wires on {f.explain(x=x, w=w).device}, {1e3 * best:,.2f} ms"


def _is_under_torchrun() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()


def _join_ranks() -> list[torch.device]:
    """Join the process group, and return the devices for this rank's inputs."""
    n_gpus = torch.cuda.device_count()
    if n_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % n_gpus)
    has_own_gpu = n_gpus >= int(os.environ["LOCAL_WORLD_SIZE"])  # NCCL needs a GPU for each rank
    distributed.init_process_group("nccl" if has_own_gpu else "gloo")
    return [CPU, hardware.as_device("cuda")] if n_gpus else [CPU]


def _describe(version: str) -> Iterator[str]:
    names = ["torch", "numpy", "numba", *(["triton"] if find_spec("triton") else [])]
    versions = ", ".join(f"{name} {import_module(name).__version__}" for name in names)
    yield f"qtorch {version}, Python {platform.python_version()}, {versions}"
    bits, threads = host.processor().vector_bits, torch.get_num_threads()
    yield f"cpu: {platform.machine()}, {bits}-bit vectors, threads: {threads}"
    for device in hardware.accelerators():
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "available"
        yield f"{device}: {name}"
    if not hardware.accelerators():
        yield "There is no accelerator, so triton and mixed devices are not checked."
    if _is_under_torchrun():
        yield f"ranks: {distributed.get_world_size()}, on {distributed.get_backend()}"
    else:
        yield "To check qt.Sharded: torchrun --standalone --nproc-per-node 2 -m qtorch check"
    yield "A step is the gradient in float32. The first run here also compiles the kernels."
    yield ""
    yield _LINE.format("simulator", "inputs", "error", "small step", "large step", "")


def check(version: str) -> bool:
    """Print the report, and return whether all is right. Under torchrun, only rank 0 prints."""
    devices = _join_ranks() if _is_under_torchrun() else [CPU, *hardware.accelerators()]

    def say(line: str) -> None:
        if not _is_under_torchrun() or distributed.get_rank() == 0:
            print(line.rstrip(), flush=True)

    for line in _describe(version):
        say(line)
    n_failed = 0
    for device in devices:
        for spec in _simulator_checks(device):
            name = str(spec.simulator)
            try:
                error, cases = _compare(spec, device), (spec.checked[0], spec.large)
                times = [_time(spec.simulator, case, device) for case in cases]
                say(_LINE.format(name, str(device), f"{error:.0e}", *times, "ok"))
            except Exception as failure:  # the other simulators are still worth checking
                say(f"{name:<25} {device!s:<7} FAILED: {type(failure).__name__}: {failure}")
                n_failed += 1
    say(f"\n{n_failed} FAILED" if n_failed else "\nAll agree with the reference.")
    if _is_under_torchrun():
        distributed.destroy_process_group()
    return not n_failed
