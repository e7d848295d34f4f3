"""Timing that neither a cache nor a drifting machine can flatter."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax

# Calls that do the same work, each on its own copy of the weights.
Calls = Sequence[Callable[[], object]]

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Each contestant cycles through this many bytes of weights, so no cache still holds the next copy.
ROTATION_BYTES = 256 << 20


def copies_needed(nbytes: int) -> int:
    return max(2, -(-ROTATION_BYTES // nbytes))


def race(contestants: Mapping[str, Calls], rounds: int = 9, turn: float = 0.1) -> dict[str, float]:
    """Median seconds per call. Contestants take turns of `turn` seconds, to share any drift."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    position = dict.fromkeys(contestants, 0)

    def call(name: str) -> float:
        position[name] = (position[name] + 1) % len(contestants[name])
        start = time.perf_counter()
        jax.block_until_ready(contestants[name][position[name]]())
        return time.perf_counter() - start

    for _ in range(rounds):
        for name in contestants:
            time.sleep(0.05)  # The last contestant's threads stop spinning.
            call(name)
            deadline = time.perf_counter() + turn
            times = [call(name)]
            while time.perf_counter() < deadline:
                times.append(call(name))
            samples[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in samples.items()}


def machine() -> str:
    name, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if info.exists():
        pairs = (line.partition(":") for line in info.read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
        flags = [flag for flag in ("avx2", "avx512f") if flag in fields.get("flags", "").split()]
        name = ", ".join([fields.get("model name", name), *flags])
    return f"{name}, {THREADS} threads, JAX {jax.__version__}"
