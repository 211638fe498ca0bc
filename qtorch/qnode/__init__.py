"""Binds tensors to a circuit: shapes, batches, dtypes and the choice of simulator."""
