"""Two independent streams of work on a CPU.

JAX runs the calls that one thread makes in order, and those of different threads side by side. A
layer's operations are too short to share well between cores, so two chunks of a prompt, or two
halves of a batch, each take a lane.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxq.support.compiling import wide_jit

Result = TypeVar("Result")

_second = ThreadPoolExecutor(1, "jaxq-lane")


def most_lanes() -> int:
    return 2 if jax.default_backend() == "cpu" else 1


def on_lane(lane: int, function: Callable[..., Result], *args: Any) -> Result:
    """Lane 0 is the caller's thread, where compilation happens and Ctrl-C arrives."""
    pending = None
    if lane:
        # Python closes every pool when the main thread ends, though other threads go on.
        with contextlib.suppress(RuntimeError):
            pending = _second.submit(function, *args)
    return function(*args) if pending is None else pending.result()


@functools.cache
def for_lanes(function: Callable[..., Any], lanes: int, **options: Any) -> Callable[..., Any]:
    """`function` compiled to run on so many lanes at once. Its first argument is static."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return wide_jit(function, one_thread=lanes == cores, static_argnums=0, **options)
