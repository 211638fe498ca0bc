"""Reads and writes OpenQASM 2 and 3."""
