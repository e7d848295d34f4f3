"""`jaxq convert`."""

from pathlib import Path
from typing import Any

import click
import jax

import jaxq
from jaxq import llm
from jaxq.cli.common import format_option, json_option
from jaxq.cli.outputs import check_output, is_gguf, output_option, print_size
from jaxq.tensors.tensor import is_tensor


@click.command()
@click.argument("source", metavar="MODEL")
@output_option
@format_option("Round float matrices to this format, such as int8, without calibration.")
@click.option("--dequantize", is_flag=True, help="Write quantized matrices as floats.")
@click.option("--for-transformers", is_flag=True, help="Write a folder that transformers loads.")
@json_option
def convert(
    source: str,
    output: Path,
    format: str | None,
    dequantize: bool,
    for_transformers: bool,
    as_json: bool,
) -> None:
    """Write MODEL for llama.cpp, transformers or jaxq, with its tokenizer.

    Without --format, every value is kept, or the command fails.
    """
    if for_transformers and is_gguf(output):
        raise click.UsageError("--for-transformers writes a folder; name one as the output")
    check_output(output, source)
    options: dict[str, Any] = {}
    if is_gguf(output):  # Q8_0 has a scale for each 32 weights, whether they differ or not.
        options = {"scale_dtype": "float16", "group_size": 32 if format == "int8" else None}
    model = llm.load(source, format, **options)
    if dequantize:
        model = model.with_weights(jax.tree.map(_floats, model.weights, is_leaf=is_tensor))
    if is_gguf(output):
        model.to_gguf(output)
    elif for_transformers:
        model.to_compressed_tensors(output)
    else:
        model.save(output)
    print_size(model, output, as_json)


def _floats(tensor: Any) -> jax.Array:
    return jaxq.dequantize(tensor) if is_tensor(tensor) else tensor
