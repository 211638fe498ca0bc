"""The simulator of density matrices, for noisy circuits."""
