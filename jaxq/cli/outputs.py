"""The output of the commands that write a model."""

import os
from pathlib import Path

import click
import jax

from jaxq import llm
from jaxq.cli.common import print_json
from jaxq.files.sources import local_file
from jaxq.llm.saving import check_target
from jaxq.tensors.tensor import is_tensor

output_option = click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    callback=lambda _context, _option, path: path.expanduser(),
    help="A folder, or a .gguf file for llama.cpp.",
)


def is_gguf(output: Path) -> bool:
    return output.suffix == ".gguf"


def check_output(output: Path, source: str) -> None:
    """Raise before the work, and not after it."""
    own = local_file(source) or Path(source).expanduser()
    if output.exists() and own.exists() and output.samefile(own):
        raise ValueError(f"{output} is the model itself, which would be lost; name another output")
    if not is_gguf(output):
        check_target(output)
    elif output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise OSError(f"cannot write {output}; name a file in a folder that exists and is writable")


def print_size(model: llm.Model, output: Path, as_json: bool) -> None:
    count = sum(tensor.size for tensor in jax.tree.leaves(model.weights, is_tensor))
    megabytes, bits = model.nbytes / 1e6, 8 * model.nbytes / count
    if as_json:
        print_json({"weights_megabytes": megabytes, "bits_per_weight": bits})
    else:
        click.echo(f"{output}: {megabytes:.1f} MB in memory, {bits:.2f} bits a weight")
