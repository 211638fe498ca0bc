"""The PennyLane device `qtorch.qubit`: in come tapes, and out come their measurements' results.

1. The preprocessing transform rewrites mid-circuit measurements (mid_circuit.py), decomposes what
qtorch lacks (decomposition.py), and validates wires and measurements. Under `qml.snapshots`, it
adds the snapshots' measurements (snapshots.py).
2. An analytic tape runs as a qtorch QNode (execution.py). Torch differentiates that directly, and
Autograd and JAX do through in_autograd.py and in_jax.py.
3. A tape with shots is sampled (shots.py), and differentiated by one of PennyLane's gradient
transforms, which gradients.py guards, or by the adjoint method if that is asked for.

Results have the shapes that `default.qubit` gives, with a leading batch axis under parameter
broadcasting.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pennylane as qml
import torch
from autograd.tracer import isbox
from pennylane import measurements as mp
from pennylane.devices import Device, ExecutionConfig, preprocess
from pennylane.devices.modifiers import simulator_tracking, single_tape_support
from pennylane.math import Interface
from torch import Tensor

from qtorch.bridges.pennylane import in_autograd, jacobians, mid_circuit, operations
from qtorch.bridges.pennylane.decomposition import NAME, decompose, naming_position
from qtorch.bridges.pennylane.execution import Executor, wire_order
from qtorch.bridges.pennylane.gradients import (
    adjoint_with_shots,
    guard_gradient_method,
    register_gradients,
)
from qtorch.bridges.pennylane.metric import register_metrics
from qtorch.bridges.pennylane.preparations import split_preparations
from qtorch.bridges.pennylane.rebinding import with_float64
from qtorch.bridges.pennylane.shots import SHADOWS, sample_tape
from qtorch.bridges.pennylane.snapshots import split_snapshots
from qtorch.bridges.pennylane.tracing import (
    is_jax,
    is_torch_tracked,
    is_variable,
    refuse_derivative,
)
from qtorch.qnode.options import Choice
from qtorch.qnode.route import check_options

_OUR_METHODS = ("best", "backprop", "adjoint", "device")
_OTHER_INTERFACES = (Interface.TF, Interface.TF_AUTOGRAPH)
_PRECISIONS = {np.dtype(np.complex64): torch.float32, np.dtype(np.complex128): torch.float64}


def _is_sampled(process: Any) -> bool:
    return isinstance(process, (mp.SampleMeasurement, *SHADOWS))


def _refusing_eigenvectors(tape: Any) -> Any:
    """Return the tape, with gates that raise on a derivative by the operator of `probs(op=...)`.

    PennyLane diagonalises that operator in NumPy, which would silently lose the derivative.
    """
    message = (
        "probs has no derivative by its operator's eigenvectors; apply the change of basis as "
        "gates, or use expval"
    )
    refusals = []
    for process in tape.measurements:
        if isinstance(process, mp.ProbabilityMP) and process.obs is not None:
            if len(process.obs.pauli_rep or ()) == 1:
                continue
            with qml.QueuingManager.stop_recording():
                for value in process.obs.data:
                    refusals += refuse_derivative(value, True, message)
    return tape.copy(operations=[*tape.operations, *refusals]) if refusals else tape


def _needs_broadcast_expand(tape: Any) -> bool:
    """Return whether a broadcast tape must be split into one tape for each row of its batch."""
    _, rest = split_preparations(tape.operations)
    if tape.shots and any(mid_circuit.kind_of(each) == "postselect" for each in rest):
        return True  # postselection leaves each row a different number of shots
    if any(isinstance(process, SHADOWS) for process in tape.measurements):
        return True
    return any(each.batch_size is not None and operations.takes_matrix(each) for each in rest)


def _preprocess_tape(
    tape: Any, wires: Any = None, simulator: Choice = "auto", debugger: Any = None
) -> tuple[Any, Any]:
    """Return tapes that the device can execute, and their postprocessing function."""
    written = tape
    if mid_circuit.has_mid_measurements(tape):
        if any(type(process) is mp.StateMP for process in tape.measurements):
            raise ValueError("a mid-circuit measurement leaves no state(); use density_matrix")
        # The classical wires are not the user's, so the device need not have them.
        (tape,), _ = preprocess.validate_device_wires(tape, wires, NAME)
        tape, wires = mid_circuit.with_classical_wires(tape), None
    with naming_position(written):
        tape = decompose(_refusing_eigenvectors(tape), wires, for_device=True, simulator=simulator)
    (tape,), _ = preprocess.device_resolve_dynamic_wires(tape, wires, allow_resets=False)
    (tape,), _ = preprocess.validate_device_wires(tape, wires, NAME)
    (tape,), _ = preprocess.validate_measurements(tape, None, _is_sampled, NAME)
    if debugger is not None and debugger.active:
        with qml.QueuingManager.stop_recording():
            return split_snapshots(tape, debugger.snapshots, _preprocess_tape)
    if tape.batch_size is not None and _needs_broadcast_expand(tape):
        return qml.transforms.broadcast_expand(tape)
    return (tape,), lambda results: results[0]


@qml.transform
def _prepare(tape: Any, wires: Any, simulator: Choice, debugger: Any) -> tuple[Any, Any]:
    """The device's only preprocessing transform. Each further one would add time to every call."""
    return with_float64(_preprocess_tape, tape, wires, simulator, debugger)


