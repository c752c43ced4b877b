"""The ways to run an iteration. All offer the interface in `interface.py`."""

NAMES = ("auto", "native", "replay", "eager")
