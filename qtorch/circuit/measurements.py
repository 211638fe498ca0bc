"""The measurements that a QNode can return, as descriptions without any computation.

Each function checks its arguments and returns a `Measurement`, and its docstring gives the formula
and the result's shape. qtorch/measure turns a Measurement into readouts for a simulator.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from qtorch.circuit import storage
from qtorch.circuit.checks import as_integer, as_label, as_number, as_wires, shown
from qtorch.circuit.observables import Observable

_FIELDS = "kind", "observables", "wires", "registers", "base"
RDM_KINDS = "rdm(1)", "rdm(2)"
_KINDS = (
    *("expval", "var", "probs", "state", "sample", "counts"),
    *("density_matrix", "purity", "entropy", *RDM_KINDS),
)

Wires = int | Sequence[int] | None
Registers = str | Sequence[str] | None


class Measurement:
    """A request for one result of a QNode, made by a function such as `expval` or `probs`.

    `kind` is the name of that function. `expval` and `var` have observables. The other kinds have
    wires, where None means all, or else registers. Only `entropy` has a base. `at` is the label of
    the snapshots at which to measure, or None for the end of the circuit.
    """

    def __init__(
        self,
        kind: str,
        observables: Observable | tuple[Observable, ...] = (),
        wires: tuple[int, ...] | None = None,
        registers: tuple[str, ...] | None = None,
        base: float | None = None,
    ) -> None:
        self._kind, self._observables, self._wires = kind, observables, wires
        self._registers, self._base = registers, base
        self._at: str | None = None

    def _at_snapshots(self, label: str | None) -> Measurement:
        self._at = None if label is None else as_label(label, self._kind)
        return self

    @property
    def _listed(self) -> tuple[Observable, ...]:
        given = self._observables
        return (given,) if isinstance(given, Observable) else given

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: getattr(self, f"_{name}") for name in _FIELDS}
        return storage.stamped(**fields, **({"at": self._at} if self._at else {}))

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "measurement") as data:
            kind, observables, wires, registers, base = (data[name] for name in _FIELDS)
            at = data.get("at")
            storage.require(kind in _KINDS, kind)
            if kind in ("expval", "var"):
                checked = _of_observables(kind, observables)
            else:
                checked = entropy(wires, base) if base else _of_wires(kind, wires, registers)
            storage.require(at is None or kind not in ("state", "sample", "counts", *RDM_KINDS), at)
            vars(self).update(vars(checked._at_snapshots(at)))

    def __repr__(self) -> str:
        text = self._at_the_end()
        if self._at is None:
            return text
        return f"{text[:-1]}{'' if text.endswith('()') else ', '}at={self._at!r})"

    def _at_the_end(self) -> str:
        if self._kind in RDM_KINDS:
            return self._kind
        if isinstance(self._observables, Observable):
            return f"{self._kind}({self._observables!r})"
        if len(self._observables) > 8:
            return f"{self._kind}([{self._observables[0]!r}, ... {len(self._observables)} in all])"
        if self._registers:
            return f"{self._kind}(register={list(self._registers)})"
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


def _of_wires(kind: str, wires: Wires, register: Registers = None) -> Measurement:
    if register is None:
        return Measurement(kind, wires=None if wires is None else as_wires(wires, kind))
    if wires is not None:
        raise ValueError(f"{kind}: give wires or registers, and not both")
    names = tuple(register) if isinstance(register, (list, tuple)) else (register,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{kind}: expected a register's name, or a list of them; got {shown(register)}"
        )
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{kind}: needs one register or more, each once; got {list(names)}")
    return Measurement(kind, registers=tuple(map(str, names)))


def expval(observables: Observable | Iterable[Observable], *, at: str | None = None) -> Measurement:
    """Measure `<psi|O|psi>`. The result has the batch shape, and a list adds a last axis.

    With `at`, it measures at each of the circuit's snapshots of that label, and an axis for those
    follows the batch's. `var`, `probs`, `density_matrix`, `purity` and `entropy` take `at` too.

    >>> qt.QNode(qt.Circuit(1).ry(0.3, 0), qt.expval([qt.Z(0), qt.X(0)]))()
    tensor([0.9553, 0.2955], dtype=torch.float64)
    """
    return _of_observables("expval", observables)._at_snapshots(at)


def var(observables: Observable | Iterable[Observable], *, at: str | None = None) -> Measurement:
    """Measure `<O**2> - <O>**2`. The result has the batch shape, and a list adds a last axis.

    >>> qt.QNode(qt.Circuit(1).ry(0.3, 0), qt.var(qt.Z(0)))()
    tensor(0.0873, dtype=torch.float64)
    """
    return _of_observables("var", observables)._at_snapshots(at)


def probs(wires: Wires = None, *, register: Registers = None, at: str | None = None) -> Measurement:
    """Measure the distribution of `wires`, or of all: shape `(*batch, 2**len(wires))`.

    The first wire given is the most significant bit of the index. With `register`, the index is
    that classical register's value; of several, the first is the most significant.

    >>> qt.QNode(qt.Circuit(3).x(0), qt.probs([2, 0]))()
    tensor([0., 1., 0., 0.], dtype=torch.float64)
    """
    return _of_wires("probs", wires, register)._at_snapshots(at)


def state() -> Measurement:
    """Measure the complex amplitudes, global phase included: shape `(*batch, 2**n_wires)`.

    >>> qt.QNode(qt.Circuit(1).h(0).rz(0.6, 0), qt.state())()
    tensor([0.6755-0.2090j, 0.6755+0.2090j], dtype=torch.complex128)
    """
    return Measurement("state")


def sample(wires: Wires = None, *, register: Registers = None) -> Measurement:
    """Sample the bits of `wires`, or of all: int64, of shape `(*batch, shots, len(wires))`.

    It needs `shots`, and takes `register` as `probs` does. Samples have no derivative. While torch
    is tracking a derivative, they come as floating-point numbers, so that an attempt to
    differentiate them can raise an error.

    >>> qt.QNode(qt.Circuit(3).x(0), qt.sample(), shots=2)()
    tensor([[1, 0, 0],
            [1, 0, 0]])
    """
    return _of_wires("sample", wires, register)


def counts(wires: Wires = None, *, register: Registers = None) -> Measurement:
    """Count the outcomes that occur, in a dictionary. A batch gives nested lists of them.

    It needs `shots`, and takes `register` as `probs` does. Its memory grows with the outcomes that
    occur, however many shots there are.

    >>> qt.QNode(qt.Circuit(2).x(0), qt.counts(), shots=100)()
    {'10': 100}
    """
    return _of_wires("counts", wires, register)


def density_matrix(wires: Wires = None, *, at: str | None = None) -> Measurement:
    """Measure the reduced density matrix of k `wires`, or of all: complex, `(*batch, 2**k, 2**k)`.

    Like `purity` and `entropy`, it works on every circuit, without shots.

    >>> qt.QNode(qt.Circuit(2).h(0).cry(1.0, 0, 1), qt.density_matrix(0))().real
    tensor([[0.5000, 0.4388],
            [0.4388, 0.5000]], dtype=torch.float64)
    """
    return _of_wires("density_matrix", wires)._at_snapshots(at)


def purity(wires: Wires = None, *, at: str | None = None) -> Measurement:
    """Measure `trace(rho**2)` of the reduced density matrix. The result has the batch shape.

    >>> qt.QNode(qt.Circuit(2).h(0).cx(0, 1), qt.purity(0))()
    tensor(0.5000, dtype=torch.float64)
    """
    return _of_wires("purity", wires)._at_snapshots(at)


def entropy(
    wires: Wires = None, base: float | None = None, *, at: str | None = None
) -> Measurement:
    """Measure `-trace(rho log(rho))` of the reduced density matrix, in nats or to another `base`.

    This is the von Neumann entropy, and the result has the batch shape. For a pure state, it is the
    entanglement entropy between `wires` and the other wires.

    The logarithm magnifies the rounding of small eigenvalues, so the circuit is simulated in
    float64 on any device that has it. Derivatives are those at `rho + 1e-13`, so they are finite at
    pure states, and right at repeated eigenvalues. Where the rank of `rho` changes, a derivative
    that is truly infinite comes out as a large number. Where an eigenvalue is below 1e-7, orders
    from 4 on raise.

    >>> qt.QNode(qt.Circuit(2).ry(1.0, 0).cx(0, 1), qt.entropy(0, base=2))()
    tensor(0.7777, dtype=torch.float64)
    """
    if base is not None and ((as_number(base, "entropy: the base") or 0) <= 0 or base == 1):
        raise ValueError(
            f"entropy: the base must be a positive number other than 1; got {shown(base)}"
        )
    measurement = _of_wires("entropy", wires)._at_snapshots(at)
    measurement._base = None if base is None else float(base)
    return measurement


def rdm(rank: int) -> Measurement:
    """Measure the spin-summed reduced density matrix of one fermion, or of two.

    On `2 n` wires, orbital i is the wires i and i + n. As in PySCF's `make_rdm12`, `rdm(1)[p, q]`
    is `<a^H_q a_p>`, and `rdm(2)[p, q, r, s]` is `<a^H_p a^H_r a_s a_q>`. The result is complex,
    of shape `(*batch, n, n)` or `(*batch, n, n, n, n)`. See docs/chemistry.md#density-matrices.

    >>> qt.QNode(qt.Circuit(4).x([0, 2, 3]), qt.rdm(1))().real
    tensor([[2., 0.],
            [0., 1.]], dtype=torch.float64)
    """
    if as_integer(rank, "rdm: the rank") not in (1, 2):
        raise ValueError(f"rdm: the rank must be 1 or 2; got {rank}")
    return Measurement(RDM_KINDS[int(rank) - 1])
