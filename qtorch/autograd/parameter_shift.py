"""The general parameter-shift rule: exact derivatives from runs of the circuit at shifted angles.

An expectation f is a finite Fourier series in each gate's angle t, so f' is a finite weighted sum
of differences d(s) = f(t + s) - f(t - s) at shifts s. See Wierichs, Izaac, Wang and Lin,
arXiv:2107.12390.

    frequency 1 (Pauli rotations):
        f'(t) = d(pi / 2) / 2
    frequencies 1/2 and 1 (controlled rotations, excitations):
        f'(t) = ((2 + sqrt(2)) d(pi / 2) - (2 - sqrt(2)) d(3 pi / 2)) / 8

A Program is a compiled circuit with flat input arrays. Each gate's varying angle is an input entry
of its own, and `Program.shifts` has its number of frequencies. The last input is the seed for
shots.

A row is one sample of the flattened batch, and needs two circuits for each difference. All those
run as one batch, or in chunks if it is large, and give Jacobians J of shape
(rows, angles, outputs). That batch is one more differentiable call, so a second backward pass
shifts it again and gets the Hessian, and so on for every order. A statevector simulator
shares work among the shifted circuits (devices/dense/prefixes.py and mirrors.py).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qtorch.autograd.adjoint import OptionalTensors
from qtorch.autograd.batching import CallRunner
from qtorch.autograd.call import SimulatorCall
from qtorch.autograd.placement import match_gpu_device
from qtorch.devices import memory
from qtorch.devices.angles import within_one_period
from qtorch.devices.ir import Amplitudes, Counts, Postselection, Program, Readout, Samples
from qtorch.devices.tensors import as_rows, constant, portions

_RULES = {
    1: ((math.pi / 2, 0.5),),
    2: ((math.pi / 2, (2 + math.sqrt(2)) / 8), (3 * math.pi / 2, -(2 - math.sqrt(2)) / 8)),
}
"""By the number of frequencies, the (s, weight) pairs for which f' = sum of weight * d(s)."""

_BATCH_NUMBERS = 1 << 25
"""Shifted circuits run in chunks whose inputs and outputs have at most this many numbers."""


def _is_smooth(readout: Readout) -> bool:
    """Return whether a readout (an output) consists of expectations, which have a shift rule."""
    return not isinstance(readout, Amplitudes | Samples | Counts)


def _smooth_part(program: Program) -> Program:
    smooth = tuple(filter(_is_smooth, program.readouts))
    if len(smooth) == len(program.readouts):
        return program
    return program.derive(_smooth_part, lambda: replace(program, readouts=smooth))


def _refuse(readout: Readout) -> None:
    if isinstance(readout, Samples | Counts):
        raise ValueError(
            "samples have no derivative; differentiate expval, var or probs, which shots estimate "
            "too, or detach the samples"
        )
    if isinstance(readout, Amplitudes):
        raise ValueError(
            'parameter shift cannot differentiate state(); use diff_method="adjoint" or "backprop"'
        )


def _require_rule(program: Program, wanted: Sequence[int]) -> None:
    shifts = program.shifts or ()
    if any(source >= len(shifts) for source in wanted):
        what = "the amplitudes of prepare"
    elif any(not shifts[source] for source in wanted):
        what = "a gate's matrix, or that of prepare_mixed"
    elif any(0 in shifts[source] for source in wanted):
        what = (
            "the strength of noise, special_unitary, or an evolve whose terms do not commute or "
            "that has jumps"
        )
    elif Postselection in program.kinds:
        what = "a circuit with postselect, whose results are ratios"
    else:
        return
    raise ValueError(
        f"parameter shift cannot differentiate {what}; detach the tensor, or use "
        'diff_method="adjoint", which also takes shots'
    )


def _next_seed(seed: Tensor, chunk: int) -> Tensor:
    """Return a seed whose shots are independent of those of `seed`, and of the other chunks'.

    The entries rotate, so that the chunks of successive orders of derivative change different ones.
    """
    return torch.cat([seed[..., 1:], seed[..., :1] + (1 + chunk)], -1)


