"""Time everything that users call beside its dense or NumPy equivalent, and rank the gaps."""

import argparse
import dataclasses
import functools
import re
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Calls, machine, race
from uses import PARTS, Use, Weight, normal

import jaxq

# Both sides cycle through as many copies of each weight as fill this in float32, like layers.
_ROTATION_BYTES, _MOST_COPIES = 64 << 20, 32
_TARGET = 0.95
_compilations: list[float] = []


@dataclasses.dataclass(frozen=True)
class Finding:
    """A use's medians. `compilations` are those of the first call, `recompilations` later ones."""

    name: str
    seconds: float
    their_seconds: float
    first_call_seconds: float
    compilations: int
    recompilations: int
    temporary_bytes: int

    @property
    def speed(self) -> float:
        return self.their_seconds / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.speed:6.2f}x {1e6 * self.seconds:9.0f} {1e6 * self.their_seconds:9.0f} "
            f"{self.first_call_seconds:8.2f} {self.compilations:5}+{self.recompilations} "
            f"{self.temporary_bytes / 1e6:8.2f}  {self.name}"
        )


def _count_compilation(event: str, seconds: float, **_: Any) -> None:
    if event.endswith("backend_compile_duration"):
        _compilations.append(seconds)


@functools.lru_cache(2)
def _copies(weight: Weight) -> tuple[list[Any], list[Any]]:
    q = jaxq.quantize(normal(*weight.shape), weight.format, axis=weight.axis)
    count = min(_ROTATION_BYTES // (4 * q.size), _MOST_COPIES - 1)

    def copies(tree: Any) -> list[Any]:
        return [tree, *(jax.device_put(jax.tree.map(np.array, tree)) for _ in range(count))]

    return copies(q), copies(jaxq.dequantize(q))


def _argument(given: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(given, Weight):
        return _copies(given)
    return ([given() if callable(given) else jnp.asarray(given)],) * 2


def _calls(function: Any, arguments: list[list[Any]]) -> Calls:
    turns = range(max(map(len, arguments)))
    return [functools.partial(function, *(a[turn % len(a)] for a in arguments)) for turn in turns]


def _check(use: Use, result: Any, expected: Any) -> None:
    tolerance = 1e-2 if result.dtype == jnp.bfloat16 else 1e-4
    result, expected = (np.asarray(x, np.float32) for x in (result, expected))
    if not np.abs(result - expected).max() <= tolerance * np.abs(expected).max():
        sys.exit(f"{use.name}: the result differs from its equivalent's")


def measure(use: Use, rounds: int) -> Finding:
    our_arguments, their_arguments = map(list, zip(*map(_argument, use.arguments), strict=True))
    # A new function each time, so that no use profits from another's compilation.
    stage = (lambda f: jax.jit(functools.partial(f))) if use.jit else (lambda f: f)
    call = stage(use.call)
    ours = _calls(call, our_arguments)
    theirs = _calls(stage(use.equivalent or use.call), their_arguments)
    expected = jax.block_until_ready(theirs[0]())

    before, start = len(_compilations), time.perf_counter()
    result = jax.block_until_ready(ours[0]())
    first_call, after = time.perf_counter() - start, len(_compilations)
    if use.same:
        _check(use, result, expected)
    times = race({"ours": ours, "theirs": theirs}, rounds, 0.02, 1, {"ours": "", "theirs": ""})
    counts = after - before, len(_compilations) - after
    compiled = (call if use.jit else jax.jit(call)).lower(*(a[0] for a in our_arguments)).compile()
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return Finding(use.name, times["ours"], times["theirs"], first_call, *counts, temporary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--match", default="", help="a regular expression for the uses' names")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    uses = [use for part in options.parts for use in PARTS[part]()]
    uses = [use for use in uses if re.search(options.match, use.name)]
    jax.monitoring.register_event_duration_secs_listener(_count_compilation)

    findings = sorted((measure(use, options.rounds) for use in uses), key=lambda f: f.speed)
    print(machine())
    print(f"{sum(f.speed >= _TARGET for f in findings)} of {len(findings)} reach {_TARGET}x")
    print("  speed        us  their us  first s compiles  temp MB")
    print(*findings, sep="\n")


if __name__ == "__main__":
    main()
