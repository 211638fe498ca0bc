"""Reads a program's outputs off density matrices, at the end or at snapshots.

The state is the tensor of Pauli coefficients c[P] = trace(P rho) of state.py. Every readout is
a function of a few of those. So a snapshot only gathers the ones that it needs, and the moments of
a time series are finished together, as further rows. simulator.py describes the whole method.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import ir, moments
from qtorch.devices.angles import AngleMap
from qtorch.devices.density import transfer
from qtorch.devices.density.state import PauliVector
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import add_up, constant, take, to_pairs


class NeededCoefficients:
    """The coefficients that a readout needs of its `wires`. All other wires are traced out.

    Attributes:
        entries: for Pauli sums, each string's entry on each wire's axis, (strings, wires).
        axes: for any other readout, the entries of each wire's axis, in all combinations.
    """

    def __init__(self, readout: ir.Readout, program: ir.Program) -> None:
        self.wires = ir.read_wires(readout)
        self.entries: np.ndarray | None = None
        in_z = isinstance(readout, ir.Probabilities)
        qubit, bit = (0, 3) if in_z else (0, 1, 2, 3), (0, 1)
        self.axes = [qubit if wire < program.n_wires else bit for wire in self.wires]
        self.size = math.prod(map(len, self.axes))
        if isinstance(readout, ir.Expectations) and program.readout_errors.keys().isdisjoint(
            self.wires
        ):
            words = [word for terms in readout.sums for _, word in terms]
            self.entries, self.size = np.zeros((len(words), len(self.wires)), np.int64), len(words)
            for row, word in zip(self.entries, words, strict=True):
                for wire, letter in word:
                    row[self.wires.index(wire)] = "IXYZ".index(letter)

    def places(self, strides: Mapping[int, int]) -> np.ndarray:
        """Return the coefficients' flat indices in a state whose axes have these strides."""
        own = np.array([strides[wire] for wire in self.wires], np.int64)
        if self.entries is not None:
            return self.entries @ own
        places = np.zeros(1, np.int64)
        for stride, axis in zip(own, self.axes, strict=True):
            places = (places[:, None] + stride * np.array(axis)).ravel()
        return places

    def gather(self, state: PauliVector) -> Tensor:
        """Return the coefficients, of shape (rows or 1, size)."""
        state = state.trace_out([wire for wire in state.wires if wire not in self.wires])
        sizes = state.tensor.shape[1:]
        strides = {wire: math.prod(sizes[axis + 1 :]) for axis, wire in enumerate(state.wires)}
        return take(
            state.tensor.reshape(state.tensor.shape[0], math.prod(sizes)), self.places(strides)
        )


def _add_terms(values: Tensor, readout: ir.Expectations) -> Tensor:
    """Map each string's expectation, (rows or 1, strings), to each sum's."""
    pairs = [(owner, weight) for owner, terms in enumerate(readout.sums) for weight, _ in terms]
    owners, weights = zip(*pairs, strict=True)
    return add_up(values * constant(weights, values.dtype, values.device), owners, readout.size)


