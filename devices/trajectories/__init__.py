"""Samples noise on dense states, for `qt.Trajectories(count)`."""
