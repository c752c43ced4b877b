"""Python imports this at start-up when its folder is on PYTHONPATH, and so do child processes."""

from tests.emulator import imports

imports.watch()
