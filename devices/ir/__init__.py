"""The intermediate representation (IR): the typed operations and readouts that simulators run.

A Program (program.py) maps input arrays to one output array for each readout, or requested result
(readouts.py), by applying its operations (operations.py) to |0...0> or to a given state. gates.py
defines the named gates, lowering.py rewrites them as simpler operations, and serial.py stores a
Program as text.

A wire is a qubit or a classical bit. Wire 0 is the most significant bit of a basis state's index.
Every input and output is an array of real numbers; a complex array is stored as (real, imaginary)
pairs. Sizes and shapes in the IR are those of one row, which is one sample of the batch.
"""

# Every name that is imported here is exported.
# mypy: implicit-reexport
# ruff: noqa: F401

from qtorch.devices.algebra.paulis import PauliString
from qtorch.devices.ir.operations import (
    STRUCTURED,
    WIDEST_MULTI_RZ,
    Angle,
    AxisRotation,
    Channel,
    Clifford,
    Conditional,
    ConstantMatrix,
    Controls,
    Depolarizing,
    Evolution,
    Excitation,
    Factor,
    FusedMatrix,
    FusedOneQubitGate,
    Gate,
    InputKraus,
    InputMatrix,
    Kraus,
    Lindblad,
    MeasureOrReset,
    MixedPreparation,
    MultiRZ,
    NamedGate,
    OneQubitChannel,
    Operation,
    OrbitalRotation,
    PauliGadget,
    PauliRotation,
    Postselection,
    Pure,
    ReadoutError,
    Snapshot,
    StatePreparation,
    Unitary,
    XGate,
    angles_of,
    gadgets_of,
    key_of,
)
from qtorch.devices.ir.program import Program
from qtorch.devices.ir.readouts import (
    Amplitudes,
    Counts,
    Expectations,
    Moments,
    NativeState,
    Probabilities,
    Readout,
    ReducedDensityMatrix,
    Samples,
    StateBuffer,
    read_wires,
)
