"""Brings tensors together on one device."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor


def match_gpu_device(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors as a list, all on one GPU if any of them is on a GPU.

    The GPU is that of the first CUDA tensor or, if there is none, of the first tensor on another
    accelerator. The moves are differentiable. A tensor that need not move comes back as the same
    object.

    >>> a, b = torch.ones(2), torch.zeros(3)
    >>> [x is y for x, y in zip(qt.match_gpu_device((a, b)), (a, b))]
    [True, True]
    """
    if isinstance(tensors, Tensor):
        raise TypeError("match_gpu_device takes a list of tensors; got one tensor")
    result, device = list(tensors), None
    for tensor in result:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"match_gpu_device takes tensors; got {type(tensor).__name__}")
        if not tensor.is_cpu and (device is None or (tensor.is_cuda and device.type != "cuda")):
            device = tensor.device
    return result if device is None else [tensor.to(device) for tensor in result]
