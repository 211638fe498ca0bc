"""Simulates only the amplitudes that a circuit can reach."""
