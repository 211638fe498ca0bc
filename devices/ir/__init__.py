"""The intermediate representation (IR): the typed operations and readouts that simulators run.

Wire 0 is the most significant bit of a basis state's index. Every input and output is an array of
real numbers; a complex array is stored as (real, imaginary) pairs.
"""

# Every name that is imported here is exported.
# mypy: implicit-reexport
# ruff: noqa: F401

from qtorch.devices.algebra.paulis import Word
from qtorch.devices.ir.operations import (
    STRUCTURED,
    WIDEST_PHASE,
    Angle,
    Block,
    Channel,
    Clifford,
    Collapse,
    Conditional,
    Controls,
    Dense,
    Depolarizing,
    Evolution,
    Excitation,
    Factor,
    Flip,
    Gate,
    InputKraus,
    InputMatrix,
    Kraus,
    Misreading,
    NamedGate,
    Noise,
    Operation,
    PauliRotation,
    Phase,
    Postselection,
    Preparation,
    Product,
    Pure,
    Rotation,
    Turn,
    Unitary,
    angles_of,
    rotations_of,
)
from qtorch.devices.ir.program import Program
from qtorch.devices.ir.readouts import (
    Amplitudes,
    Counts,
    Density,
    Expectations,
    Moments,
    OwnState,
    Probabilities,
    Readout,
    Samples,
    Slots,
    read_wires,
)
