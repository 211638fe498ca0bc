"""Guards PennyLane's gradient transforms, so that they run only on tapes for which they are right.

The parameter-shift rule, PennyLane's default with shots, takes a result f to be a trigonometric
polynomial of each trainable angle. For a Pauli rotation, df/dt = (f(t + pi/2) - f(t - pi/2)) / 2. A
postselection or an entropy breaks that assumption. All gradient transforms also decompose some
operations by their values, which drops the gates whose angle is zero, and their derivatives.

In comes a QNode's gradient transform, and out comes the same transform with another expand step.
That step decomposes a tape into gates with a valid grad recipe, if it can. Otherwise the result is
`sampled + (exact - detach(exact))`, which has its value from the shots and its derivatives from the
device's adjoint method. A transform that the user applies to a QNode directly raises instead.
`diff_method="adjoint"` with shots gives that result for every tape. shifts.py runs the shifted
circuits of a first derivative as one batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import pennylane as qml
import torch
from autograd.builtins import SequenceBox
from pennylane import math
from pennylane import measurements as mp
from pennylane.exceptions import ParameterFrequenciesUndefinedError

from qtorch.autograd.placement import match_gpu_device
from qtorch.bridges.pennylane.decomposition import decompose_once
from qtorch.bridges.pennylane.mid_circuit import postselects
from qtorch.bridges.pennylane.operations import base_of, takes_matrix
from qtorch.bridges.pennylane.rebinding import all_values, hidden_values, map_values, with_float64
from qtorch.bridges.pennylane.rules import is_decomposed_by_value
from qtorch.bridges.pennylane.shifts import batched_param_shift
from qtorch.bridges.pennylane.snapshots import without_snapshots
from qtorch.bridges.pennylane.tracing import is_variable, zero_without_derivative

_ANALYTIC = qml.gradients.param_shift, qml.gradients.hadamard_grad
_NUMERIC = qml.gradients.finite_diff, qml.gradients.spsa_grad
_SAMPLE_PROCESSES = (mp.SampleMP, mp.CountsMP, mp.ClassicalShadowMP, mp.ShadowExpvalMP)


class _GradientNotApplicable(Exception):
    """Raised with the part of a tape on which a gradient transform would be wrong."""


def _has_shift_rule(operation: Any) -> bool:
    """Return whether an operation with `grad_method == "A"` really has a valid shift rule."""
    if isinstance(base := base_of(operation), qml.ops.Exp):
        is_word = isinstance(base, qml.ops.Evolution) and len(base.base.pauli_rep or ()) == 1
        return is_word and base is operation and not base.base.data
    if base is operation:
        return True
    if isinstance(operation, qml.ops.Controlled) and hasattr(operation.base, "base"):
        return False  # PennyLane's cache takes its angle modulo 2 pi, and mixes up the shifts
    with suppress(ParameterFrequenciesUndefinedError, TypeError):  # as for a controlled PauliRot
        return bool(operation.parameter_frequencies)
    return False


def _gates(operation: Any, is_trained: Callable[[Any], bool], is_analytic: bool) -> list[Any]:
    """Return the operation as gates that a transform can differentiate without decomposing them.

    `is_analytic` is True for parameter shift and Hadamard tests, and False for finite differences
    and SPSA, which need no grad recipe.
    """
    if any(map(is_trained, hidden_values(operation))):
        raise _GradientNotApplicable(f"a trainable {operation.name}")
    if not any(map(is_trained, operation.data)):
        return [operation]
    method = getattr(operation, "grad_method", None)
    if _has_shift_rule(operation) if method == "A" else method == "F" and not is_analytic:
        return [operation]
    base = base_of(operation)
    may_lose_phase = base is not operation and not takes_matrix(base)  # a control would expose it
    if may_lose_phase or is_decomposed_by_value(base) or not base.has_decomposition:
        raise _GradientNotApplicable(f"a trainable {operation.name}")
    return [
        gate for part in decompose_once(operation) for gate in _gates(part, is_trained, is_analytic)
    ]


def _obeys_shift_rule(process: Any) -> bool:
    """Return whether the measurement is linear in rho, or a variance that PennyLane gets right."""
    if isinstance(process, mp.VarianceMP) and process.obs is not None:
        words = process.obs.pauli_rep or ()
        return len(words) == 1 or process.obs.name in ("Hermitian", "Projector", "Hadamard")
    # PennyLane refuses a state itself.
    return isinstance(process, (mp.ExpectationMP, mp.ProbabilityMP, mp.StateMP, *_SAMPLE_PROCESSES))


def _expand_for_gradient(tape: Any, is_trained: Callable[[Any], bool], is_analytic: bool) -> Any:
    """Return a tape on which the transform is right, or raise `_GradientNotApplicable`."""
    # Even finite differences skip a gate that reaches a measurement only through a postselection.
    if any(map(postselects, tape.operations)):
        raise _GradientNotApplicable("a postselection")
    for process in tape.measurements if is_analytic else ():
        is_constant = process.obs is None or not any(map(is_trained, process.obs.data))
        if not (is_constant or _has_trainable_weights(process)):
            raise _GradientNotApplicable("a trainable observable")
        if not _obeys_shift_rule(process):
            raise _GradientNotApplicable(f"the measurement {process}")
    with qml.QueuingManager.stop_recording():
        gates = [gate for each in tape.operations for gate in _gates(each, is_trained, is_analytic)]
    return tape.copy(operations=gates)


def _has_trainable_weights(process: Any) -> bool:
    """Return whether it is the mean of a Hamiltonian whose terms have no parameters of their own.

    PennyLane splits such a mean into terms, so it can differentiate by the coefficients.
    """
    is_hamiltonian = isinstance(process.obs, qml.ops.LinearCombination)
    is_mean = isinstance(process, mp.ExpectationMP)
    return is_mean and is_hamiltonian and not any(term.data for term in process.obs.ops)


def _with_adjoint_derivatives(tape: Any, device: Any) -> tuple[Any, Any]:
    """Return a detached tape to sample, and a postprocessing that adds the exact derivatives.

    Without shots there is nothing to sample, and the function returns the analytic results.
    """

    def run_analytic(processes: Sequence[Any]) -> Any:
        # The sampled tape records the snapshots, if there is one.
        ops = without_snapshots(tape.operations) if tape.shots else tape.operations
        analytic = tape.copy(operations=ops, measurements=processes, shots=None)
        return qml.execute([analytic], device, "backprop")[0]

    if not tape.shots:
        return (), lambda _: run_analytic(tape.measurements)
    processes = tape.measurements
    means = [process for process in processes if not isinstance(process, _SAMPLE_PROCESSES)]

    def finish(results: Any) -> Any:
        values = iter(
            [run_analytic(means)] if len(means) == 1 else run_analytic(means) if means else ()
        )
        zeros = [
            _refusal(tape, process)
            if isinstance(process, _SAMPLE_PROCESSES)
            else _zero(next(values))
            for process in processes
        ]

        def joined(sampled: Any) -> Any:
            if len(processes) == 1:
                return _plus(sampled, zeros[0])
            return tuple(map(_plus, sampled, zeros))

        (sampled,) = results
        return tuple(map(joined, sampled)) if tape.shots.has_partitioned_shots else joined(sampled)

    return (map_values(tape, is_variable, math.detach),), finish


def _zero(value: Any) -> Any:
    """Return 0 with the value's derivatives, or None if the value is constant."""
    return value - math.detach(value) if is_variable(value) else None


