"""`jaxq inspect`."""

from typing import Any

import click

from jaxq.cli.common import json_option, print_json, print_table
from jaxq.files.loading import open_tensors
from jaxq.files.sources import locate
from jaxq.tensors.tensor import QuantizedTensor

Row = dict[str, Any]


@click.command()
@click.argument("source", metavar="PATH")
@click.option("--summary", is_flag=True, help="Give only the totals for each format.")
@json_option
def inspect(source: str, summary: bool, as_json: bool) -> None:
    """List the tensors in PATH, with their formats and sizes in memory.

    PATH is anything that jaxq.load opens: a file, a model's folder or a hub id. Every tensor is
    read, one at a time, so a damaged one is found.
    """
    tensors = open_tensors(locate(source))
    leaves = ((name, tensors[name]) for name in tensors.names())
    rows = [_describe(name, leaf) for name, leaf in leaves if hasattr(leaf, "nbytes")]
    formats = dict.fromkeys(row["format"] for row in rows)
    totals = [_total(name, [row for row in rows if row["format"] == name]) for name in formats]
    total = _total("total", rows)
    if as_json:
        print_json(({} if summary else {"tensors": rows}) | {"formats": totals, "total": total})
        return
    if rows and not summary:
        _print(rows)
        click.echo()
    _print([*totals, total])


def _describe(name: str, tensor: Any) -> Row:
    format = str(tensor.dtype)
    if isinstance(tensor, QuantizedTensor):
        group: object = tensor.group_size
        if group == tensor.shape[tensor.axis]:
            group = "tensor" if tensor.grid.scale.size == 1 else "channel"
        format = f"{tensor.format.name}/{group}"
    return {"name": name, "shape": tensor.shape, "format": format} | _sizes(
        tensor.size, tensor.nbytes
    )


def _total(format: str, rows: list[Row]) -> Row:
    sums = (sum(row[key] for row in rows) for key in ("weights", "bytes"))
    return {"format": format, "tensors": len(rows)} | _sizes(*sums)


def _sizes(weights: int, nbytes: int) -> Row:
    bits = round(8 * nbytes / weights, 3) if weights else 0
    return {"weights": int(weights), "bytes": int(nbytes), "bits_per_weight": bits}


def _print(rows: list[Row]) -> None:
    cells = [[f"{x:,}" if isinstance(x, int) else x for x in row.values()] for row in rows]
    print_table([[key.replace("_", " ") for key in rows[0]], *cells])
