"""Reads the errors of a Qiskit Aer NoiseModel as arrays, without importing Qiskit."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

_ALIASES = {"u3": "u", "u2": "u", "u1": "p", "cu1": "cp"}
"""An error on the gate's own name goes first, and then these, in order."""

_ROUNDING = 1e-14


class GateError(NamedTuple):
    gate: str
    qubits: tuple[int, ...] | None
    """None for all qubits that have no error of their own."""
    operators: np.ndarray
    """Kraus operators, for which the gate's first qubit is the most significant bit."""


def reversed_qubits(matrices: Any) -> np.ndarray:
    """Return matrices for the other order: Qiskit's first qubit is the least significant bit."""
    array = np.asarray(matrices, complex)
    size = array.shape[-1]
    order = np.arange(size).reshape([2] * (size.bit_length() - 1)).T.ravel()
    return np.ascontiguousarray(array[..., order[:, None], order])


def _operators(error: Any) -> np.ndarray:
    """Qiskit's own conversion drops the operators whose weight is below 1e-8."""
    size = 1 << error.num_qubits
    # Its superoperator acts on stacked columns: it is the sum of kron(conj(K), K).
    superoperator = np.asarray(error.to_quantumchannel().data).reshape([size] * 4)
    weights, vectors = np.linalg.eigh(superoperator.transpose(1, 3, 0, 2).reshape(size**2, -1))
    operators = (vectors * np.sqrt(weights.clip(0))).T[weights > _ROUNDING][::-1]
    return reversed_qubits(operators.reshape(-1, size, size))


def _by_qubits(model: Any, name: str) -> dict[tuple[int, ...] | None, Any]:
    errors = dict(model._local_quantum_errors.get(name, {}))
    if name in model._default_quantum_errors:
        errors[None] = model._default_quantum_errors[name]
    return errors


def require_model(model: Any) -> None:
    if not hasattr(model, "_local_quantum_errors"):
        raise TypeError(
            f"from_qiskit: expected a qiskit_aer.noise.NoiseModel; got {type(model).__name__}. "
            "NoiseModel.from_backend(backend) of that module makes one"
        )
    for each in model._custom_noise_passes:
        if [kind.__name__ for kind in getattr(each, "_ops", ())] != ["Delay"]:
            raise ValueError(
                f"from_qiskit: the model's {type(each).__name__} cannot be represented, since it "
                "is a function of the circuit; only errors that belong to a gate's name can"
            )


def gate_errors(model: Any, gates: Collection[str]) -> Iterator[GateError]:
    """Yield the errors of `gates`. A circuit has no delays, so theirs never apply."""
    named, taken = set(model.noise_instructions), dict[str, str]()
    for name in (name for name in (*gates, *_ALIASES) if name in named):
        gate, errors = _ALIASES.get(name, name), _by_qubits(model, name)
        if taken.setdefault(gate, name) == name:
            yield from (GateError(gate, on, _operators(error)) for on, error in errors.items())
        elif errors != _by_qubits(model, taken[gate]):
            warnings.warn(
                f"from_qiskit: {name!r} and {taken[gate]!r} are both {gate!r} here, which gets the "
                f"errors of {taken[gate]!r}; the model's other errors for {name!r} never apply",
                stacklevel=3,
            )
    if unknown := sorted(named - {*gates, *_ALIASES, "delay"}):
        warnings.warn(
            f"from_qiskit: qtorch has no gate named {', '.join(map(repr, unknown))}, so the "
            "model's errors for that never apply",
            stacklevel=3,
        )


def _confusion(operators: np.ndarray) -> np.ndarray:
    """Return the probabilities [held, measured] after an error that precedes a measurement."""
    effects = np.einsum("kma,kmb->mab", operators.conj(), operators)
    if abs(effects[0, 0, 1]) > 100 * _ROUNDING:
        raise ValueError(
            'from_qiskit: an error on "measure" that turns the axis of the measurement cannot be '
            "represented; put it in the circuit, with kraus"
        )
    return effects.real.diagonal(0, 1, 2).T


def readout_errors(model: Any) -> Iterator[tuple[int | None, list[float]]]:
    """Yield a qubit, or None for all others, and the angles of its readout_error."""
    readouts = dict(model._local_readout_errors)
    if model._default_readout_error is not None:
        readouts[None] = model._default_readout_error
    before = _by_qubits(model, "measure")
    for qubits in {**readouts, **before}:
        if qubits is not None and len(qubits) > 1:
            raise ValueError(
                f"from_qiskit: the joint error of measuring qubits {qubits} cannot be "
                "represented; give each qubit an error of its own"
            )
        readout = readouts.get(qubits, readouts.get(None))
        matrices = [np.eye(2) if readout is None else np.asarray(readout.probabilities)]
        if (error := before.get(qubits, before.get(None))) is not None:
            matrices.append(_confusion(_operators(error)) @ matrices[0])
        flips = np.array(matrices)[:, [0, 1], [1, 0]].ravel().clip(0, 1)
        yield None if qubits is None else qubits[0], flips.tolist()