def _refusal(tape: Any, process: Any) -> Any:
    """Return 0 with a derivative that raises, or None for integer results, which have none."""
    if isinstance(process, mp.CountsMP) or process.numeric_type is int:
        return None
    message = f"{process} has no derivative in this circuit; measure expval, var or probs"
    return zero_without_derivative(_total(tape), message)


def _total(tape: Any) -> Any:
    """Return a real number that depends on all of the tape's variables."""
    values = filter(is_variable, all_values(tape))
    numbers = [math.sum(value) if value.ndim else value for value in values]
    if isinstance(numbers[0], torch.Tensor):
        return torch.stack(match_gpu_device(numbers)).sum().real
    return math.real(math.sum(math.stack(numbers)))


def _refusing_order(result: Any, zero: Any) -> Any:
    """Add `zero`, which refuses some order of derivative, to each differentiable result."""
    if isinstance(result, (tuple, list, SequenceBox)):
        return tuple(_refusing_order(each, zero) for each in result)
    if not is_variable(result) or "float" not in str(getattr(result, "dtype", "")):
        return result
    return result + (zero.to(result) if isinstance(zero, torch.Tensor) else zero)


def _plus(sampled: Any, zero: Any) -> Any:
    if zero is None:
        return sampled
    sampled = math.detach(sampled)  # in case an operation hid a variable from `map_values`
    return zero + (torch.as_tensor(sampled).to(zero) if isinstance(zero, torch.Tensor) else sampled)


