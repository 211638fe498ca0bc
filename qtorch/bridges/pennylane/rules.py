"""Decomposition rules that replace those of PennyLane's that lose derivatives.

Some of PennyLane's decompositions branch on their values, for example by dropping a rotation whose
angle is 0. The state is then right, but the derivative by that angle is lost. The rules here give
the same gates at every value. Where no derivative exists, they add a gate that raises when one is
asked for (tracing.py).

In comes one operation, for which `find_rule` picks a rule, and out comes a list of operations that
decomposition.py decomposes further. Rules that need torch's linear algebra are in lazy.py, and
those for state preparations in preparations.py.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pennylane as qml
from pennylane import math
from scipy.linalg import schur
from torch import Tensor

from qtorch.bridges.pennylane import lazy, preparations
from qtorch.bridges.pennylane.lazy import LazyChannel, LazyOperation
from qtorch.bridges.pennylane.mid_circuit import MidCircuitOp
from qtorch.bridges.pennylane.operations import PauliEvolution, base_of, require_values, to_array
from qtorch.bridges.pennylane.tracing import is_symbolic, is_variable, refuse_derivative

_PULSE_DRIFT = 0.01
"""A pulse whose matrix U has a larger entry in U^H U - 1 is too inaccurate to run."""


def _scaled_exponential(scalar: Any, matrix: Any, wires: Any) -> Any:
    """Return exp(scalar * matrix) as a LazyOperation. The scalar has shape () or (batch,)."""
    if is_symbolic(scalar) or is_symbolic(matrix):
        raise ValueError(
            "from_pennylane: only an exponential of a Pauli sum can depend on a Parameter; "
            "qml.pauli_decompose makes one"
        )
    scalar = math.reshape(scalar, (*math.shape(scalar), 1, 1))
    if math.get_interface(scalar, matrix) == "torch":
        scalar, matrix = math.coerce([scalar, matrix], like="torch")
    return LazyOperation(scalar * matrix, wires=wires, rule=lazy.exponential, name="Exp")


def _exponential(operation: Any) -> list[Any]:
    """Return an Exp as one gate. PennyLane drops terms of coefficient 0, and their gradients."""
    if not (sentence := operation.base.pauli_rep):
        matrix = qml.matrix(operation.base, operation.wires)
        return [_scaled_exponential(operation.coeff, matrix, operation.wires)]
    if len(sentence) > 1:
        wire_map = {wire: index for index, wire in enumerate(operation.wires)}
        words = (tuple(sorted((wire_map[w], p) for w, p in word.items())) for word in sentence)
        angles = [operation.coeff * 1j * weight for weight in sentence.values()]
        return [PauliEvolution(*angles, wires=operation.wires, words=tuple(words))]
    ((word, weight),) = sentence.items()
    angle = operation.coeff * 2j * weight
    if not word:
        return [qml.GlobalPhase(angle / 2)]
    return [qml.PauliRot(angle, "".join(word.values()), list(word))]


def _power(operation: Any) -> list[Any]:
    """Return the gates of a Pow.

    At some exponents PennyLane gives fixed gates, which have no derivative by the exponent.
    """
    base, exponent = operation.base, operation.z
    if isinstance(base, qml.ops.Exp):
        return [qml.ops.Exp(base.base, base.coeff * exponent)]
    if isinstance(base, qml.QubitUnitary) and isinstance(exponent, int):
        if math.get_interface(*base.data) != "autograd":
            return operation.decomposition()
    elif base.data and base_of(base).name != "QubitUnitary" and operation.has_decomposition:
        return operation.decomposition()
    if isinstance(exponent, int):
        return [base if exponent > 0 else qml.ops.Adjoint(base)] * abs(exponent)
    if any(map(is_variable, base.data)):
        raise ValueError(
            f"{operation.name}: a fractional power of a trainable {base.name} has no derivative "
            "here; write it as qml.exp of its generator"
        )
    diagonal, vectors = schur(to_array(qml.matrix(base), complex), "complex")
    phases = np.angle(np.diag(diagonal))
    phases[phases < 1e-12 - np.pi] = np.pi
    return [_scaled_exponential(exponent, vectors * 1j * phases @ vectors.conj().T, base.wires)]


def _by_matrix(operation: Any) -> list[Any]:
    """Return a Sum or an SProd as a QubitUnitary, unless it has a decomposition.

    Replacing such an operator's `data` later would not change the values that it computes with.
    """
    if operation.has_decomposition:
        return operation.decomposition()
    return [qml.QubitUnitary(qml.matrix(operation), operation.wires)]


def _select_rotation(operation: Any) -> list[Any]:
    *controls, target = operation.wires
    gate = getattr(qml, f"R{operation.hyperparameters['rot_axis']}")
    return preparations.uniformly_controlled(gate, operation.data[0], controls, target)


def _fable(operation: Any) -> list[Any]:
    """Return FABLE's gates, with its oracle as a uniformly controlled RY by 2 arccos(A[i, j])."""
    if operation.hyperparameters["tol"] > 0:  # small angles stay dropped when they move a little
        return operation.decomposition()
    (matrix,), (target, *controls) = operation.data, operation.wires
    rows, columns = controls[: len(controls) // 2], controls[len(controls) // 2 :]
    angles = 2 * math.arccos(math.reshape(matrix, (-1,)))
    hadamards = [qml.H([wire]) for wire in rows]
    swaps = [qml.SWAP([a, b]) for a, b in zip(rows, columns, strict=True)]
    oracle = preparations.uniformly_controlled(qml.RY, angles, controls, target)
    message = "FABLE has no derivative at an entry of 1 or -1; scale the matrix down"
    refusal = refuse_derivative(matrix, not is_symbolic(matrix) and abs(matrix) >= 1, message)
    return [*refusal, *hadamards, *oracle, *swaps, *hadamards]


def _prepare_and_select(operation: Any) -> list[Any]:
    """Return PrepSelPrep as PREP, SELECT and PREP^H, for a linear combination sum(c_k U_k).

    PREP prepares amplitudes proportional to sqrt(|c_k|), and SELECT applies U_k with the phase of
    c_k. The zeros that pad the amplitudes are constant, so they need no derivative.
    """
    coefficients, terms = operation.lcu.terms()
    coefficients, control = math.stack(coefficients), list(operation.control)
    refusal = refuse_derivative(
        coefficients,
        coefficients == 0,
        "PrepSelPrep has no derivative at a coefficient of 0, since it prepares their square "
        "roots; leave that term out or start it away from 0",
    )
    padding = math.convert_like(np.zeros((1 << len(control)) - len(terms)), coefficients)
    sizes = math.concatenate([math.sqrt(math.abs(coefficients)), padding])
    prepare = qml.ops.Prod(*reversed(preparations.magnitude_rotations(sizes, control)))
    phases = [qml.GlobalPhase(-angle) for angle in math.angle(coefficients)]
    select = qml.Select(list(map(qml.prod, terms, phases)), control, partial=True)
    return [*refusal, prepare, select, qml.ops.Adjoint(prepare)]


def _qdrift(operation: Any) -> list[Any]:
    message = (
        "QDrift has no derivative by its Hamiltonian, which it samples from; use qml.TrotterProduct"
    )
    refusals = [refuse_derivative(value, True, message) for value in operation.data[:-1]]
    return [*(gate for gates in refusals for gate in gates), *operation.decomposition()]


def _block_encoding(operation: Any) -> list[Any]:
    (matrix,), parts = operation.data, _as_lazy(LazyOperation, lazy.block_encoding, operation)
    if isinstance(matrix, Tensor):
        message = (
            "BlockEncode has no derivative in torch, since PennyLane detaches its matrix; use "
            "Autograd or JAX, or build the unitary yourself for QubitUnitary"
        )
        return [*refuse_derivative(matrix, True, message), *parts]
    largest = math.linalg.svd(math.detach(matrix))[1][0]
    message = "BlockEncode has no derivative at a singular value of 1; scale the matrix down"
    return [*refuse_derivative(matrix, 1 - largest**2 < 2 * lazy.SINGULAR, message), *parts]


def is_singular(rho: Any) -> Any:
    """Return whether each density matrix has an eigenvalue of 0."""
    return math.linalg.svd(math.detach(rho))[1][..., -1] < 2 * lazy.SINGULAR


def _density_matrix(operation: Any) -> list[Any]:
    """Return a QubitDensityMatrix as channels, for where `prepare_mixed` does not apply."""
    (rho,), parts = operation.data, _as_lazy(LazyChannel, lazy.density_matrix, operation)
    if not is_variable(rho):
        return parts
    message = (
        "QubitDensityMatrix has no derivative by a matrix with an eigenvalue of 0 on wires "
        'already in use, or off the simulator "density"; mix in a little of the identity'
    )
    return [*refuse_derivative(rho, is_singular(rho), message), *parts]


def _postselection(operation: Any) -> list[Any]:
    """Return a Projector that is applied as a gate, as a postselection of each of its wires."""
    (bits,) = operation.data
    if len(bits) != len(operation.wires):
        raise ValueError("as a gate, a Projector postselects bits, and cannot be onto a vector")
    pairs = zip(operation.wires, bits, strict=True)
    return [MidCircuitOp([wire], "postselect", int(bit)) for wire, bit in pairs]


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a JAX function of float32 arrays, so that it and its derivatives compute in float64."""
    import jax

    def cast(tree: Any, real: type, complex_: type) -> Any:
        return jax.tree.map(lambda a: a.astype(complex_ if a.dtype.kind == "c" else real), tree)

    def call(*arrays: Any) -> Any:
        with jax.enable_x64():
            result = function(*cast(arrays, np.float64, np.complex128))
            return cast(result, np.float32, np.complex64)

    def pull(arrays: Any, upstream: Any) -> Any:
        return jax.vjp(function, *arrays)[1](upstream)

    wrapped = jax.custom_vjp(call)
    wrapped.defvjp(lambda *arrays: (wrapped(*arrays), arrays), lambda *a: _in_float64(pull)(*a))
    return wrapped


def _integrated(pulse: Any) -> Any:
    """Return a pulse's matrix, integrated in float64, since float32 drifts over a long pulse."""
    import jax

    if not any(map(is_variable, jax.tree.leaves((pulse.data, pulse.t)))):
        with jax.enable_x64():
            if not is_variable(matrix := pulse.matrix()):
                return np.asarray(matrix)
    if jax.enable_x64.value:
        return pulse.matrix()
    values = jax.tree.map(lambda a: jax.numpy.asarray(a) * 1.0, (list(pulse.data), pulse.t))
    return _in_float64(lambda data, times: pulse(data, times).matrix())(*values)


def _pulse(operation: Any) -> list[Any]:
    """Return the unitary nearest to the matrix that PennyLane integrates for a pulse, in JAX.

    The ODE solver's errors and rounding add up over a long pulse. Each Newton-Schulz step, U <- U
    (3 I - U^H U) / 2, squares the distance from a unitary, and has derivatives where an SVD has
    none.
    """
    if not operation.has_matrix:
        raise ValueError("a pulse needs its values and times: qml.evolve(H)(values, times)")
    matrix = _integrated(operation)
    identity = np.eye(matrix.shape[-1])
    drift = abs(matrix.conj().swapaxes(-1, -2) @ matrix - identity).max()
    if not math.is_abstract(is_accurate := drift < _PULSE_DRIFT) and not is_accurate:
        raise ValueError(
            f"this pulse's matrix is over {_PULSE_DRIFT} from unitary; check that its Hamiltonian "
            "is Hermitian, and give qml.evolve a smaller atol and rtol, or enable JAX's float64"
        )
    for _ in range(2):
        matrix = matrix @ (3 * identity - matrix.conj().swapaxes(-1, -2) @ matrix) / 2
    return [qml.QubitUnitary(matrix, operation.wires)]


def _pauli_error(operation: Any) -> list[Any]:
    """Return a PauliError as a phase flip, conjugated by Cliffords that map its string to one Z."""
    letters = zip(operation.wires, operation.hyperparameters["operators"], strict=True)
    word = {wire: letter for wire, letter in letters if letter != "I"}
    if not word:
        return [qml.PhaseFlip(0 * operation.data[0], operation.wires[:1])]
    first, *others = word
    change = [qml.H([wire]) for wire in word if word[wire] == "X"]
    change += [qml.SX([wire]) for wire in word if word[wire] == "Y"]
    change += [qml.CNOT([wire, first]) for wire in others]
    undo = [qml.ops.Adjoint(gate) for gate in reversed(change)]
    return [*change, qml.PhaseFlip(operation.data[0], [first]), *undo]


def _basis_state(operation: Any) -> list[Any]:
    """Return X**bit on each wire, as `qt.templates.basis_embedding` does for a Parameter."""
    if not is_symbolic(bits := operation.data[0]):
        return operation.decomposition()
    pairs = zip(bits * np.pi, operation.wires, strict=True)
    return [
        g for angle, wire in pairs for g in (qml.RX(angle, [wire]), qml.GlobalPhase(-angle / 2))
    ]


def _as_lazy(kind: type[LazyOperation], rule: Any, operation: Any) -> list[Any]:
    require_values(operation)
    return [kind(*operation.data, wires=operation.wires, rule=rule, name=operation.name)]


_RULES: dict[type, Callable[[Any], list[Any]]] = {
    **dict.fromkeys(preparations.PREPARATIONS, preparations.mottonen),
    qml.BasisState: _basis_state,
    qml.ops.Pow: _power,
    qml.ops.SProd: _by_matrix,
    qml.ops.Sum: _by_matrix,
    qml.SelectPauliRot: _select_rotation,
    qml.FABLE: _fable,
    qml.PrepSelPrep: _prepare_and_select,
    qml.QDrift: _qdrift,
    qml.BlockEncode: _block_encoding,
    qml.BasisRotation: partial(_as_lazy, LazyOperation, lazy.basis_rotation),
    qml.PauliError: _pauli_error,
    qml.GeneralizedAmplitudeDamping: partial(_as_lazy, LazyChannel, lazy.generalized_damping),
    qml.ResetError: partial(_as_lazy, LazyChannel, lazy.reset_error),
    qml.ThermalRelaxationError: partial(_as_lazy, LazyChannel, lazy.thermal_relaxation),
}
"""Rules for operations that have a variable value. For constants, PennyLane's own are right."""
_KINDS: Any = tuple(_RULES)
_MATRICES = qml.QubitUnitary, qml.DiagonalQubitUnitary, qml.SpecialUnitary
_RULES_AT_ANY_VALUES: dict[type, Callable[[Any], list[Any]]] = {
    qml.ops.Exp: _exponential,
    qml.QubitDensityMatrix: _density_matrix,
    qml.Projector: _postselection,
    qml.pulse.ParametrizedEvolution: _pulse,
}


def _loses_phases(operation: Any) -> bool:
    """Return whether it is a BasisRotation whose matrix has a complex dtype but real entries.

    PennyLane's decomposition of such a matrix is wrong.
    """
    if not isinstance(operation, qml.BasisRotation):
        return False
    matrix = np.asarray(math.toarray(operation.data[0]))
    return np.iscomplexobj(matrix) and np.allclose(matrix.imag, 0)


def find_rule(operation: Any) -> Callable[[Any], list[Any]] | None:
    """Return the decomposition rule for an operation, or None if PennyLane's own is to be used."""
    for kind, rule in _RULES_AT_ANY_VALUES.items():
        if isinstance(operation, kind):
            return rule
    if not isinstance(operation, _KINDS):
        return None
    if isinstance(operation, qml.ops.Pow) and isinstance(operation.base, qml.ops.Exp):
        return _power
    exponent = getattr(operation, "z", None)  # PennyLane's powers take no tensor
    is_needed = isinstance(exponent, Tensor) or any(map(is_variable, [*operation.data, exponent]))
    if not is_needed and not _loses_phases(operation):
        return None
    return next(rule for kind, rule in _RULES.items() if isinstance(operation, kind))


def is_decomposed_by_value(operation: Any) -> bool:
    """Return whether PennyLane's decomposition of this type loses derivatives at some values."""
    return isinstance(base_of(operation), (*_KINDS, *_RULES_AT_ANY_VALUES, *_MATRICES))
