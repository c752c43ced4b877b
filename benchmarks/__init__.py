"""Times manifold_opt beside its peers. Run `python -m benchmarks --help`."""

# Nothing is imported here: the process must be pinned before torch or JAX size their thread pools.
