"""A line on stderr for work that turns out to be long."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 5.0


class Progress:
    """Call it with how many `units` are done."""

    def __init__(self, task: str, total: int, units: str) -> None:
        self._line = lambda done: f"{task}: {done} of {total} {units}"
        self._last = time.monotonic()

    def __call__(self, done: int) -> None:
        if time.monotonic() - self._last > _QUIET_SECONDS:
            print(self._line(done), file=sys.stderr, flush=True)
            self._last = time.monotonic()


def progress(items: Sequence[Item], task: str, units: str) -> Iterator[Item]:
    report = Progress(task, len(items), units)
    for done, item in enumerate(items):
        report(done)
        yield item
