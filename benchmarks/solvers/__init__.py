"""Times each solver beside its peers and the others. Run `python -m benchmarks.solvers --help`."""

# Nothing is imported here: the process must be pinned before torch or JAX size their thread pools.
