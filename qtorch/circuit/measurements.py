"""What a QNode returns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from qtorch.circuit import storage
from qtorch.circuit.checks import as_wires
from qtorch.circuit.observables import Observable


class Measurement:
    """Made by `expval`, `var`, `probs`, `state`, `sample` or `counts`, which is its `kind`."""

    def __init__(
        self,
        kind: str,
        observables: Observable | tuple[Observable, ...] = (),
        wires: tuple[int, ...] | None = None,
    ) -> None:
        self._kind, self._observables, self._wires = kind, observables, wires

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(kind=self._kind, observables=self._observables, wires=self._wires)

    def __setstate__(self, data: dict[str, Any]) -> None:
        data = storage.opened(data, "measurement")
        self._kind, self._observables, self._wires = (
            data["kind"],
            data["observables"],
            data["wires"],
        )

    def __repr__(self) -> str:
        if isinstance(self._observables, Observable):
            return f"{self._kind}({self._observables!r})"
        if len(self._observables) > 8:
            return f"{self._kind}([{self._observables[0]!r}, ... {len(self._observables)} in all])"
        return f"{self._kind}({list(self._observables or self._wires or ()) or ''})"


def _of_observables(kind: str, given: Observable | Iterable[Observable]) -> Measurement:
    if isinstance(given, Observable):
        return Measurement(kind, given)
    observables = tuple(given) if isinstance(given, Iterable) else (given,)
    for observable in observables:
        if not isinstance(observable, Observable):
            raise TypeError(
                f"{kind}: expected an observable such as Z(0), or a list of them; "
                f"got {type(observable).__name__}"
            )
    if not observables:
        raise ValueError(f"{kind}: needs at least one observable")
    return Measurement(kind, observables)


def _of_wires(kind: str, wires: int | Sequence[int] | None) -> Measurement:
    return Measurement(kind, wires=None if wires is None else as_wires(wires, kind))


def expval(observables: Observable | Iterable[Observable]) -> Measurement:
    """Measure <psi|O|psi>. The result has the batch shape, and a list adds a last axis."""
    return _of_observables("expval", observables)


def var(observables: Observable | Iterable[Observable]) -> Measurement:
    """Measure <O**2> - <O>**2. The result has the batch shape, and a list adds a last axis."""
    return _of_observables("var", observables)


def probs(wires: int | Sequence[int] | None = None) -> Measurement:
    """Measure the distribution of `wires`, or of all: shape (*batch, 2**len(wires)).

    The first wire given is the most significant bit of the index.
    """
    return _of_wires("probs", wires)


def state() -> Measurement:
    """Return the complex amplitudes, global phase included: shape (*batch, 2**n_wires)."""
    return Measurement("state")


def sample(wires: int | Sequence[int] | None = None) -> Measurement:
    """Draw the bits of `wires`, or of all: int64, of shape (*batch, shots, len(wires)).

    Samples have no derivative. While torch is tracking one, they come as floating-point numbers,
    so that an attempt to differentiate them can raise an error.
    """
    return _of_wires("sample", wires)


def counts(wires: int | Sequence[int] | None = None) -> Measurement:
    """Count the outcomes that occur, as in {"00": 493, "11": 507}. A batch gives nested lists."""
    return _of_wires("counts", wires)
