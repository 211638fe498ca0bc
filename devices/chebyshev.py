"""Time evolution by the Chebyshev expansion of the propagator, without forming any matrix.

For a state psi, a Hermitian operator A = sum(w[j] H[j]) with real weights w, a time t, and a radius
R >= |A|,

    exp(-i t A) psi = sum(c[k] v[k]),    c[k] = (-i)**k J[k](t R), doubled for k > 0,
    v[0] = psi,    v[1] = (A / R) psi,    v[k + 1] = 2 (A / R) v[k] - v[k - 1].

J[k] is a Bessel function, which vanishes quickly beyond k = t R, and v[k] = T[k](A / R) psi for the
Chebyshev polynomial T[k]. See Fehske et al., arXiv:0907.3022. The recurrence also runs backwards,
so the gradient recomputes the v[k] in reverse and does not store them. The v[k] do not depend on t,
so a batch of times needs them only once.

States are real tensors of shape (rows, jets, size), in a simulator's own layout, and the weights
have the shape (rows, jets, terms). A row is one sample of the batch, and all rows share one R. The
axis jets holds the components of a hyper-dual number: the value, and then any directional
derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
import scipy
import torch
from torch import Tensor

from qtorch.devices.algebra.jets import jet_phase, jet_product
from qtorch.devices.caches import cached
from qtorch.devices.checks import require_small_norm
from qtorch.devices.hardware import matmul
from qtorch.devices.tensors import portions

USUAL_TERMS = 50
"""The length of the series that estimates assume, since they do not know the weights."""

VECTORS_AT_ONCE = 32
"""A batch of times takes up to this many v[k] into each matrix product, and one for each time."""


class Hamiltonian(Protocol):
    """The terms H[j], as a simulator applies them. All arguments have equally many rows."""

    def norms(self, weights: Tensor) -> Tensor:
        """Return a bound on |A| for weights of shape (rows, terms), as (rows,)."""

    def twice(self, weights: Tensor, state: Tensor) -> Tensor:
        """Return 2 A state, in new memory."""

    def overlaps(self, bra: Tensor, ket: Tensor) -> Tensor:
        """Return 2 Re <bra|H[j]|ket>, of shape (rows, jets, terms)."""

    def times_i(self, state: Tensor) -> Tensor:
        """Return i times a state, in new memory."""


class Gradients(NamedTuple):
    """The gradients with respect to an evolution's arguments, each in that argument's shape."""

    start: Tensor
    weights: Tensor
    times: Tensor | None = None


@cached(32 << 20, 64)
def _coefficients(radius: int, jets: int, dtype: torch.dtype) -> np.ndarray:
    """Return c[k] without the factor of -i at odd k, truncated at the precision of `dtype`.

    The result is real, of shape (terms,). The radius is an integer so that the steps of a training
    loop find their result in the cache.
    """
    orders = np.arange(int(radius + 20 * radius ** (1 / 3)) + 30)
    bessel = scipy.special.jv(orders, radius) * np.where(orders, 2, 1)
    # The k-th term's derivative is larger by up to k**2 / R for each order of derivative.
    sizes = np.abs(bessel) * (1 + orders**2 / radius) ** jets.bit_length()
    needed = np.nonzero(sizes > torch.finfo(dtype).eps)[0][-1] + 1
    return (bessel * (-1.0) ** (orders // 2))[:needed]


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0).max())


class ChebyshevPropagator:
    """exp(-i A) on each row's state. The weights may have one row, which all rows share."""

    def __init__(self, hamiltonian: Hamiltonian, start: Tensor, weights: Tensor) -> None:
        require_small_norm(norms := hamiltonian.norms(weights[:, 0]))
        radius = math.ceil(_largest(norms) + 0.5)
        self._set_up(hamiltonian, start, weights, radius, radius)

    def _set_up(
        self, hamiltonian: Hamiltonian, start: Tensor, weights: Tensor, radius: float, phase: int
    ) -> None:
        """`phase` is an upper bound on t R."""
        self._hamiltonian, self._start, self._radius = hamiltonian, start, radius
        self._weights = (weights / radius).expand(len(start), -1, -1).contiguous()
        self._coefficients = _coefficients(phase, start.shape[1], start.dtype).tolist()
        self._last: tuple[Tensor, Tensor] | None = None
        """The last two v[k], from which a gradient runs the recurrence backwards."""

    def _twice_scaled(self, state: Tensor) -> Tensor:
        """Return 2 (A / R) state."""
        return self._hamiltonian.twice(self._weights, state)

    def _vectors(self) -> Iterator[Tensor]:
        """Yield each v[k], and keep the last two in `_last`."""
        before, term = self._start, self._twice_scaled(self._start).mul_(0.5)
        yield from (before, term)
        for _ in self._coefficients[2:]:
            before, term = term, self._twice_scaled(term).sub_(before)
            yield term
        self._last = before, term

    def forward(self) -> Tensor:
        """Return the evolved states."""
        even, odd = (self._start.new_zeros(self._start.shape) for _ in range(2))
        for k, term in enumerate(self._vectors()):
            (odd if k % 2 else even).add_(term, alpha=self._coefficients[k])
        return even.sub_(self._hamiltonian.times_i(odd))

    def backward(self, cotangent: Tensor, wants_weights: bool) -> Gradients:
        """Return the gradients, given the one with respect to the evolved states."""
        for _ in self._vectors() if wants_weights else ():
            pass
        seeds = cotangent, self._hamiltonian.times_i(cotangent)
        orders = reversed(range(len(self._coefficients)))
        return self._clenshaw(
            ((self._coefficients[k], seeds[k % 2]) for k in orders), wants_weights
        )

    def _clenshaw(self, seeds: Iterator[tuple[float, Tensor]], wants_weights: bool) -> Gradients:
        """Run Clenshaw's recurrence for the costate l[k], the gradient with respect to v[k].

        `seeds` gives s[k], the direct gradient with respect to v[k], as a factor and a vector. From
        the last k down, and with l = 0 beyond it,

            l[k] = s[k] + f[k] (A / R) l[k + 1] - l[k + 2],    f[0] = 1, and other f[k] = 2.

        The gradient with respect to w[j] is the sum of f[k] Re <v[k]|H[j]|l[k + 1]> / R over k, and
        the start state's is l[0].
        """
        by_weight, (factor, seed) = torch.zeros_like(self._weights), next(seeds)
        costate, later = seed * factor, seed.new_zeros(()).expand_as(seed)
        term, after = self._last or (later, later)
        self._last = None  # so that each v[k] is freed once the recurrence has passed it
        for k, (factor, seed) in zip(
            range(len(self._coefficients) - 2, -1, -1), seeds, strict=True
        ):
            scale = 1.0 if k else 0.5
            if wants_weights:
                by_weight.add_(self._hamiltonian.overlaps(term, costate), alpha=scale)
                if k:
                    term, after = self._twice_scaled(term).sub_(after), term
            image = self._twice_scaled(costate)
            image = image.sub_(later) if k else image.mul_(scale).sub_(later)
            costate, later = image.add_(seed, alpha=factor), costate
        return Gradients(costate, by_weight / self._radius)


