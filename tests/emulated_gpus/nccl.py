"""Stands in for NCCL: its collectives take tensors on the current GPU only, and run on gloo."""

import types

import torch
from torch import distributed


def _through_the_host(collective):
    def call(*args, **kwargs):
        current = torch.device("cuda", torch.cuda.current_device())
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if any(each.device != current for each in tensors):
            raise RuntimeError(f"NCCL on {current} got tensors on {[t.device for t in tensors]}")
        copies = [each.cpu() for each in tensors]
        if (work := collective(*copies, *args[len(tensors) :], **kwargs)) is not None:
            work.wait()
        tensors[0].copy_(copies[0])
        return types.SimpleNamespace(wait=lambda: True)

    return call


def install():
    join = distributed.init_process_group

    def init_process_group(backend=None, *args, **kwargs):
        join("gloo", *args, **kwargs)
        if backend == "nccl":
            distributed.get_backend = lambda group=None: "nccl"
            distributed.get_backend_config = lambda group=None: "cuda:nccl"
            for name in ("all_reduce", "all_to_all_single", "broadcast"):
                setattr(distributed, name, _through_the_host(getattr(distributed, name)))

    distributed.init_process_group = init_process_group
