"""Measurements to readouts, and their outputs back to results."""
