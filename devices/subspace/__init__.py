"""What `sparse` and `fermion` share: results from a state on a list of basis states."""
