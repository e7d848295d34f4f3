"""What the pretrained examples share: downloading, and comparing a model with its float self."""

import argparse
import functools
import statistics
import time
from pathlib import Path

import jax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxq
from jaxq.llm.tokenizer import Tokenizer

BATCH_SIZES = (1, 32)


def is_quick(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="check the results, and time nothing")
    return parser.parse_args().quick


def download_tensors(hub_id):
    return load_file(hf_hub_download(hub_id, "model.safetensors"))


def download_tokenizer(hub_id):
    return Tokenizer(Path(hf_hub_download(hub_id, "tokenizer.json")))


def variants(apply, params, int8, int4, jit=jax.jit):
    """`apply`, compiled and bound to its weights, in each setting. The float model comes first."""
    exact, rounding = jaxq.wrap(apply), jaxq.wrap(apply, activations="int8")
    return {
        "float32": functools.partial(jit(apply), params),
        "int8": functools.partial(exact, int8),
        "int8, int8 activations": functools.partial(rounding, int8),
        "int4": functools.partial(exact, int4),
        "int4, int8 activations": functools.partial(rounding, int4),
    }


def megabytes(models):
    """The memory that each variant's weights hold, scales included."""
    return {
        name: sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(model.args)) / 1e6
        for name, model in models.items()
    }


def seconds(models, *inputs, budget=12.0):
    """Each model's median time for a call. They take turns, to share any drift in the machine."""

    def timed(model):
        start = time.perf_counter()
        jax.block_until_ready(model(*inputs))
        return time.perf_counter() - start

    for model in models.values():
        timed(model)  # Compiles.
    rounds, deadline = [], time.perf_counter() + budget
    while len(rounds) < 3 or (len(rounds) < 50 and time.perf_counter() < deadline):
        rounds.append([timed(model) for model in models.values()])
    return dict(zip(models, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def speed_columns(models, batch, unit, per_example=1):
    """Columns for `print_table`: `unit`s a second, and the speed-up, at each batch size."""
    columns = {}
    for size in BATCH_SIZES:
        times = seconds(models, batch[:size])
        columns[f"{unit}/s, batch {size}"] = {
            name: f"{size * per_example / spent:.1f} ({times['float32'] / spent:.2f}x)"
            for name, spent in times.items()
        }
    return columns


def print_table(columns):
    """`columns` maps each heading to a dict from the rows' names to numbers or text."""
    rows = [["", *columns]]
    for name in next(iter(columns.values())):
        cells = (column[name] for column in columns.values())
        rows.append([name, *(cell if isinstance(cell, str) else f"{cell:.4g}" for cell in cells)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="   ")
