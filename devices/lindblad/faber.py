"""exp(M) x for a real matrix M that need not be normal, by a series of Faber polynomials.

Let an ellipse with the centre m and the semi-axes a (real) and b (imaginary) hold the numerical
range of M. With r = (a + b) / 2, q = (a - b) / (a + b) and N = (M - m) / r,

    exp(M) x = sum(c[k] v[k]),    c[k] = exp(m) r**k / k! 0F1(; k + 1; q r**2),
    v[0] = x,    v[1] = N x,    v[k + 1] = N v[k] - f[k] q v[k - 1],    f[1] = 2, other f[k] = 1.

Then |v[k]| <= 2 |x|, so the c[k] alone say where to stop (Beckermann and Reichel, SIAM J. Numer.
Anal. 47, 3849). A circle gives Taylor's series, and a line Chebyshev's. The terms reach about
exp(m + a) |x|, so M is divided into equal substeps in which they cancel little.

Clenshaw's recurrence sums the series in three vectors. For a gradient g of the result, it also
gives the costates, from the last k down:

    l[k] = c[k] g + N^T l[k + 1] - f[k + 1] q l[k + 2],    dN = sum(l[k + 1] v[k]^T),    dx = l[0].

Dissipation cannot be undone stably, so a gradient recomputes each substep's v[k] from its start,
and those starts from checkpoints. Vectors and parameters have the shapes of products.py.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from qtorch.devices.caches import cached
from qtorch.devices.checks import LARGEST_NORM
from qtorch.devices.lindblad.job import DIFFERENTIATE, MULTIPLY, XorStep
from qtorch.devices.lindblad.matrix import XorMatrix
from qtorch.devices.lindblad.products import Steps, XorProducts

KEPT_BYTES = 32 << 20
"""If the states before all m substeps exceed this, a gradient keeps every sqrt(m)-th."""

USUAL_TERMS = 20
"""The length of the series that estimates assume, since they do not know the parameters."""

_MOST_GROWTH, _LEAST_RADIUS = 2.0, 0.25
"""The bounds on m + a, and on r. A larger radius keeps the terms that derivatives need."""

_LARGE_BYTES = 16 << 20
"""A larger vector takes shorter substeps, so that a gradient holds fewer v[k]."""

_START, _RESULT, _COSTATE, _SPARE = range(4)
"""The numbers of a substep's vectors. Two spare ones are followed by the v[k], from v[1] on."""


def _limits(vector_bytes: int) -> tuple[float, int]:
    """Return the largest r of a substep, and how many v[k] a gradient may then have to hold."""
    return (12, 72) if vector_bytes <= _LARGE_BYTES else (2, 36)