def _jacobians(
    run: CallRunner, call: SimulatorCall, inputs: Sequence[Tensor], wanted: Sequence[int]
) -> list[list[Tensor]]:
    """Return Jacobians of shape (rows, angles, outputs), on the simulator's device.

    `result[i][j]` is that of the i-th readout for which `_is_smooth` holds, with respect to the
    input `wanted[j]`.
    """
    task, smooth = call.task, _smooth_part(call.task.program)
    assert smooth.shifts is not None
    _require_rule(task.program, wanted)
    frequencies = [count for source in wanted for count in smooth.shifts[source]]
    pairs = [(angle, *pair) for angle, n in enumerate(frequencies) for pair in _RULES[n]]
    rows, sizes = task.rows, [call.sizes[source] for source in wanted]
    per_pair = 2 * rows * (sum(call.sizes) + sum(smooth.output_sizes))
    chunk = len(pairs)
    if isinstance(per_pair, int):  # torch.compile may leave it symbolic
        chunk = max(1, _BATCH_NUMBERS // max(per_pair, 1))
        held = per_pair * (len(pairs) if torch.is_grad_enabled() else min(chunk, len(pairs)))
        memory.require(
            (2 * held + 4 * rows * len(pairs) * sum(smooth.output_sizes)) * task.dtype.itemsize,
            task.device,
            f"{2 * rows * len(pairs)} shifted circuits",
            'diff_method="adjoint" needs none',
        )
    values = as_rows(task, [tensor.to(task.device) for tensor in inputs], call.sizes)
    for source in wanted:
        values[source] = within_one_period(values[source])
    angles = constant([pair[0] for pair in pairs], torch.int64, task.device)
    shifts, weights = constant([pair[1:] for pair in pairs], task.dtype, task.device).T
    places = [(source, entry) for source in wanted for entry in range(call.sizes[source])]
    entries = [places[angle] if shift == math.pi / 2 else None for angle, shift, _ in pairs]
    slopes = []
    for number, part in enumerate(portions(len(pairs), chunk)):
        moved = angles[part, None] == torch.arange(len(frequencies), device=task.device)
        offsets = torch.cat([moved * shifts[part, None], moved * -shifts[part, None]])
        count = len(offsets)
        shifted = [*values[:-1], _next_seed(values[-1], number)]
        for source, offset in zip(wanted, offsets.split(sizes, 1), strict=True):
            shifted[source] = shifted[source] + offset
        shifted = [
            t if t.numel() == n else t.expand(rows, count, n).reshape(rows * count, 1, n)
            for t, n in zip(shifted, call.sizes, strict=True)
        ]
        batch = task.resized(rows * count, 1, smooth)._replace(shifted=tuple(entries[part]))
        outputs = run(SimulatorCall(call.simulator, batch), shifted)
        halves = (out.reshape(rows, 2, count // 2, out.shape[-1]) for out in outputs)
        slopes.append([(half[:, 0] - half[:, 1]) * weights[part, None] for half in halves])
    jacobians = []
    for parts in zip(*slopes, strict=True):
        slope = torch.cat(parts, 1)
        jacobian = slope.new_zeros(rows, len(frequencies), slope.shape[-1]).index_add(
            1, angles, slope
        )
        jacobians.append(list(jacobian.split(sizes, 1)))
    return jacobians


def vector_jacobian(
    run: CallRunner,
    call: SimulatorCall,
    inputs: Sequence[Tensor],
    upstream: OptionalTensors,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return J^T c for each wanted input, in that input's shape, and None for the others.

    Args:
        upstream: The cotangent c of each output, in that output's shape, or None for zeros.
        wanted: For each input, whether it needs a gradient.
    """
    task, smooth = call.task, []
    for readout, cotangent in zip(task.program.readouts, upstream, strict=True):
        if _is_smooth(readout):
            smooth.append(cotangent)
        elif cotangent is not None:
            _refuse(readout)
    sources = [source for source, is_wanted in enumerate(wanted[:-1]) if is_wanted]
    gradients: list[Tensor | None] = [None] * len(inputs)
    for cotangent, jacobians in zip(smooth, _jacobians(run, call, inputs, sources), strict=True):
        if cotangent is None:
            continue
        cotangent, *jacobians = match_gpu_device([cotangent, *jacobians])
        for source, jacobian in zip(sources, jacobians, strict=True):
            # Autocast would round a matmul, so this multiplies and sums.
            term = (jacobian * cotangent.reshape(task.rows, 1, jacobian.shape[-1])).sum(-1)
            if inputs[source].numel() == call.sizes[source]:
                term = term.sum(0)
            term, earlier = term.reshape(inputs[source].shape), gradients[source]
            gradients[source] = term if earlier is None else earlier + term
    return gradients


def jacobian_vector(
    run: CallRunner, call: SimulatorCall, inputs: Sequence[Tensor], tangents: OptionalTensors
) -> list[Tensor]:
    """Return J v for each output, in that output's shape.

    Args:
        tangents: The direction v, in the shapes of the inputs. None stands for zeros.
    """
    for readout in call.task.program.readouts:
        _refuse(readout)
    given = {source: t for source, t in enumerate(tangents[:-1]) if t is not None}
    results = []
    jacobians = _jacobians(run, call, inputs, list(given))
    for shape, by_source in zip(call.task.shapes, jacobians, strict=True):
        terms = []
        for (source, tangent), jacobian in zip(given.items(), by_source, strict=True):
            tangent, jacobian = match_gpu_device([tangent, jacobian])
            (rows,) = as_rows(call.task, [tangent], [call.sizes[source]])
            terms.append((rows.transpose(1, 2) * jacobian).sum(1))
        results.append(sum(terms[1:], terms[0]).reshape(shape))
    return results
