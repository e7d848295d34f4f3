"""Compare `jaxq.encode` with `ml_dtypes` on every float32, for the two main FP8 formats.

    python benchmarks/sweep_fp8.py [--start 0] [--stop 256]

The inputs are cut into 256 parts by their top byte. The exit status is 1 if any result differs.
"""

import argparse
import sys

import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jaxq

FORMATS = ("float8_e4m3fn", "float8_e5m2")
PARTS = 256
PART_SIZE = 2**32 // PARTS
CHUNK_SIZE = 2**20  # Small enough to stay in cache.


def count_mismatches(x: np.ndarray, name: str) -> dict[bool, int]:
    """How many of `x` encode wrongly, for each value of `saturate`. All NaN codes count as one."""
    dtype = np.dtype(getattr(ml_dtypes, name))
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    largest = float(ml_dtypes.finfo(dtype).max)
    clipped = np.clip(x, -largest, largest)
    if np.isinf(values).any():
        clipped = np.where(np.isinf(x), x, clipped)

    counts, on_device = {}, jnp.asarray(x)
    for saturate, source in ((False, x), (True, clipped)):
        actual = np.asarray(jaxq.encode(on_device, name, saturate))
        with np.errstate(invalid="ignore", over="ignore"):
            expected = source.astype(dtype).view(np.uint8)
        differ = actual != expected
        both_nan = np.isnan(values[actual[differ]]) & np.isnan(values[expected[differ]])
        counts[saturate] = int((~both_nan).sum())
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--start", type=int, default=0, help="the first part")
    parser.add_argument("--stop", type=int, default=PARTS, help="the part after the last")
    args = parser.parse_args()
    if not 0 <= args.start < args.stop <= PARTS:
        parser.error(f"0 <= start < stop <= {PARTS} must hold")

    totals = {(name, saturate): 0 for name in FORMATS for saturate in (False, True)}
    offsets = np.arange(CHUNK_SIZE, dtype=np.uint32)
    for first in range(args.start * PART_SIZE, args.stop * PART_SIZE, CHUNK_SIZE):
        x = (offsets + np.uint32(first)).view(np.float32)
        for name in FORMATS:
            for saturate, count in count_mismatches(x, name).items():
                totals[name, saturate] += count

    inputs = (args.stop - args.start) * PART_SIZE
    for (name, saturate), count in totals.items():
        print(f"{name} saturate={saturate}: {count} mismatches in {inputs:,} inputs")
    return int(any(totals.values()))


if __name__ == "__main__":
    sys.exit(main())
