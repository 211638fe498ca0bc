"""Where pickles of earlier releases look for the PennyLane device."""
