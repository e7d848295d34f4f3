"""A whole Flax model, MiniLM, in float32, in jaxq and in Qwix.

Qwix leaves embedding tables in float, which shows in its size and costs it no time.
Needs the examples extra and Qwix, and so a JAX on which `flax.nnx` imports.
"""

import argparse
import functools
import importlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import qwix
from timing import machine, race

import jaxq

sys.path.append(str(Path(__file__).parent.parent / "examples"))
common, minilm = map(importlib.import_module, ("common", "minilm"))

# Format, group size (None for a scale a channel) and activations.
SETTINGS = {
    "int8": ("int8", None, None),
    "int8, int8 activations": ("int8", None, "int8"),
    "int4": ("int4", 32, None),
}


def with_jaxq(model, variables, tokens, format, group_size, activations):
    quantized = jaxq.quantize_model(
        model.apply, variables, tokens, format=format, group_size=group_size or "channel"
    )
    return functools.partial(jaxq.wrap(model.apply, activations=activations), quantized)


def with_qwix(model, variables, tokens, format, group_size, activations):
    rule = qwix.QuantizationRule(
        weight_qtype=jnp.dtype(format).type,
        act_qtype=activations and jnp.int8,
        tile_size=group_size,
    )
    model = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    abstract = jax.eval_shape(model.init, jax.random.key(0), tokens)
    quantized = {"params": qwix.quantize_params(variables["params"], abstract["params"])}
    return functools.partial(jax.jit(model.apply), quantized)


def megabytes(tree):
    # `nbytes` counts a byte for each `jnp.int4`, though XLA packs two in one.
    sizes = (leaf.nbytes / (2 if leaf.dtype == jnp.int4 else 1) for leaf in jax.tree.leaves(tree))
    return sum(sizes) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contestant takes")
    rounds = parser.parse_args().rounds
    model, variables, tokens = minilm.MiniLM(), minilm.load(), minilm.sentences()

    models = {"float32": functools.partial(jax.jit(model.apply), variables)}
    for name, setting in SETTINGS.items():
        models[f"jaxq {name}"] = with_jaxq(model, variables, tokens, *setting)
        models[f"Qwix {name}"] = with_qwix(model, variables, tokens, *setting)

    expected = models["float32"](tokens)
    columns = {
        "MB": {name: megabytes(run.args) for name, run in models.items()},
        "worst cosine": {
            name: jnp.vecdot(run(tokens), expected).min() for name, run in models.items()
        },
    }
    for size in common.BATCH_SIZES:
        calls = {name: [functools.partial(run, tokens[:size])] for name, run in models.items()}
        for (call,) in calls.values():
            jax.block_until_ready(call())  # Compiles.
        times = race(calls, rounds, pools=dict.fromkeys(calls, "XLA"))
        columns[f"ms, batch {size}"] = {
            name: f"{1e3 * spent:.2f} ({times['float32'] / spent:.2f}x)"
            for name, spent in times.items()
        }
    print(f"{minilm.HUB_ID}, {minilm.LENGTH} tokens a sentence; {machine()}")
    common.print_table(columns)


if __name__ == "__main__":
    main()
