"""Sparse least squares beside GTSAM. Run `python -m benchmarks.least_squares --help`."""

# Nothing is imported here: the process must be pinned before torch or GTSAM size their pools.
