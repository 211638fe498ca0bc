"""A whole simulator in one folder, for test_new_simulator.py."""
