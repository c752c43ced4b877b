"""The host's part in a run: beginning it, watching it, and reporting its result."""