class DensityReader:
    """Gives the readouts of one state. The inputs have the shape (rows or 1, 1, size)."""

    def __init__(self, task: Task, state: PauliVector, inputs: Sequence[Tensor]) -> None:
        self._task, self._state, self._inputs = task, state, inputs

    def _constant(self, data: np.ndarray) -> Tensor:
        return constant(data, self._task.dtype, self._task.device)

    def _expectations(self, state: PauliVector, readout: ir.Expectations) -> Tensor:
        """Return each Pauli sum's expectation, (rows or 1, sums), by gathering the c[P] = <P>.

        The kernel may have cut a qubit's axis down to two entries: I and the one letter that is
        read.
        """
        sizes = state.tensor.shape[1:]
        places_of = {
            (wire, letter): min(entry, sizes[axis] - 1) * math.prod(sizes[axis + 1 :])
            for axis, wire in enumerate(state.wires)
            for entry, letter in enumerate("XYZ", 1)
        }
        words = (word for terms in readout.sums for _, word in terms)
        places = [sum(map(places_of.__getitem__, word)) for word in words]
        flat = state.tensor.reshape(state.tensor.shape[0], math.prod(sizes))
        return _add_terms(take(flat, places), readout)

    def _entries(self, wire: int) -> list[int]:
        """Return the letters that a qubit's axis holds: all four, or I and Z for probabilities."""
        size = self._state.tensor.shape[1 + self._state.wires.index(wire)]
        return [0, 1, 2, 3] if size == 4 else [0, 3]

    def _measured(self, wires: Sequence[int]) -> PauliVector:
        """Return the reduced state of some wires, with their readout errors applied.

        If 0 is read as 1 with the probability p0, and 1 as 0 with p1, then on that qubit
        c[P] -> (1 - p0 - p1) c[P] + (p1 - p0) c[I], for P = X, Y and Z.
        """
        state, task = self._state, self._task
        state = state.trace_out([wire for wire in state.wires if wire not in wires])
        for wire in wires:
            if angles := task.program.readout_errors.get(wire):
                weights = AngleMap([ir.Angle(1.0), *angles])
                values = weights.apply(self._inputs, 1, task.dtype, task.device)[
                    :, 0, :, None, None
                ]
                parts = transfer.READOUT_ERROR[:, self._entries(wire)][..., self._entries(wire)]
                state = state.apply_transfer((values * self._constant(parts)).sum(1), (wire,))
        return state

    def probabilities(self, letters: Mapping[int, str]) -> Tensor:
        """Return the distribution (rows or 1, 2**k) of k wires, each in its Pauli basis."""
        state = self._measured([*letters])
        for wire, letter in letters.items():
            if wire < self._task.program.n_wires:
                outcomes = transfer.OUTCOMES[letter][:, self._entries(wire)]
                state = state.apply_transfer(self._constant(outcomes), (wire,))
        values = state.moved_to_front([*letters]).tensor
        values = values.reshape(values.shape[0], 1 << len(letters))
        return values - values.detach().clamp(max=0)  # rounding can leave -1e-17

    def read(self, readout: ir.Readout, is_cut: bool = False) -> Tensor:
        """Return a readout's output, of shape (rows or 1, size).

        On k wires, of which the first is the most significant, `size` flattens these shapes:

            Expectations            sum(weight * c[P]) for each Pauli sum    (sums,)
            Moments                 trace(rho O**j) for j = 1..count         (observables O, count)
            Probabilities           the distribution in the Z basis          (2**k,)
            ReducedDensityMatrix    rho, in (real, imaginary) pairs          (2**k, 2**k, 2)
            NativeState             c / 2**(k / 2)                           (4**k,)

        Args:
            is_cut: whether the kernel has cut axes down to the letters that Pauli sums read.
        """
        wires, state = ir.read_wires(readout), self._state
        if isinstance(readout, ir.Moments):
            rho = state.density_matrix(sorted(wires)).expand(self._task.rows, -1, -1)
            return moments.of_density(rho, sorted(wires), readout, self._inputs)
        if isinstance(readout, ir.ReducedDensityMatrix):
            return to_pairs(state.density_matrix(wires).flatten(1))
        if isinstance(readout, ir.NativeState):  # scaled so that a dot product is trace(rho sigma)
            return state.reduced_to(wires).tensor.flatten(1) / 2 ** (len(wires) / 2)
        if isinstance(readout, ir.Expectations):
            return self._expectations(state if is_cut else self._measured(wires), readout)
        return self.probabilities(dict.fromkeys(wires, "Z"))


def read_series(
    task: Task,
    readout: ir.Readout,
    needed: NeededCoefficients,
    gathered: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> Tensor:
    """Return a readout at all its moments, (moments * rows, size), from the coefficients there."""
    values = torch.cat([each.expand(task.rows, -1) for each in gathered])
    if isinstance(readout, ir.Expectations) and needed.entries is not None:
        return _add_terms(values, readout)
    errors = (task.program.readout_errors.get(wire, ()) for wire in needed.wires)
    read = {source for angles in errors for angle in angles for source, _, _ in angle.terms}
    read |= {getattr(readout, "coefficients", -1)}
    count = len(gathered)
    inputs = [
        t.repeat(count, 1, 1) if i in read and t.shape[0] != 1 else t for i, t in enumerate(inputs)
    ]
    state = PauliVector(values.reshape(values.shape[0], *map(len, needed.axes)), needed.wires)
    return DensityReader(task._replace(rows=count * task.rows), state, inputs).read(readout)
