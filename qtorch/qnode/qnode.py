"""QNode: a circuit and its measurements, as a differentiable function of its Parameters.

Values of shape (*batch, *shape) give results of shape (*batch, *output), where `shape` is a
Parameter's and `output` is a measurement's. This module has the public interface and the options. A
QNode keeps the captured tensors, which are those that were passed to gates and observables
directly. It hands each call to an Evaluator (evaluator.py), which it shares with all QNodes that
differ from it only in their tensors.
"""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from qtorch.circuit import origins, storage
from qtorch.circuit.checks import as_sample_count
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.dynamo import untraced
from qtorch.circuit.measurements import Measurement
from qtorch.measure.requests import make_requests
from qtorch.qnode import derivatives, route
from qtorch.qnode.binding import gather_values
from qtorch.qnode.cache import get_evaluator
from qtorch.qnode.evaluator import QNodeStructure
from qtorch.qnode.explanation import Explanation
from qtorch.qnode.formulas import with_signed_zeros
from qtorch.qnode.options import SPSA, Choice, DiffMethod, Trajectories

_REPEATS = 32
"""How many calls `standard_error` takes the sample variance of."""

OPTIONS = ("simulator", "diff_method", "shots", "generator")


_OPTION_LIKE = (
    *(type(None), numbers.Number, Sequence, torch.Tensor, np.ndarray),
    *(*get_args(Choice), SPSA, torch.Generator, np.random.Generator),
)
"""The types of value that a user may have meant as an option, whether or not it is valid."""


def is_option(name: str, value: Any, in_subclass: bool) -> bool:
    """Return whether an attribute is an option. A subclass may use the name for another object."""
    return name in OPTIONS and (not in_subclass or isinstance(value, _OPTION_LIKE))


def require_same_options(owner: object, options: Mapping[str, Any]) -> None:
    """Raise if a subclass assigned an option before `__init__`, and then passed another value."""
    declared = {name: getattr(type(owner), name) for name in OPTIONS if hasattr(type(owner), name)}
    for name, value in (declared | vars(owner)).items():
        if is_option(name, value, True) and value is not options[name] and value != options[name]:
            raise ValueError(
                f"{name} was assigned before __init__, which was given {name}={options[name]!r}; "
                "pass it to __init__ too, or assign it afterwards"
            )


