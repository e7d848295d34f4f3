"""CPU figures beside the matrix of `cpu.py`: Qwix, `vmap`, dequantizing and vector instructions.

python benchmarks/extras.py
"""

import functools
import platform
import shutil

import jax
import jax.numpy as jnp
import numpy as np
from peers import Product, qwix
from products import TOLERANCES, Jitted, Weights, jaxq_dot, relative_error
from timing import machine, race
from vectorization import count_multiplies

import jaxq

SHAPES = [(4096, 11008), (4096, 4096)]
GROUP_SIZE = 32


def report(what: str, measured: str, target: str = "", met: bool | None = None) -> None:
    verdict = {None: "", True: "met", False: "MISSED"}[met]
    print(f"  {what:<44}{measured:<34}{target:<12}{verdict}", flush=True)


def report_ratio(what: str, ours: float, theirs: float, target: float | None = None) -> None:
    measured = f"{theirs / ours:6.2f}x  {1e3 * ours:8.3f} vs {1e3 * theirs:.3f} ms"
    if target is None:
        report(what, measured)
    else:
        report(what, measured, f"{target:g}x", theirs / ours >= target)


def check_and_race(products: dict[str, Product], x: np.ndarray) -> dict[str, float]:
    contestants = {name: product.calls(x) for name, product in products.items()}
    for name, calls in contestants.items():
        error = relative_error(calls[0](), x, products[name].weights)
        if not error < TOLERANCES["float"]:
            raise SystemExit(f"{name} is wrong at {len(x)} rows: relative error {error:.1e}")
    return race(contestants)


def products(depth: int, columns: int) -> None:
    print(f"{depth} x {columns}, int4 in groups of {GROUP_SIZE}, float activations")
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape, np.float32) for shape in [(depth, columns), (16, depth)])
    packed = Weights(jaxq.quantize(w, "int4", group_size=GROUP_SIZE))
    ours = jaxq_dot(packed, "float")

    turned = Weights(jnp.asarray(w))
    turned.copies = [copy.T for copy in turned.copies]
    others: dict[str, Product] = {"dense [out, in]": Jitted(lambda x, w: (w @ x[0])[None], turned)}
    try:
        others["Qwix"] = qwix.Dot(w, GROUP_SIZE)
    except ImportError as error:
        report("1 row, against Qwix", f"not run: {str(error).split(' (')[0]}")
    times = check_and_race({"jaxq": ours, **others}, x[:1])
    for name in others:
        target = 40 if name == "Qwix" else None
        report_ratio(f"1 row, against {name}", times["jaxq"], times[name], target)

    times = check_and_race(
        {"batch": ours, "vmap": Jitted(jax.vmap(jaxq.dot, (0, None)), packed)}, x
    )
    report_ratio(f"{len(x)} rows, vmap, against the same batch", times["vmap"], times["batch"])


def dequantization() -> None:
    print("Dequantizing 1024 x 1024 int4 weights in groups of 64")
    w = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    q = jaxq.quantize(w, "int4", group_size=64)
    # The baselines get the layout that suits them: each group's bytes side by side.
    data = np.asarray(jaxq.pack(q.codes.T, "int4", offset_binary=True)).reshape(-1, 32)
    scales = np.asarray(q.scale.T, np.float32).reshape(-1, 1)

    def with_numpy() -> np.ndarray:
        codes = np.empty((len(data), 64), np.int8)
        codes[:, 0::2], codes[:, 1::2] = data & 15, data >> 4
        return (codes - 8) * scales

    def with_a_loop() -> list[float]:
        groups = zip(data.tolist(), scales.ravel().tolist(), strict=True)
        return [((b >> s & 15) - 8) * scale for run, scale in groups for b in run for s in (0, 4)]

    floats = jaxq.dequantize(q)
    for baseline in (with_numpy, with_a_loop):
        np.testing.assert_array_equal(np.reshape(baseline(), w.shape).T, floats)
    target = np.empty_like(w)
    times = race(
        {
            "jaxq": [functools.partial(jaxq.dequantize, q)],
            "NumPy": [with_numpy],
            "a scalar Python loop": [lambda: len(with_a_loop())],
            "copying the floats": [functools.partial(np.copyto, target, w)],
        }
    )
    ours = times.pop("jaxq")
    for name, theirs in times.items():
        report_ratio(f"against {name}", ours, theirs, 4 if name == "NumPy" else None)


def vector_instructions() -> None:
    print("Machine code of the one-row kernels, from XLA's dump")
    if platform.machine() != "x86_64" or not shutil.which("objdump"):
        report("multiplies", "not run: needs x86-64 and objdump")
        return
    for activations in (None, "int8"):
        vector, scalar, commonest = count_multiplies(activations)
        what = f"{activations or 'float'}: mostly {commonest}"
        report(what, f"{vector} vector, {scalar} scalar multiplies", "vector", vector >= 32)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print(machine())
    for shape in SHAPES:
        products(*shape)
    dequantization()
    vector_instructions()


if __name__ == "__main__":
    main()
