"""What has become of each test, in files that many processes share and that outlast them all."""

import hashlib
import json
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

WAITING, UNFINISHED, PASSED, SKIPPED = "not run", "unfinished", "passed", "skipped"
UNCHECKED = "passed but not yet cleared by the sanitizer"
_MOST_LISTED = 40


class Entry(NamedTuple):
    test: str
    outcome: str
    detail: str
    worker: str  # The name of the log that holds its output.
    time: float


class Outcomes:
    def __init__(self, folder: Path) -> None:
        self._journal, self._claims = folder / "outcomes.jsonl", folder / "claims"

    def claim(self, test: str) -> bool:
        """True for just one of the processes that ask."""
        try:
            (self._claims / hashlib.sha256(test.encode()).hexdigest()).mkdir(parents=True)
        except FileExistsError:
            return False
        return True

    def record(self, test: str, outcome: str, detail: str = "", worker: str = "") -> None:
        line = json.dumps(Entry(test, outcome, detail, worker, time.time())._asdict()) + "\n"
        file = os.open(self._journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.write(file, line.encode())  # In one call, so that no two lines mix.
        os.close(file)

    def latest(self) -> list[Entry]:
        entries: dict[str, Entry] = {}
        for line in self._journal.read_text().splitlines() if self._journal.exists() else []:
            with suppress(json.JSONDecodeError):  # It is being written.
                entry = Entry(**json.loads(line))
                # One worker may list a test after another has taken it.
                if entry.outcome != WAITING or entry.test not in entries:
                    entries[entry.test] = entry
        return list(entries.values())

    def succeeded(self) -> bool:
        """Skips alone are no success: all tests skip if they see no card."""
        return {entry.outcome for entry in self.latest()} - {SKIPPED} == {PASSED}

    def summary(self) -> list[str]:
        entries = self.latest()
        totals = Counter(entry.outcome for entry in entries)
        lines = [", ".join(f"{n} {outcome}" for outcome, n in totals.items()) or "no test ran"]
        bad = [entry for entry in entries if entry.outcome not in (PASSED, SKIPPED, WAITING)]
        lines += [f"{e.outcome}: {e.test} ({e.worker}) {e.detail}".strip() for e in bad]
        if len(bad) > _MOST_LISTED:
            lines[1 + _MOST_LISTED :] = [f"{len(bad) - _MOST_LISTED} more are in outcomes.jsonl"]
        skips = Counter(entry.detail for entry in entries if entry.outcome == SKIPPED)
        return [*lines, *(f"{n} skipped: {reason}" for reason, n in skips.items())]
