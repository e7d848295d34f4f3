"""A line on stderr for work that turns out to be long."""

import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 5.0


def progress(items: Sequence[Item], path: Path) -> Iterator[Item]:
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > _QUIET_SECONDS:
            print(f"{path.name}: {done} of {len(items)} tensors read", file=sys.stderr, flush=True)
            last = time.monotonic()
        yield item
