"""What the simulators of a dense statevector share."""
