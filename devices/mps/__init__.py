"""The state as a chain of small tensors, one for each wire."""