def count_vectors(vector_bytes: int, n_slices: int, gradient: bool) -> int:
    """Return about how many vectors a run holds at once."""
    kept = min(4 * n_slices, max(KEPT_BYTES // vector_bytes, 2 * math.isqrt(4 * n_slices)))
    return 5 + (_limits(vector_bytes)[1] + kept if gradient else 0)


def _ellipses(low: np.ndarray, high: np.ndarray, height: np.ndarray) -> np.ndarray:
    """Return (m, a, b) of the ellipse through each rectangle's corners that has the least a + b."""
    width, height = ((high - low) / 2) ** (2 / 3), height ** (2 / 3)
    scale = np.sqrt(width + height)
    return np.array([(low + high) / 2, width * scale, height * scale])


class _Series(NamedTuple):
    """The steps of one substep, and of its gradient."""

    radius: float
    forward: Steps
    backward: Steps
    n_terms: int


def _clenshaw(
    coefficients: list[float], shift: float, ratio: float, terms: range, seed: int
) -> Iterator[tuple[int, XorStep]]:
    """Yield k and the step that computes l[k], from the last k down. l[0] is the _RESULT."""
    last, whole = len(coefficients) - 1, (terms.start, terms.stop)
    for k in range(last, -1, -1):
        target, after = _SPARE + k % 2 if k else _RESULT, _SPARE + (k + 1) % 2
        second, of_second = (
            (_SPARE + k % 2, -ratio * (1 if k else 2)) if k < last - 1 else (seed, 0)
        )
        span, source, of_source = (whole, after, shift) if k < last else ((0, 0), seed, 0)
        factors = of_source, of_second, coefficients[k]
        yield k, XorStep(MULTIPLY, *span, target, source, second, seed, *factors)


@cached(16 << 20, 512)
def _series(
    ellipse: tuple[float, ...], ranges: tuple[range, ...], jets: int, dtype: torch.dtype
) -> _Series:
    (centre, real, imaginary), (plain, transposed, varying) = ellipse, ranges
    radius, ratio = (real + imaginary) / 2, (real - imaginary) / (real + imaginary)
    orders = np.arange(int(4 * radius) + 50)
    exact = np.cumprod(np.append(math.exp(centre), radius / orders[1:]))
    exact *= scipy.special.hyp0f1(orders + 1, ratio * radius**2)
    # The k-th term's derivative is larger by up to k**2 / r for each order of derivative.
    sizes = abs(exact) * (1 + orders**2 / radius) ** (jets.bit_length() - 1) * (1 + orders / radius)
    count = max(np.nonzero(sizes > torch.finfo(dtype).eps * sizes.max() / 4)[0][-1] + 1, 3)
    coefficients, shift = exact[:count].tolist(), -centre / radius
    forward = [step for _, step in _clenshaw(coefficients, shift, ratio, plain, _START)]
    vectors, backward = [_START, *range(_SPARE + 2, _SPARE + count)], []
    for k in range(1, count - 1) if varying else ():
        places = vectors[k], vectors[k - 1], vectors[max(k - 2, 0)], _START
        factors = shift, -ratio * (0, 2, 1)[min(k - 1, 2)], 0.0
        backward.append(XorStep(MULTIPLY, plain.start, plain.stop, *places, *factors))
    for k, step in _clenshaw(coefficients, shift, ratio, transposed, _COSTATE):
        backward.append(step)
        if k and varying:
            pair = step.target, vectors[k - 1]
            backward.append(XorStep(DIFFERENTIATE, varying.start, varying.stop, *pair))
    return _Series(radius, Steps(forward), Steps(backward), count)


class FaberPropagator:
    """exp(M[s - 1]) ... exp(M[0]) on one batch of vectors, for s slices of one XorMatrix.

    Args:
        parameters: of shape (rows or 1, jets, slices, count).
    """

    def __init__(self, matrix: XorMatrix, start: Tensor, parameters: np.ndarray) -> None:
        self._start, self._parameters = start.contiguous(), parameters
        self._products, self._spare = XorProducts(matrix, start), list[Tensor]()
        bounds = matrix.bounds(np.nan_to_num(parameters[:, 0], posinf=0, neginf=0))
        low, high, height = bounds[0].min(0), bounds[1].max(0), bounds[2].max(0)
        centre, real, imaginary = _ellipses(low, high, height)
        if (norm := (height / 2 + high - low).max()) > LARGEST_NORM:
            raise ValueError(
                "evolve: the time and the sum of the coefficients' and rates' sizes may multiply "
                f"to {LARGEST_NORM:g}; got {norm:.6g}"
            )
        largest = _limits(start[0].numel() * start.itemsize)[0]
        counts = np.maximum((centre + real) / _MOST_GROWTH, (real + imaginary) / (2 * largest))
        self._counts = counts = np.ceil(counts).clip(1)
        # The rectangles are rounded outwards, so that similar substeps find their series cached.
        sides = np.array([-low, high, height]) / counts
        sides = np.exp2(np.ceil(8 * np.log2(sides.clip(2.0**-8))) / 8)
        ellipses = _ellipses(-sides[0], sides[1], sides[2].clip(2 * _LEAST_RADIUS)).T.tolist()
        key = (matrix.plain, matrix.transposed, matrix.varying), start.shape[1], start.dtype
        found = {each: _series(each, *key) for each in set(map(tuple, ellipses))}
        self._series = [found[tuple(each)] for each in ellipses]
        self._slices: list[int] = np.repeat(np.arange(len(counts)), counts.astype(int)).tolist()
        """Each substep's slice."""
        fits = len(self._slices) * start.numel() * start.itemsize <= KEPT_BYTES
        self._stride, self._kept = 1 if fits else math.isqrt(len(self._slices)), list[Tensor]()

    def _run(self, index: int, steps: Steps, given: list[Tensor], count: int) -> np.ndarray:
        """Run one substep on the `given` vectors, and on `count` spare ones."""
        if (missing := count - len(self._spare)) > 0:
            self._spare += self._start.new_empty(missing, *self._start.shape).unbind()
        scale = 1 / (self._counts[index] * self._series[index].radius)
        own = self._parameters[:, :, index] * scale
        return self._products.run(steps, given + self._spare[:count], own) * scale

    def _advance(self, substep: int, state: Tensor) -> Tensor:
        index, result = self._slices[substep], torch.empty_like(state)
        self._run(index, self._series[index].forward, [state, result, state], 2)
        return result

    def forward(self, keep: bool = False) -> Tensor:
        """Return the last vectors. With `keep`, hold the checkpoints that `backward` needs."""
        state = self._start
        for substep in range(len(self._slices)):
            if keep and substep % self._stride == 0:
                self._kept.append(state)
            state = self._advance(substep, state)
        self._spare = []
        return state

    def _rewind(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each substep, backwards, with the vectors before it."""
        while self._kept:
            held, first = [self._kept.pop()], len(self._kept) * self._stride
            for substep in range(first, min(first + self._stride, len(self._slices)) - 1):
                held.append(self._advance(substep, held[-1]))
            while held:
                yield first + len(held) - 1, held.pop()

    def backward(self, costate: Tensor) -> tuple[Tensor, np.ndarray]:
        """Return the gradients of the start and of the parameters, given that of the result."""
        if not self._kept:
            self._kept.append(self._start)
            state = self._start
            for substep in range((len(self._slices) - 1) // self._stride * self._stride):
                state = self._advance(substep, state)
                self._kept += [state] * ((substep + 1) % self._stride == 0)
        gradients, costate = np.zeros_like(self._parameters), costate.contiguous()
        for substep, state in self._rewind():
            index, earlier = self._slices[substep], torch.empty_like(state)
            steps, n_terms = self._series[index][2:]
            count = n_terms if steps.has_gradient else 2
            found = self._run(index, steps, [state, earlier, costate], count)
            if steps.has_gradient:
                gradients[:, :, index] += found
            costate = earlier
        self._spare = []
        return costate, gradients
