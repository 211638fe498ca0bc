"""What `explain` returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qtorch.devices import memory
from qtorch.qnode.route import Candidate


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a call would run. It prints as a table of the simulators, with why each other lost."""

    simulator: str
    diff_method: str
    bytes: int
    """An estimate of the call's memory, with its gradient if a value requires grad."""
    _table: str

    def __repr__(self) -> str:
        return self._table


def explain(candidates: Sequence[Candidate], gradient: bool, input_bytes: int) -> Explanation:
    """Return the explanation of candidates that are in the route's order."""
    first, lines = candidates[0], [("simulator", "diff_method", "memory", "verdict")]
    for each in candidates:
        size, verdict = "", each.obstacle
        if each.task is not None:
            needed, free = (
                each.costs[gradient].bytes + input_bytes,
                memory.free_bytes(each.task.device),
            )
            size = memory.format_bytes(needed)
            if needed > max(free, memory.ALWAYS_FITS):
                verdict = f"it does not fit in the {memory.format_bytes(free)} that is free"
            elif each is first:
                verdict = f"chosen, on {each.task.device}"
            elif each.is_reserve:
                verdict = f'simulator="{first.simulator.name}" was asked for'
            elif each.costs[1].bytes > free:
                verdict = "its gradient would not fit"
        lines.append((each.simulator.name, each.method, size, verdict or "it is slower"))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    needed = first.costs[gradient].bytes + input_bytes
    return Explanation(first.simulator.name, first.method, needed, table)