@simulator_tracking
@single_tape_support
class QtorchQubit(Device):
    """`qml.device("qtorch.qubit")`.

    "best", "adjoint" and "backprop" all mean qtorch's adjoint method, which is exact at every
    order. It is declared as backpropagation, since PennyLane's route for a device's own Jacobians
    drops terms of second derivatives. With shots, "best" is the parameter-shift rule, and "adjoint"
    gives sampled values with the derivatives of the analytic ones.

    Args:
        seed: For shots and trajectories: what `np.random.default_rng` takes, or a key of JAX's.
            "global" takes one from NumPy's global generator.
        c_dtype: The precision to compute in: `np.complex128` or `np.complex64`.
        simulator: As for `qt.QNode`.
    """

    def __init__(
        self,
        wires: Any = None,
        shots: Any = None,
        *,
        seed: Any = "global",
        c_dtype: Any = np.complex128,
        simulator: Choice = "auto",
    ) -> None:
        super().__init__(wires=wires, shots=shots)
        if (precision := np.dtype(c_dtype)) not in _PRECISIONS:
            raise TypeError(f"c_dtype must be complex64 or complex128; got {precision}")
        check_options(simulator)
        is_global = isinstance(seed, str) and seed == "global"
        if is_jax(seed):
            self._key = seed
        else:
            self._random = np.random.default_rng(np.random.randint(1 << 31) if is_global else seed)
        self._executor = Executor(simulator, _PRECISIONS[precision])
        self._debugger: Any = None
        """`qml.snapshots` sets this while it runs, and reads the snapshots from it."""

    @cached_property
    def _random(self) -> np.random.Generator:
        """The generator for a JAX key as seed. The key is not read until something is sampled."""
        import jax

        if is_variable(self._key):
            raise TypeError(f"{NAME} draws outside JAX, so its seed cannot be a traced key")
        with jax.ensure_compile_time_eval():
            return np.random.default_rng(np.asarray(jax.random.key_data(self._key)))

    @property
    def name(self) -> str:
        return NAME

    def with_any_wires(self) -> QtorchQubit:
        """Return a shallow copy that accepts any wire label, such as that of an auxiliary wire."""
        view = copy.copy(self)
        view._wires = None
        return view

    def supports_derivatives(self, execution_config: Any = None, circuit: Any = None) -> bool:
        if execution_config is None:
            return True
        methods = ("adjoint",) if circuit is not None and circuit.shots else _OUR_METHODS
        return (
            execution_config.gradient_method in methods
            and execution_config.interface not in _OTHER_INTERFACES
        )

    supports_vjp = supports_derivatives

    def setup_execution_config(self, config: Any = None, circuit: Any = None) -> Any:
        config = config or ExecutionConfig()
        # Every mcm_method gives the same distribution. For "deferred", PennyLane adds no transform.
        config = replace(config, mcm_config=replace(config.mcm_config, mcm_method="deferred"))
        if not self.supports_derivatives(config, circuit):
            method = guard_gradient_method(config.gradient_method, self, config.derivative_order)
            return replace(config, gradient_method=method)
        if circuit is not None and circuit.shots:
            method = adjoint_with_shots(self)
            return replace(config, gradient_method=method, use_device_jacobian_product=False)
        return replace(
            config,
            gradient_method="backprop",
            use_device_gradient=True,
            use_device_jacobian_product=False,
            grad_on_execution=False,
        )

    def preprocess_transforms(self, execution_config: Any = None) -> Any:
        options = {"simulator": self._executor.simulator, "debugger": self._debugger}
        return qml.CompilePipeline([_prepare(wires=self.wires, **options)])

    def seeded_executor(self) -> Executor:
        """Return the Executor, with a new seed from the device's generator."""
        self._executor.generator.manual_seed(int(self._random.integers(1 << 63)))
        return self._executor

    def _run_analytic(self, tape: Any, interface: Any) -> list[Any]:
        """Return each measurement's exact result, as an array of the tape's interface."""
        if self._executor.is_random:
            self.seeded_executor()
        parameters = tape.get_parameters(trainable_only=False)
        if any(map(isbox, parameters)):
            return in_autograd.run(self._executor, tape)
        if any(map(is_jax, parameters)):
            from qtorch.bridges.pennylane import in_jax

            return in_jax.run(self._executor, tape)
        results = self._executor.run_analytic(tape, tape.measurements, wire_order(tape))
        has_tensor = any(isinstance(value, Tensor) for value in parameters)
        if interface == Interface.TORCH or has_tensor or any(map(is_torch_tracked, results)):
            return results
        results = [operations.to_array(result)[()] for result in results]
        if interface in (Interface.JAX, Interface.JAX_JIT):
            return [qml.math.asarray(result, like="jax") for result in results]
        has_array = any(isinstance(value, qml.numpy.tensor) for value in parameters)
        if interface == Interface.AUTOGRAD or has_array:
            return [qml.numpy.array(result) for result in results]
        return results

    def _run(self, tape: Any, config: Any) -> Any:
        if tape.shots:
            discards = config.mcm_config.postselect_mode in (None, "hw-like")
            return sample_tape(self._executor, tape, self._random, discards)
        # With any other gradient method, PennyLane converts the results to the interface itself.
        interface = config.interface if config.gradient_method == "backprop" else None
        results = self._run_analytic(tape, interface)
        return results[0] if len(results) == 1 else tuple(results)

    def execute(self, circuits: Any, execution_config: Any = None) -> Any:
        config = execution_config or ExecutionConfig()
        return tuple(self._run(tape, config) for tape in circuits)

    def compute_derivatives(self, circuits: Any, execution_config: Any = None) -> Any:
        return tuple(jacobians.jacobian(self._executor, tape) for tape in circuits)

    def compute_vjp(self, circuits: Any, cotangents: Any, execution_config: Any = None) -> Any:
        pairs = zip(circuits, cotangents, strict=True)
        return tuple(jacobians.vjp(self._executor, tape, each) for tape, each in pairs)


register_gradients(QtorchQubit)
register_metrics(QtorchQubit)
