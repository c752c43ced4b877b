"""From what a user passes to the inputs of one run."""
