"""`jaxq generate`."""

import click

from jaxq import llm


@click.command()
@click.argument("source", metavar="MODEL")
@click.argument("prompt")
@click.option("--format", help="Quantize float weights as they load, for example to int4.")
@click.option("-n", "--max-tokens", type=click.IntRange(0), default=128, help="The most to write.")
def generate(source: str, prompt: str, format: str | None, max_tokens: int) -> None:
    """Continue PROMPT with MODEL."""
    click.echo(llm.load(source, format).generate(prompt, max_tokens))
