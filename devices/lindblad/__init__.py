"""The exponential of a Lindblad generator, applied as a series, for `density` and trajectories.

generator.py writes the generator as a sparse matrix (matrix.py), and faber.py applies its
exponential. products.py multiplies by the matrix, on the CPU by the compiled kernel.py.
"""
