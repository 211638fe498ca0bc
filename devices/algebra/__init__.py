"""The algebra that simulators and the compiler share: Pauli strings, Clifford gates and jets."""
