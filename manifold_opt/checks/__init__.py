"""The tests that users run on their own derivatives, retractions and manifolds.

Each takes what a solver would, evaluates it in eager torch, and gives a report. None compiles.
"""
