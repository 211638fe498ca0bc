"""What `QNode.explain` returns: the cost model's verdict on each simulator, as a table.

`route.py` makes the estimates and the choice. This module only reports them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qtorch.devices import memory
from qtorch.qnode.route import RouteCandidate


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a call would run. It prints as a table of the simulators, with a verdict on each."""

    simulator: str
    diff_method: str
    bytes: int
    """An estimate of the call's memory, with its gradient if a value requires grad."""
    device: torch.device
    """Where it would compute. The results land on the inputs' device all the same."""
    _table: str

    def __repr__(self) -> str:
        return self._table


def _extent(candidate: RouteCandidate, n_wires: int) -> str:
    """Return a note on the part that the candidate would simulate, or "" for the whole circuit."""
    if candidate.prefixes:
        return f" (a run for each of {len(candidate.prefixes)} moments)"
    if candidate.factorization is not None:
        batches = candidate.factorization.batches
        count, widest = sum(g.n_instances for g in batches), max(g.program.n_wires for g in batches)
        return f" (light cones: {count} of up to {widest} wires, in batches: {len(batches)})"
    if candidate.task is None:
        return ""
    used = candidate.task.program.n_wires - candidate.task.program.outcome_wires
    return f" (the {used} wires that matter)" if used < n_wires else ""


def explain(
    candidates: Sequence[RouteCandidate],
    gradient: bool,
    input_bytes: int,
    n_wires: int,
    home: torch.device,
    method: str = "",
) -> Explanation:
    """Return the Explanation of the route's candidates, of which the first is the chosen one.

    Args:
        gradient: Whether the memory should include a gradient's.
        input_bytes: The memory for building the program's inputs.
        n_wires: The width of the whole circuit.
        home: The device of the call's tensors.
        method: The `diff_method` to show, if it is not the candidates' own.
    """
    first, lines = candidates[0], [("simulator", "diff_method", "memory", "verdict")]
    assert first.task is not None
    for each in candidates:
        size, verdict = "", each.rejection
        if each.task is not None:
            needed, free = (
                each.costs[gradient].bytes + input_bytes,
                memory.free_bytes(each.task.device),
            )
            size = memory.format_bytes(needed)
            if needed > max(free, memory.ALWAYS_FITS):
                verdict = f"it does not fit in the {memory.format_bytes(free)} that is free"
            elif each is first:
                verdict = "chosen"
            elif each.is_fallback:
                verdict = f'simulator="{first.simulator.name}" was asked for'
                if each.simulator.name == first.simulator.name:
                    verdict = "it is only a fallback"
            elif each.step_cost.bytes > free:
                verdict = "its gradient would not fit"
            verdict = verdict or "it is slower"
            if verdict == "chosen" or {home.type, each.task.device.type} != {"cpu"}:
                verdict += f", on {each.task.device}"
        line = (
            each.simulator.name,
            each.method and (method or each.method),
            size,
            verdict + _extent(each, n_wires),
        )
        if line not in lines:  # one skip reason can hold on both devices
            lines.append(line)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    if (device := first.task.device) != home:
        table += f"\nthe inputs are copied from {home} to {device}, and the results back"
    noted = max(first.parts, key=lambda part: part.step_cost) if first.prefixes else first
    assert noted.task is not None
    table = f"{table}\n{noted.simulator.explain_note(noted.task)}".rstrip()
    needed = first.costs[gradient].bytes + input_bytes
    return Explanation(first.simulator.name, method or first.method, needed, device, table)
