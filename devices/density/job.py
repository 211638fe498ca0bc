"""The records that launcher.py passes to the density kernel, which kernel.py describes.

The kernel applies 16 x 16 Pauli transfer matrices. A row is one sample of the batch. The kernel
sees one row's state as (positions, 16): a SIMD vector of 16 lanes holds the Pauli coefficients of
two qubits, and a position is one index into the axes of all other wires. A tile is a run of
consecutive positions. A costate is the gradient with respect to a state. A jet is a hyper-dual
number, which carries higher derivatives, and a plane is one of its components. A task is a share of
a launch, which one thread runs.

With the position x, the matrix R, the state c, the costate l, and a prime for "after the step":

    forwards     c'[x, p] = sum_q R[p, q] c[x, q]
    backwards    l[x, q]  = sum_p R[p, q] l'[x, p],    gradient[q, p] += sum_x l'[x, p] c[x, q]

All those arrays are real.
"""

from typing import Annotated, NamedTuple

from qtorch.devices.jit.records import Integers

LANES = 16

APPLY, TRANSPOSE, GATHER, SCATTER = range(4)
"""The kinds of step."""

TILE = 32
"""The most positions in a tile. A tile's share of a matrix's gradient is summed in registers."""


class StridedArray(NamedTuple):
    """An array's address, and its strides in bytes: per row, per thread's task, and per plane.

    So the array is indexed as (rows, tasks, planes, numbers), with contiguous numbers. A stride of
    0 means that all rows, or all tasks, share it.
    """

    address: int
    row: int
    task: int
    plane: int


class DensityKernelStep(NamedTuple):
    """Applies one matrix R to a state or, as a TRANSPOSE, applies R^T to a costate.

    For a snapshot, GATHER copies `n_terms` numbers to `target`, from the places in `source` that
    `terms` lists. SCATTER adds so many numbers of `source` to those places in `target`.

    The state after the step has one vector for each position. In the state before the step, a
    position's coefficients are scattered, and the fields from `walk` to `n_cleared` locate them. Of
    those, `walk`, `starts`, `terms` and `cleared` are offsets into `DensityKernelJob.indices`.

    Each field from `source` on is an index into `DensityKernelJob.arrays`, with an offset in bytes.
    """

    kind: int
    walk: int
    """The origin of each tile in the earlier state, as a walk (see jit/walks.py)."""
    starts: int
    """Where each of a tile's `length` positions starts, relative to the tile's origin."""
    length: int
    terms: int
    """`n_terms` pairs: a coefficient's offset from the start, and the column of R that it scales.

    Offsets repeat for a qubit that has no axis yet, and so starts in |0>. A qubit that is traced
    out after the previous step contributes only its coefficient of I.
    """
    n_terms: int
    cleared: int
    """`n_cleared` masks. start ^ mask is a coefficient that no term reads, so its gradient is 0."""
    n_cleared: int
    source: int
    """Forwards, the state before the step. Backwards, the costate after it."""
    source_offset: int
    target: int
    """Forwards, the state after the step. Backwards, the costate before it."""
    target_offset: int
    matrix: int
    """Forwards R^T, and backwards R, so that each vector that the kernel loads is contiguous."""
    matrix_offset: int
    state: int = 0
    """Backwards only: the state before the step."""
    state_offset: int = 0
    gradient: int = 0
    """Backwards only: the float64 sum to which the step adds R's gradient, transposed."""
    gradient_offset: int = 0


class DensityKernelJob(NamedTuple):
    """One launch of the kernel, which runs `n_steps` steps on `rows` rows from `first_row` on."""

    claimed: int
    """How many of the `tasks` the threads have taken. It starts at 0."""
    tasks: int
    splits: int
    """Whether the tasks divide the tiles of one row and one step, instead of dividing the rows."""
    first_row: int
    rows: int
    jets: int
    """The number of planes, 2**k for k nested derivatives, and 1 for plain values."""
    n_steps: int
    steps: Annotated[int, DensityKernelStep]
    """The address of the `n_steps` records."""
    arrays: Annotated[int, StridedArray]
    """The address of the records of all arrays that the steps use."""
    indices: Integers
    """The address of one flat int64 array, which holds the index tables of all steps."""
