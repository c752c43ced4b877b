"""What all solvers share: options, compiling, stopping, and the result."""