def guard_gradient_method(method: Any, device: Any, max_diff: int) -> Any:
    """Return the gradient transform that is to replace `method`, or any other method unchanged.

    The new transform also raises on a derivative of an order above `max_diff`.
    """
    if not any(method is each for each in (*_ANALYTIC, *_NUMERIC)):
        return method
    # Beyond max_diff, PennyLane silently treats its own Jacobian as a constant.
    message = (
        f"with shots or a gradient transform, a derivative of order {max_diff + 1} needs "
        f"max_diff={max_diff + 1} in the QNode"
    )

    def step(tape: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        if not any(map(is_variable, all_values(tape))):
            return (tape,), itemgetter(0)
        try:
            tape = _expand_for_gradient(tape, is_variable, method in _ANALYTIC)
        except _GradientNotApplicable:
            return _with_adjoint_derivatives(tape, device)
        tapes, finish = (tape,), itemgetter(0)
        if any(process.obs is not None and process.obs.data for process in tape.measurements):
            tapes, finish = method.expand_transform(tape, **options)  # to split a Hamiltonian
        if not any(map(is_variable, all_values(tape))):  # the decomposition left no variable
            return tapes, finish
        zero = zero_without_derivative(_total(tape), message, max_diff + 1)
        return tapes, lambda results: _refusing_order(finish(results), zero)

    def expand(tape: Any, **options: Any) -> tuple[Any, Any]:
        return with_float64(step, tape, options)

    transform = _GuardedTransform(method.tape_transform, expand_transform=expand)
    # A Jacobian that is to be differentiated again must be made of tapes.
    is_batched = method is qml.gradients.param_shift and max_diff == 1
    transform.method = batched_param_shift(device) if is_batched else method
    return transform


def adjoint_with_shots(device: Any) -> Any:
    """Return a gradient transform whose expand step leaves it nothing to differentiate."""

    def step(tape: Any) -> tuple[Any, Any]:
        if not any(map(is_variable, all_values(tape))):
            return (tape,), itemgetter(0)
        return _with_adjoint_derivatives(tape, device)

    def expand(tape: Any, **options: Any) -> tuple[Any, Any]:
        return with_float64(step, tape)

    transform = _GuardedTransform(qml.gradients.param_shift.tape_transform, expand_transform=expand)
    transform.method = qml.gradients.param_shift
    return transform


class _GuardedTransform(qml.transforms.core.Transform):
    """The gradient transform `method`, with another expand step for the tapes of a QNode."""

    method: Any

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.method(*args, **options)


@qml.transform
def _check(tape: Any, name: str, is_analytic: bool) -> tuple[Any, Any]:
    def is_trained(value: Any) -> bool:
        return is_variable(value) or math.requires_grad(value)

    try:
        if any(map(is_trained, all_values(tape))):
            _expand_for_gradient(tape, is_trained, is_analytic)
    except _GradientNotApplicable as cause:
        raise ValueError(
            f"qml.gradients.{name} can be wrong for a circuit with {cause}; differentiate the "
            "QNode itself, with qml.jacobian, torch or JAX"
        ) from None
    return (tape,), itemgetter(0)


def _apply(transform: Any, kind: type, node: Any, *args: Any, **options: Any) -> Any:
    if isinstance(node.device, kind):
        node = _check(node, name=transform.__name__, is_analytic=transform not in _NUMERIC)
    return transform.generic_apply_transform(node, *args, **options)


def register_gradients(kind: type) -> None:
    """Make each gradient transform check a QNode on a device of class `kind` before it applies."""
    for transform in (*_ANALYTIC, *_NUMERIC, qml.gradients.param_shift_hessian):
        transform.register(qml.QNode, partial(_apply, transform, kind))
