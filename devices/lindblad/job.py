"""The records that products.py passes to the kernel of an XOR matrix (matrix.py, kernel.py).

A vector has the shape (rows, jets, positions, 16). A row is one sample of the batch, and the axis
jets holds the components of a hyper-dual number, which carries derivatives.
"""

from typing import Annotated, NamedTuple

from qtorch.devices.jit.records import DoubleLanes, Integers, RealLanes

LANE_BITS = 4
LANES = 1 << LANE_BITS

TILE = 64
"""The positions that take all terms in turn, while they stay in the first-level cache."""

MULTIPLY, DIFFERENTIATE = range(2)


class XorTerm(NamedTuple):
    """Adds value(p) * x[p ^ flip, lane ^ lane_flip] to each position p of the product."""

    flip: int
    lane_flip: int
    mask: int
    """The bits of p on which the value depends."""
    first: int
    """Where its values' numbers begin in `XorJob.numbers`, in the order of p & mask."""


class XorStep(NamedTuple):
    """One step of a three-term recurrence, or of its gradient. Vectors are given by their numbers.

    MULTIPLY sets target = M source + of_source * source + of_second * second + of_third * third,
    where M is a range of terms. `target` may be `second`, but not `source`. DIFFERENTIATE adds the
    gradient of dot(target, M source) with respect to M's values to `XorJob.sums`.
    """

    kind: int
    first_term: int
    last_term: int
    """The end of the range, which is not included."""
    target: int
    source: int
    second: int = 0
    third: int = 0
    of_source: float = 0.0
    of_second: float = 0.0
    of_third: float = 0.0


class XorJob(NamedTuple):
    """One launch of the kernel, which runs `n_steps` steps on all rows."""

    claimed: int
    """How many of the `tasks`, or shares of the work, the threads have taken. It starts at 0."""
    tasks: int
    splits: int
    """Whether the tasks divide the tiles of a single step, instead of dividing the rows."""
    n_steps: int
    steps: Annotated[int, XorStep]
    vectors: Integers
    """Each vector's address."""
    values: RealLanes
    """Of shape (rows or 1, jets, n_values, 16)."""
    value_stride: int
    """jets * n_values, or 0 if all rows share the values."""
    sums: DoubleLanes
    """Of shape (tasks, rows or 1, jets, n_values, 16), with as many rows as the values have."""
    rows: int
    jets: int
    positions: int
    n_values: int
    terms: Annotated[int, XorTerm]
    numbers: Integers
