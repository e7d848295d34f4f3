"""Times the product on an NVIDIA GPU beside bfloat16, plain XLA and PyTorch's int4 matmul.

python benchmarks/gpu.py
python benchmarks/gpu.py --cases others --rows 1 64 512 --columns 8192
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves memory for PyTorch.

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import copies_needed

import jaxq

TURN_SECONDS = 0.02
ROUNDS = 7


class Case(NamedTuple):
    format: str
    options: dict[str, Any]
    quantizes_x: bool = False


MAIN = {
    "int4": Case("int4", {"group_size": 128}),
    "int8": Case("int8", {}),
    "FP8": Case("float8_e4m3fn", {}),
    "int8 x int8": Case("int8", {}, quantizes_x=True),
    "FP8 x FP8": Case("float8_e4m3fn", {}, quantizes_x=True),
}
OTHERS = {
    **{name: Case(name, {}) for name in ("int4", "uint4", "mxfp4", "nvfp4", "nf4", "int3", "int6")},
    "as GPTQ has it": Case("uint4", {"group_size": 128, "scale": 0.4, "zero_point": np.uint8(7)}),
    "ternary": Case("ternary", {"group_size": 256}),
    "gradient, int4": Case("int4", {"group_size": 128, "axis": -1}),
}


class Contestant(NamedTuple):
    """`launch` starts `count` products, each on the next copy of the weights."""

    launch: Callable[[], Any]
    count: int
    wait: Callable[[Any], Any] = jax.block_until_ready


def chain_length(rows: int, copies: int) -> int:
    """Enough products in a launch that the host is not what is timed."""
    return max(copies, 48 if rows <= 64 else 8)


def with_jax(product: Callable, x: Any, copies: list[Any]) -> Contestant:
    count = len(copies) if product is plain_xla else chain_length(len(x), len(copies))
    product = jax.jit(product)

    def chain(x, copies):
        corners = []
        for index in range(count):
            # The barriers keep products in sequence, and keep XLA from merging equal ones.
            x, weight = lax.optimization_barrier((x, copies[index % len(copies)]))
            x, result = lax.optimization_barrier((x, product(x, weight)))
            corners.append(result[0, 0])
        return jnp.stack(corners)

    return Contestant(
        functools.partial(jax.jit(chain).lower(x, copies).compile(), x, copies), count
    )


def with_torch(rows: int, depth: int, columns: int) -> Contestant | None:
    try:
        import torch
    except ImportError:
        return None

    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x, weights = random(rows, depth), []
    for _ in range(copies_needed(depth * columns // 2)):
        codes = torch.randint(256, (columns, depth // 2), device="cuda", dtype=torch.uint8)
        packed = torch._convert_weight_to_int4pack(codes, 8)
        weights.append((packed, random(depth // 128, columns, 2)))
    count = chain_length(rows, len(weights)) if rows <= 16 else len(weights)

    def chain() -> None:
        for index in range(count):
            packed, scales = weights[index % len(weights)]
            torch._weight_int4pack_mm(x, packed, 128, scales)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    return Contestant(graph.replay, count, lambda _, kept=chain: torch.cuda.synchronize())


def race(contestants: dict[str, Contestant]) -> dict[str, float]:
    """Median seconds for each product by the clock, launches included. They take turns."""

    def turn(contestant: Contestant, launches: int) -> float:
        start = time.perf_counter()
        contestant.wait([contestant.launch() for _ in range(launches)])
        return (time.perf_counter() - start) / launches

    launches = {
        name: max(int(TURN_SECONDS / min(turn(contestant, 1), turn(contestant, 1))), 1)
        for name, contestant in contestants.items()
    }
    rounds = [
        {name: turn(one, launches[name]) / one.count for name, one in contestants.items()}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in contestants}


def read_bandwidth() -> float:
    """Bytes a second, as XLA adds up an array of 4 GB."""
    array = jax.random.uniform(jax.random.key(0), (1 << 30,))
    return array.nbytes / race({"": Contestant(functools.partial(jax.jit(jnp.sum), array), 1)})[""]


def floats(x: Any, dtype: Any) -> jax.Array:
    return jaxq.dequantize(x, dtype) if isinstance(x, jaxq.QuantizedTensor) else x.astype(dtype)


def plain_xla(x: jax.Array, q: jaxq.QuantizedTensor) -> jax.Array:
    return x @ jaxq.dequantize(q)


def relative_error(x: Any, q: jaxq.QuantizedTensor) -> float:
    """Of the result's last corner, against float64."""
    rows = np.float64(np.asarray(floats(x, jnp.float32))[-8:])
    exact = rows @ np.float64(floats(q, jnp.float32)[:, -512:])
    return np.linalg.norm(np.float64(np.asarray(x @ q)[-8:, -512:]) - exact) / np.linalg.norm(exact)


