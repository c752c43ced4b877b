"""Tests that need cuda:0. Without a card they run under scripts/emulate."""
