"""Samples a given density matrix as a mixture of its eigenvectors.

With rho = V diag(p) V^H on k wires, the preparation is a channel with the 2**k Kraus operators
sqrt(p[i]) U[i], where the unitary U[i] is V with its column i rolled to the front. So a trajectory
starts in eigenvector i with the probability p[i].

Those first columns form A = V sqrt(p), with rho = A A^H. A change of rho is carried to first order,
which is all that trajectories have, by dA = d(rho) V / (2 sqrt(p)). That needs p > 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qtorch.devices import ir, torch_private
from qtorch.devices.checks import refuse_where
from qtorch.devices.simulator import Task
from qtorch.devices.tensors import adjoint, as_matrices, as_rows, complex_matmul, scale, to_pairs

WIDEST = 6
"""The operators have 8**k entries."""

_SINGULAR = 1e-6


def _preparations(program: ir.Program) -> list[ir.MixedPreparation]:
    return [each for each in program.operations if isinstance(each, ir.MixedPreparation)]


def with_channels(task: Task) -> Task:
    """Return the task with an InputKraus for each MixedPreparation, on a new input."""

    def make() -> ir.Program:
        operations, sizes = list(program.operations), list(program.input_sizes)
        for index, each in enumerate(operations):
            if isinstance(each, ir.MixedPreparation):
                if len(each.targets) > WIDEST:
                    raise ValueError(
                        f"qt.Trajectories takes a prepare_mixed of up to {WIDEST} wires; got "
                        f"{len(each.targets)}. Prepare its eigenvectors as a batch instead"
                    )
                operations[index] = ir.InputKraus(each.targets, len(sizes))
                sizes.append(2 << 3 * len(each.targets))
        return replace(program, operations=tuple(operations), input_sizes=tuple(sizes))

    program = task.program
    if ir.MixedPreparation not in program.kinds:
        return task
    return task.with_program(program.derive(with_channels, make))


def _operators(pairs: Tensor, size: int) -> Tensor:
    """Map rho, (rows or 1, 1, 2 * size**2), to the operators, (rows or 1, 1, 2 * size**3)."""
    rho = as_matrices(pairs, size)[:, 0, 0]
    weights, vectors = torch.linalg.eigh(rho.detach())
    roots = weights.clamp(0).sqrt()
    rolled = torch.stack([vectors.roll(-i, -1) for i in range(size)], 1)
    operators = scale(roots[..., None, None], rolled)
    if torch.is_grad_enabled() and torch_private.is_differentiated(pairs):
        refuse_where(
            weights < _SINGULAR,
            weights,
            "qt.Trajectories can differentiate prepare_mixed's matrix only at full rank; got the "
            'eigenvalue {}. Detach it, or use simulator="density"',
        )
        change = rho - rho.detach()
        columns = complex_matmul(change + adjoint(change), scale(0.25 / roots[:, None], vectors))
        operators = operators + torch.nn.functional.pad(columns.mT[..., None], (0, size - 1))
    return to_pairs(operators.flatten(1))[:, None]


def as_channels(task: Task, inputs: Sequence[Tensor]) -> tuple[Task, Sequence[Tensor]]:
    """Return `with_channels(task)`, and the inputs followed by each channel's operators."""
    if (own := with_channels(task)) is task:
        return task, inputs
    rows = as_rows(task, inputs, task.program.input_sizes)
    added = [
        _operators(rows[op.source], 1 << len(op.targets)) for op in _preparations(task.program)
    ]
    return own, [*inputs, *added]
