"""PennyLane's parameter-shift rule, with all shifted circuits as one batch.

`qml.gradients.param_shift` makes a tape for each shift, and copying, converting and translating
those takes far longer than simulating them. Here the tape is translated once, under `vmap`. The
rules are still PennyLane's: a recipe has terms (c, a, s), and for a trainable parameter t

    df/dt = sum over the terms of c f(a t + s).

The points have the shape (circuits, parameters), and each circuit gets its own shots. The
derivative of a variance is d<O**2>/dt - 2 <O> d<O>/dt, for which the unshifted circuit gives <O>.
As on PennyLane's devices, an observable that is no Pauli sum gets shots of its own, in its
eigenbasis. The Jacobian comes out as PennyLane's nested tuples, [entry of the shot
vector][measurement][parameter], of arrays in the results' shapes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane import measurements as mp
from pennylane.gradients.gradient_transform import find_and_validate_gradient_methods
from torch import Tensor, func

from qtorch.bridges.pennylane.execution import Executor, TapeTranslation, wire_order
from qtorch.bridges.pennylane.function import with_values
from qtorch.bridges.pennylane.jacobians import squeezed
from qtorch.bridges.pennylane.operations import to_array
from qtorch.bridges.pennylane.snapshots import without_snapshots
from qtorch.devices import memory

_BATCH_NUMBERS = 1 << 23
"""Shifted circuits run in chunks whose parameters and results have about this many numbers."""


def _needs_eigenbasis(process: Any) -> bool:
    return process.obs is not None and process.obs.name in ("Hermitian", "Projector", "Hadamard")


def _is_supported(process: Any) -> bool:
    kind, observable = type(process), process.obs
    if observable is None:
        return kind is mp.ProbabilityMP and process.mv is None
    if kind not in (mp.ExpectationMP, mp.VarianceMP):
        return False
    if _needs_eigenbasis(process):
        return True
    is_mean_of_sum = kind is mp.ExpectationMP and isinstance(observable, qml.ops.Sum)
    return (words := observable.pauli_rep) is not None and (is_mean_of_sum or len(words) == 1)


def _split(processes: Sequence[Any]) -> tuple[list[tuple[list[Any], list[Any]]], list[slice]]:
    """Return runs of (diagonalizing gates, linear measurements), and each process's place in them.

    A place selects from all runs' results. It has a process's mean and, for a variance in an
    eigenbasis, then the mean of the square. A Pauli string's square is constant.
    """
    shared = [each for each in processes if not _needs_eigenbasis(each)]
    means = [qml.expval(each.obs) if type(each) is mp.VarianceMP else each for each in shared]
    runs, places = [(list[Any](), means)] if means else [], []
    next_shared, end = iter(range(len(means))), len(means)
    for process in processes:
        if _needs_eigenbasis(process):
            powers = (1, 2) if type(process) is mp.VarianceMP else (1,)
            values = np.real(process.eigvals())
            own = [mp.ExpectationMP(eigvals=values**k, wires=process.wires) for k in powers]
            runs.append((process.diagonalizing_gates(), own))
            places.append(slice(end, end := end + len(own)))
        else:
            places.append(slice(first := next(next_shared), first + 1))
    return runs, places


def _has_recipe(tape: Any, index: int) -> bool:
    """Return whether a parameter is one number, in a gate of PennyLane's that has a shift rule."""
    info = tape.par_info[index]
    operation = info["op"]
    return (
        info["op_idx"] < len(tape.operations)
        and type(operation).__module__.startswith("pennylane.")  # others may need NumPy's arrays
        and operation.grad_method == "A"
        and qml.math.ndim(value := operation.data[info["p_idx"]]) == 0
        and "complex" not in qml.math.get_dtype_name(value)
    )


def _recipe(tape: Any, index: int) -> np.ndarray:
    """Return the terms (c, a, s) of a parameter's rule, of shape (terms, 3)."""
    operation, place = tape.par_info[index]["op"], tape.par_info[index]["p_idx"]
    if (recipe := operation.grad_recipe[place]) is not None:
        return np.array(recipe, float)
    if not (frequencies := operation.parameter_frequencies[place]):  # as for a global phase
        return np.zeros((0, 3))
    rule = qml.gradients.generate_shift_rule(frequencies)
    return np.insert(rule, 1, 1.0, axis=1)


