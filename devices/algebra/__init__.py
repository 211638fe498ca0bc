"""What simulators and the compiler share: Pauli strings, Cliffords, fermions, graphs and jets."""
