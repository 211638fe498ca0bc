"""The kernel's top level: claims tasks, and takes each one's groups of samples through the stages."""

from __future__ import annotations

from qtorch.devices.simd import readouts, tables
from qtorch.devices.simd.formula import Ptr, Ref, formula, kernel
from qtorch.devices.simd.passes import run_pass
from qtorch.devices.simd.sweeps import clear
from qtorch.devices.simd.values import INDEX, Index, Memory
from qtorch.devices.simd.walks import row_at, share_of, step_after


@formula
def _claim(counter: Memory) -> Index:
    address = counter.builder.bitcast(counter.address, INDEX.as_pointer())
    return Index(counter.builder, counter.builder.atomic_rmw("add", address, INDEX(1), "monotonic"))


@kernel
def _clear_rows(work: Ref, state: Ptr, walk: Ptr) -> None:
    first, last = share_of(work, walk[0])
    for plane in range(work.setup.jets):
        row = row_at(walk, first)
        for position in range(first, last):
            clear(state + (plane * work.setup.state_rows + row), 1)
            row ^= step_after(walk, position)


@kernel
def _enter_group(job: Ref, work: Ref, group: int, first: int, last: int) -> None:
    setup = job.setup
    own = 0 if job.team else work.task
    span = setup.jets * setup.state_rows
    work.state = job.states + (group if job.kept else own) * span
    work.costate = job.costates + own * span
    work.row = group if setup.spread else group * setup.lanes
    work.live_lanes = setup.lanes if setup.spread else min(setup.lanes, job.rows - work.row)
    for lane in range(setup.lanes):
        work.lane_rows[lane] = min(lane, work.live_lanes - 1)
    work.fresh_sources = job.batched_sources if setup.resident and group > first else -1
    work.final_sources = job.batched_sources if setup.resident and group < last - 1 else -1


def run_job(job: Ref) -> None:
    """Any number of threads may call this on one job. Results do not depend on how many do."""
    setup = job.setup
    while True:
        task = _claim(job.next_task)
        if task >= job.tasks:
            return
        work = job.workers[task]
        work.setup, work.arrays, work.task = setup, job.arrays, task
        work.share, work.shares = (task, job.tasks) if job.team else (0, 1)
        first, last = job.first_group, job.last_group
        if not job.team:
            first, last = last * task // job.tasks, last * (task + 1) // job.tasks
        for group in range(first, last):
            _enter_group(job, work, group, first, last)
            for position in range(job.first_stage, job.last_stage):
                kind, index = setup.stages[position].kind, setup.stages[position].index
                readout = setup.readouts[index]
                if kind == tables.APPLY or kind == tables.UNDO:
                    run_pass(work, setup.passes[index], kind == tables.UNDO)
                elif kind == tables.READ_WORDS:
                    readouts.read_words(work, readout)
                elif kind == tables.SEED_WORDS or kind == tables.SEED_FIRST_WORDS:
                    readouts.seed_words(work, readout, kind == tables.SEED_FIRST_WORDS)
                elif kind == tables.READ_PROBABILITIES or kind == tables.SEED_PROBABILITIES:
                    readouts.transfer_probabilities(
                        work, readout, kind != tables.READ_PROBABILITIES
                    )
                elif kind == tables.CLEAR_STATE or kind == tables.CLEAR_COSTATE:
                    state = work.state if kind == tables.CLEAR_STATE else work.costate
                    _clear_rows(work, state, setup.walks + index)
                elif kind == tables.START_AT_ZERO:
                    if work.share == 0:
                        for plane in range(1, setup.jets):
                            clear(work.state + plane * setup.state_rows, 1)
                        work.state[0] = setup.first_lanes[1 if setup.spread else setup.lanes]
                else:
                    on_state = kind == tables.LOAD_START or kind == tables.READ_AMPLITUDES
                    inwards = kind == tables.LOAD_START or kind == tables.SEED_AMPLITUDES
                    state = work.state if on_state else work.costate
                    readouts.transfer_amplitudes(work, readout, state, inwards)
