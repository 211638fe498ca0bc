"""`QuantumLayer`, which wraps a QNode as an `nn.Module` that owns the circuit's weights.

The circuit's Parameters are split into inputs, which `forward` takes with the shape
`(*batch, *shape)`, and weights, which are `nn.Parameter`s of the shape `shape`. Tensors that the
circuit captured are registered too, so that they train, move and save with the model. The QNode
does all the simulation.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from qtorch.circuit import origins, storage
from qtorch.circuit.circuit import Circuit
from qtorch.circuit.measurements import Measurement
from qtorch.circuit.parameter import Parameter
from qtorch.circuit.spec import SQUARE
from qtorch.devices import hardware, torch_private
from qtorch.nn.initializer import Init, Initializer
from qtorch.qnode.explanation import Explanation
from qtorch.qnode.options import Choice, DiffMethod
from qtorch.qnode.qnode import QNode, is_option, require_same_options

_OWN_ATTRIBUTES = ("_qnode", "_input_names", "_initializers", "_live_names")
"""Pickles hold these under their names without the underscore, so the names must not change."""


class QuantumLayer(nn.Module):
    """A QNode as an `nn.Module`. Every Parameter that is not among `inputs` becomes a weight.

    Each weight is an `nn.Parameter` under its own name. A weight that is the matrix of a
    `unitary` or an `orbital_rotation` is complex, and starts unitary. `simulator`, `diff_method`,
    `shots` and `generator` are QNode's options, and can be assigned as attributes later.

    Tensors that the circuit or its observables captured are registered as `tensor_0`, `tensor_1`
    and so on: an `nn.Parameter` as a parameter, and a tensor that needs no gradient as a buffer,
    which is a copy in the layer's precision. A tensor computed from one that requires grad is
    refused, since it would go stale.

    Args:
        inputs: The Parameter, or Parameters, whose values `forward` takes, or their names.
        init: How weights start: `"uniform"` (0 to 2 pi), `"normal"` (mean 0, deviation 0.01),
            `"zeros"`, a number, a tensor, or a function such as `torch.nn.init.normal_` that fills
            a tensor or returns one. A dictionary gives one of these to each weight that it names,
            and `"uniform"` to the other weights.
        device: The weights' device.
        dtype: The weights' real floating-point type.

    >>> x, w = qt.Parameter("x", 2), qt.Parameter("w", 2)
    >>> circuit = qt.Circuit(2).ry(x[0] + w[0], 0).ry(x[1] + w[1], 1).cx(0, 1)
    >>> layer = qt.QuantumLayer(circuit, qt.expval([qt.Z(0), qt.Z(1)]), inputs="x")
    >>> layer
    QuantumLayer(n_wires=2, gates=3, inputs=[x: (2,)], weights=[w: (2,)], expval([Z(0), Z(1)]))
    >>> layer(torch.rand(32, 2)).shape
    torch.Size([32, 2])
    """

    def __init__(
        self,
        circuit: Circuit,
        measurements: Measurement | Sequence[Measurement],
        inputs: str | Parameter | Sequence[str | Parameter] | None = None,
        *,
        init: Init | Mapping[str, Init] = "uniform",
        simulator: Choice = "auto",
        diff_method: DiffMethod = "auto",
        shots: int | None = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._qnode = QNode(
            circuit, measurements, simulator, diff_method, shots, generator=generator
        )
        require_same_options(self, self._qnode._arguments)
        parameters = self._qnode._evaluator.shapes
        self._input_names = _input_names(inputs, parameters)
        weights = [name for name in parameters if name not in self._input_names]
        inits = init if isinstance(init, Mapping) else dict.fromkeys(weights, init)
        if unknown := [name for name in inits if name not in weights]:
            raise ValueError(f"init: there is no weight {unknown[0]!r}; the weights are {weights}")
        self._initializers = {name: Initializer(inits.get(name, "uniform")) for name in weights}
        self._live_names: list[str | None] = []
        """For each captured tensor, its attribute's name, or None if the caller owns it."""
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"a QuantumLayer's weights must be real floating point; got {dtype}")
        if device is not None:
            device = hardware.as_device(device)
        hardware.require_dtype(device or torch.get_default_device(), dtype or torch.float32)
        slots = dict(zip(parameters, self._qnode._evaluator.argument_specs, strict=False))
        matrices = {each.tensor for each in circuit._instructions if each.name in SQUARE}
        for name in weights:
            if hasattr(self, name):
                raise ValueError(
                    f"a weight cannot be named {name!r}, which the layer uses; rename the Parameter"
                )
            empty = torch.empty(parameters[name], device=device, dtype=dtype)
            if name in matrices and slots[name].may_be_complex:
                empty = empty.to(torch.promote_types(empty.dtype, torch.complex64))
            setattr(self, name, nn.Parameter(empty))
        self._register_captured_tensors(device, dtype)
        self.reset_parameters()

    def _register_captured_tensors(
        self, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        """Register the captured tensors, so that they train, move and replicate with the module.

        A leaf that requires grad, but that is no nn.Parameter, belongs to the caller.
        """
        names: dict[int, str] = {}
        for tensor in self._qnode._tensors:
            if tensor.grad_fn is not None:
                raise ValueError(
                    "a layer cannot hold a tensor that was computed from one that requires grad, "
                    "since it would not follow that one's updates; use entries of a qt.Parameter, "
                    "or build a QNode in forward"
                )
            is_weight = isinstance(tensor, nn.Parameter)
            if id(tensor) not in names and (is_weight or not tensor.requires_grad):
                name = f"tensor_{len(names)}"
                while hasattr(self, name):
                    name += "_"
                names[id(tensor)] = name
                if isinstance(tensor, nn.Parameter):
                    self.register_parameter(name, tensor)
                else:
                    real = dtype or torch.get_default_dtype()
                    kept = tensor.to(device, real.to_complex() if tensor.is_complex() else real)
                    self.register_buffer(name, kept.clone(memory_format=torch.contiguous_format))
            self._live_names.append(names.get(id(tensor)))
        # A view of a frozen weight becomes a buffer that cannot follow the weight, so watch the
        # weight for changes.
        tensors = set(self._qnode._tensors)
        bases = set(map(torch_private.base_of, tensors)) - tensors
        frozen = [base for base in bases if isinstance(base, nn.Parameter)]
        self._qnode._weight_origins += origins.find((), origins.copies_of(*frozen).values())

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass an option such as `shots` to the QNode, unless the value is a weight or module."""
        # torch's `replicate` assigns weights as plain tensors.
        is_own = isinstance(value, nn.Module) or (
            isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
        )
        in_subclass = type_before_parametrizations(self) is not QuantumLayer
        if not is_own and is_option(name, value, in_subclass) and "_qnode" in vars(self):
            self._qnode = self._qnode.with_options(**{name: value})
            value = getattr(self._qnode, name)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert complex tensors as real pairs: `.to(float32)` would drop the imaginary part."""

        def convert(tensor: Tensor) -> Tensor:
            if not tensor.is_complex():
                return fn(tensor)
            pairs = fn(torch.view_as_real(tensor.resolve_conj()))
            if pairs.is_complex():
                return fn(tensor)
            return torch.view_as_complex(pairs.to(torch.promote_types(pairs.dtype, torch.float32)))

        return super()._apply(convert, recurse)

    def _replicate_for_data_parallel(self) -> Any:
        replica, qnode = super()._replicate_for_data_parallel(), QNode.__new__(QNode)
        vars(qnode).update(vars(self._qnode), _evaluator=self._qnode._evaluator.for_replica())
        replica._qnode = qnode
        return replica

    def reset_parameters(self) -> None:
        """Initialise the weights again.

        Hugging Face's `from_pretrained` initialises only the modules that a model's `_init_weights`
        knows, so add the layer there. That fills the weights that a checkpoint lacks, and leaves
        the others alone. Captured tensors such as `tensor_0` are not filled, so keep them in the
        checkpoint.

        >>> def _init_weights(self, module):
        ...     super()._init_weights(module)
        ...     if isinstance(module, qt.QuantumLayer):
        ...         module.reset_parameters()
        """
        for name, initializer in self._initializers.items():
            initializer.fill(name, self._weight(name))

    def _weight(self, name: str) -> Any:
        """Return a weight, even if a method added since the layer was stored has the same name."""
        weights = torch_private.tensor_tables(self)[0]
        return weights[name] if name in weights else getattr(self, name)

    def _values(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Return the QNode's arguments: a value for each Parameter, then the captured tensors."""
        expected = self._input_names
        given = dict(zip(expected, inputs, strict=False))
        if named or len(inputs) != len(expected):
            if len(inputs) > len(expected) or sorted(named) != sorted(expected[len(inputs) :]):
                raise ValueError(
                    f"this layer's inputs are {list(expected)}; got {len(inputs)} by position and "
                    f"{list(named)} by name. QuantumLayer(..., inputs=...) says which they are"
                )
            given.update(named)
        if self._qnode._weight_origins:
            origins.require_fresh(self._qnode._weight_origins)
        # Weights are looked up at each call, since functional_call, parametrizations and replicas
        # swap them.
        names = self._qnode._evaluator.names
        values = [given[name] if name in given else self._weight(name) for name in names]
        return values + self._captured_tensors() if self._live_names else values

    def _captured_tensors(self) -> list[Tensor]:
        pairs = zip(self._live_names, self._qnode._tensors, strict=True)
        return [tensor if name is None else getattr(self, name) for name, tensor in pairs]

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """Return the measurements, as a QNode does.

        The inputs come in the order of `inputs` or by name, each of shape `(*batch, *shape)`.
        """
        try:
            values = self._values(inputs, named)
        except Exception as error:
            self._qnode._evaluator.abort_collective(error)
            raise
        return self._qnode._evaluate(values)

    def explain(self, /, *inputs: Any, **named: Any) -> Explanation:
        """Return how a call with these inputs would run, as `QNode.explain` does."""
        return self._qnode._evaluator.explain(self._values(inputs, named))

    def standard_error(self, /, *inputs: Any, **named: Any) -> Any:
        """Return each result's standard deviation, as `QNode.standard_error` does."""
        return self._qnode._standard_error(self._values(inputs, named))

    def _current_circuit(self) -> Any:
        """Return a copy of the circuit that holds the layer's present captured tensors."""
        circuit = self._qnode.circuit
        circuit._tensors = self._captured_tensors()[: len(circuit._tensors)]
        circuit._copies = {k: c for k, c in circuit._copies.items() if origins.is_weight(c.tensor)}
        return circuit

    @property
    def circuit(self) -> Any:
        """A copy of the circuit, whose captured tensors are the layer's own."""
        return vars(self)["circuit"] if "circuit" in vars(self) else self._current_circuit()

    @circuit.setter
    def circuit(self, value: Any) -> None:
        vars(self)["circuit"] = value

    def extra_repr(self) -> str:
        circuit = self._qnode._arguments["circuit"]

        def shapes(names: Any) -> str:
            return ", ".join(f"{name}: {self._qnode._evaluator.shapes[name]}" for name in names)

        parts = [
            f"n_wires={circuit.n_wires}, gates={circuit._n_gates}",
            f"inputs=[{shapes(self._input_names)}], weights=[{shapes(self._initializers)}]",
            repr(self._qnode._arguments["measurements"]),
        ]
        return ", ".join(parts + self._qnode._options())

    def __getstate__(self) -> dict[str, Any]:
        module = super().__getstate__()
        own = {name.lstrip("_"): module.pop(name) for name in _OWN_ATTRIBUTES}
        return storage.stamped(module=module, **own)

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "QuantumLayer") as data:
            own = {name: data[name.lstrip("_")] for name in _OWN_ATTRIBUTES}
            super().__setstate__({**data["module"], **own})
            _input_names(self._input_names, self._qnode._evaluator.names)
            storage.require(len(self._live_names) == len(self._qnode._tensors), self._live_names)
            self._captured_tensors()


def _input_names(inputs: Any, parameters: Collection[str]) -> tuple[str, ...]:
    listed = inputs if isinstance(inputs, (list, tuple)) else [] if inputs is None else [inputs]
    names = tuple(item.name if isinstance(item, Parameter) else item for item in listed)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"inputs: expected a Parameter or its name; got {type(name).__name__}")
        if name not in parameters:
            raise ValueError(
                f"inputs: there is no Parameter {name!r}; this circuit's are {list(parameters)}"
            )
        if names.count(name) > 1:
            raise ValueError(f"inputs: Parameter {name!r} is repeated")
    return names
