"""The tests that users run on their own derivatives, retractions and manifolds."""
