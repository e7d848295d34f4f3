"""GPTQ beside AutoGPTQ's, on the same weights and Hessian.

Needs the oracle extra, and `pip install --no-deps auto-gptq==0.7.1`.
"""

import argparse
import functools
import importlib
import importlib.machinery
import sys
import time
import types

import jax
import numpy as np
import torch
from timing import machine, race

import jaxq

SHAPES = [(576, 1536), (1536, 576), (2048, 8192)]
GROUP_SIZE, DAMPING = 32, 0.01


def import_autogptq():
    """Only its algorithm: the package as a whole does not import beside a recent transformers."""
    package = sys.modules["auto_gptq"] = types.ModuleType("auto_gptq")
    package.__path__ = importlib.machinery.PathFinder.find_spec(
        "auto_gptq"
    ).submodule_search_locations
    torch.cuda.synchronize = lambda: None  # It calls this even on a CPU.
    return importlib.import_module("auto_gptq.quantization").GPTQ


def with_autogptq(algorithm, w, hessian):
    layer = torch.nn.Linear(*w.shape, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(torch.from_numpy(w.T.copy()))
    state = algorithm(layer)
    state.H, state.nsamples = torch.from_numpy(hessian.copy()), 1
    state.quantizer.configure(4, perchannel=True, sym=True)
    scale, _, _ = state.fasterquant(
        percdamp=DAMPING, group_size=GROUP_SIZE, actorder=True, static_groups=True
    )
    return layer.weight.data.numpy().T, scale.numpy().T


def compare(algorithm, depth, columns, rounds):
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    x = normal((4 * depth, 64)) @ normal((64, depth)) / 4 + normal((4 * depth, depth))
    x *= np.exp(normal(depth) / 2)
    w, hessian = normal((depth, columns)), x.T @ x
    theirs, scale = with_autogptq(algorithm, w, hessian)

    damped = hessian + DAMPING * hessian.diagonal().mean() * np.eye(depth, dtype=np.float32)
    gptq = functools.partial(jaxq.algorithms.gptq, w, format="int4", group_size=GROUP_SIZE)
    calls = {
        "AutoGPTQ": lambda: with_autogptq(algorithm, w, hessian)[0],
        "its scales": lambda: gptq(damped, scale=scale, damping=0, refinements=0),
        "default": lambda: gptq(hessian),
    }
    start = time.perf_counter()
    ours = {name: jax.block_until_ready(calls[name]()) for name in ("default", "its scales")}
    first = time.perf_counter() - start
    times = race({name: [call] for name, call in calls.items()}, rounds)

    def loss(values):
        return float(((values - w) * (hessian @ (values - w))).sum())

    same = (ours["its scales"].codes == np.rint(theirs / scale.repeat(GROUP_SIZE, 0))).mean()
    print(
        f"{depth} x {columns}: AutoGPTQ takes {times['AutoGPTQ']:.2f} s; with its scales, ", end=""
    )
    print(f"{same:.2%} of the codes are equal; both first calls take {first:.1f} s")
    for name, q in ours.items():
        error = loss(np.asarray(jaxq.dequantize(q))) / loss(theirs)
        print(
            f"  {name}: {times['AutoGPTQ'] / times[name]:.2f}x the speed, {error:.3f} of the error"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant takes")
    rounds, algorithm = parser.parse_args().rounds, import_autogptq()
    print(machine())
    for shape in SHAPES:
        compare(algorithm, *shape, rounds)


if __name__ == "__main__":
    main()
