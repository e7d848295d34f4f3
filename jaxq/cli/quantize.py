"""`jaxq quantize`."""

from pathlib import Path
from typing import Any

import click

from jaxq import llm
from jaxq.calibration.recipe import METHODS
from jaxq.cli.common import format_option, json_option
from jaxq.cli.outputs import check_output, is_gguf, output_option, print_size
from jaxq.cli.texts import read_text, text_file
from jaxq.llm.quantizing import DEFAULT_BITS, checked_options


@click.command()
@click.argument("source", metavar="MODEL")
@output_option
@click.option(
    "--bits",
    type=float,
    help=f"The most bits a weight, on average.  [default: {DEFAULT_BITS}]",
)
@format_option("One format for every matrix, such as int4, in place of --bits.")
@click.option(
    "--method",
    multiple=True,
    type=click.Choice(METHODS),
    help="Repeat it to combine several.  [default: hadamard and gptq; for GGUF, gptq]",
)
@click.option("--calibration", type=text_file, help="UTF-8 text. Else the model writes its own.")
@json_option
def quantize(
    source: str,
    output: Path,
    bits: float | None,
    format: str | None,
    method: tuple[str, ...],
    calibration: str | None,
    as_json: bool,
) -> None:
    """Quantize MODEL with the best recipe for its size, and save it.

    Calibration takes minutes. `jaxq convert --format` rounds in seconds, and loses more.
    """
    for_gguf = is_gguf(output)
    recipe: dict[str, Any] = {"bits": bits, "format": format, "method": method or None}
    try:
        checked_options(**recipe, for_gguf=for_gguf)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    check_output(output, source)
    text = None if calibration is None else read_text(calibration)
    model = llm.quantize(llm.load(source), **recipe, calibration=text, for_gguf=for_gguf)
    (model.to_gguf if for_gguf else model.save)(output)
    print_size(model, output, as_json)
