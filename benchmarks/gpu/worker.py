"""A pytest plugin, with which a process runs whichever test no other has taken yet.

workers.py starts these processes. One ends when no test is left, or its device is spoiled.
"""

import sys
from pathlib import Path

import pytest

from .outcomes import PASSED, SKIPPED, UNCHECKED, UNFINISHED, WAITING, Outcomes


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="the folder that all workers share")
    parser.addoption("--worker-name", help="the name of this worker's log")
    parser.addoption("--sample", type=int, help="run only so many tests, evenly spread")
    parser.addoption("--sanitized", action="store_true", help="run one test, and end")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker(config))


class _Worker:
    def __init__(self, config: pytest.Config) -> None:
        self._options, self._outcomes = config.option, Outcomes(config.option.outcomes)
        self._reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._conclude(report.nodeid, report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = session.items
        count = min(self._options.sample or len(items), len(items))
        items = [items[i * len(items) // count] for i in range(count)]
        if not any(entry.outcome == WAITING for entry in self._outcomes.latest()):
            for item in items:
                self._outcomes.record(item.nodeid, WAITING)
        for item in (item for item in items if self._outcomes.claim(item.nodeid)):
            if not self._run(item) or self._options.sanitized:
                break
        return True

    def _run(self, item: pytest.Item) -> bool:
        """Whether the device is fit for another test."""
        self._record(item.nodeid, UNFINISHED)
        self._reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        worst = max(self._reports, key=lambda report: (report.failed, report.skipped))
        fault = _device_fault()
        if fault and not worst.failed:
            self._record(item.nodeid, "failed", f"It left the device spoiled: {fault}")
        else:
            self._conclude(item.nodeid, worst)
        return not fault

    def _conclude(self, test: str, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            # Now, since a worker that is killed never prints its summary.
            print(f"\n{test}", report.longreprtext, report.capstdout, report.capstderr, sep="\n")
            lines = report.longreprtext.splitlines() or [""]
            error = next((line[1:] for line in lines if line.startswith("E ")), lines[-1])
            self._record(test, "failed", error.strip()[:200])
        elif report.skipped:
            why = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self._record(test, SKIPPED, why.removeprefix("Skipped: "))
        else:
            self._record(test, UNCHECKED if self._options.sanitized else PASSED)

    def _record(self, test: str, outcome: str, detail: str = "") -> None:
        self._outcomes.record(test, outcome, detail, self._options.worker_name)


def _device_fault() -> str | None:
    """After a fault in a kernel, every later call to CUDA in the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return repr(error)[:200]
    return None
