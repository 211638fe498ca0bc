"""Maps each measurement to a simulator's readout, and to the torch operations that finish it.

Constant Pauli sums, probabilities and the state are readouts as they stand. Whatever depends on a
tensor is finished in torch, where it is differentiable to every order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch import torch_private
from qtorch.circuit.checks import as_wires
from qtorch.circuit.measurements import Measurement
from qtorch.devices import memory
from qtorch.devices import program as ir
from qtorch.interface.call import Call
from qtorch.qnode import reduced
from qtorch.qnode.moments import plan_observables
from qtorch.qnode.setting import Hold, Output, Setting


def _plan_reduced(
    kind: str, wires: tuple[int, ...], base: float | None, setting: Setting
) -> Output:
    def finish(pairs: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
        if setting.is_density:
            return reduced.finish(kind, torch.complex(*pairs.unbind(-1)), base)
        return reduced.finish(
            kind, reduced.reduce_state(pairs, wires, kind != "density_matrix"), base
        )

    if setting.is_density:
        return Output(ir.Density(wires), (1 << len(wires), 1 << len(wires), 2), finish)
    return Output(ir.Amplitudes(setting.width), (1 << setting.width, 2), finish)


def _finish_state(pairs: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
    return torch.view_as_complex(pairs)


def _finish_sample(bits: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
    return bits if torch_private.is_differentiated(bits) else bits.long()


def _tally(bits: np.ndarray) -> Any:
    if bits.ndim > 2:
        return [_tally(row) for row in bits]
    digits = np.ascontiguousarray(bits + ord("0"), np.uint8).view(f"S{bits.shape[1]}")
    outcomes = Counter(digits[:, 0].tolist())
    return {outcome.decode(): outcomes[outcome] for outcome in sorted(outcomes)}


def _finish_counts(bits: Tensor, tensors: Sequence[Tensor], call: Call) -> Any:
    array = torch_private.peek(bits, torch.float32)
    if array is None or array.shape != bits.shape:
        raise ValueError("counts gives dictionaries, which vmap and compile cannot; use sample")
    return _tally(array)


def _measured_wires(measurement: Measurement, setting: Setting) -> tuple[int, ...]:
    kind, names = measurement._kind, measurement._registers
    if names is None:
        return as_wires(measurement._wires or range(setting.n_wires), kind, setting.n_wires)
    if unknown := [name for name in names if name not in setting.registers]:
        raise ValueError(
            f"{kind}: there is no register {unknown[0]!r}, only {[*setting.registers]}"
        )
    return tuple(wire for name in names for wire in reversed(setting.registers[name]))


def _plan_with_blanks(wires: Sequence[int], blank: frozenset[int]) -> Output:
    """Bits that are always 0 would each double the simulation, so they are put in afterwards."""
    read = tuple(wire for wire in wires if wire not in blank) or tuple(wires[:1])

    def finish(values: Tensor, tensors: Sequence[Tensor], call: Call) -> Tensor:
        if isinstance(count := values.numel(), int):  # torch.compile may leave it symbolic
            needed = 3 * count * values.itemsize << len(wires) - len(read)
            memory.require(needed, values.device, f"the values of {len(wires)} bits", "use counts")
        for place, wire in enumerate(wires):
            if wire not in read:
                halves = values.reshape(
                    *values.shape[:-1], 1 << place, 1, values.shape[-1] >> place
                )
                values = torch.nn.functional.pad(halves, (0, 0, 0, 1)).flatten(-3)
        return values

    return Output(ir.Probabilities(read), (1 << len(read),), finish)


def plan_output(measurement: Measurement, setting: Setting, hold: Hold) -> Output:
    kind, shots = measurement._kind, setting.shots
    if kind in ("expval", "var"):
        return plan_observables(kind, measurement._observables, setting, hold)
    if shots is not None and kind not in ("probs", "sample", "counts"):
        raise ValueError(f"{kind}() is exact, so it cannot be combined with shots")
    if kind == "state":
        if setting.mixed_by is not None:
            raise ValueError(
                f"state(): a circuit with {setting.mixed_by} has no statevector; "
                "use density_matrix()"
            )
        return Output(ir.Amplitudes(setting.n_wires), (1 << setting.n_wires, 2), _finish_state)
    wires = _measured_wires(measurement, setting)
    if kind in ("density_matrix", "purity", "entropy"):
        return _plan_reduced(kind, wires, measurement._base, setting)
    if kind == "probs" and not setting.blank_bits.isdisjoint(wires):
        return _plan_with_blanks(wires, setting.blank_bits)
    if kind == "probs":
        return Output(ir.Probabilities(wires), (1 << len(wires),))
    if shots is None:
        raise ValueError(f"{kind}() needs a number of shots, as in QNode(..., shots=1000)")
    finish = _finish_sample if kind == "sample" else _finish_counts
    return Output(ir.Samples(wires, shots), (shots, len(wires)), finish)
