"""The records that Python hands to the fermion simulator's kernel, in kernel.py.

A state is real, of shape (rows, jets, planes, determinants). A row is one sample of the batch, the
jets axis holds the components of a hyper-dual number, and the planes are the real parts and, if
there are two, the imaginary parts.

In a pass (schedule.py), a tile is a matrix over the strings of the active wires. One spin, the
outer one, indexes its rows, and the inner one its columns. Each SIMD lane holds the tile of one
sample and one occupation of the inactive wires. A move takes one string of the active wires to
another, with a sign, so a transition's pairs of determinants are the product of two lists of moves.
"""

from typing import Annotated, NamedTuple

from qtorch.devices.jit.records import Doubles, Integers

ROTATE, UNROTATE, APPLY, OBSERVE = range(4)

LONGEST_RUN = 128
"""A run is a sequence of Couplings with the same outer moves, and has at most this many."""


class Coupling(NamedTuple):
    """The real matrix of a transition between two planes: M = sign * sum(+-|target><source|).

    A gate's generator is M - M^T, and an observable's term is M + M^T.
    """

    outer: int
    inner: int
    """The numbers of the two lists of moves."""
    source_plane: int
    target_plane: int
    transition: int
    """The transition's place in the job's `values` and `sums`."""
    tested: int
    pattern: int
    signing: int
    """The transition's masks on the inactive wires, which decide each lane's factor."""
    sign: float


class SpinStrings(NamedTuple):
    """One spin in a pass, with a fixed number of particles on its active wires."""

    n_active: int
    active: Integers
    """The strings of the active wires, as masks."""
    n_inactive: int
    inactive: Integers
    ranks: Integers
    """The tables that give a whole string's offset in a plane (sector.rank_tables)."""
    indptr: Integers
    """List i has the moves from indptr[i * stride] up to the entry after that."""
    stride: int
    moves: Integers
    """One word each: the source's index among the active strings, the target's times 2**32, and the
    sign in the highest bit."""


class TileClass(NamedTuple):
    """The tiles of a pass that have equal numbers of particles on the active wires."""

    outer: Annotated[int, SpinStrings]
    inner: Annotated[int, SpinStrings]
    work: int
    """A measure of one SIMD tile's time, by which the tiles are divided among threads."""


class Pass(NamedTuple):
    n_classes: int
    classes: Annotated[int, TileClass]
    couplings: Annotated[int, Coupling]
    n_runs: int
    run_indptr: Integers
    """Where each run's Couplings begin, and where the last one's end."""
    planes: int
    """How many planes the pass touches. The imaginary one is 0 until a gate fills it."""


class FermionJob(NamedTuple):
    """One launch, in which threads claim the items from `claimed` up to `items`.

    Each pass's tiles are divided into `n_parts` parts, and item i runs part `first_part` + i. So a
    launch has either one pass or one part. With h or w for a transition's value, `kind` is:
        - ROTATE: state <- exp(h (M - M^T)) state, for each Coupling in order.
        - UNROTATE: the inverse, on the state and on the costate `other`. It adds the slope
          other^T (M - M^T) state to `sums`.
        - APPLY: other += w (M + M^T) state.
        - OBSERVE: sums += other^T (M + M^T) state.
    """

    claimed: int
    items: int
    first_part: int
    n_parts: int
    n_passes: int
    passes: Annotated[int, Pass]
    kind: int
    has_transposes: int
    """If 0, APPLY and OBSERVE leave out M^T."""
    rows: int
    jets: int
    planes: int
    n_determinants: int
    n_bytes: int
    """The bytes in a determinant's mask."""
    state: int
    other: int
    n_values: int
    values: Doubles
    """(rows or 1, jets, n_values): h or w. For gates, component 0 holds sin(h) instead."""
    cosines: Doubles
    """For gates, cos(h), in component 0 of an array that is laid out like `values`."""
    value_stride: int
    """The distance between rows of `values`, which is 0 if they share one."""
    sums: Doubles
    """(items, rows, jets, n_values)."""
    scratch: int
    """Each item's working memory, which `scratch_bytes` measures."""
    scratch_stride: int


def scratch_bytes(tile: int, jets: int, planes: int, lanes: int, itemsize: int) -> int:
    """Return the working memory of one thread, for tiles of up to `tile` determinants."""
    vectors = 2 * jets * planes * tile + LONGEST_RUN * (2 * jets + 1)
    return vectors * lanes * itemsize + 8 * (2 * LONGEST_RUN + lanes * (tile + 3))
