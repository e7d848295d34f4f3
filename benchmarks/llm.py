"""Whole models in jaxq and in llama.cpp, on the same GGUF files with equal threads.

llama.cpp quantizes the files, which are kept in FOLDER. It runs with and without flash attention,
and the faster one counts. The 1B model has random weights, so it has no KL.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from peers import llama
from timing import THREADS, machine

from jaxq import llm
from jaxq.cli.bench import generating_seconds, reading_seconds
from jaxq.export import to_gguf
from jaxq.files.gguf import open_gguf
from jaxq.llm.chunks import LENGTH, chunks

MODELS = ("SmolLM2-135M", "SmolLM2-360M", "random-1B")
TYPES = ("Q4_0", "Q8_0", "Q4_K_M")
# For each: the sequences, the tokens that each has already, and the tokens that it generates.
GENERATING = {"generate": (1, 1, 128), "long": (1, 2048, 32), "batch": (8, 1, 32)}
MEASURES = (*GENERATING, "prompt", "start", "memory", "kl", "cache")
CACHES = ("float32", "float16", "int8", "float8_e4m3fn", "int4")
TOKENS = np.random.default_rng(0).integers(100, 30_000, (8, 2048))


def float_file(folder, name):
    path = folder / f"{name}-BF16.gguf"
    if not path.exists() and name == "random-1B":
        write_random_model(path, like=float_file(folder, MODELS[0]))
    elif not path.exists():
        llm.load(f"HuggingFaceTB/{name}").to_gguf(path)
    return path


def write_random_model(path, like, layers=20, width=2048, mlp=5632, heads=32, kv_heads=4):
    rng, keys = np.random.default_rng(0), width // heads * kv_heads
    metadata = {k: v for k, v in open_gguf(like).metadata().items() if not k.startswith("GGUF.")}
    sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": mlp}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    metadata |= {f"llama.{key}": size for key, size in sizes.items()}

    def matrix(*shape):
        return (0.02 * rng.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)

    norm = np.ones(width, np.float32)
    rows = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width}
    rows |= {"ffn_gate": mlp, "ffn_up": mlp}
    layer = {name: matrix(count, width) for name, count in rows.items()}
    layer |= {"ffn_down": matrix(width, mlp), "attn_norm": norm, "ffn_norm": norm}
    tensors = {f"blk.{i}.{name}": each for i in range(layers) for name, each in layer.items()}
    tensors |= {"token_embd": matrix(metadata["llama.vocab_size"], width), "output_norm": norm}
    to_gguf(path, {f"{name}.weight": each for name, each in tensors.items()}, metadata)


def quantized_file(folder, name, kind):
    path = folder / f"{name}-{kind}.gguf"
    if not path.exists():
        llama.quantize(float_file(folder, name), draft := path.with_suffix(".part"), kind)
        draft.rename(path)
    return path


def in_turns(measures, rounds):
    """Median seconds. The first run compiles or warms up, and is left out."""
    for measure in measures.values():
        measure()
    return medians(measures, rounds)


def medians(measures, rounds):
    seconds = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            time.sleep(0.1)  # Lets the other's threads finish, and stop spinning.
            seconds[name].append(measure())
    return {name: statistics.median(each) for name, each in seconds.items()}


def clocked(context, start, action):
    def measure():
        context.forget(start)
        started = time.perf_counter()
        action(context)
        return time.perf_counter() - started

    return measure


def generating(model, measure, rounds):
    sequences, depth, count = GENERATING[measure]
    prompts = TOKENS[:sequences, :depth]
    if depth == 1:
        return lambda: generating_seconds(model, prompts, count)
    # A long prompt is read once, and each turn goes on from the last.
    steps = model.stream_batch(prompts, (rounds + 1) * (count + 1), stop_tokens=())

    def go_on():
        next(steps)  # This one was computed ahead, during the others' turns.
        started = time.perf_counter()
        list(itertools.islice(steps, count))
        return time.perf_counter() - started

    return go_on


def speeds(model, peer, measure, rounds):
    """Tokens a second. Generation starts from a cache that holds the prompt."""
    if measure == "prompt":
        sequences, depth, count = 1, 0, 512
        measures = {"jaxq": lambda: reading_seconds(model, TOKENS[0, :count])}
    else:
        sequences, depth, count = GENERATING[measure]
        measures = {"jaxq": generating(model, measure, rounds)}

    def action(context):
        if measure == "prompt":
            context.read(TOKENS[0, :count])
        else:
            context.generate(TOKENS[:sequences, -1], depth, count)

    with contextlib.ExitStack() as stack:
        for name, flash in (("llama.cpp", False), ("with flash", True)):
            context = llama.Context(peer, depth + count, sequences, THREADS, flash)
            stack.callback(context.close)
            for sequence in range(sequences if depth else 0):
                context.read(TOKENS[sequence, :depth], sequence)
            measures[name] = clocked(context, depth, action)
        rates = {name: sequences * count / s for name, s in in_turns(measures, rounds).items()}
    return rates | {"ratio": rates["jaxq"] / max(rates["llama.cpp"], rates["with flash"])}


def start_up(path):
    """The command, with an empty compilation cache and then with the one that it filled."""
    command = [sys.executable, "-m", "jaxq.cli", "generate", path, "The capital of France is"]
    figures = {}
    with tempfile.TemporaryDirectory() as cache:
        for run in ("first", "cached"):
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            started = time.perf_counter()
            child = subprocess.Popen([*command, "-n8"], stdout=subprocess.PIPE, env=environment)
            child.stdout.read(1)
            figures[f"{run}, s to a token"] = time.perf_counter() - started
            child.stdout.read()
            figures[f"{run}, s to 8"] = time.perf_counter() - started
            if child.wait():
                raise RuntimeError(f"{command} failed")
    return figures


def memory(path):
    """In MB, for a process that compiles, reads 512 tokens and generates after them."""
    command = [sys.executable, "-m", "jaxq.cli", "bench", path, "--json"]
    command += ["--depth=512", "-n8", "--repeats=1"]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(command, capture_output=True, check=True, env=environment)
    figures = json.loads(done.stdout)
    held, peak = (
        figures["weights_megabytes"] + figures["kv_cache_megabytes"],
        figures["peak_megabytes"],
    )
    return {"weights and cache": held, "peak": peak, "beyond": peak - held}


def kl(runs, expected, logits_of):
    """On the second half of each run, as llama-perplexity takes it."""
    total = []
    for run, base in zip(runs, expected, strict=True):
        own = np.asarray(jax.nn.log_softmax(logits_of(run)[LENGTH // 2 : -1]))
        total.append((np.exp(base) * (base - own)).sum(1).mean())
    return float(np.mean(total))


def float_predictions(path, text, count):
    model = llm.load(path)
    runs = chunks(model, text, count, least=count, spread=False)
    logits = (model.logits(run)[LENGTH // 2 : -1] for run in runs)
    return runs, [np.asarray(jax.nn.log_softmax(each)) for each in logits]


def both_kls(model, peer, predictions):
    with contextlib.closing(llama.Context(peer, LENGTH, 1, THREADS, flash=True)) as context:

        def peer_logits(run):
            context.forget()
            return context.read(run, every_logit=True)

        return {"jaxq": kl(*predictions, model.logits), "llama.cpp": kl(*predictions, peer_logits)}


def cache_figures(path, format, predictions, rounds):
    model = llm.load(path, kv_cache=format)
    _, depth, count = GENERATING["long"]
    measures = {"long": generating(model, "long", rounds)}
    figures = {"MB": model.cache_nbytes(depth) / 1e6}
    figures |= {"tokens/s": count / in_turns(measures, rounds)["long"]} if rounds else {}
    return figures | ({"KL": kl(*predictions, model.logits)} if predictions else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the GGUF files are kept, about 5 GB")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure KL on")
    parser.add_argument("--chunks", type=int, default=8, help="runs of 512 tokens for KL")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES[:-1])
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant takes")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(machine())

    def report(label, figures):
        print(
            f"{label:40}", ", ".join(f"{k} {value:.4g}" for k, value in figures.items()), flush=True
        )

    for name in arguments.models:
        predictions = None
        if arguments.text and name != "random-1B" and {"kl", "cache"} & set(arguments.measures):
            text = arguments.text.read_text("utf-8")
            path = float_file(arguments.folder, name)
            predictions = float_predictions(path, text, arguments.chunks)
        for kind in arguments.types:
            path = quantized_file(arguments.folder, name, kind)
            model = llm.load(path)
            with contextlib.closing(llama.Model(path)) as peer:
                for measure in arguments.measures:
                    label = f"{name} {kind} {measure}"
                    if measure == "start":
                        report(label, start_up(path))
                    elif measure == "memory":
                        report(label, memory(path))
                    elif measure == "cache":
                        for format in CACHES:
                            figures = cache_figures(path, format, predictions, arguments.rounds)
                            report(f"{label} {format}", figures)
                    elif measure != "kl":
                        report(label, speeds(model, peer, measure, arguments.rounds))
                    elif predictions:
                        report(label, both_kls(model, peer, predictions))


if __name__ == "__main__":
    main()
