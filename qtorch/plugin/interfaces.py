"""Derivatives for PennyLane's other interfaces, computed by torch."""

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

from qtorch.plugin.execution import Executor, wire_order
from qtorch.plugin.operations import to_array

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
    """Split along the first axis, whose place the arrays' own axes take."""
    arrays, first = [], 0
    for shape, is_complex in layout:
        size = math.prod(shape)
        array = vector[first : first + size]
        if is_complex:
            array = array + 1j * vector[first + size : first + 2 * size]
        arrays.append(array.reshape((*shape, *vector.shape[1:])))
        first += size * (1 + is_complex)
    return arrays


class TapeFunction:
    """A tape as a torch function from one real vector, of some parameters, to one of results."""

    def __init__(self, executor: Executor, tape: Any, indices: Sequence[int]) -> None:
        self._executor, self._tape, self._indices = executor, tape, list(indices)
        self.outputs: Layout = []
        parameters = tape.get_parameters(trainable_only=False)
        self.point, self.inputs = _pack([parameters[index] for index in indices], anp)

    def __call__(self, vector: Tensor) -> Tensor:
        with qml.QueuingManager.stop_recording():
            tape = self._tape.bind_new_parameters(_unpack(vector, self.inputs), self._indices)
            results = self._executor.exact(tape, tape.measurements, wire_order(tape))
        packed, self.outputs = _pack(results, torch)
        return packed.double()


def _to_tensor(vector: Any) -> Tensor:
    return torch.from_numpy(np.array(vector, float))


def _as_primitive(function: Callable[[Tensor], Tensor]) -> Any:
    """Its vector-Jacobian product is another such primitive, so Autograd gets every order."""

    def pull_back(_: Any, point: Any) -> Any:
        def pulled(joined: Tensor) -> Any:
            where, cotangent = joined[: len(point)], joined[len(point) :]
            return functional.vjp(function, where, cotangent, create_graph=joined.requires_grad)[1]

        return lambda cotangent: _as_primitive(pulled)(anp.concatenate([point, cotangent]))

    wrapped = primitive(lambda vector: to_array(function(_to_tensor(vector))))
    defvjp(wrapped, pull_back)
    return wrapped


def through_autograd(executor: Executor, tape: Any, traced: Sequence[int]) -> list[Any]:
    function = TapeFunction(executor, tape, traced)
    packed = _as_primitive(function)(function.point)
    return _unpack(packed, function.outputs)


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def jacobian(executor: Executor, tape: Any) -> Any:
    """Return the derivative of each measurement by each trainable parameter."""
    if not tape.trainable_params:
        return _one_or_all([()] * len(tape.measurements))
    function = TapeFunction(executor, tape, tape.trainable_params)
    if any(is_complex for _, is_complex in function.inputs):
        raise ValueError("a Jacobian by a complex parameter is not offered; use device_vjp=True")
    matrix = to_array(functional.jacobian(function, _to_tensor(function.point), vectorize=True))
    results = []
    for rows in _unpack(matrix, function.outputs):
        blocks, own = _unpack(np.moveaxis(rows, -1, 0), function.inputs), rows.ndim - 1
        axes = range(-own, 0), range(own)
        results.append(_one_or_all([np.moveaxis(block, *axes) for block in blocks]))
    return _one_or_all(results)


def vector_jacobian(executor: Executor, tape: Any, cotangents: Any) -> tuple[Any, ...]:
    """JAX conjugates neither complex cotangents nor gradients, whereas torch does both."""
    if not tape.trainable_params:
        return ()
    function = TapeFunction(executor, tape, tape.trainable_params)
    listed = cotangents if len(tape.measurements) > 1 else [cotangents]
    packed, _ = _pack([np.conj(to_array(cotangent)) for cotangent in listed], np)
    _, gradient = functional.vjp(function, _to_tensor(function.point), _to_tensor(packed))
    return tuple(np.conj(part) for part in _unpack(to_array(gradient), function.inputs))