class QNode:
    """A circuit and its measurements, as a function that is differentiable to every order.

    It takes a snapshot: gates that are added to the circuit later do not change it.

    The options `simulator`, `diff_method`, `shots` and `generator` can be read and assigned, as in
    `f.shots = 7`.

    Args:
        measurements: One, such as `qt.probs()`, or a tuple, which gives a tuple of results.
        simulator: `"auto"` is the fastest exact one that fits, on a GPU or the CPU. The others are
            `"simd"`, `"triton"`, `"torch"`, `"fermion"`, `"sparse"`, `"mps"`, `"network"`,
            `"pauli"`, `"density"`, `qt.MPS(max_bond)`, `qt.PauliPropagation(...)`,
            `qt.Trajectories(count)` and `qt.Sharded()`. See docs/simulators.md.
        diff_method: `"adjoint"`, `"parameter-shift"`, `"backprop"` or `qt.SPSA()`. `"auto"` is the
            first, or with shots the second. See docs/derivatives.md.
        shots: Estimate results from this many shots. None gives exact results.
        generator: Where shots, trajectories and SPSA get their randomness, if not from torch's own.

    >>> f = qt.QNode(qt.Circuit(1).rx(qt.Parameter("t"), 0), qt.expval(qt.Z(0)))
    >>> f(t=torch.tensor([0.0, 0.3]))
    tensor([1.0000, 0.9553])
    """

    simulator: Choice
    diff_method: DiffMethod
    shots: int | None
    generator: torch.Generator | None

    @untraced
    def __init__(
        self,
        circuit: Circuit,
        measurements: Measurement | Sequence[Measurement],
        simulator: Choice = "auto",
        diff_method: DiffMethod = "auto",
        shots: int | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(circuit, Circuit):
            raise TypeError(f"expected a Circuit; got {type(circuit).__name__}")
        returns_tuple = isinstance(measurements, Sequence)
        listed = tuple(measurements) if isinstance(measurements, Sequence) else (measurements,)
        for measurement in listed:
            if not isinstance(measurement, Measurement):
                raise TypeError(
                    "expected a measurement such as expval(Z(0)), or a tuple of them; "
                    f"got {type(measurement).__name__}"
                )
        if not listed:
            raise ValueError("expected at least one measurement")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator; got {type(generator).__name__}")
        shots = None if shots is None else as_sample_count(shots, "shots")
        self._arguments: dict[str, Any] = {
            "circuit": copy.copy(circuit),
            "measurements": listed if returns_tuple else listed[0],
            "simulator": simulator,
            "diff_method": diff_method,
            "shots": shots,
            "generator": generator,
        }
        route.check_options(simulator, diff_method, shots)
        require_same_options(self, self._arguments)
        for name in OPTIONS:
            vars(self).setdefault(name, self._arguments[name])
        self._tensors, self._measurements = list(circuit._tensors), listed
        spec = with_signed_zeros(circuit._spec())
        requests, coefficients = make_requests(listed, spec, self._tensors)
        copies = dict(circuit._copies)
        for observable in (each for measurement in listed for each in measurement._listed):
            copies |= observable._copies
        self._origins = origins.find(self._tensors, copies.values())
        of_weights = [each for each in copies.values() if origins.is_weight(each.tensor)]
        self._weight_origins = origins.find((), of_weights)
        """An origin is a tensor from which a value in the circuit was computed or copied, and which
        is checked for changes. These are the only origins that a QuantumLayer checks, since it
        makes its own copy of any other tensor."""
        options = simulator, diff_method, shots, generator
        self._evaluator = get_evaluator(
            QNodeStructure(spec, requests, coefficients, returns_tuple, *options)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if is_option(name, value, type(self) is not QNode) and "_evaluator" in vars(self):
            changed = vars(QNode.with_options(self, **{name: value}))
            vars(self).update({key: changed[key] for key in changed.keys() - OPTIONS})
            value = self._arguments[name]
        super().__setattr__(name, value)

    def _values(self, named: Mapping[str, Any]) -> list[Any]:
        """Return the Evaluator's values. Raise if a captured tensor is out of date."""
        if self._origins:
            origins.require_fresh(self._origins)
        return gather_values(self._evaluator.names, named) + self._tensors

    def _evaluate(self, values: list[Any]) -> Any:
        evaluator = self._evaluator
        if is_dynamo_compiling():
            # Imported here because registering it loads torch's compiler, which takes seconds.
            from qtorch.qnode.traced import call_in_graph

            results = call_in_graph(evaluator.key, values)
        else:
            results = evaluator.evaluate(values)
        return tuple(results) if evaluator.returns_tuple else results[0]

    def __call__(self, /, *positional: Any, **values: Any) -> Any:
        """Return the measurements, for a value of each Parameter by name: `(*batch, *output)`.

        The Parameters are the circuit's and the observables'. Values are tensors, NumPy arrays,
        numbers or nested lists. Dimensions in front of a Parameter's shape are batch dimensions,
        and they broadcast.

        Results are on the values' device, in the precision of the widest floating-point tensor or
        array. Integers alone give torch's default dtype, and no tensors at all gives float64. Half
        precision is computed in float32.

        >>> x, w = qt.Parameter("x"), qt.Parameter("w", 2)
        >>> circuit = qt.Circuit(2).rx(x, 0).ry(w[0], 1).crz(2 * w[1], 0, 1)
        >>> f = qt.QNode(circuit, (qt.expval(qt.Z(0) @ qt.X(1)), qt.probs([1])))
        >>> [result.shape for result in f(x=torch.rand(5, 1), w=torch.rand(3, 2))]
        [torch.Size([5, 3]), torch.Size([5, 3, 2])]
        """
        try:
            if positional:
                example = ", ".join(f"{name}=..." for name in self._evaluator.names)
                raise TypeError(f"a QNode takes its values by name, as in f({example})")
            given = self._values(values)
        except Exception as error:
            self._evaluator.abort_collective(error)
            raise
        return self._evaluate(given)

    @property
    def circuit(self) -> Any:
        """A copy of the circuit, as it was when the QNode was made."""
        return vars(self).get("circuit", copy.copy(self._arguments["circuit"]))

    @circuit.setter
    def circuit(self, value: Any) -> None:
        vars(self)["circuit"] = value

    def with_options(self, **options: Any) -> QNode:
        """Return a new QNode with another `simulator`, `diff_method`, `shots` or `generator`.

        >>> qt.QNode(qt.Circuit(1).x(0), qt.probs()).with_options(shots=10)
        QNode(Circuit(n_wires=1, gates=1, parameters={}), probs(), shots=10)
        """
        if unknown := options.keys() - OPTIONS:
            raise TypeError(f"with_options takes {', '.join(OPTIONS)}; got {min(unknown)}")
        return QNode(**{**self._arguments, **options})

    def explain(self, /, **values: Any) -> Explanation:
        """Return how a call with these values would run, without running it.

        The result has `simulator`, `diff_method`, the `device` that computes, and `bytes`: an
        estimate of the memory, with the gradient's if a value requires grad. It prints as the
        tables in docs/simulators.md.

        >>> qt.QNode(qt.Circuit(1).bit_flip(0.1, 0), qt.probs()).explain().simulator
        'density'
        """
        return self._evaluator.explain(self._values(values))

    def _standard_error(self, values: list[Any]) -> Any:
        options, scale = self._arguments, 1.0
        node, simulator = self, options["simulator"]
        if counted := [m._kind for m in self._measurements if m._kind in ("sample", "counts")]:
            raise ValueError(f"standard_error: {counted[0]}() is no mean; use expval or probs")
        if options["shots"] is None and isinstance(simulator, Trajectories):
            smaller = Trajectories(max(simulator.count // _REPEATS, 1))
            node, scale = self.with_options(simulator=smaller), smaller.count / simulator.count
        is_random = options["shots"] is not None or node._evaluator.program.is_random
        with torch.no_grad():
            repeats = [
                node._evaluator.evaluate(values) for _ in range(_REPEATS if is_random else 1)
            ]
        errors = [
            (torch.stack(each).var(0, correction=is_random) * scale).sqrt()
            for each in zip(*repeats, strict=True)
        ]
        return tuple(errors) if self._evaluator.returns_tuple else errors[0]

    def standard_error(self, /, **values: Any) -> Any:
        """Return the standard deviation that shots and trajectories give each result of a call.

        It has the results' shapes, and says nothing of their gradients. It comes from 32 further
        calls, each with all shots or, without shots, a 32nd of the trajectories. So it is itself
        uncertain, by about 13%. It is 0 for exact results, and if no trajectory met an error.

        >>> circuit = qt.Circuit(1).bit_flip(0.5, 0)
        >>> f = qt.QNode(circuit, qt.expval(qt.Z(0)), qt.Trajectories(10_000))
        >>> round(f.standard_error().item(), 2)
        0.01
        """
        return self._standard_error(self._values(values))

    def jacobian(self, wrt: str, /, **values: Any) -> Any:
        """Return each output's derivative with respect to the Parameter `wrt`, for each sample.

        The shape is `(*batch, *output, *shape)`, where `shape` is the Parameter's.

        >>> w = qt.Parameter("w", 2)
        >>> f = qt.QNode(qt.Circuit(1).rx(w[0] + 2 * w[1], 0), qt.expval(qt.Z(0)))
        >>> f.jacobian("w", w=torch.tensor([0.3, 0.0]))
        tensor([-0.2955, -0.5910])
        """
        with derivatives.restrict(self._evaluator, [wrt], self._values(values)) as f:
            return derivatives.jacobian(f)

    def hessian(self, wrt: str, /, **values: Any) -> Any:
        """Return each output's second derivatives with respect to the Parameter `wrt`, per sample.

        The shape is `(*batch, *output, *shape, *shape)`, where `shape` is the Parameter's.

        >>> f = qt.QNode(qt.Circuit(1).rx(qt.Parameter("t"), 0), qt.expval(qt.Z(0)))
        >>> f.hessian("t", t=torch.tensor(0.3))
        tensor(-0.9553)
        """
        with derivatives.restrict(self._evaluator, [wrt], self._values(values)) as f:
            return derivatives.hessian(f)

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(arguments=self._arguments)

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "QNode") as data:
            QNode.__init__(self, **data["arguments"])

    def _options(self) -> list[str]:
        chosen = ((name, self._arguments[name]) for name in OPTIONS[:3])
        return [f"{name}={value!r}" for name, value in chosen if value not in ("auto", None)]

    def __repr__(self) -> str:
        parts = [repr(self._arguments[name]) for name in ("circuit", "measurements")]
        return f"QNode({', '.join(parts + self._options())})"
