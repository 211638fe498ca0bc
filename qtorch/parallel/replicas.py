"""Makes a module's replicas, and runs them in threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from qtorch import torch_private


def _torch_can_broadcast(module: nn.Module, devices: Sequence[torch.device]) -> bool:
    """torch copies all weights at once, over NCCL, but only plain ones and only between GPUs."""
    return (
        len(set(devices)) == len(devices) > 1
        and all(device.type == "cuda" for device in devices)
        and torch_private.are_plain([*module.parameters(), *module.buffers()], devices[0])
    )


def _replica(module: nn.Module, device: torch.device, is_first: bool) -> nn.Module:
    made: dict[nn.Module, Any] = {}
    torch_private.bare_replica(module, made)
    copies: dict[int, Tensor] = {}  # so that tied weights stay tied
    for original, replica in made.items():
        tables = map(torch_private.tensor_tables, (original, replica))
        for source, target in zip(*tables, strict=True):
            for name, tensor in source.items():
                if tensor is not None and id(tensor) not in copies:
                    copies[id(tensor)] = tensor.to(device, copy=not is_first)
                target[name] = None if tensor is None else copies[id(tensor)]
    return made[module]


def replicate(module: nn.Module, devices: Sequence[torch.device]) -> list[nn.Module]:
    """The first replica uses the module's own tensors where it can, and so updates its buffers."""
    if not _torch_can_broadcast(module, devices):
        return [_replica(module, device, index == 0) for index, device in enumerate(devices)]
    replicas = nn.parallel.replicate(module, devices, detach=not torch.is_grad_enabled())
    for replica in replicas:
        torch_private.restore_parameters(replica)
    return replicas


def _with_callers_modes(job: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Grad mode, inference mode, autocast and the current stream each belong to one thread."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    kinds = [kind for kind in {"cpu", device.type} if torch.amp.is_autocast_available(kind)]
    casts = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}
    is_accelerator = device.type not in ("cpu", "meta")
    stream = torch.accelerator.current_stream(device) if is_accelerator else None

    def run() -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            if stream is not None:
                stack.enter_context(torch.accelerator.device_index(device.index))
                stack.enter_context(stream)
            return job()

    return run


def run_all(jobs: Sequence[Callable[[], Any]], devices: Sequence[torch.device]) -> list[Any]:
    """Return each job's result, or raise the first one's error once all have ended."""
    if len(jobs) > 1 and not (torch.compiler.is_compiling() or torch_private.is_bound_to_thread()):
        with ThreadPoolExecutor(len(jobs), "qtorch-replica") as pool:
            pairs = zip(jobs, devices, strict=False)
            jobs = [pool.submit(_with_callers_modes(*pair)).result for pair in pairs]
    results = []
    for index, job in enumerate(jobs):
        try:
            results.append(job())
        except Exception as error:
            where = f"in replica {index} on {devices[index]}"
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (f"{where}: {error.args[0]}",)
            if where not in str(error):
                error.add_note(where)
            raise
    return results
