"""Exact simulation of circuits that conserve particles, on a matrix of spin strings.

simulator.py describes the method. recognition.py rewrites a program as transitions between
determinants (transitions.py), and sector.py finds the conserved counts. schedule.py groups the
transitions into passes, and tables.py lays those out for kernel.py, which launcher.py runs. plan.py
and run.py put the gates, the orbital rotations (orbitals.py) and the observables together.
"""
