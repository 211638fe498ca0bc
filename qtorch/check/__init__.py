"""`qtorch check`, which proves and times the simulators on this machine."""
