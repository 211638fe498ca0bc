"""Readouts of states of shape (rows, jets, 2**n_wires), and their costates."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from qtorch.devices import program as ir
from qtorch.devices.torch_ops import states


def overlap(bra: Tensor, ket: Tensor) -> Tensor:
    return states.jet_product(lambda a, b: states.real_product(a, b).sum(-1), bra, ket)


def _apply_sum(state: Tensor, terms: Sequence[tuple[float, ir.Word]]) -> Tensor:
    images = (weight * states.apply_word(state, word) for weight, word in terms)
    return sum(images, torch.zeros_like(state))


def read(state: Tensor, readout: ir.Readout) -> Tensor:
    if isinstance(readout, ir.Expectations):
        return torch.stack([overlap(state, _apply_sum(state, terms)) for terms in readout.sums], -1)
    if isinstance(readout, ir.Probabilities):
        density = states.jet_product(states.real_product, state, state)
        return states.split(density, readout.wires).sum(-1)
    return states.to_pairs(state)


def seed(state: Tensor, readout: ir.Readout, cotangent: Tensor) -> Tensor:
    """Return the costate, for which d(sum(cotangent * output)) = Re <costate|d state>."""
    if isinstance(readout, ir.Expectations):
        images = (
            states.jet_product(torch.mul, 2 * cotangent[..., index, None], _apply_sum(state, terms))
            for index, terms in enumerate(readout.sums)
        )
        return sum(images, torch.zeros_like(state))
    if isinstance(readout, ir.Probabilities):
        parts = states.split(state, readout.wires)
        parts = states.jet_product(torch.mul, 2 * cotangent[..., None], parts)
        return states.join(parts, readout.wires)
    return states.to_complex(cotangent)
