"""`jaxq eval`."""

from typing import Any

import click

from jaxq import llm
from jaxq.cli.common import json_option, print_json, print_table
from jaxq.cli.running import load_model, model_options
from jaxq.cli.texts import read_text, text_file
from jaxq.llm.evaluation import Estimate

_FIGURES = {
    "perplexity": ("perplexity", ".2f"),
    "base_perplexity": ("base perplexity", ".2f"),
    "kl": ("KL from base", ".4f"),
    "same_top_token": ("same top token", ".1%"),
}


@click.command("eval")
@model_options
@click.option("--text", "path", required=True, type=text_file, help="UTF-8 text to predict.")
@click.option("--against", metavar="BASE", help="The model to compare with, usually the float one.")
@click.option("--chunks", type=click.IntRange(1), default=24, help="The most runs of 512 tokens.")
@json_option
def evaluate(path: str, against: str | None, chunks: int, as_json: bool, **options: Any) -> None:
    """Measure MODEL's perplexity, and its KL divergence from BASE.

    Each figure comes with its standard error.
    """
    text = read_text(path)
    model = load_model(**options)
    base = None if against is None else llm.load(against, activations=None)
    scores = llm.evaluate(model, text, against=base, chunks=chunks)
    figures = {k: v for k, v in scores._asdict().items() if isinstance(v, Estimate)}
    if as_json:
        return print_json({"tokens": scores.tokens} | {k: v._asdict() for k, v in figures.items()})
    rows = [("tokens", str(scores.tokens))]
    for name, (value, error) in figures.items():
        label, style = _FIGURES[name]
        rows.append((label, f"{value:{style}} +- {error:{style}}"))
    print_table(rows)
