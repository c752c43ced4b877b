"""Tests that run on the emulated card. test_emulator.py starts them with scripts/emulate."""
