"""Times the product on an NVIDIA GPU beside bfloat16, plain XLA and PyTorch's int4 matmul.

python benchmarks/gpu.py
"""

import argparse
import functools
import os
import statistics
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves memory for PyTorch.

import jax
import jax.numpy as jnp
from jax import lax
from timing import copies_needed

import jaxq

DEPTH = 8192
FORMATS = {"int4": 128, "int8": "channel", "float8_e4m3fn": "channel"}
CHAIN = 48  # Products in one launch from the host, which would otherwise be what is timed.


def seconds_each(run) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(3):
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / (3 * CHAIN)

    return statistics.median([once() for _ in range(4)][1:])


def time_jax(product, x: jax.Array, weight) -> float:
    """Seconds for each product by the clock, launches included."""
    copies = [jax.tree.map(jnp.copy, weight) for _ in range(copies_needed(weight.nbytes))]
    product = jax.jit(product)

    @jax.jit
    def chain(x, copies):
        results = []
        for index in range(CHAIN):
            # The barriers keep products in sequence, and keep XLA from merging equal ones.
            x, weight = lax.optimization_barrier((x, copies[index % len(copies)]))
            x, result = lax.optimization_barrier((x, product(x, weight)))
            results.append(result)
        return results

    return seconds_each(functools.partial(chain, x, copies))


def time_torch(rows: int, columns: int) -> float:
    import torch

    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x, weights = random(rows, DEPTH), []
    for _ in range(copies_needed(DEPTH * columns // 2)):
        codes = torch.randint(256, (columns, DEPTH // 2), device="cuda", dtype=torch.uint8)
        weights.append(
            (torch._convert_weight_to_int4pack(codes, 8), random(DEPTH // 128, columns, 2))
        )

    def chain() -> None:
        for index in range(CHAIN):
            packed, scales = weights[index % len(weights)]
            torch._weight_int4pack_mm(x, packed, 128, scales)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()

    class Replay:
        def __init__(self) -> None:
            graph.replay()

        def block_until_ready(self) -> None:
            torch.cuda.synchronize()

    return seconds_each(Replay)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 512, 2048])
    parser.add_argument("--columns", type=int, nargs="+", default=[8192, 28672])
    arguments = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for columns in arguments.columns:
        w = jax.random.normal(jax.random.key(0), (DEPTH, columns), jnp.bfloat16)
        weights = {name: jaxq.quantize(w, name, group_size=size) for name, size in FORMATS.items()}
        for rows in arguments.rows:
            x = jax.random.normal(jax.random.key(1), (rows, DEPTH), jnp.bfloat16)
            dense = time_jax(jnp.dot, x, w)
            print(f"{DEPTH} x {columns}, {rows} rows")
            print(f"  {'bfloat16':14}{1e6 * dense:8.1f} us")
            for name, q in weights.items():
                exact = jnp.dot(
                    x.astype(jnp.float32), jaxq.dequantize(q, jnp.float32), precision="highest"
                )
                error = jnp.linalg.norm(x @ q - exact) / jnp.linalg.norm(exact)
                if not error < 2e-3:  # Rounding to bfloat16 gives 1.7e-3.
                    raise SystemExit(f"{name} is wrong: relative error {error:.1e}")
                ours = time_jax(jaxq.dot, x, q)
                plain = time_jax(lambda x, q: x @ jaxq.dequantize(q), x, q)
                print(
                    f"  {name:14}{1e6 * ours:8.1f} us {dense / ours:5.2f}x "
                    f"{q.nbytes / ours / 1e12:5.2f} TB/s   plain XLA {1e6 * plain:.1f} us",
                    flush=True,
                )
            if rows <= 64:  # PyTorch's kernel is meant for few rows.
                try:
                    print(f"  {'PyTorch int4':14}{1e6 * time_torch(rows, columns):8.1f} us")
                except ImportError:
                    print("  PyTorch is not installed")


if __name__ == "__main__":
    main()