class _ShiftedCircuits:
    """The shifted circuits of a tape whose values are NumPy's, and their Jacobian."""

    def __init__(self, device: Any, tape: Any, trainable: Sequence[int]) -> None:
        with qml.QueuingManager.stop_recording():
            self._runs, self._places = _split(tape.measurements)
        self._tape = tape.copy(operations=without_snapshots(tape.operations))
        self._trainable = trainable
        self._preprocess = device.preprocess_transforms()
        self._tape.trainable_params = list(trainable)
        # The method is "0" for a gate from which no path leads to a measurement.
        methods = find_and_validate_gradient_methods(self._tape, "best", range(len(trainable)))
        terms = [
            (column, *term)
            for column, index in enumerate(trainable)
            for term in (() if methods[column] == "0" else _recipe(tape, index))
        ]
        # The last circuit is the unshifted one.
        columns, self._weights, scales, shifts = torch.tensor(
            [*terms, (0, 0, 1, 0)], dtype=torch.float64, device="cpu"
        ).T
        self._columns = columns.long()
        self._terms = self._columns, scales, shifts
        self._point = torch.from_numpy(np.array(self._tape.get_parameters(), float))

    def _points(self, part: slice) -> Tensor:
        columns, scales, shifts = (each[part, None] for each in self._terms)
        moved = self._point[columns] * scales + shifts
        return self._point.expand(len(columns), -1).scatter(1, columns, moved)

    def _results(self, executor: Executor, shots: int | None, point: Tensor) -> list[Tensor]:
        tape = with_values(self._tape, dict(zip(self._trainable, point.unbind(), strict=True)))
        tapes, finish = self._preprocess(
            [tape.copy(operations=[*tape.operations, *g], measurements=m) for g, m in self._runs]
        )
        results = [
            squeezed(executor.bind(TapeTranslation(t, wire_order(t)), t.measurements, shots)())
            for t in tapes
        ]
        joined = (own if isinstance(own, tuple | list) else [own] for own in finish(results))
        return [each for own in joined for each in own]

    def jacobian(self, executor: Executor, shots: int | None) -> Any:
        tape, count = self._tape, len(self._columns)
        run = func.vmap(lambda x: self._results(executor, shots, x), randomness="different")
        batch = () if tape.batch_size is None else (tape.batch_size,)
        read = (each for _, own in self._runs for each in own if each.obs is None)
        widths = [len(each.wires or tape.wires) for each in read]
        numbers = (tape.batch_size or 1) * (len(tape.par_info) + sum(1 << n for n in widths))
        first, chunk, sums = 0, max(1, _BATCH_NUMBERS // numbers), list[Tensor]()
        while first < count:
            part = slice(first, min(first + chunk, count))
            try:
                results = [each.cpu().double() for each in run(self._points(part))]
            except memory.InsufficientMemoryError:
                if (chunk := (part.stop - first) // 2) == 0:
                    raise
                continue
            sums = sums or [each.new_zeros(len(self._point), *each.shape[1:]) for each in results]
            for total, each in zip(sums, results, strict=True):
                weights = self._weights[part].reshape(-1, *[1] * (each.ndim - 1))
                total.index_add_(0, self._columns[part], weights * each)
            first = part.stop
        rows = []
        for process, place in zip(tape.measurements, self._places, strict=True):
            total, *of_square = sums[place]
            if type(process) is mp.VarianceMP:
                total = sum(of_square, -2 * results[place][0][-1] * total)
            slopes = to_array(total)
            # The batch may be only in gates that were dropped.
            shape = (*batch, *slopes.shape[-1:][: process.obs is None])
            rows.append(squeezed([np.array(np.broadcast_to(row, shape)) for row in slopes]))
        return squeezed(rows)


def batched_param_shift(device: Any) -> Any:
    """Return `qml.gradients.param_shift` as a transform that makes no tapes if it can.

    Tapes remain for a tracker, which records each of them, and for the transform's options.
    """

    def differentiate(tape: Any, **options: Any) -> tuple[Any, Any]:
        trainable = list(tape.trainable_params)
        if (
            options
            or device.tracker.active
            or not trainable
            or not all(map(_is_supported, tape.measurements))
            or not all(_has_recipe(tape, index) for index in trainable)
        ):
            return qml.gradients.param_shift(tape, **options)

        def finish(_: Any) -> Any:
            (plain,), _ = qml.transforms.convert_to_numpy_parameters(tape)
            circuits = _ShiftedCircuits(device, plain, trainable)
            executor = device.seeded_executor()
            with torch.no_grad():
                return squeezed(
                    [circuits.jacobian(executor, each) for each in tape.shots or [None]]
                )

        return (), finish

    return qml.transform(differentiate)
