"""Estimates a program's readouts from a finite number of shots."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import pi

import numpy as np
import torch
from torch import Tensor

from qtorch.devices import memory
from qtorch.devices import program as ir
from qtorch.devices.simulator import Simulator, Task, take_rows
from qtorch.interface.branches import Tree
from qtorch.interface.tally import Basis, Tally, draw, estimate

_TO_Z_BASIS = {"X": ir.Turn("Y", ir.Angle(-pi / 2)), "Y": ir.Turn("X", ir.Angle(pi / 2))}
_PROBABILITIES_AT_ONCE = 1 << 22


def _choose_bases(program: ir.Program) -> list[tuple[Basis, ir.Program]]:
    """Let words that agree on every wire share shots. Probabilities and samples are words of Zs."""
    bases: list[Basis] = []

    def basis_for(word: ir.Word) -> Basis:
        for basis in bases:
            if all(basis.letters.get(wire, letter) == letter for wire, letter in word):
                break
        else:
            bases.append(basis := Basis({}, [], []))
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


class Sampler:
    """A simulator of estimates. Its last input is the seed, so that it is a pure function."""

    def __init__(self, exact: Simulator, shots: int, branching: bool) -> None:
        """With `branching`, `exact` runs the gates between a program's mid-circuit measurements."""
        self._exact, self._shots, self._branching = exact, shots, branching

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
        given = [task.as_rows(*pair) for pair in zip(inputs, program.input_sizes, strict=True)]
        for basis, rotated in program.derived[Sampler]:
            width = min(len(basis.letters), program.n_wires if self._branching else 64)
            chunk = max(1, _PROBABILITIES_AT_ONCE >> width)
            for first in range(0, task.rows, chunk):
                rows = slice(first, min(first + chunk, task.rows))
                some = take_rows(given, rows)
                tally = self._draw(
                    task._replace(program=rotated, rows=rows.stop - first), some, random
                )
                parts = [output[rows] for output in outputs]
                estimate(program.readouts, basis, tally, self._shots, parts, random)
        pairs = zip(outputs, task.shapes, strict=True)
        return [
            torch.tensor(o.reshape(s), dtype=task.dtype, device=task.device) for o, s in pairs
        ], None

    def _draw(self, task: Task, inputs: Sequence[Tensor], random: np.random.Generator) -> Tally:
        if self._branching:
            derived = task.program.derived
            tree = derived.get(Tree) or derived.setdefault(Tree, Tree(task.program))
            return tree.draw(self._exact, task, inputs, self._shots, random)
        shape = task.rows, task.program.output_sizes[0]
        (exact,), _ = self._exact.forward(task._replace(shapes=(shape,)), inputs)
        return draw(exact.numpy(force=True), self._shots, random)

    def backward(
        self,
        task: Task,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        memo: object = None,
    ) -> list[Tensor]:
        raise ValueError("estimates from shots are differentiated by parameter shift only")


@lru_cache(maxsize=64)
def get_sampler(exact: Simulator, shots: int, branching: bool) -> Sampler:
    return Sampler(exact, shots, branching)
