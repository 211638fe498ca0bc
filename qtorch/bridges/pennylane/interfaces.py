"""Lets Autograd and JAX differentiate a tape, at every order, by way of torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
import pennylane as qml
import torch
from autograd.extend import defvjp, primitive
from torch import Tensor
from torch.autograd import functional

from qtorch.bridges.pennylane.deferred import modified
from qtorch.bridges.pennylane.execution import Executor, is_noisy, wire_order
from qtorch.bridges.pennylane.operations import MODIFIERS, takes_matrix, to_array

Layout = list[tuple[tuple[int, ...], bool]]
"""The shape of each array in a real vector, and whether it is complex."""


def _pack(arrays: Sequence[Any], library: Any) -> tuple[Any, Layout]:
    layout, parts = [], []
    for array in arrays:
        is_complex = "complex" in qml.math.get_dtype_name(array)
        layout.append((tuple(qml.math.shape(array)), is_complex))
        halves = (library.real(array), library.imag(array)) if is_complex else (array,)
        parts += [library.reshape(half, (-1,)) for half in halves]
    return library.concatenate(parts), layout


def _unpack(vector: Any, layout: Layout) -> list[Any]:
    arrays, first = [], 0
    for shape, is_complex in layout:
        size = math.prod(shape)
        array, first = vector[first : first + size], first + size
        if is_complex:
            array, first = array + 1j * vector[first : first + size], first + size
        arrays.append(array.reshape(shape))
    return arrays


def _keeping_control_values(operation: Any) -> Any:
    """Return it as a plain Controlled: a ControlledQubitUnitary loses them to new parameters."""
    if takes_matrix(operation) and isinstance(operation, MODIFIERS):
        return modified(operation, [_keeping_control_values(operation.base)])[0]
    return operation


class TapeFunction:
    """A tape as a torch function from one real vector, of some parameters, to one of results."""

    def __init__(self, executor: Executor, tape: Any, indices: Sequence[int], library: Any) -> None:
        tape = tape.copy(operations=list(map(_keeping_control_values, tape.operations)))
        self._executor, self._tape, self._indices = executor, tape, list(indices)
        self.outputs: Layout = []
        parameters = tape.get_parameters(trainable_only=False)
        self.point, self.inputs = _pack([parameters[index] for index in indices], library)

    def __call__(self, vector: Tensor) -> Tensor:
        with qml.QueuingManager.stop_recording():
            tape = self._tape.bind_new_parameters(_unpack(vector, self.inputs), self._indices)
            results = self._executor.exact(tape, tape.measurements, wire_order(tape))
        packed, self.outputs = _pack(results, torch)
        return packed.double()


def _to_tensor(vector: Any) -> Tensor:
    return torch.from_numpy(np.array(vector, float))


def _pulled_back(function: Callable[[Tensor], Tensor], size: int) -> Callable[[Tensor], Tensor]:
    """Return the vector-Jacobian product, as a function of the point and then the cotangent."""

    def pulled(joined: Tensor) -> Any:
        point, cotangent = joined[:size], joined[size:]
        return functional.vjp(function, point, cotangent, create_graph=joined.requires_grad)[1]

    return pulled


def _as_primitive(function: Callable[[Tensor], Tensor]) -> Any:
    """Return an Autograd primitive whose vector-Jacobian product is another, for every order."""

    def pull_back(_: Any, point: Any) -> Any:
        pulled = _as_primitive(_pulled_back(function, len(point)))
        return lambda cotangent: pulled(anp.concatenate([point, cotangent]))

    wrapped = primitive(lambda vector: to_array(function(_to_tensor(vector))))
    defvjp(wrapped, pull_back)
    return wrapped


def through_autograd(executor: Executor, tape: Any, traced: Sequence[int]) -> list[Any]:
    function = TapeFunction(executor, tape, traced, anp)
    packed = _as_primitive(function)(function.point)
    return _unpack(packed, function.outputs)


def _as_callback(function: Callable[[Tensor], Tensor], size: int, by_products: bool) -> Any:
    """Return a JAX function. Whole Jacobians serve every mode, and their products reverse mode."""
    import jax

    def call(vector: Any) -> Any:
        def on_host(array: Any) -> np.ndarray:
            return to_array(function(_to_tensor(array)), vector.dtype)

        result = jax.ShapeDtypeStruct((size,), vector.dtype)
        return jax.pure_callback(on_host, result, vector, vmap_method="sequential")

    def jacobian(vector: Tensor) -> Tensor:
        options = {"create_graph": vector.requires_grad, "vectorize": True}
        return functional.jacobian(function, vector, **options).flatten()

    def push(primals: Any, tangents: Any) -> Any:
        (point,), (tangent,) = primals, tangents
        matrix = _as_callback(jacobian, size * len(point), False)(point)
        return wrapped(point), matrix.reshape(size, len(point)) @ tangent

    def pull(point: Any, cotangent: Any) -> Any:
        pulled = _as_callback(_pulled_back(function, len(point)), len(point), True)
        return (pulled(jax.numpy.concatenate([point, cotangent])),)

    wrapped: Any = (jax.custom_vjp if by_products else jax.custom_jvp)(call)
    if by_products:
        wrapped.defvjp(lambda point: (wrapped(point), point), pull)
    else:
        wrapped.defjvp(push)
    return wrapped


def _result_layout(tape: Any) -> Layout:
    """Return the results' layout, which JAX must know before there are any numbers."""
    batch, layout = () if tape.batch_size is None else (tape.batch_size,), []
    for process in tape.measurements:
        shape = tuple(process.shape(None, len(wire_order(tape))))
        if type(process) is qml.measurements.StateMP and is_noisy(tape):
            shape += shape
        layout.append((batch + shape, process.numeric_type is complex))
    return layout


def through_jax(
    executor: Executor, tape: Any, traced: Sequence[int], by_products: bool
) -> list[Any]:
    import jax.numpy as jnp

    function, layout = TapeFunction(executor, tape, traced, jnp), _result_layout(tape)
    size = sum(math.prod(shape) * (2 if is_complex else 1) for shape, is_complex in layout)
    return _unpack(_as_callback(function, size, by_products)(function.point.astype(float)), layout)
