"""The custom operator `qtorch::simulate`, through which a call is traced, compiled and exported.

An operator's arguments must be tensors, numbers or strings. So the simulator and the Program (the
compiled circuit) travel as `text` (devices/ir/serial.py), and an empty tensor `like` gives the
dtype and the device. Each of `tensors` holds (rows or 1, jets, size) real numbers. A row is one
sample of the flattened batch, the jet axis holds the components of a hyper-dual number, which
carries derivatives (call.py), and `size` is the length of one flat input or output. The results are
outputs of shape (rows, jets, size) or, with `gradient`, a gradient in the shape of each input.
`function.py` registers the operator's autograd kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtorch.autograd.call import SimulatorCall, refuse_counts, simulate
from qtorch.devices import torch_private
from qtorch.devices.ir import Amplitudes, Evolution, serial
from qtorch.devices.registry import find_exported
from qtorch.devices.simulator import ADJOINT, SHIFT, Task

NAME = "qtorch::simulate"


def read_call(like: Tensor, text: str, rows: int, jets: int, gradient: bool) -> SimulatorCall:
    """Return the call that the operator's arguments describe. They are checked for damage first."""
    name, program, settings = serial.loads(text)
    simulator = find_exported(name, settings)
    capabilities, method = simulator.capabilities, ADJOINT if program.shifts is None else SHIFT
    operations, readouts = frozenset[type](), capabilities.readouts
    if method in capabilities.operations:
        operations = capabilities.accepted(method, program)
    if method == ADJOINT:
        # A statevector's kernel takes an Evolution too, if that is the whole program.
        is_alone = program.start is not None and len(program.operations) == 1
        is_alone = is_alone and program.readouts == (Amplitudes(program.n_wires),)
        alone = operations & {Evolution} if is_alone or program.is_random else set()
        operations, readouts = capabilities.adjoint_ops | alone, capabilities.adjoint_ops
    if not (
        method in capabilities.operations
        and program.kinds <= operations
        and program.readout_kinds <= readouts
        and (
            program.shots is None or (program.shots and method == SHIFT and capabilities.has_shots)
        )
        and like.dtype in (torch.float32, torch.float64)
        and rows >= 0
        and jets.bit_count() == 1
    ):
        raise ValueError(f"this exported circuit is damaged: {name!r} cannot run it")
    task = Task(program, rows, jets, like.dtype, like.device)
    return SimulatorCall(simulator, task, gradient).resized(rows, jets)


# The operator is unsafe under CUDA graphs: simd and shots compute on the host, and the other
# simulators copy tables from the host.
torch.library.define(
    NAME,
    "(Tensor[] tensors, Tensor like, str text, SymInt rows, SymInt jets, bool gradient)"
    " -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)


@torch.library.register_kernel(NAME, None)
def _run(tensors: Sequence[Tensor], like: Tensor, *fields: Any) -> list[Tensor]:
    call = read_call(like, *fields)
    counts = [tensor.numel() for tensor in tensors]
    if len(counts) != len(call.sizes) or any(
        count not in (call.task.jets * size, call.task.rows * call.task.jets * size)
        for count, size in zip(counts, call.sizes, strict=True)
    ):
        raise ValueError(f"this exported circuit is damaged: its inputs have sizes {counts}")
    device = call.simulator.place(like.device)
    call = call._replace(task=call.task._replace(device=device))
    if fault := call.simulator.find_fault(call.task):
        raise RuntimeError(f"{fault}; export the circuit with another simulator")
    results, _ = simulate(call, [tensor.to(device) for tensor in tensors])
    # An operator's results may not alias anything, and must have the strides of the fake ones.
    return [r.to(like.device, memory_format=torch.contiguous_format, copy=True) for r in results]


@torch.library.register_fake(NAME)
def _allocate(tensors: Sequence[Tensor], like: Tensor, *fields: Any) -> list[Tensor]:
    for tensor in tensors:
        if tensor.device != like.device:
            raise RuntimeError(
                f"a simulator on {like.device} was given a tensor on {tensor.device}"
            )
    return [like.new_empty(s) for s in read_call(like, *fields).result_shapes(tensors)]


def evaluate(call: SimulatorCall, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run the simulator on its device, and return the results on the last tensor's device.

    Tensors without memory, as in tracing, go through the operator. The last tensor of a gradient
    call is an upstream gradient, so vector-Jacobian and Hessian-vector products land on that
    gradient's device.
    """
    task = call.task
    moved = [tensor.to(task.device) for tensor in tensors]
    if torch_private.have_memory(tensors):
        results, _ = simulate(call, moved)
    else:
        like = torch.empty(0, dtype=task.dtype, device=task.device)
        refuse_counts(task.program)
        if option := call.simulator.option:
            text = serial.dumps(option.stored_name, task.program, option.settings())
        else:
            text = serial.dumps(call.simulator.name, task.program)
        with torch_private.below_autograd():
            results = torch.ops.qtorch.simulate(
                moved, like, text, task.rows, task.jets, call.gradient
            )
        if not call.gradient:
            results = [r.reshape(s).clone() for r, s in zip(results, task.shapes, strict=True)]
    return [result.to(tensors[-1].device) for result in results] if tensors else results
