"""Sparse statevector simulation, on only the basis states that a circuit can reach.

simulator.py describes the method. support.py defines the state's layout, search.py finds the
reachable states, adjoint.py runs the gates and their gradient, and sums.py holds Pauli sums as CSR
matrices. ../subspace gives the other results. rivals.py budgets the search.
"""
