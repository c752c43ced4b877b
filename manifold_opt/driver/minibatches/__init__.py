"""The host's part in solves whose steps see only some of the data."""
