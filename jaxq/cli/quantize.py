"""`jaxq quantize`."""

import os
from pathlib import Path

import click
import jax

from jaxq import llm
from jaxq.calibration.recipe import METHODS
from jaxq.cli.common import note
from jaxq.cli.texts import read_text, text_file
from jaxq.llm.quantizing import DEFAULT_BITS, checked_options
from jaxq.llm.saving import check_target


@click.command()
@click.argument("source", metavar="MODEL")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="A folder, or a .gguf file for llama.cpp.",
)
@click.option(
    "--bits",
    type=float,
    help=f"The most bits a weight, on average.  [default: {DEFAULT_BITS}]",
)
@click.option("--format", help="One format for every matrix, such as int4, in place of --bits.")
@click.option(
    "--method",
    multiple=True,
    type=click.Choice(METHODS),
    help="Repeat it to combine several.  [default: hadamard and gptq]",
)
@click.option("--calibration", type=text_file, help="UTF-8 text. Else the model writes its own.")
def quantize(
    source: str,
    output: Path,
    bits: float | None,
    format: str | None,
    method: tuple[str, ...],
    calibration: Path | None,
) -> None:
    """Quantize MODEL with the best recipe for its size, and save it."""
    output, for_gguf = output.expanduser(), output.suffix == ".gguf"
    checked_options(bits, format, method or None, for_gguf)
    _check_output(output, Path(source).expanduser(), for_gguf)
    text = None if calibration is None else read_text(calibration)
    model = llm.load(source)
    result = llm.quantize(
        model, bits=bits, format=format, method=method or None, calibration=text, for_gguf=for_gguf
    )
    (result.to_gguf if for_gguf else result.save)(output)
    count = sum(leaf.size for leaf in jax.tree.leaves(model.weights))
    size = result.nbytes
    note(f"{output}: {size / 1e6:.1f} MB in memory, {8 * size / count:.2f} bits a weight")


def _check_output(output: Path, source: Path, for_gguf: bool) -> None:
    if output.exists() and source.exists() and output.samefile(source):
        raise ValueError(f"{output} is the model itself, which would be lost; name another output")
    if not for_gguf:
        check_target(output)
    elif output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise OSError(f"cannot write {output}; name a file in a folder that exists and is writable")