def _jet_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply (m, jets, k) by (k, jets, n), as matrices of jets."""
    return jet_product(matmul, left, right)


class SharedSeries(ChebyshevPropagator):
    """exp(-i t A) on one state, for `times` of shape (rows, jets). The weights have one row."""

    def __init__(
        self, hamiltonian: Hamiltonian, start: Tensor, weights: Tensor, times: Tensor
    ) -> None:
        norm, longest = hamiltonian.norms(weights[:, 0]), _largest(times[:, 0].abs())
        require_small_norm(norm * longest)
        radius = max(1.001 * _largest(norm), 1 / max(longest, 1))
        self._set_up(hamiltonian, start, weights, radius, math.ceil(radius * longest + 0.5))
        self._times = times.to("cpu").double()
        self._chunks = portions(len(self._coefficients), min(len(times), VECTORS_AT_ONCE))

    def _time_coefficients(self, order: int) -> Tensor:
        """Return a derivative by t of the c[k], without the -i at odd k: (rows, jets, terms).

        The c[k] are the Fourier cosine coefficients of exp(-i t R cos(theta)).
        """
        count, like = len(self._coefficients), self._start
        angles = torch.arange(2 * count, dtype=torch.float64, device="cpu") * (math.pi / count)
        rates = -self._radius * angles.cos()
        values = jet_phase(self._times[..., None] * rates) * (1j * rates) ** order
        series = torch.fft.fft(values)[..., :count] / count
        series[..., 0] /= 2
        return (series.real - series.imag).to(like.dtype).to(like.device)

    def _stacks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield ranges of k, each with its v[k] times -i at odd k, as (vectors, jets, size)."""
        vectors = self._vectors()
        stack = self._start.new_empty(self._chunks[0].stop, *self._start.shape[1:])
        for part in self._chunks:
            for k, term in enumerate(islice(vectors, part.stop - part.start), part.start):
                place = stack[k - part.start, None]
                if k % 2:
                    torch.neg(self._hamiltonian.times_i(term), out=place)
                else:
                    place.copy_(term)
            yield part, stack[: part.stop - part.start]
        next(vectors, None)  # runs `_vectors` to its end, where it sets `_last`

    def forward(self) -> Tensor:
        coefficients = self._time_coefficients(0)
        result = self._start.new_zeros(len(coefficients), *self._start.shape[1:])
        for part, stack in self._stacks():
            result += _jet_matmul(coefficients[..., part], stack)
        return result

    def _seeds(self, cotangent: Tensor) -> Iterator[tuple[float, Tensor]]:
        coefficients = self._time_coefficients(0).transpose(0, 2)
        for part in reversed(self._chunks):
            seeds = _jet_matmul(coefficients[part], cotangent)
            for k in reversed(range(part.start, part.stop)):
                seed = seeds[k - part.start, None]
                yield 1.0, self._hamiltonian.times_i(seed) if k % 2 else seed

    def backward(self, cotangent: Tensor, wants_weights: bool) -> Gradients:
        dots = [_jet_matmul(cotangent, stack.transpose(0, 2)) for _, stack in self._stacks()]
        by_time = jet_product(torch.mul, torch.cat(dots, -1), self._time_coefficients(1)).sum(-1)
        return self._clenshaw(self._seeds(cotangent), wants_weights)._replace(times=by_time)
