"""Times `jaxq.quantize` against `ggml_quantize_chunk`, with equal threads.

python benchmarks/quantize.py [--types Q4_0 Q8_0] [--shapes 4096x4096] [--numpy]
"""

import argparse
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
from peers import ggml
from timing import THREADS, machine, race

import jaxq

# ggml searches for the scales of IQ4_NL and the K-quants, so jaxq does too.
MATCHES = {
    "Q4_0": {"format": "int4"},
    "Q4_1": {"format": "uint4"},
    "Q5_0": {"format": "int5"},
    "Q8_0": {"format": "int8", "group_size": 32},
    "MXFP4": {"format": "mxfp4"},
    "TQ2_0": {"format": "ternary"},
    "IQ4_NL": {"format": "iq4_nl", "fit": "mse"},
    "Q4_K": {"format": "uint4", "super_group_size": 256, "fit": "mse"},
}
ERROR_LINES = 256


def relative_error(lines: np.ndarray, rounded: np.ndarray) -> float:
    return float(np.linalg.norm(rounded - lines) / np.linalg.norm(lines))


def compare(kind: str, lines: np.ndarray, on_host: bool, pool: ThreadPoolExecutor) -> str:
    """One row of the table, for weights `lines[N, K]`."""
    sample = lines[:ERROR_LINES]
    data = ggml.quantize(sample, kind)
    out = np.zeros((len(lines), data.shape[1]), np.uint8)
    pieces = np.array_split(lines, THREADS), [kind] * THREADS, np.array_split(out, THREADS)
    contestants = {"ggml": [lambda: list(pool.map(ggml.quantize, *pieces))]}
    for axis, w in ((-2, np.ascontiguousarray(lines.T)), (-1, lines)):
        call = functools.partial(
            jaxq.quantize, w if on_host else jnp.asarray(w), axis=axis, **MATCHES[kind]
        )
        q = call()  # Compiles.
        contestants[f"axis={axis}"] = [call]
    theirs, *ours = race(contestants, rounds=3, turn=0.05).values()
    cells = [
        kind,
        f"{lines.shape[1]} x {len(lines)}",
        f"{theirs * 1e3:.0f}",
        *(f"{time * 1e3:.0f} ({theirs / time:.2f}x)" for time in ours),
        f"{relative_error(sample, ggml.dequantize(data, kind)):.4f}",
        f"{relative_error(sample, np.asarray(q[:ERROR_LINES])):.4f}",
        f"{out.nbytes * 8 / q.size:.2f}",
        f"{q.nbytes * 8 / q.size:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=MATCHES, default=list(MATCHES))
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "4096x11008"], metavar="KxN")
    parser.add_argument("--numpy", action="store_true", help="pass jaxq a NumPy array")
    options = parser.parse_args()
    try:
        print(f"{machine()}, {ggml.version()}\n")
    except ImportError as error:
        sys.exit(f"{error}; run pip install llama-cpp-python")
    columns = "ggml ms", "axis=-2 ms", "axis=-1 ms", "ggml error", "error", "ggml bits", "bits"
    print(f"| Type | K x N | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 2)}|")
    with ThreadPoolExecutor(THREADS) as pool:
        for shape in options.shapes:
            depth, count = map(int, shape.split("x"))
            lines = np.random.default_rng(0).standard_normal((count, depth), np.float32)
            for kind in options.types:
                print(compare(kind, lines, options.numpy, pool), flush=True)


if __name__ == "__main__":
    main()
