"""The parts of `torch.cuda`, and of torch's CUDA bindings, that a CPU build lacks."""

import contextlib
import types

import torch

TOTAL_BYTES, FREE_BYTES = 80 << 30, 78 << 30

_library = torch.library.Library("aten", "IMPL")


def _no_op():
    """Return a new function each time, since torch.compile tells functions apart by identity."""
    return lambda *args, **kwargs: None


def _copy_to(tensor, index):
    return tensor.to(torch.device("cuda", index) if index >= 0 else "cpu")


def _scatter(tensor, devices, sizes, dim, streams):
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [_copy_to(part, index) for part, index in zip(parts, devices, strict=False)]


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    """The fused step of a GRU, in differentiable operations, which need no workspace."""
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (reset_i, update_i, new_i), (reset_h, update_h, new_h) = (
        gates.chunk(3, 1) for gates in (input_gates, hidden_gates)
    )
    new = (new_i + (reset_i + reset_h).sigmoid() * new_h).tanh()
    return new + (update_i + update_h).sigmoid() * (hidden - new), hidden.new_empty(0)


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore(storage, location):
    """Let `torch.load` put a storage on a GPU."""
    is_cuda = location.startswith("cuda")
    return _bytes_of(storage).to(location).untyped_storage() if is_cuda else None


def install(backend):
    def index_of(device=None):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return backend.get_device() if index is None else index

    class OnDevice:
        def __init__(self, device):
            self.index = index_of(device)

        def __enter__(self):
            self.before = backend.get_device()
            if self.index >= 0:
                backend.set_device(self.index)

        def __exit__(self, *error):
            backend.set_device(self.before)

    def set_device(device):
        if index_of(device) >= 2:
            raise RuntimeError("CUDA error: invalid device ordinal")
        backend.set_device(index_of(device))

    def current_stream(device=None):
        return torch.accelerator.current_stream(index_of(device))

    def properties(device=None):
        return types.SimpleNamespace(
            name="emulated",
            major=9,
            minor=0,
            total_memory=TOTAL_BYTES,
            multi_processor_count=132,
            uuid=f"GPU-{index_of(device)}",
        )

    backend.install()
    idle = "_lazy_init", "_sleep", "synchronize", "manual_seed_all", "set_rng_state"
    vars(torch.cuda).update(
        {name: _no_op() for name in idle},
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *args, **kwargs: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 2,
        get_device_name=lambda device=None: "emulated",
        get_device_capability=lambda device=None: (9, 0),
        get_device_properties=properties,
        current_device=lambda: backend.get_device(),
        set_device=set_device,
        device=OnDevice,
        current_stream=current_stream,
        Stream=lambda *args, **kwargs: current_stream(),
        stream=lambda stream: contextlib.nullcontext(),
        mem_get_info=lambda device=None: (FREE_BYTES - backend.count_live_bytes(), TOTAL_BYTES),
        memory_allocated=lambda device=None: backend.count_live_bytes(),
        memory_reserved=lambda device=None: backend.count_live_bytes(),
        max_memory_allocated=lambda device=None: backend.count_peak_bytes(),
        reset_peak_memory_stats=lambda device=None: backend.reset_peak(),
        set_sync_debug_mode=lambda mode: backend.forbid_syncs(mode == "error"),
        get_rng_state=lambda device=None: torch.zeros(1, dtype=torch.uint8),
    )
    # What nn.DataParallel calls.
    vars(torch._C).update(
        _broadcast=lambda tensor, devices: [_copy_to(tensor, index) for index in devices],
        _broadcast_coalesced=lambda tensors, devices, size: [
            [_copy_to(each.detach(), index) for each in tensors] for index in devices
        ],
        _scatter=_scatter,
        _gather=lambda tensors, dim, index: torch.cat([_copy_to(t, index) for t in tensors], dim),
    )
    torch.cuda.nccl.is_available = lambda tensors: False
    _library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    torch.serialization.register_package(0, lambda storage: None, _restore)
