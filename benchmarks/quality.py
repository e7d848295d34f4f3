"""KL divergence against bits a weight, for the default recipe and for plain int4 rounding.

For the figures in docs/quality.md, calibrate on WikiText-2's validation split, and score its test
split first. GPT-2 needs the examples extra, and the chart needs matplotlib.
"""

import argparse
import functools
import importlib
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax

import jaxq
from jaxq import llm
from jaxq.llm.chunks import chunks

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
# On SMOLLM2, by `llama-perplexity` from llama-cpp-python 0.3.38: bits a weight, and mean KL.
LLAMA_CPP = {
    "Q4_0 throughout": (4.51, 0.332),
    "Q4_0": (5.35, 0.217),
    "Q4_0, importance": (5.36, 0.143),
    "IQ4_NL, importance": (5.35, 0.083),
    "Q4_K_M": (6.17, 0.0525),
    "Q4_K_M, importance": (6.17, 0.037),
    "Q8_0": (8.51, 0.0038),
}


def llama(hub_id, calibration):
    """The float model, and a function from options, or none for plain rounding, to another."""
    base = llm.load(hub_id)

    def quantized(**options):
        if not options:
            return llm.load(hub_id, "int4")
        return llm.quantize(base, calibration=calibration, **options)

    return base, quantized


def gpt2(hub_id, calibration):
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    common, example = map(importlib.import_module, ("common", "gpt2"))

    def apply(params, tokens):
        return example.logits(params, tokens[None])[0]

    def model(params):
        return SimpleNamespace(
            weights=params,
            config=SimpleNamespace(context=1024, vocabulary=50257),
            tokenizer=common.download_tokenizer(hub_id),
            logits=functools.partial(jaxq.wrap(apply), params),
        )

    base = model(example.load())
    batches = list(chunks(base, calibration, 32, least=2, spread=True))

    def quantized(**options):
        options |= {"calibration": batches} if options else {"fit": "mse"}
        options |= {"format": "int4", "loss": "kl"}
        return model(jaxq.quantize_model(apply, base.weights, batches[0], **options))

    return base, quantized


def measure(arguments):
    calibration = arguments.calibration and arguments.calibration.read_text("utf-8")
    base, quantized = (gpt2 if arguments.model == GPT2 else llama)(arguments.model, calibration)
    count = sum(leaf.size for leaf in jax.tree.leaves(base.weights))
    runs = [{}] * arguments.plain + [{"bits": bits} for bits in arguments.bits]
    runs += [{"format": "int4", "method": names.split("+")} for names in arguments.methods]
    for options in runs:
        start = time.perf_counter()
        model = quantized(**options)
        minutes = (time.perf_counter() - start) / 60
        bits = 8 * sum(leaf.nbytes for leaf in jax.tree.leaves(model.weights)) / count
        row = {"model": arguments.model, "budget": options.get("bits"), "bits": bits}
        row |= {"method": options.get("method"), "minutes": minutes}
        for text in arguments.text:
            scores = llm.evaluate(
                model, text.read_text("utf-8"), against=base, chunks=arguments.chunks
            )
            print(json.dumps(row | {"text": text.name} | scores._asdict()), flush=True)


def draw(arguments):
    import matplotlib
    from chart import STYLE
    from matplotlib.figure import Figure

    rows = list(map(json.loads, arguments.results.read_text("utf-8").splitlines()))
    rows = [
        r for r in rows if r["model"] == SMOLLM2 and r["budget"] and r["text"] == rows[0]["text"]
    ]
    with matplotlib.rc_context(STYLE):
        figure = Figure((7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(
            *zip(*sorted((r["bits"], r["kl"][0]) for r in rows), strict=True), "o-", label="jaxq"
        )
        axes.plot(*zip(*LLAMA_CPP.values(), strict=True), "s", label="llama.cpp")
        for name, point in LLAMA_CPP.items():
            axes.annotate(name, point, (6, -3), textcoords="offset points", fontsize=8)
        axes.set(
            yscale="log", xlim=(4.2, 9), xlabel="bits a weight", ylabel="KL from float32, nats"
        )
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_title("SmolLM2-135M on WikiText-2: lower is better")
        axes.grid(axis="y")
        axes.legend()
        figure.savefig(arguments.chart, transparent=True, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    run = commands.add_parser("measure", help="print a line of JSON for each size and text")
    run.add_argument("--model", default=SMOLLM2, help=f"a model that llm.load opens, or {GPT2}")
    run.add_argument("--calibration", type=Path, help="without it, the model writes its own")
    run.add_argument("--text", type=Path, nargs="+", required=True)
    run.add_argument("--bits", type=float, nargs="*", default=[4.5, 5.35, 6.17])
    run.add_argument("--methods", nargs="+", default=[], help="for int4, as in hadamard+gptq")
    run.add_argument("--chunks", type=int, default=24)
    run.add_argument("--plain", action="store_true", help="score plain int4 rounding too")
    run.set_defaults(command=measure)
    chart = commands.add_parser("chart", help="draw those lines as an SVG")
    chart.add_argument("results", type=Path)
    chart.add_argument("chart", type=Path)
    chart.set_defaults(command=draw)
    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
