"""The circuit builder."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from qtorch.circuit import storage
from qtorch.circuit.blueprint import Affine, Blueprint, Instruction, Key, Start
from qtorch.circuit.checks import as_integer, as_matrix, as_number, as_tensor, as_wires
from qtorch.circuit.gates import GATES, Gate
from qtorch.circuit.parameter import Expression, Parameter

AngleLike = float | Expression | Tensor | np.ndarray


class Circuit:
    """A list of gates on wires 0..n_wires - 1, of which wire 0 is the most significant bit.

    Each gate is a method that takes its angles and then its wires, and returns the circuit. An
    angle is a number, an affine expression of Parameter entries, or a live tensor, whose shape is
    a batch shape.

    >>> t = Parameter("t")
    >>> Circuit(2).h(0).cx(0, 1).rz(2 * t + 0.5, 1)
    Circuit(n_wires=2, gates=3, parameters={'t': ()})
    """

    def __init__(self, n_wires: int) -> None:
        self._n_wires = as_integer(n_wires, "Circuit: the number of wires")
        if self._n_wires < 1:
            raise ValueError(f"Circuit: needs at least one wire; got {n_wires}")
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._start: Start | None = None
        self._instructions: list[Instruction] = []
        self._tensors: list[Tensor] = []
        self._weak: set[int] = set()
        """The tensors that were given as lists of numbers, and so have no precision."""

    @property
    def n_wires(self) -> int:
        return self._n_wires

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The Parameters that need a value, by name, in the order of their first use."""
        return {name: Parameter(name, shape) for name, shape in self._shapes.items()}

    def declare(self, *parameters: Parameter) -> Circuit:
        """Accept values for Parameters even if no gate uses them. Using one declares it."""
        for parameter in parameters:
            if not isinstance(parameter, Parameter):
                raise TypeError(f"declare: expected a Parameter; got {type(parameter).__name__}")
        self._declare(parameters)
        return self

    def prepare(self, amplitudes: Any, normalize: bool = False) -> Circuit:
        """Start from 2**n_wires real or complex amplitudes, given as a Parameter or a tensor.

        Their norm must be 1, unless `normalize` is set. This must come before any gate.
        """
        if self._instructions or self._start is not None:
            raise ValueError("prepare: must come once, before any gate")
        is_weak = isinstance(amplitudes, Sequence)
        if not isinstance(amplitudes, Parameter):
            amplitudes = as_tensor(amplitudes, "prepare: the amplitudes")
        shape = tuple(amplitudes.shape)
        if (shape if isinstance(amplitudes, Parameter) else shape[-1:]) != (1 << self._n_wires,):
            raise ValueError(
                f"prepare: {self._n_wires} wires take amplitudes of shape "
                f"({1 << self._n_wires},); got {shape}"
            )
        if isinstance(amplitudes, Parameter):
            self._declare([amplitudes])
            self._start = Start(amplitudes.name, bool(normalize))
        else:
            self._start = Start(self._hold(amplitudes, is_weak), bool(normalize))
        return self

    def pauli_rot(self, angle: AngleLike, word: str, wires: int | Sequence[int]) -> Circuit:
        """exp(-i angle P / 2), where P has one of the letters I, X, Y and Z on each of `wires`."""
        wires = as_wires(wires, "pauli_rot", self._n_wires)
        if not isinstance(word, str):
            raise TypeError(f"pauli_rot: the word must be a string such as 'XYZ'; got {word!r}")
        if len(word) != len(wires) or set(word) - set("IXYZ"):
            raise ValueError(
                f"pauli_rot: the word needs one of I, X, Y and Z for each of the wires {wires}; "
                f"got {word!r}"
            )
        return self._append("pauli_rot", (angle,), wires, word)

    def unitary(self, matrix: Any, wires: int | Sequence[int]) -> Circuit:
        """Apply a unitary matrix, for which the first of `wires` is the most significant bit.

        A matrix that requires grad is differentiated by `diff_method="backprop"`.
        """
        wires = as_wires(wires, "unitary", self._n_wires)
        matrix = as_matrix(matrix, len(wires), "unitary", "unitary")
        detail = (
            self._hold(matrix) if isinstance(matrix, Tensor) else matrix.astype("<c16").tobytes()
        )
        return self._append("unitary", (), wires, detail)

    def _hold(self, tensor: Tensor, is_weak: bool = False) -> int:
        if is_weak:
            self._weak.add(len(self._tensors))
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _declare(self, parameters: Sequence[Parameter]) -> None:
        new: dict[str, tuple[int, ...]] = {}
        for parameter in parameters:
            name, shape = parameter.name, parameter.shape
            known = self._shapes[name] if name in self._shapes else new.setdefault(name, shape)
            if known != shape:
                raise ValueError(
                    f"Parameter {name!r} has shape {known} in this circuit, so another of that "
                    f"name cannot have shape {shape}"
                )
        self._shapes.update(new)

    def _append(
        self, name: str, angles: Sequence[Any], wires: tuple[int, ...], detail: Any = None
    ) -> Circuit:
        """Add a gate. One that is refused leaves the circuit as it was."""
        tensors: list[tuple[Tensor, bool]] = []
        parameters: list[Parameter] = []
        affines: list[Affine] = []
        for angle in angles:
            if isinstance(angle, Expression):
                offset, terms = angle._affine()
                parameters += [parameter for parameter, _, _ in terms]
                affines.append((offset, tuple([(p.name, entry, w) for p, entry, w in terms])))
            elif type(angle) is not Tensor and (
                (number := as_number(angle, f"{name}: an angle")) is not None
            ):
                affines.append((number, ()))
            else:
                tensor = as_tensor(angle, f"{name}: an angle")
                if tensor.is_complex():
                    raise TypeError(f"{name}: an angle must be real; got {tensor.dtype}")
                affines.append((0.0, ((len(self._tensors) + len(tensors), 0, 1.0),)))
                tensors.append((tensor, isinstance(angle, Sequence)))
        self._declare(parameters)
        for held in tensors:
            self._hold(*held)
        self._instructions.append(Instruction(name, tuple(affines), wires, detail))
        return self

    def _blueprint(self) -> Blueprint:
        keys: set[Key] = set()
        if any(tensor.ndim for tensor in self._tensors):
            angles = (angle for instruction in self._instructions for angle in instruction.angles)
            keys = {key for _, terms in angles for key, _, _ in terms}
        batched = frozenset(k for k in keys if isinstance(k, int) and self._tensors[k].ndim)
        shapes, instructions = tuple(self._shapes.items()), tuple(self._instructions)
        return Blueprint(self._n_wires, shapes, self._start, instructions, batched)

    def __copy__(self) -> Circuit:
        """Return a circuit that grows apart from this one, and shares its live tensors."""
        other = Circuit(self._n_wires)
        other._shapes, other._start = dict(self._shapes), self._start
        other._instructions, other._tensors = list(self._instructions), list(self._tensors)
        other._weak = set(self._weak)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(
            n_wires=self._n_wires,
            parameters=dict(self._shapes),
            start=self._start and tuple(self._start),
            gates=[tuple(instruction) for instruction in self._instructions],
            tensors=list(self._tensors),
            weak=sorted(self._weak),
        )

    def __setstate__(self, data: dict[str, Any]) -> None:
        data = storage.opened(data, "Circuit")
        self._n_wires, self._shapes = data["n_wires"], data["parameters"]
        self._start = data["start"] and Start(*data["start"])
        self._instructions = [Instruction(*gate) for gate in data["gates"]]
        self._tensors, self._weak = data["tensors"], set(data["weak"])

    def __repr__(self) -> str:
        gates = len(self._instructions)
        return f"Circuit(n_wires={self._n_wires}, gates={gates}, parameters={self._shapes})"

    if TYPE_CHECKING:  # the methods of the gate table are added below

        def __getattr__(self, name: str) -> Callable[..., Circuit]: ...


def _gate_method(gate: Gate) -> Callable[..., Circuit]:
    names, n_angles = (*gate.angles, *gate.wires), len(gate.angles)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *names)])

    def method(self: Circuit, *args: Any, **keywords: Any) -> Circuit:
        if keywords or len(args) != len(names):
            try:
                args = signature.bind(self, *args, **keywords).args[1:]
            except TypeError as error:
                raise TypeError(f"{gate.name} takes ({', '.join(names)}): {error}") from None
        wires = as_wires(args[n_angles:], gate.name, self._n_wires)
        return self._append(gate.name, args[:n_angles], wires)

    method.__name__, method.__qualname__ = gate.name, f"Circuit.{gate.name}"
    method.__doc__ = f"{gate.summary}."
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


for _gate in GATES.values():
    setattr(Circuit, _gate.name, _gate_method(_gate))
