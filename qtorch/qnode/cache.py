"""One Evaluator per structure, so that equal QNodes share their programs, choices and graphs.

QNodes hold a shallow copy of it. When the last of them dies, so does the copy, and the original is
weighed with all the tables that its calls have made, and kept for a circuit that is built again.
"""

from __future__ import annotations

import _thread
import copy
import os
import threading
from typing import Any
from weakref import WeakValueDictionary, finalize

import torch
from cachetools.keys import hashkey

from qtorch.devices import caches
from qtorch.qnode.evaluator import Evaluator, Structure

KEPT_BYTES, KEPT_EVALUATORS = 256 << 20, 128
"""How much outlives its QNodes."""

BY_KEY = WeakValueDictionary[str, Evaluator]()
"""For torch.compile, which follows a string but cannot follow an Evaluator."""

_by_structure = WeakValueDictionary[object, caches.Entry[Evaluator]]()
_in_use = WeakValueDictionary[str, Evaluator]()
_recent = caches.ByteCache[Evaluator](KEPT_BYTES, KEPT_EVALUATORS)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # so that no other thread holds it then
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _retire(entries: list[caches.Entry[Evaluator]], attributes: dict[str, Any]) -> None:
    """Cache the original of a copy that has died. The arguments are emptied, so it can be freed."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_retire)(entries, attributes)
    try:
        _recent.add(entries[0])
        if entries.pop().bytes >= caches.GARBAGE_BYTES:
            attributes.clear()
        caches.collect_garbage()
    except KeyboardInterrupt:  # which Python ignores in a finalizer, so it is raised again later
        threading.Timer(0.05, _thread.interrupt_main).start()


def get_evaluator(structure: Structure) -> Evaluator:
    if torch.compiler.is_dynamo_compiling():  # which would trace every structure in the cache
        return torch.compiler.disable(get_evaluator)(structure)
    key = hashkey(*structure)  # which hashes the gates once
    if (entry := _by_structure.get(key)) is None:
        entry = caches.Entry(key, Evaluator(structure))
    with _lock:
        entry = _by_structure.setdefault(entry.key, entry)
        original = entry.value
        if (evaluator := _in_use.get(original.key)) is None:
            BY_KEY[original.key] = original
            evaluator = _in_use[original.key] = copy.copy(original)
            finalize(evaluator, _retire, [entry], vars(evaluator)).atexit = False
    _recent.discard(entry.key)
    return evaluator
