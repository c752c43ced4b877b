"""Python imports this at start-up when its folder is on PYTHONPATH, and so do child processes."""

from tests.emulator import imports, sanitizers

imports.watch()
sanitizers.keep_reports_visible()
