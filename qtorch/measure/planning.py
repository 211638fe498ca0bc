"""Plans each measurement: the readout that a simulator computes, and how torch finishes it.

A readout is one real output array of a simulator, in which complex numbers have a last axis of 2.
Expectations of constant Pauli sums and probabilities are readouts as they stand. Other results are
finished in torch, which autograd differentiates. For k measured wires with the reduced density
matrix rho, and after the batch axes:

    measurement      readout and its shape                   result
    expval, var      see moments.py                          () or (observables,)
    rdm              see rdm.py                              complex (n, n) or (n, n, n, n)
    probs            Probabilities (2**k,)                   the readout itself
    state            Amplitudes (2**n_wires, 2)              complex (2**n_wires,)
    density_matrix   ReducedDensityMatrix (2**k, 2**k, 2)    complex (2**k, 2**k)
    purity           as for density_matrix                   tr(rho**2)
    entropy          as for density_matrix                   -tr(rho log rho), see entropy.py
    sample           Samples (shots, k)                      the readout, as integers
    counts           Counts, one table for the whole batch   a dictionary per entry of the batch

For a purity or an entropy, a simulator may instead give the two Gram matrices of a bond of
dimension D, as (2, D, D, 2). entropy.py defines them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from qtorch.circuit.checks import as_wires
from qtorch.circuit.measurements import RDM_KINDS
from qtorch.devices import ir, memory, torch_private
from qtorch.measure.entropy import bond_entropy, bond_purity, von_neumann
from qtorch.measure.moments import plan_observables
from qtorch.measure.rdm import plan_rdm
from qtorch.measure.requests import MeasurementContext, MeasurementPlan, MeasurementRequest

_KEPT_PLANS = 4
"""How many plans one request caches."""

_WIDEST_ESTIMATED = 10_000
"""An array over more wires is refused before any simulator is asked for an estimate."""


def _plan_reduced(kind: str, wires: tuple[int, ...], base: float | None) -> MeasurementPlan:
    def finish(pairs: Tensor, coefficients: Any, batch: tuple[int, ...]) -> Tensor:
        is_bond = pairs.ndim - len(batch) == 4
        if kind == "purity":
            return bond_purity(pairs) if is_bond else (pairs * pairs).sum((-3, -2, -1))
        if kind == "entropy":
            nats = bond_entropy(pairs) if is_bond else von_neumann(pairs)
            return nats / (1 if base is None else math.log(base))
        return torch.complex(*pairs.unbind(-1))

    return MeasurementPlan(
        ir.ReducedDensityMatrix(wires, only_spectrum=kind != "density_matrix"),
        finish,
        is_quadratic=kind == "purity",
        wants_float64=kind == "entropy",
    )


def _finish_sample(bits: Tensor, *_: Any) -> Tensor:
    return bits if torch_private.is_differentiated(bits) else bits.long()


def refuse_derivative_of_counts() -> NoReturn:
    """Raise for a call that is to be differentiated, but returns only dictionaries of integers."""
    raise ValueError(
        "counts have no derivative; differentiate expval, var or probs, which shots estimate too, "
        "or call under torch.no_grad()"
    )


def _finish_counts(table: Tensor, coefficients: Any, batch: tuple[int, ...]) -> Any:
    """Turn a table of lines (row, count, *bits) into nested lists of {bit string: count}.

    `row` is an index into the flattened batch.
    """
    results = np.array([Counter[str]() for _ in range(math.prod(batch))], object)
    if results.size:
        lines = torch_private.peek(table, torch.int64)
        digits = np.ascontiguousarray(lines[:, 2:] + ord("0"), np.uint8)
        outcomes = digits.view(f"S{digits.shape[1]}")[:, 0].tolist()
        for (row, count), outcome in zip(lines[:, :2].tolist(), outcomes, strict=True):
            results[row][outcome.decode()] += count
        results[:] = [dict(sorted(each.items())) for each in results]
    return results.reshape(batch).tolist()


def _measured_wires(request: MeasurementRequest, context: MeasurementContext) -> tuple[int, ...]:
    kind, names = request.kind, request.registers
    if names is None:
        return as_wires(request.wires or range(context.n_wires), kind, context.n_wires)
    if unknown := [name for name in names if name not in context.registers]:
        raise ValueError(
            f"{kind}: there is no register {unknown[0]!r}, only {[*context.registers]}"
        )
    return tuple(wire for name in names for wire in reversed(context.registers[name]))


def _plan_with_unwritten_bits(wires: Sequence[int], unwritten: frozenset[int]) -> MeasurementPlan:
    """Plan `probs` without the bits that are always 0, each of which would double the state.

    `finish` puts those bits back, by padding with zeros.
    """
    read = tuple(wire for wire in wires if wire not in unwritten) or tuple(wires[:1])

    def finish(values: Tensor, *_: Any) -> Tensor:
        needed = 3 * values.numel() * values.itemsize * 2 ** (len(wires) - len(read))
        memory.require(needed, values.device, f"the values of {len(wires)} bits", "use counts")
        for place, wire in enumerate(wires):
            if wire not in read:
                halves = values.reshape(
                    *values.shape[:-1], 1 << place, 1, values.shape[-1] >> place
                )
                values = torch.nn.functional.pad(halves, (0, 0, 0, 1)).flatten(-3)
        return values

    return MeasurementPlan(ir.Probabilities(read), finish)


def plan_measurement(request: MeasurementRequest, context: MeasurementContext) -> MeasurementPlan:
    """Return the plan of one measurement, which is cached on the request for each context."""
    key = context._replace(registers=()), *context.registers.items()  # type: ignore[arg-type]
    if (plan := request.plans.get(key)) is None:
        if len(request.plans) >= _KEPT_PLANS:
            request.plans.clear()
        plan = request.plans[key] = _plan_measurement(request, context)
    return plan


def _plan_measurement(request: MeasurementRequest, context: MeasurementContext) -> MeasurementPlan:
    kind, shots = request.kind, context.shots
    if kind in ("expval", "var"):
        return plan_observables(request, context)
    if kind in RDM_KINDS:
        return plan_rdm(RDM_KINDS.index(kind) + 1, context.n_wires)
    count = len(request.wires or ()) or (0 if request.registers else context.n_wires)
    if kind in ("probs", "state", "density_matrix") and count > _WIDEST_ESTIMATED:
        raise memory.InsufficientMemoryError(
            f"{kind}: no memory holds the 2^{count} values of {count} wires; measure a few wires, "
            "as in probs([0, 1]), or use expval or counts"
        )
    if kind == "own_state":
        return MeasurementPlan(ir.NativeState(context.n_wires))
    if shots is not None and kind not in ("probs", "sample", "counts"):
        raise ValueError(f"{kind}() is exact, so it cannot be combined with shots")
    if kind == "state":
        if context.mixed_by is not None:
            raise ValueError(
                f"state(): a circuit with {context.mixed_by} has no statevector; "
                "use density_matrix()"
            )
        return MeasurementPlan(
            ir.Amplitudes(context.n_wires), lambda pairs, *_: torch.view_as_complex(pairs)
        )
    wires = _measured_wires(request, context)
    if kind == "entropy" and context.is_random:
        raise ValueError(
            "entropy: qt.Trajectories has no unbiased estimate of it; use purity, or "
            'simulator="density"'
        )
    if kind in ("density_matrix", "purity", "entropy"):
        return _plan_reduced(kind, wires, request.base)
    if kind == "probs" and not context.unwritten_bits.isdisjoint(wires):
        return _plan_with_unwritten_bits(wires, context.unwritten_bits)
    if kind == "probs":
        return MeasurementPlan(ir.Probabilities(wires))
    if shots is None:
        raise ValueError(f"{kind}() needs a number of shots, as in QNode(..., shots=1000)")
    if kind == "counts":
        return MeasurementPlan(ir.Counts(wires), _finish_counts)
    return MeasurementPlan(ir.Samples(wires, shots), _finish_sample)
