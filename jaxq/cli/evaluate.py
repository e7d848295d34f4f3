"""`jaxq eval`."""

from pathlib import Path

import click

from jaxq import llm
from jaxq.cli.common import json_option, print_json, print_table
from jaxq.cli.texts import read_text, text_file
from jaxq.llm.evaluation import Estimate

_FIGURES = {
    "perplexity": ("perplexity", ".2f"),
    "base_perplexity": ("base perplexity", ".2f"),
    "kl": ("KL from base", ".4f"),
    "same_top_token": ("same top token", ".1%"),
}


@click.command("eval")
@click.argument("source", metavar="MODEL")
@click.option("--text", "path", required=True, type=text_file, help="UTF-8 text to predict.")
@click.option("--against", metavar="BASE", help="The model to compare with, usually the float one.")
@click.option("--chunks", type=click.IntRange(1), default=24, help="The most runs of 512 tokens.")
@click.option("--float-activations", is_flag=True, help="Do not round activations to int8.")
@json_option
def evaluate(
    source: str,
    path: Path,
    against: str | None,
    chunks: int,
    float_activations: bool,
    as_json: bool,
) -> None:
    """Measure MODEL's perplexity, and its KL divergence from BASE, with standard errors."""
    text = read_text(path)
    model = llm.load(source, activations=None if float_activations else "int8")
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
