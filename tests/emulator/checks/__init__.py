"""Tests that run on the emulated card. tests/test_emulator.py starts them with scripts/emulate."""
