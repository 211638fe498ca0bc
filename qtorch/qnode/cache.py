"""One Evaluator per structure, so that equal QNodes share their programs, choices and graphs."""

from __future__ import annotations

import os
import threading
from weakref import WeakValueDictionary

import torch
from cachetools import LRUCache
from cachetools.keys import hashkey

from qtorch.qnode.evaluator import Evaluator, Structure

KEPT_EVALUATORS, KEPT_WEIGHT = 128, 250_000
"""How much outlives its QNodes. A gate, a Pauli term and a kilobyte of matrix each weigh 1."""

BY_KEY = WeakValueDictionary[str, Evaluator]()
"""For torch.compile, which follows a string but cannot follow an Evaluator."""

_by_structure = WeakValueDictionary[object, Evaluator]()
_recent = LRUCache[Evaluator, int](KEPT_WEIGHT, getsizeof=lambda weight: weight)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # so that no other thread holds it then
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def get_evaluator(structure: Structure) -> Evaluator:
    if torch.compiler.is_dynamo_compiling():  # which would trace every structure in the cache
        return torch.compiler.disable(get_evaluator)(structure)
    key = hashkey(*structure)  # which hashes the gates once
    evaluator = _by_structure.get(key) or Evaluator(structure)
    with _lock:
        if _recent.get(evaluator) is None:
            evaluator = _by_structure.setdefault(key, evaluator)
            BY_KEY[evaluator.key] = evaluator
            weight = sum(1 + (len(i.constant) >> 10) for i in structure.blueprint.instructions)
            terms = (t for each in structure.requests for sums in each.observables for t in sums)
            weight += sum(1 + sum(len(m.constant) >> 10 for m in term.matrices) for term in terms)
            _recent[evaluator] = min(max(weight, KEPT_WEIGHT // KEPT_EVALUATORS), KEPT_WEIGHT)
    return evaluator
