"""Runs torch code on real tensors, and writes down a tape of what it does."""
