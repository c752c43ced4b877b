"""What `scripts/gpu` runs: the GPU tests and the timings, against the clock, into a report."""
