"""Timing that neither a cache nor a drifting machine can flatter."""

import contextlib
import itertools
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax

# Calls that do the same work, each on its own copy of the weights.
Calls = Sequence[Callable[[], object]]

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Each contestant cycles through this many bytes of weights, so no cache still holds the next copy.
ROTATION_BYTES = 256 << 20
_LONG_CALL = 0.025
_THREAD_FOLDER = Path("/proc/self/task")
_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_vnni": "VNNI",
    "avx_vnni": "AVX-VNNI",
    "amx_int8": "AMX",
}


def copies_needed(nbytes: int) -> int:
    return max(2, -(-ROTATION_BYTES // nbytes))


def _others_running() -> bool:
    states = []
    for thread in _THREAD_FOLDER.iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            states.append((thread / "stat").read_text().rpartition(")")[2][1:2])
    return states.count("R") > 1


def _settle() -> None:
    """Wait for the last contestant's idle threads, which spin for 1 to 100 ms, to go to sleep."""
    if not _THREAD_FOLDER.exists():
        time.sleep(0.05)
        return
    deadline = time.perf_counter() + 0.2
    while _others_running() and time.perf_counter() < deadline:
        time.sleep(0.001)


def _turn(calls: Iterator[Callable[[], object]], seconds: float) -> float:
    times: list[float] = []
    spent = 0.0
    # The first call wakes the threads, so it counts only if it is long enough for that to be lost.
    while spent < (seconds if len(times) > 1 else max(seconds, _LONG_CALL)):
        call, start = next(calls), time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return statistics.median(times[1:] or times)


def race(
    contestants: Mapping[str, Calls],
    rounds: int = 9,
    turn: float = 0.1,
    budget: float = math.inf,
    pools: Mapping[str, str] | None = None,
) -> dict[str, float]:
    """Median seconds per call. Contestants take turns of `turn` seconds, to share any drift.

    Args:
        budget: Seconds after which no new round starts, once there have been three.
        pools: Whose threads each contestant runs on. Those that share them need no pause between.
    """
    pool = {name: name for name in contestants} | dict(pools or {})
    order = sorted(contestants, key=pool.__getitem__)
    calls = {name: itertools.cycle(contestants[name]) for name in contestants}
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    deadline = time.perf_counter() + budget
    for done in range(rounds):
        if done >= 3 and time.perf_counter() > deadline:
            break
        for _, names in itertools.groupby(order, pool.__getitem__):
            _settle()
            for name in names:
                samples[name].append(_turn(calls[name], turn))
    return {name: statistics.median(times) for name, times in samples.items()}


def machine() -> str:
    name, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if info.exists():
        pairs = (line.partition(":") for line in info.read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
        name = fields.get("model name", name)
        if flags := fields.get("flags", "").split():
            features = [label for flag, label in _FEATURES.items() if flag in flags]
            if not any("VNNI" in feature for feature in features):
                features.append("no VNNI")
            name += f" (family {fields.get('cpu family')}, {', '.join(features)})"
    return f"{name}, {THREADS} threads, JAX {jax.__version__}"