def rotation(weight: Any) -> list[Any]:
    return [jax.tree.map(jnp.copy, weight) for _ in range(copies_needed(weight.nbytes))]


def compare(cases: dict[str, Case], rows: list[int], depth: int, columns: int, peak: float) -> None:
    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(shape[0]), shape, jnp.bfloat16)

    def quantized(case: Case) -> list[jaxq.QuantizedTensor]:
        return rotation(jaxq.quantize(dense[0], case.format, **case.options))

    def enter(count: int, name: str, product: Callable) -> Contestant:
        x = normal(count, depth)
        if name in cases and cases[name].quantizes_x:
            x = jaxq.quantize(x, cases[name].format, axis=-1)
        # Rounding to bfloat16 gives 1.7e-3.
        if product is jaxq.dot and not (error := relative_error(x, weights[name][0])) < 2e-3:
            raise SystemExit(f"{name} is wrong at {count} rows: relative error {error:.1e}")
        return with_jax(product, x, weights.get(name, dense))

    dense = rotation(normal(depth, columns))
    entries = {"bfloat16": ("bfloat16", jnp.dot)} | {name: (name, jaxq.dot) for name in cases}
    entries |= {f"{n}, plain": (n, plain_xla) for n, case in cases.items() if not case.quantizes_x}
    with ThreadPoolExecutor() as pool:  # All is compiled before anything is timed.
        weights = dict(zip(cases, pool.map(quantized, cases.values()), strict=True))
        entered = {
            count: {label: pool.submit(enter, count, *entry) for label, entry in entries.items()}
            for count in rows
        }

    for count in rows:
        contestants = {label: future.result() for label, future in entered[count].items()}
        # The slow ones race apart, as the power that they draw lowers the clock for a while.
        slow = {label: contestants.pop(label) for label in entries if label.endswith("plain")}
        if peer := with_torch(count, depth, columns):
            slow["PyTorch int4"] = peer
        seconds = race(contestants) | race(slow)
        sizes = {"bfloat16": dense[0].nbytes, "PyTorch int4": depth * columns * 17 // 32}
        sizes |= {name: copies[0].nbytes for name, copies in weights.items()}
        print(f"{depth} x {columns}, {count} rows")
        for name, own in seconds.items():
            if name in sizes:
                plain = seconds.get(f"{name}, plain")
                print(
                    f"  {name:16}{1e6 * own:8.1f} us {seconds['bfloat16'] / own:5.2f}x "
                    f"{sizes[name] / own / peak:4.0%} of bandwidth"
                    + (f"   plain XLA {1e6 * plain:.0f} us" if plain else ""),
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", choices=["main", "others"], default="main")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 512, 2048])
    parser.add_argument("--depth", type=int, default=8192)
    parser.add_argument("--columns", type=int, nargs="+", default=[8192, 28672])
    arguments = parser.parse_args()
    cases = MAIN if arguments.cases == "main" else OTHERS
    peak = read_bandwidth()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, reads {peak / 1e12:.2f} TB/s")
    for columns in arguments.columns:
        compare(cases, arguments.rows, arguments.depth, columns, peak)


if __name__ == "__main__":
    main()
