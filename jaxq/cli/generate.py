"""`jaxq generate`."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import click

from jaxq.cli.common import json_option, print_json
from jaxq.cli.running import load_model, model_options
from jaxq.cli.terminal import printable
from jaxq.cli.texts import read_text
from jaxq.llm.stopping import until

_MAX_TOKENS = 128


@click.command()
@model_options
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@click.option("--chat", is_flag=True, help="Send PROMPT as a message, in the chat template.")
@click.option("--system", help="A system message. It implies --chat.")
@click.option(
    "-n",
    "--max-tokens",
    type=click.IntRange(0),
    show_default=f"{_MAX_TOKENS}, or what the context has left",
    help="The most tokens to write.",
)
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    show_default="0, or 1 with --top-k or --top-p",
    help="0 takes the likeliest token. Above 0, tokens are drawn.",
)
@click.option("--top-k", type=click.IntRange(1), help="Draw from this many likeliest tokens.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    help="Draw from the fewest tokens that have this much probability.",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="Makes the draws repeatable.")
@click.option("--stop", metavar="TEXT", multiple=True, help="Text to end at, which is left out.")
@json_option
def generate(
    prompts: tuple[str, ...],
    chat: bool,
    system: str | None,
    max_tokens: int | None,
    stop: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Continue each PROMPT with MODEL.

    One continuation is printed as it grows. Several run as a batch, and are printed with an empty
    line between. A PROMPT of - is read from stdin, without its last line break.
    """
    started = time.perf_counter()
    if "" in stop:
        raise click.UsageError("--stop is empty; pass the text to end at")
    texts = [_text(prompt) for prompt in prompts]
    sampling = {name: options.pop(name) for name in ("temperature", "top_k", "top_p", "seed")}
    model = load_model(**options)
    first = [] if system is None else [{"role": "system", "content": system}]
    ids = [
        model.encode([*first, {"role": "user", "content": text}] if chat or first else text)
        for text in texts
    ]
    if max_tokens is None:
        max_tokens = max(min(_MAX_TOKENS, model.config.context - max(map(len, ids))), 1)

    def pieces(tokens: Iterable[int], prompt: list[int]) -> Iterator[str]:
        return until(model.tokenizer.pieces(tokens, after=prompt), stop)

    def result(tokens: list[int], prompt: list[int]) -> dict[str, Any]:
        text = "".join(pieces(tokens, prompt))
        is_cut = text != "".join(model.tokenizer.pieces(tokens, after=prompt))
        return {
            "text": text,
            "tokens": tokens,
            "prompt_tokens": len(prompt),
            "stopped": is_cut or len(tokens) < max_tokens,
        }

    if len(ids) == 1 and not as_json:
        for piece in pieces(model.stream_tokens(ids[0], max_tokens, stop=stop, **sampling), ids[0]):
            _write(piece)
        _write("\n")
        return
    results = list(map(result, model.generate_batch(ids, max_tokens, stop=stop, **sampling), ids))
    if as_json:
        print_json({"results": results, "seconds": time.perf_counter() - started})
    else:
        _write("\n\n".join(result["text"] for result in results) + "\n")


def _text(prompt: str) -> str:
    try:
        # A model would continue after the line break that `echo` or an editor adds.
        text = read_text(prompt).removesuffix("\n") if prompt == "-" else prompt
        text.encode()
    except UnicodeError as error:
        raise click.UsageError(f"PROMPT is not UTF-8 ({error}); convert it") from error
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if not text:
        raise click.UsageError("PROMPT is empty; pass some text to continue")
    return text


def _write(text: str) -> None:
    click.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)
