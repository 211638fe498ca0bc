"""The plan cache: QNodes of equal structure share one Evaluator, with its programs and choices.

An Evaluator runs a QNode's calls. Its plan is what it works out for them: the compiled circuit and
the choice of simulator. The cache's key is the QNodeStructure, which is the circuit, measurements
and options without their tensors. Equal QNodes thus share the graphs of `torch.compile` too.

QNodes hold a shallow copy of the cached Evaluator, so that a finalizer can tell when the last of
them has been freed. The original's size is then measured, with all tables that its calls have made.
It enters a cache that is bounded in bytes and in count, in case the circuit is built again.

A plan for known constant angles can be faster than a general one, so a circuit first gets its own.
Once its QNodes have been freed, later circuits that differ from it only in constant angles share
one plan (constants.py), unless knowing the constants made the first plan faster.

Where a loop builds a new small circuit at every step, only the last few plans are kept. Plans that
lived longer would reach the oldest generation of Python's garbage collector, and set off full
collections.
"""

from __future__ import annotations

import _thread
import copy
import math
import os
import threading
from collections import deque
from typing import Any
from weakref import WeakValueDictionary, finalize

from qtorch.circuit.dynamo import untraced
from qtorch.devices import caches, ir, torch_private
from qtorch.devices.simulator import ADJOINT
from qtorch.qnode import constants
from qtorch.qnode.evaluator import Evaluator, QNodeStructure
from qtorch.qnode.options import SPSA
from qtorch.qnode.sampled_adjoint import SampledAdjointEvaluator
from qtorch.qnode.spsa import SPSAEvaluator

KEPT_BYTES, KEPT_EVALUATORS = 256 << 20, 128
"""The limits on the Evaluators that are kept after their QNodes have been freed."""

KEPT_LATEST = 4
"""How many small plans are kept while no circuit repeats."""

_WITHOUT_ARRAYS = {ir.FusedOneQubitGate, ir.XGate, *ir.STRUCTURED} - {ir.OrbitalRotation}
_PLAIN = {ir.Expectations, ir.Probabilities, ir.Amplitudes}

BY_KEY = WeakValueDictionary[str, Evaluator]()
"""Evaluators by their `key`, for torch.compile, which can trace a string but not an Evaluator."""

_by_structure = WeakValueDictionary[object, caches.Entry[Evaluator]]()
_in_use = WeakValueDictionary[str, Evaluator]()
_LATEST_BYTES = KEPT_LATEST * caches.SMALL_BYTES
_latest = caches.ByteCache[Evaluator](_LATEST_BYTES, KEPT_LATEST)
_recent = caches.ByteCache[Evaluator](KEPT_BYTES - _LATEST_BYTES, KEPT_EVALUATORS)
_unrepeated = deque[int](maxlen=KEPT_EVALUATORS)
"""The hashes of the latest freed QNodes' structures. A repeated structure empties this queue."""
_freed_patterns = deque[int](maxlen=KEPT_EVALUATORS)
"""The hashes of freed QNodes' patterns. A pattern is a structure without its constant angles."""
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that another thread holds
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _cache_for(entry: caches.Entry[Evaluator]) -> caches.ByteCache[Evaluator]:
    """Return `_latest` for a small plan while no circuit repeats, and `_recent` otherwise."""
    if hash(entry.key) in _unrepeated:
        _unrepeated.clear()
    is_always_new = len(_unrepeated) == KEPT_EVALUATORS
    _unrepeated.append(hash(entry.key))
    return _latest if is_always_new and entry.bytes <= caches.SMALL_BYTES else _recent


@untraced
def _retire(
    entries: list[caches.Entry[Evaluator]], attributes: dict[str, Any], pattern: int | None
) -> None:
    """Cache the original of a freed copy.

    `entries` is emptied, and so are a large copy's `attributes`, so that they keep nothing alive.
    """
    try:
        if pattern is not None and constants.may_be_shared(entries[0].value):
            _freed_patterns.append(pattern)
        entries[0].update_bytes()
        _cache_for(entries[0]).add(entries[0])
        if entries.pop().bytes >= caches.GARBAGE_BYTES:
            attributes.clear()
        caches.collect_garbage()
    except KeyboardInterrupt:
        # Python ignores exceptions in a finalizer, so the interrupt is raised again later.
        threading.Timer(0.05, _thread.interrupt_main).start()


def _most_bytes(evaluator: Evaluator) -> float:
    """Return an upper bound on the size of an Evaluator's plans, or infinity if none is known.

    The plans' tables are smaller than the memory that running them takes.
    """
    if isinstance(evaluator, SampledAdjointEvaluator):  # it holds a second Evaluator's plans
        return math.inf
    program, bounds = evaluator.program, list(evaluator._bound.values())
    if not (bounds and program.kinds <= _WITHOUT_ARRAYS and program.readout_kinds <= _PLAIN):
        return math.inf
    sums = (each.sums for each in program.readouts if isinstance(each, ir.Expectations))
    records = len(program.operations) + sum(len(terms) for each in sums for terms in each)
    runs = sum(each.step_cost.bytes for b in bounds for each in b.candidates if each.costs)
    return (2000 + 100 * program.n_wires) * (records + 20 * len(bounds)) + runs


def _make_evaluator(structure: QNodeStructure) -> Evaluator:
    if isinstance(structure.diff_method, SPSA):
        return SPSAEvaluator(structure)
    if structure.shots is not None and structure.diff_method == ADJOINT:
        return SampledAdjointEvaluator(structure)
    return Evaluator(structure)


def _share(key: Any, structure: QNodeStructure, pattern: int | None) -> Evaluator:
    """Return the copy of a structure's Evaluator that QNodes hold, making either if necessary."""
    if (entry := _by_structure.get(key)) is None:
        with caches.collector_paused():
            entry = caches.Entry(key, _make_evaluator(structure), _most_bytes)
    with _lock:
        entry = _by_structure.setdefault(entry.key, entry)
        original = entry.value
        if (evaluator := _in_use.get(original.key)) is None:
            BY_KEY[original.key] = original
            evaluator = _in_use[original.key] = copy.copy(original)
            finalize(evaluator, _retire, [entry], vars(evaluator), pattern).atexit = False
    _recent.discard(entry.key)
    _latest.discard(entry.key)
    return evaluator


def get_evaluator(structure: QNodeStructure) -> Evaluator:
    """Return the Evaluator of a structure, from the cache if possible."""
    key = caches.make_key(*structure)
    # Two cases never use a plan with shared constants. An approximation depends on the plan, and
    # must not depend on which circuits came before. A checkpoint's recomputation must save the same
    # tensors as its first run.
    is_alone = not isinstance(structure.simulator, str) or torch_private.hooks_saved_tensors()
    if is_alone or key in _by_structure:
        return _share(key, structure, None)
    spec, values = constants.extract(structure.spec)
    if not values:
        return _share(key, structure, None)
    general = structure._replace(spec=spec)
    pattern = caches.make_key(*general)
    if hash(pattern) not in _freed_patterns and pattern not in _by_structure:
        return _share(key, structure, hash(pattern))
    evaluator = constants.WithConstants(_share(pattern, general, None), values)
    return BY_KEY.setdefault(evaluator.key, evaluator)
