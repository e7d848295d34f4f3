"""Fine-tunes SmolLM2-135M with LoRA on frozen int4 weights, and again on float32 weights.

It then loads the saved adapters in another process, and generates with them.

Needs the examples extra, and Linux or macOS to read peak memory. The model is a download of 270 MB.
"""

import json
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import jax
import numpy as np
import optax

import jaxq
from jaxq import llm, lora

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = {"*query_key_value*": 8}
BATCH_SIZE, LENGTH = 2, 64
PROMPT = "Send 12 red cups. =>"


def orders(tokenizer, seed):
    """Token ids [BATCH_SIZE, LENGTH + 1] of the task: turning a shop's orders into JSON."""
    choose = random.Random(seed).choice

    def order():
        count = choose(range(2, 100))
        color = choose(["red", "green", "blue", "black", "white", "yellow"])
        item = choose(["chairs", "lamps", "cups", "shirts", "pens", "boxes", "towels"])
        fields = json.dumps({"item": item, "color": color, "count": count})
        return f"Send {count} {color} {item}. => {fields}\n"

    texts = ("".join(order() for _ in range(LENGTH // 8)) for _ in range(BATCH_SIZE))
    return np.array([tokenizer.encode(text)[: LENGTH + 1] for text in texts])


def fine_tune(format, steps, path):
    model = llm.load(HUB_ID, format)  # Quantizes as it reads: the float model is never whole.
    adapters = lora.init(model.weights, RANKS, key=jax.random.key(0))
    optimizer = optax.adam(2e-3)
    moments = optimizer.init(adapters)

    @jaxq.wrap
    def cross_entropy(weights, tokens):
        logits = jax.vmap(model.apply, (None, 0))(weights, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    # The frozen weights are an argument: `jit` would copy them into the program if closed over.
    @jax.jit
    def step(adapters, moments, weights, tokens):
        loss, gradients = jax.value_and_grad(
            lambda adapters: cross_entropy(lora.attach(weights, adapters), tokens)
        )(adapters)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(adapters, updates), moments, loss

    losses, times = [], []
    for seed in range(steps):  # Every batch is new, so each loss is on unseen orders.
        tokens, start = orders(model.tokenizer, seed), time.perf_counter()
        adapters, moments, loss = step(adapters, moments, model.weights, tokens)
        losses.append(float(loss))
        times.append(time.perf_counter() - start)

    jaxq.save(path, adapters)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "weights, MB": model.nbytes / 1e6,
        "peak RSS, MB": peak * (1 if sys.platform == "darwin" else 1024) / 1e6,
        "first loss": losses[0],
        "last loss": losses[-1],
        "first step, s": times[0],
        "later steps, s": statistics.median(times[1:]),
    }


def serve(path):
    model = llm.load(HUB_ID, "int4")
    tuned = model.with_weights(lora.attach(model.weights, jaxq.load(path)))
    return tuned.generate(PROMPT, max_tokens=20).splitlines()[0]


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main():
    quick = common.is_quick(__doc__)
    formats = {"int4": "int4"} if quick else {"float32": None, "int4": "int4"}
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.safetensors") for name in formats}
        # A process each, because peak memory never falls.
        runs = {
            name: in_new_process(fine_tune, format, 10 if quick else 20, paths[name])
            for name, format in formats.items()
        }
        print(f"With the saved adapters, int4 continues {PROMPT!r} with {serve(paths['int4'])!r}\n")
    common.print_table({key: {name: runs[name][key] for name in runs} for key in runs["int4"]})
    assert runs["int4"]["last loss"] < 0.7 * runs["int4"]["first loss"]


if __name__ == "__main__":
    main()
