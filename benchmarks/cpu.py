"""Times the int4 product on a CPU beside its peers, and prints each figure with its target.

pip install ".[bench]"
python benchmarks/cpu.py
"""

import argparse
import functools
import platform
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
from peers import ort, qwix
from timing import Calls, copies_needed, machine, race
from vectorization import count_multiplies

import jaxq

SHAPES = [(4096, 11008), (4096, 4096)]
ROWS = [1, 2, 4, 8, 16, 32, 64, 128, 512]
GROUP_SIZE = 32
TOLERANCES = {"int8": 1e-2, "Qwix": 0.2, "ONNX Runtime": 0.2}  # They round their own way.


def report(what: str, measured: str, target: str = "", met: bool | None = None) -> None:
    verdict = {None: "", True: "met", False: "MISSED"}[met]
    print(f"  {what:<44}{measured:<34}{target:<12}{verdict}", flush=True)


def report_ratio(what: str, ours: float, theirs: float, target: float | None = None) -> None:
    measured = f"{theirs / ours:6.2f}x  {1e3 * ours:8.3f} vs {1e3 * theirs:.3f} ms"
    if target is None:
        report(what, measured)
    else:
        report(what, measured, f"{target:g}x", theirs / ours >= target)


def rotated(function, x: jax.Array, copies: list) -> Calls:
    return [functools.partial(function, x, copy) for copy in copies]


def products(depth: int, columns: int, row_counts: list[int]) -> None:
    print(f"{depth} x {columns}, int4 in groups of {GROUP_SIZE}")
    rng = np.random.default_rng(0)
    q = jaxq.quantize(rng.standard_normal((depth, columns), np.float32), "int4")
    w = jaxq.dequantize(q)
    packed, dense = (
        [jax.tree.map(jnp.copy, a) for _ in range(copies_needed(a.nbytes))] for a in (q, w)
    )
    exact_weights = np.asarray(w, np.float64)
    compile_times, temporaries = [], []

    for rows in row_counts:
        x = jnp.asarray(rng.standard_normal((rows, depth), np.float32))
        contestants = {"dense": rotated(jax.jit(jnp.dot), x, dense)}
        for activations in (None, "int8"):
            dot = jax.jit(functools.partial(jaxq.dot, activations=activations))
            start = time.perf_counter()
            compiled = dot.lower(x, q).compile()
            compile_times.append(time.perf_counter() - start)
            temporaries.append(compiled.memory_analysis().temp_size_in_bytes)
            contestants[activations or "float"] = rotated(dot, x, packed)
        if rows == 1:
            turned = jax.jit(lambda x, w: (w @ x[0])[None])
            contestants["dense [out, in]"] = rotated(turned, x, [copy.T for copy in dense])
            for name, make in {
                "Qwix": lambda: qwix.Dot(np.asarray(w), GROUP_SIZE),
                "ONNX Runtime": lambda: ort.MatMulNBits(np.asarray(w), 4, GROUP_SIZE, False),
            }.items():
                try:
                    contestants[name] = make().calls(np.asarray(x))
                except ImportError as error:
                    report(f"1 row, float, against {name}", f"not run: {str(error).split(' (')[0]}")
        if rows == 16:
            contestants["vmap"] = rotated(jax.jit(jax.vmap(jaxq.dot, (0, None))), x, packed)

        expected = np.asarray(x, np.float64) @ exact_weights
        for name, calls in contestants.items():
            error = np.linalg.norm(calls[0]() - expected) / np.linalg.norm(expected)
            if not error < TOLERANCES.get(name, 1e-5):
                raise SystemExit(f"{name} is wrong at {rows} rows: relative error {error:.1e}")

        times = race(contestants)
        label = f"{rows} row{'s' * (rows > 1)}"
        target = 3.5 if rows == 1 else 1 if rows <= 32 else 0.95
        report_ratio(f"{label}, float, against dense", times["float"], times["dense"], target)
        for name, target in (("dense [out, in]", None), ("Qwix", 40), ("ONNX Runtime", 1)):
            if name in times:
                report_ratio(f"{label}, float, against {name}", times["float"], times[name], target)
        if rows == 1:
            report(
                "1 row, dense reads its weights at", f"{w.nbytes / times['dense'] / 1e9:6.1f} GB/s"
            )
        if "vmap" in times:
            report_ratio(f"{label}, vmap, against the same batch", times["vmap"], times["float"])
        target = 5 if rows == 1 else None
        report_ratio(f"{label}, int8, against dense", times["int8"], times["dense"], target)

    share, slowest = w.nbytes / max(temporaries), max(compile_times)
    report("largest temporary memory", f"1/{share:.1f} of the matrix", "1/8", share > 8)
    report("longest compilation", f"{slowest:.2f} s", "1 s", slowest < 1)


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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(machine())
    for shape in SHAPES:
        products(*shape, arguments.rows)
    dequantization()
    vector_instructions()


if __name__ == "__main__":
    main()
