"""The circuit builder."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from qtorch.circuit import origins, records, storage, stored, transforms
from qtorch.circuit.blueprint import Affine, Blueprint, Clause, Instruction, Key, Start, keys_in
from qtorch.circuit.channels import CHANNELS, NOISE, Channel, check_probability
from qtorch.circuit.checks import as_integer, as_kraus, as_matrix, as_number, as_tensor, as_wires
from qtorch.circuit.gates import GATES, Gate
from qtorch.circuit.parameter import Expression, Parameter
from qtorch.circuit.substitution import Substitution

AngleLike = float | Expression | Tensor | np.ndarray

_CHANGED_CONDITION = "when: a measurement into a bit that the condition reads must end the block"


@storage.loadable
class Circuit:
    """A list of gates on wires 0..n_wires - 1, of which wire 0 is the most significant bit.

    Each gate is a method that takes its angles and then its wires, and returns the circuit. An
    angle is a number, an expression of Parameter entries, or a live tensor, whose shape is a batch
    shape.

    >>> t = Parameter("t")
    >>> Circuit(2).h(0).cx(0, 1).rz(2 * t + 0.5, 1)
    Circuit(n_wires=2, gates=3, parameters={'t': ()})
    """

    def __init__(self, n_wires: int) -> None:
        self._n_wires = as_integer(n_wires, "Circuit: the number of wires")
        if self._n_wires < 1:
            raise ValueError(f"Circuit: needs at least one wire; got {n_wires}")
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._start: Start | None = None
        self._instructions: list[Instruction] = []
        self._tensors: list[Tensor] = []
        self._weak: set[int] = set()
        """The tensors that were given as lists of numbers, and so have no precision."""
        self._places: dict[int, int] = {}
        """By their ids, where the tensors that expressions hold were last put."""
        self._registers: dict[str, int] = {}
        self._condition: tuple[Clause, ...] = ()
        self._stale_depth = 0
        """The depth of the outermost open `when` whose bits have been measured again, or 0."""

    @property
    def n_wires(self) -> int:
        return self._n_wires

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The Parameters that need a value, by name, in the order of their first use."""
        return {name: Parameter(name, shape) for name, shape in self._shapes.items()}

    @property
    def registers(self) -> dict[str, int]:
        """The number of bits of each classical register, by name."""
        return dict(self._registers)

    @property
    def instructions(self) -> tuple[records.Record, ...]:
        """What has been added, in order, as read-only records.

        >>> (gate,) = Circuit(2).crz(2 * Parameter("t"), 0, 1).instructions
        >>> gate.name, gate.angles, gate.wires
        ('crz', (2 * t,), (0, 1))
        """
        return tuple(records.describe(self._blueprint(), self._tensors))

    def declare(self, *parameters: Parameter) -> Circuit:
        """Accept values for Parameters even if no gate uses them. Using one declares it."""
        for parameter in parameters:
            if not isinstance(parameter, Parameter):
                raise TypeError(f"declare: expected a Parameter; got {type(parameter).__name__}")
        self._declare([(each.name, each.shape) for each in parameters])
        return self

    def prepare(self, amplitudes: Any, normalize: bool = False) -> Circuit:
        """Start from 2**n_wires real or complex amplitudes, given as a Parameter or a tensor.

        Their norm must be 1, unless `normalize` is set. This must come before any gate.
        """
        if self._instructions or self._start is not None or self._condition:
            raise ValueError("prepare: must come once, before any gate")
        is_weak = isinstance(amplitudes, Sequence)
        if not isinstance(amplitudes, Parameter):
            amplitudes = as_tensor(amplitudes, "prepare: the amplitudes")
        shape = tuple(amplitudes.shape)
        if (shape if isinstance(amplitudes, Parameter) else shape[-1:]) != (1 << self._n_wires,):
            raise ValueError(
                f"prepare: {self._n_wires} wires take amplitudes of shape "
                f"({1 << self._n_wires},); got {shape}"
            )
        return self._start_from(amplitudes, normalize, is_weak)

    def _start_from(
        self, amplitudes: Parameter | Tensor, normalize: bool, is_weak: bool = False
    ) -> Circuit:
        """Fewer amplitudes than the state has are its first ones."""
        if isinstance(amplitudes, Parameter):
            self._declare([(amplitudes.name, amplitudes.shape)])
            self._start = Start(amplitudes.name, bool(normalize))
        else:
            self._start = Start(self._add_tensor(amplitudes, is_weak), bool(normalize))
        return self

    def pauli_rot(self, angle: AngleLike, word: str, wires: int | Sequence[int]) -> Circuit:
        """exp(-i angle P / 2), where P has one of the letters I, X, Y and Z on each of `wires`."""
        wires = as_wires(wires, "pauli_rot", self._n_wires)
        if not isinstance(word, str):
            raise TypeError(f"pauli_rot: the word must be a string such as 'XYZ'; got {word!r}")
        if len(word) != len(wires) or set(word) - set("IXYZ"):
            raise ValueError(
                f"pauli_rot: the word needs one of I, X, Y and Z for each of the wires {wires}; "
                f"got {word!r}"
            )
        return self._append("pauli_rot", (angle,), wires, word=word)

    def unitary(self, matrix: Any, wires: int | Sequence[int]) -> Circuit:
        """Apply a unitary matrix, for which the first of `wires` is the most significant bit.

        A matrix that requires grad is differentiated by `diff_method="backprop"`.
        """
        wires = as_wires(wires, "unitary", self._n_wires)
        return self._append(
            "unitary", (), wires, as_matrix(matrix, len(wires), "unitary", "unitary")
        )

    def kraus(self, matrices: Any, wires: int | Sequence[int]) -> Circuit:
        """Apply the channel rho -> sum(K rho K^H). The operators must preserve the trace."""
        wires = as_wires(wires, "kraus", self._n_wires)
        return self._append("kraus", (), wires, as_kraus(matrices, len(wires)))

    def readout_error(self, p: AngleLike, p_of_one: AngleLike | None = None) -> Circuit:
        """Misread every measured bit with probability `p` or, if it is 1, `p_of_one`."""
        self._refuse_second_readout_error()
        if self._condition:
            raise ValueError("readout_error: holds for the whole circuit, so it cannot be in when")
        if isinstance(p_of_one, (int, np.integer)) and p_of_one == 1:
            warnings.warn(
                "readout_error: its second argument is the probability of misreading a 1, and not "
                "a wire, so every 1 will be misread; write 1.0 if you mean that",
                stacklevel=2,
            )
        return self._append("readout_error", (p, p if p_of_one is None else p_of_one), ())

    def register(self, name: str, size: int = 1) -> Circuit:
        """Add a classical register, which starts at 0. Its bit i is worth 2**i."""
        if not isinstance(name, str):
            raise TypeError(f"a register's name must be a string; got {name!r}")
        if not name.isidentifier():
            raise ValueError(f"a register's name must be a Python identifier; got {name!r}")
        if (size := as_integer(size, f"register {name!r}: the size")) < 1:
            raise ValueError(f"register {name!r} needs at least one bit; got {size}")
        self._check_registers({name: size})
        self._registers[name] = size
        return self

    def measure(self, wire: int, register: str, index: int = 0) -> Circuit:
        """Measure a wire, which collapses, into a register's bit. A new register has one bit."""
        wires = as_wires((wire,), "measure", self._n_wires)
        self._require_open_condition()
        if index == 0 and not (isinstance(register, str) and register in self._registers):
            self.register(register)
        bit = self._bit(register, index, "measure")
        return self._append("measure", (), wires, register=register, bit=bit)

    def reset(self, wire: int) -> Circuit:
        """Put a wire back to 0, whatever it held."""
        return self._append("reset", (), as_wires((wire,), "reset", self._n_wires))

    @contextmanager
    def when(
        self, register: str, value: int = 1, index: int | None = None, *, equal: bool = True
    ) -> Iterator[Circuit]:
        """Run what is added in this block only if the register, or its bit `index`, is `value`.

        With `equal=False`, run it only if not. Blocks nest.

        >>> circuit = Circuit(2).h(0).measure(0, "m")
        >>> with circuit.when("m", 1):
        ...     _ = circuit.x(1)
        """
        bit = self._bit(register, 0 if index is None else index, "when")
        size = self._registers[register] if index is None else 1
        value = int(value) if isinstance(value, bool) else as_integer(value, "when: the value")
        if not 0 <= value < 1 << size:
            raise ValueError(f"when: {value} does not fit in {size} bit{'s' * (size > 1)}")
        outer = self._condition
        self._condition += ((register, None if index is None else bit, value, bool(equal)),)
        try:
            yield self
        finally:
            self._condition = outer
            if self._stale_depth > len(outer):
                self._stale_depth = 0

    def append(
        self, /, other: Circuit, wires: int | Sequence[int] | None = None, **values: Any
    ) -> Circuit:
        """Add another circuit, with its wire i on `wires[i]`. The default is the first wires.

        `values` replace the other's Parameters of those names, all at once. Each is numbers or
        expressions in the Parameter's shape, or a live tensor that ends in it. The remaining
        Parameters, and the registers, are the same ones as those of their names here.

        >>> block, x = Circuit(1).ry(Parameter("t"), 0), Parameter("x", 2)
        >>> Circuit(2).append(block, 1, t=x[0] * x[1]).instructions[0].angles
        (x[0] * x[1],)
        """
        if not isinstance(other, Circuit):
            raise TypeError(f"append: expected a Circuit; got {type(other).__name__}")
        wires = as_wires(range(other._n_wires) if wires is None else wires, "append", self._n_wires)
        if len(wires) != other._n_wires:
            raise ValueError(f"append: that circuit has {other._n_wires} wires; got {len(wires)}")
        is_blank = not (self._instructions or self._start or self._condition)
        whole = ["prepare"] * (other._start is not None)
        whole += [i.name for i in other._instructions if i.name == "readout_error"]
        if whole and not (is_blank and wires == tuple(range(self._n_wires))):
            raise ValueError(f"append: a circuit with {whole[0]} must come first, on all wires")
        if values:
            other = other._substituted(values)
        added = list(other._instructions)
        if self._stale_depth or any(
            transforms.changes_condition(i, self._condition) for i in added[:-1]
        ):
            raise ValueError(_CHANGED_CONDITION)
        first = self._take_over(other)
        if other._start is not None:
            key, normalize = other._start
            self._start = Start(key + first if isinstance(key, int) else key, normalize)
        for instruction in added:
            self._push(transforms.moved(instruction, wires, first))
        return self

    def inverse(self) -> Circuit:
        """Return a new circuit that undoes this one."""
        transforms.require_unitary(self._instructions, self._start is not None, "inverse")
        other = copy.copy(self)
        other._instructions = [*map(transforms.inverted, reversed(self._instructions))]
        return other

    def control(self, bits: int | Sequence[int] = 1) -> Circuit:
        """Return a new circuit with control wires in front of this one's wires.

        `bits` is their number, or the bit that each must hold: `control([1, 0])` adds two.
        """
        transforms.require_unitary(self._instructions, self._start is not None, "control")
        if not isinstance(bits, Sequence):
            bits = [1] * as_integer(bits, "control: the number of controls")
        if not bits or any(bit not in (0, 1) for bit in bits):
            raise ValueError(f"control: needs one control or more, each on 0 or 1; got {bits}")
        other = Circuit(len(bits) + self._n_wires)
        other.append(self, range(len(bits), other._n_wires))
        added = tuple(enumerate(map(int, bits)))
        other._instructions = [i._replace(controls=added + i.controls) for i in other._instructions]
        return other

    def _bit(self, register: Any, index: Any, owner: str) -> int:
        if not isinstance(register, str) or register not in self._registers:
            raise ValueError(
                f"{owner}: there is no register {register!r}, only {list(self._registers)}; add "
                "one with register(name, size)"
            )
        index, size = as_integer(index, f"{owner}: a bit's index"), self._registers[register]
        if not 0 <= index < size:
            raise ValueError(
                f"{owner}: bit {index} is outside {register!r}'s bits 0..{size - 1}; "
                "register(name, size) sets their number, before the first use"
            )
        return int(index)

    def _check_registers(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            if (known := self._registers.get(name, size)) != size:
                raise ValueError(f"register {name!r} has size {known} here, and not {size}")

    def _refuse_second_readout_error(self) -> None:
        if any(instruction.name == "readout_error" for instruction in self._instructions):
            raise ValueError("readout_error: this circuit has one already")

    def _require_open_condition(self) -> None:
        if self._stale_depth:
            raise ValueError(_CHANGED_CONDITION)

    def _substituted(self, values: Mapping[str, Any]) -> Circuit:
        """Return a copy in which these values stand for the Parameters of their names."""
        other = copy.copy(self)
        change = Substitution(self._blueprint(), self._tensors, values, other._place)
        other._places = {id(self._tensors[key]): key for key in change.live_angles}
        other._shapes = {}
        other._declare(change.declared)
        other._instructions = [*map(change.apply, self._instructions)]
        if change.start is not None:
            other._start_from(*change.start)
        return other

    def _take_over(self, other: Circuit) -> int:
        """Adopt what another's instructions refer to. Return where its live tensors now begin."""
        self._check_registers(other._registers)
        self._declare(list(other._shapes.items()))
        self._registers.update(other._registers)
        first = len(self._tensors)
        self._weak |= {first + key for key in other._weak}
        self._tensors += list(other._tensors)
        return first

    def _push(self, instruction: Instruction) -> None:
        if self._condition:
            for depth in range(len(self._condition), 0, -1):
                if transforms.changes_condition(instruction, self._condition[:depth]):
                    self._stale_depth = depth
            instruction = instruction._replace(condition=self._condition + instruction.condition)
        self._instructions.append(instruction)

    def _add_tensor(self, tensor: Tensor, is_weak: bool = False) -> int:
        if is_weak:
            self._weak.add(len(self._tensors))
        self._tensors.append(origins.note(tensor))
        return len(self._tensors) - 1

    def _place(self, tensor: Tensor) -> int:
        """Return the key of an expression's tensor, which is added unless it is here already."""
        key = self._places.get(id(tensor), len(self._tensors))
        if key >= len(self._tensors) or self._tensors[key] is not tensor:
            key = self._places[id(tensor)] = self._add_tensor(tensor)
        return key

    def _declare(self, parameters: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        new: dict[str, tuple[int, ...]] = {}
        for name, shape in parameters:
            known = self._shapes[name] if name in self._shapes else new.setdefault(name, shape)
            if known != shape:
                raise ValueError(
                    f"Parameter {name!r} has shape {known} in this circuit, so another of that "
                    f"name cannot have shape {shape}"
                )
        self._shapes.update(new)

    def _append(
        self,
        name: str,
        angles: Sequence[Any],
        wires: tuple[int, ...],
        matrices: np.ndarray | Tensor | None = None,
        controls: tuple[tuple[int, int], ...] = (),
        inverse: bool = False,
        word: str = "",
        **fields: Any,
    ) -> Circuit:
        """Add an Instruction, with further `fields`. A refused one leaves the circuit as it was."""
        self._require_open_condition()
        parameters: list[tuple[str, tuple[int, ...]]] = []
        affines: list[Affine] = []
        n_tensors = len(self._tensors)
        try:
            for angle in angles:
                if isinstance(angle, Expression):
                    parameters += angle._declared()
                    affines.append(angle._as_data(self._place))
                elif type(angle) is not Tensor and (
                    (number := as_number(angle, f"{name}: an angle")) is not None
                ):
                    if name in NOISE:
                        check_probability(number, name)
                    affines.append((number, ()))
                else:
                    tensor = as_tensor(angle, f"{name}: an angle")
                    if tensor.is_complex():
                        raise TypeError(f"{name}: an angle must be real; got {tensor.dtype}")
                    key = self._add_tensor(tensor, isinstance(angle, Sequence))
                    affines.append((0.0, ((key, 0, 1.0),)))
            self._declare(parameters)
        except Exception:
            del self._tensors[n_tensors:]
            self._weak = {key for key in self._weak if key < n_tensors}
            raise
        if isinstance(matrices, Tensor):
            fields["tensor"] = self._add_tensor(matrices)
        elif matrices is not None:
            fields["constant"] = matrices.astype("<c16").tobytes()
        instruction = Instruction(name, tuple(affines), wires, controls, word=word, **fields)
        self._push(transforms.inverted(instruction) if inverse else instruction)
        return self

    def _blueprint(self) -> Blueprint:
        keys: set[Key] = set()
        if any(tensor.ndim for tensor in self._tensors):
            angles = (angle for instruction in self._instructions for angle in instruction.angles)
            keys = set(keys_in(angles))
        batched = frozenset(k for k in keys if isinstance(k, int) and self._tensors[k].ndim)
        shapes: dict[Any, tuple[int, ...]] = dict.fromkeys(range(len(self._tensors)), ())
        for each in self._instructions if shapes else ():
            if each.tensor is not None:
                shapes[each.tensor] = tuple(self._tensors[each.tensor].shape)
        if self._start is not None and isinstance(key := self._start.key, int):
            shapes[key] = tuple(self._tensors[key].shape[-1:])
        return Blueprint(
            self._n_wires,
            tuple(self._shapes.items()),
            self._start,
            tuple(self._instructions),
            batched,
            tuple(self._registers.items()),
            tuple(shapes.items()),
            frozenset(self._weak),
        )

    def __copy__(self) -> Circuit:
        """Return a circuit that grows apart from this one, and shares its live tensors."""
        other = Circuit(self._n_wires)
        other._shapes, other._start = dict(self._shapes), self._start
        other._instructions, other._tensors = list(self._instructions), list(self._tensors)
        other._weak, other._registers = set(self._weak), dict(self._registers)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return storage.stamped(
            n_wires=self._n_wires,
            parameters=dict(self._shapes),
            start=self._start and tuple(self._start),
            gates=[*map(stored.write_instruction, self._instructions)],
            tensors=list(self._tensors),
            weak=sorted(self._weak),
            registers=dict(self._registers),
        )

    def __setstate__(self, data: dict[str, Any]) -> None:
        with storage.opened(data, "Circuit") as data:
            Circuit.__init__(self, data["n_wires"])
            self.declare(*[Parameter(*item) for item in data["parameters"].items()])
            for item in data["registers"].items():
                self.register(*item)
            self._start = data["start"] and Start(*data["start"])
            self._instructions = [stored.read_instruction(*gate) for gate in data["gates"]]
            self._tensors, self._weak = list(data["tensors"]), set(data["weak"])
            stored.check(self._blueprint())

    def __repr__(self) -> str:
        gates = len(self._instructions)
        return f"Circuit(n_wires={self._n_wires}, gates={gates}, parameters={self._shapes})"

    if TYPE_CHECKING:  # the methods of the gates and the channels are added below

        def __getattr__(self, name: str) -> Callable[..., Circuit]: ...


def _gate_method(gate: Gate | Channel) -> Callable[..., Circuit]:
    angles, wires = (gate.angles, gate.wires) if isinstance(gate, Gate) else (("p",), ("wire",))
    names, n_angles = (*angles, *wires), len(angles)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *names)])

    def method(self: Circuit, *args: Any, **keywords: Any) -> Circuit:
        if keywords or len(args) != len(names):
            try:
                args = signature.bind(self, *args, **keywords).args[1:]
            except TypeError as error:
                raise TypeError(f"{gate.name} takes ({', '.join(names)}): {error}") from None
        wires = as_wires(args[n_angles:], gate.name, self._n_wires)
        return self._append(gate.name, args[:n_angles], wires)

    method.__name__, method.__qualname__ = gate.name, f"Circuit.{gate.name}"
    method.__doc__ = f"{gate.summary}."
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


_RECORDS: list[Gate | Channel] = [*GATES.values(), *CHANNELS.values()]
for _gate in _RECORDS:
    setattr(Circuit, _gate.name, _gate_method(_gate))
