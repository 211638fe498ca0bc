"""Estimates a program's readouts from a finite number of shots."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import pi
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import memory
from qtorch.devices import program as ir
from qtorch.devices.simulator import Simulator, Task

_TO_Z_BASIS = {"X": ir.Turn("Y", ir.Angle(-pi / 2)), "Y": ir.Turn("X", ir.Angle(pi / 2))}
_PROBABILITIES_AT_ONCE = 1 << 22


class _Basis(NamedTuple):
    """One set of shots, and all that is estimated from it."""

    letters: dict[int, str]
    terms: list[tuple[int, int, float, ir.Word]]
    """(readout, output, weight, word)."""
    distributions: list[int]
    """The readouts of probabilities and of samples."""


def _choose_bases(program: ir.Program) -> list[tuple[_Basis, ir.Program]]:
    """Let words that agree on every wire share shots. Probabilities and samples are words of Zs."""
    bases: list[_Basis] = []

    def basis_for(word: ir.Word) -> _Basis:
        for basis in bases:
            if all(basis.letters.get(wire, letter) == letter for wire, letter in word):
                break
        else:
            bases.append(basis := _Basis({}, [], []))
        basis.letters.update(word)
        return basis

    for index, readout in enumerate(program.readouts):
        if isinstance(readout, (ir.Probabilities, ir.Samples)):
            basis_for(tuple((wire, "Z") for wire in readout.wires)).distributions.append(index)
    for index, readout in enumerate(program.readouts):
        if isinstance(readout, ir.Expectations):
            for output, terms in enumerate(readout.sums):
                for weight, word in terms:
                    basis_for(word).terms.append((index, output, weight, word))
    result = []
    for basis in bases:
        turns = [ir.Block(w, (_TO_Z_BASIS[p],)) for w, p in basis.letters.items() if p != "Z"]
        readouts = (ir.Probabilities(tuple(basis.letters)),)
        rotated = replace(program, operations=(*program.operations, *turns), readouts=readouts)
        result.append((basis, rotated))
    return result


def _marginal(tally: np.ndarray, measured: Sequence[int], wires: Sequence[int]) -> np.ndarray:
    axes = [1 + measured.index(wire) for wire in wires]
    grid = tally.reshape(len(tally), *[2] * len(measured))
    kept = np.moveaxis(grid, axes, range(1, 1 + len(axes)))
    return np.asarray(kept.reshape(len(tally), 1 << len(wires), -1).sum(-1))


class Sampler:
    """A simulator of estimates. Its last input is the seed, so that it is a pure function."""

    def __init__(self, exact: Simulator, shots: int) -> None:
        self._exact, self._shots = exact, shots

    def place(self, device: torch.device) -> torch.device:
        return self._exact.place(device)

    def forward(
        self, task: Task, inputs: Sequence[Tensor], keep: bool = False
    ) -> tuple[list[Tensor], object]:
        program = task.program
        memory.require(
            24 * task.rows * sum(program.output_sizes),
            torch.device("cpu"),
            f"the results of {self._shots} shots on a batch of {task.rows}",
            "use fewer shots or fewer wires",
        )
        seed = hashlib.sha256(inputs[-1].numpy(force=True).tobytes()).digest()
        random = np.random.default_rng([int.from_bytes(seed, "little"), task.rows])
        outputs = [np.zeros((task.rows, size)) for size in program.output_sizes]
        if Sampler not in program.derived:
            program.derived[Sampler] = _choose_bases(program)
        for basis, rotated in program.derived[Sampler]:
            chunk = max(1, _PROBABILITIES_AT_ONCE >> len(basis.letters))
            for first in range(0, task.rows, chunk):
                rows = slice(first, min(first + chunk, task.rows))
                tally = self._draw(task._replace(program=rotated), inputs, rows, random)
                self._estimate(program, basis, tally, [out[rows] for out in outputs], random)
        pairs = zip(outputs, task.shapes, strict=True)
        return [
            torch.tensor(o.reshape(s), dtype=task.dtype, device=task.device) for o, s in pairs
        ], None

    def _draw(
        self, task: Task, inputs: Sequence[Tensor], rows: slice, random: np.random.Generator
    ) -> np.ndarray:
        """Return how often each outcome came up, or NaN for a row whose state is NaN."""
        count, size = rows.stop - rows.start, task.program.output_sizes[0]
        some = [
            tensor if tensor.numel() == width else tensor.reshape(task.rows, width)[rows]
            for tensor, width in zip(inputs, task.program.input_sizes, strict=True)
        ]
        (exact,), _ = self._exact.forward(task._replace(rows=count, shapes=((count, size),)), some)
        probabilities = exact.numpy(force=True).astype(np.float64)
        total = probabilities.sum(1, keepdims=True)
        valid = np.isfinite(total) & (total > 0)
        probabilities = np.where(valid, probabilities / np.where(valid, total, 1), 1 / size)
        return np.where(valid, random.multinomial(self._shots, probabilities), np.nan)

    def _estimate(
        self,
        program: ir.Program,
        basis: _Basis,
        tally: np.ndarray,
        outputs: Sequence[np.ndarray],
        random: np.random.Generator,
    ) -> None:
        measured, outcomes = list(basis.letters), np.arange(tally.shape[1])
        bit_of = {wire: bit for bit, wire in enumerate(reversed(measured))}
        for index, output, weight, word in basis.terms:
            signs = np.ones(len(outcomes))
            for wire, _ in word:
                signs[outcomes >> bit_of[wire] & 1 == 1] *= -1
            outputs[index][:, output] += weight * (tally @ signs) / self._shots
        sequence = None
        for index in basis.distributions:
            readout = program.readouts[index]
            if isinstance(readout, ir.Probabilities):
                outputs[index][:] = _marginal(tally, measured, readout.wires) / self._shots
            elif isinstance(readout, ir.Samples):
                if np.isnan(tally).any():
                    raise ValueError("cannot draw samples: an angle or an amplitude is not finite")
                if sequence is None:
                    ordered = np.stack([np.repeat(outcomes, row.astype(np.int64)) for row in tally])
                    sequence = random.permuted(ordered, axis=1)
                bits = sequence[..., None] >> [bit_of[wire] for wire in readout.wires] & 1
                outputs[index][:] = bits.reshape(len(tally), -1)

    def backward(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        memo: object = None,
    ) -> list[Tensor]:
        raise ValueError("estimates from shots are differentiated by parameter shift only")


@lru_cache(maxsize=64)
def get_sampler(exact: Simulator, shots: int) -> Sampler:
    return Sampler(exact, shots)
