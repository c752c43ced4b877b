"""Saving a solve's state, and going on from it."""
