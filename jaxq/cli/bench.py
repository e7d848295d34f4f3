"""`jaxq bench`."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from jaxq import llm
from jaxq.cli.common import json_option, note, print_json, print_table
from jaxq.cli.running import load_model, model_options

_COUNT = click.IntRange(1)
_PEAK = re.compile(r"VmHWM:\s*(\d+) kB")


@click.command()
@model_options
@click.option("-p", "--prompt-tokens", type=_COUNT, default=512, help="The prompt's length.")
@click.option("-n", "--max-tokens", type=_COUNT, default=128, help="How many tokens to generate.")
@click.option("--depth", type=_COUNT, default=1, help="The tokens that come before those.")
@click.option("--batch", type=_COUNT, default=1, help="How many sequences generate at once.")
@click.option("--repeats", type=_COUNT, default=3, help="Runs to take the median of.")
@json_option
def bench(
    prompt_tokens: int,
    max_tokens: int,
    depth: int,
    batch: int,
    repeats: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure how fast MODEL reads a prompt and generates, on random tokens.

    Compilation happens in a first run, which is left out.
    """
    started = time.perf_counter()
    model = load_model(**options)
    loading = time.perf_counter() - started
    if max(prompt_tokens, depth + max_tokens) >= model.config.context:
        raise click.UsageError(
            f"--prompt-tokens, and --depth plus --max-tokens, must be below the model's context of "
            f"{model.config.context}; lower them"
        )
    rng = np.random.default_rng(0)
    prompt = rng.integers(model.config.vocabulary, size=prompt_tokens)
    before = rng.integers(model.config.vocabulary, size=(batch, depth))

    def median(what: str, measure: Callable[[], float]) -> float:
        seconds = []
        for run in range(repeats + 1):
            note(f"{what}: {f'run {run} of {repeats}' if run else 'compiling'}")
            seconds.append(measure())
        return statistics.median(seconds[1:])

    reading = median("Prompt", lambda: reading_seconds(model, prompt))
    writing = median("Generation", lambda: generating_seconds(model, before, max_tokens))
    figures = {
        "prompt_tokens_per_second": prompt_tokens / reading,
        "generated_tokens_per_second": batch * max_tokens / writing,
        "load_seconds": loading,
        "weights_megabytes": model.nbytes / 1e6,
        "kv_cache_megabytes": batch * model.cache_nbytes(depth + max_tokens) / 1e6,
    }
    if (status := Path("/proc/self/status")).exists() and (
        peak := _PEAK.search(status.read_text())
    ):
        figures["peak_megabytes"] = int(peak[1]) * 1024 / 1e6
    if as_json:
        print_json(figures | {"device": jax.devices()[0].device_kind, "jax": jax.__version__})
    else:
        print_table([(name.replace("_", " "), f"{value:.1f}") for name, value in figures.items()])


def reading_seconds(model: llm.Model, prompt: Any) -> float:
    """From a prompt to its first token."""
    started = time.perf_counter()
    model.generate_tokens(prompt, 1, stop_tokens=())
    return time.perf_counter() - started


def generating_seconds(model: llm.Model, prompts: Any, count: int) -> float:
    """From the first token of each prompt to the last of `count` more."""
    steps = model.stream_batch(prompts, count + 1, stop_tokens=())
    next(steps)
    started = time.perf_counter()
    list(steps)
    return time.perf_counter() - started
