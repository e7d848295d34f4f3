"""`jaxq generate`."""

import sys
import time
from typing import Any

import click

from jaxq import llm
from jaxq.cli.common import json_option, print_json
from jaxq.cli.running import load_model, model_options
from jaxq.cli.terminal import printable
from jaxq.cli.texts import read_text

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
@click.option("--stop", metavar="TOKEN", multiple=True, help="The text of another token to end at.")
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
    sampling["stop_tokens"] = [*model.config.stop_tokens, *(_token(model, text) for text in stop)]

    if len(ids) == 1 and not as_json:
        stream = model.stream_tokens(ids[0], max_tokens, **sampling)
        for piece in model.tokenizer.pieces(stream, after=ids[0]):
            _write(piece)
        _write("\n")
        return
    results = [
        {
            "text": "".join(model.tokenizer.pieces(tokens, after=before)),
            "tokens": tokens,
            "prompt_tokens": len(before),
            "stopped": len(tokens) < max_tokens,
        }
        for before, tokens in zip(
            ids, model.generate_batch(ids, max_tokens, **sampling), strict=True
        )
    ]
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


def _token(model: llm.Model, text: str) -> int:
    # Best after other text, since SentencePiece puts a space before the first token.
    for lead in ("\n", ""):
        before, whole = (
            model.tokenizer.encode(each, add_special_tokens=False) for each in (lead, lead + text)
        )
        if len(whole) == len(before) + 1 and whole[:-1] == before:
            return whole[-1]
    raise click.UsageError(f"--stop {text!r} is not one token of this model; pass a single token")


def _write(text: str) -> None:
    click.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)
