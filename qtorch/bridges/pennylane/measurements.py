"""Translates PennyLane's measurement processes to qtorch's measurements, and the results back.

In come a tape's measurement processes. Out come the measurements for a qtorch QNode, and a
postprocessing function from that QNode's outputs to one tensor for each process. After any batch
axis, a result has shape () for a mean, a variance or an entropy, (2**k,) for the probabilities or
the state of k wires, (2**k, 2**k) for a density matrix, and (shots, k) for samples.

For a process that qtorch lacks, the QNode returns the whole state, and PennyLane's own
`process_state` or `process_density_matrix` finishes in torch.

A process to which snapshots.py has given the attribute `at` is measured at that one snapshot.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import pennylane as qml
import torch
from pennylane import measurements as mp
from torch import Tensor

from qtorch.bridges.pennylane import observables
from qtorch.bridges.pennylane.mid_circuit import register_name
from qtorch.circuit import measurements as ours
from qtorch.circuit.observables import Observable
from qtorch.devices import states
from qtorch.devices.tensors import adjoint, real_product

_MOMENT_AXES = {"expval": -1, "var": -1, "probs": -2, "density_matrix": -3}
_MOMENT_AXES |= {"purity": -1, "entropy": -1}


def _sparse_moment(matrix: Any, wires: Sequence[int], is_variance: bool, state: Tensor) -> Tensor:
    """Return <H>, or <H**2> - <H>**2, for a SciPy sparse H and a state of shape (..., 2**n)."""
    entries, parts = matrix.tocoo(), states.split(state, wires)
    rows, columns = (torch.tensor(index).to(state.device, torch.int64) for index in entries.coords)
    terms = parts.index_select(-2, columns) * torch.tensor(entries.data).to(state)[:, None]
    image = torch.zeros_like(parts).index_add(-2, rows, terms)
    mean = real_product(parts, image).sum((-2, -1))
    return real_product(image, image).sum((-2, -1)) - mean**2 if is_variance else mean


def _on_wires_or_registers(measure: Any, wires: Sequence[int] | None) -> ours.Measurement:
    """Return `measure` of these qubits, or of their registers if they are classical wires."""
    if wires and wires[0] < 0:
        return measure(register=[register_name(wire) for wire in wires])
    return measure(wires)


class MeasurementTranslation:
    """The qtorch measurements for a tape's processes. All expectation values share one `expval`.

    Args:
        wire_map: qtorch's wire for each of the tape's labels.
        noisy: Whether the circuit's state is mixed.
    """

    def __init__(
        self, processes: Sequence[Any], wire_map: Mapping[Hashable, int], noisy: bool
    ) -> None:
        self._wire_map, self._noisy = wire_map, noisy
        self._requested: list[ours.Measurement] = []
        self._means: list[Observable] = []
        self._keys: list[Hashable | None] = []
        self._postprocessors = [self._translate(process) for process in processes]

    @property
    def key(self) -> Hashable | None:
        """A cache key for the measurements, or None if an observable holds a captured tensor."""
        return None if None in self._keys else tuple(self._keys)

    def measurements(self) -> tuple[ours.Measurement, ...]:
        return (
            (*self._requested, ours.expval(self._means)) if self._means else tuple(self._requested)
        )

    def postprocess(self, results: Sequence[Tensor]) -> list[Any]:
        """Return each process's result, given the QNode's outputs for `measurements()`."""
        means = results[-1].unbind(-1) if self._means else ()
        return [read(results, means) for read in self._postprocessors]

    def _request(self, measurement: ours.Measurement, then: Any = None) -> Callable[..., Any]:
        """Add a measurement, and return a postprocessor that applies `then` to its output."""
        index, observable = len(self._requested), measurement._observables
        self._requested.append(measurement)
        targets = measurement._wires, measurement._registers
        self._keys.append((measurement._kind, *targets, measurement._base, measurement._at))
        if isinstance(observable, Observable):
            self._keys.append(observables.fingerprint(observable))
        return lambda results, _: results[index] if then is None else then(results[index])

    def _request_at(self, label: str | None, measurement: ours.Measurement) -> Callable[..., Any]:
        """Add a measurement at the one snapshot of this label or, for None, at the end."""
        if label is None:
            return self._request(measurement)
        squeeze = partial(torch.squeeze, dim=_MOMENT_AXES[measurement._kind])
        return self._request(measurement._at_snapshots(label), squeeze)

    def _translate(self, process: Any) -> Callable[..., Any]:
        """Request what the process needs, and return its postprocessor.

        A postprocessor takes the QNode's outputs and the list of expectation values.
        """
        wire_map, kind, observable = self._wire_map, type(process), process.obs
        wires = [wire_map[wire] for wire in process.wires] or None
        request = partial(self._request_at, label := getattr(process, "at", None))
        if kind in (mp.ExpectationMP, mp.VarianceMP) and observable is not None:
            if observable.name == "SparseHamiltonian" and not self._noisy:
                moment = observable.sparse_matrix(), wires or [], kind is mp.VarianceMP
                return self._request(ours.state(), partial(_sparse_moment, *moment))
            translated, index = observables.translate(observable, wire_map), len(self._means)
            if kind is mp.VarianceMP:
                return request(ours.var(translated))
            if label is not None:
                return request(ours.expval(translated))
            self._means.append(translated)
            self._keys.append(observables.fingerprint(translated))
            return lambda _, means: means[index]
        if kind in (mp.ExpectationMP, mp.VarianceMP):  # of eigenvalues, or of measured bits
            values = torch.as_tensor(process.eigvals())

            def moments(probabilities: Tensor) -> Tensor:
                outcomes = values.to(probabilities)
                mean, square = ((probabilities * outcomes**k).sum(-1) for k in (1, 2))
                return mean if kind is mp.ExpectationMP else square - mean**2

            return self._request(_on_wires_or_registers(ours.probs, wires), moments)
        if kind is mp.ProbabilityMP and observable is None:
            return request(_on_wires_or_registers(ours.probs, wires))
        if kind is mp.SampleMP:
            return self._request(_on_wires_or_registers(ours.sample, wires))
        if kind is mp.DensityMatrixMP or (kind is mp.StateMP and self._noisy):
            return request(ours.density_matrix(wires))
        if kind is mp.StateMP and wires in (None, list(range(len(wire_map)))):
            return self._request(ours.state())
        if kind is mp.PurityMP:
            return request(ours.purity(wires))
        if kind is mp.VnEntropyMP:
            return request(ours.entropy(wires, process.log_base))
        if kind is mp.MutualInfoMP:
            a, b = ([wire_map[wire] for wire in side] for side in process.raw_wires)
            parts = [request(ours.entropy(side, process.log_base)) for side in (a, b, a + b)]
            return lambda *given: parts[0](*given) + parts[1](*given) - parts[2](*given)
        return self._request(*self._from_state(process))

    def _from_state(self, process: Any) -> tuple[ours.Measurement, Any]:
        """Return a measurement of the state, and a function from that to the result.

        Probabilities of under half of the wires need only the reduced state of those.
        """
        order = qml.wires.Wires([wire for wire, index in self._wire_map.items() if index >= 0])
        rotations, axes, wires = process.diagonalizing_gates(), self._wire_map, None
        is_probs = type(process) is qml.measurements.ProbabilityMP
        if is_probs and 0 < 2 * len(process.wires) < len(order):
            order, wires = process.wires, [axes[wire] for wire in process.wires]
            axes = {wire: axis for axis, wire in enumerate(order)}

        def rotated(state: Tensor) -> Tensor:
            for gate in rotations:
                matrix = torch.as_tensor(qml.matrix(gate)).to(state)
                state = states.apply_matrix(state, matrix, [axes[w] for w in gate.wires])
            return state

        if not (self._noisy or wires):
            return ours.state(), lambda state: process.process_state(rotated(state), order)

        def finish(rho: Tensor) -> Any:
            rho = rotated(adjoint(rotated(rho.mT))).conj().resolve_conj()
            return process.process_density_matrix(rho, order)

        return ours.density_matrix(wires), finish
