"""What quantizing did to each tensor of a model."""

import dataclasses
import html
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes.rounding import divide
from jaxq.models import reasons
from jaxq.support.paths import flatten_with_paths
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.view import View
from jaxq.tracing.weights import Adapted, is_weight

_HEADINGS = ("tensor", "shape", "format", "bits", "error", "bytes", "note")
_NUMBERS = range(3, 6)
# More biases and norms than this would hide the matrices, and are printed as one line.
_MOST_VECTORS = 10


class Row(NamedTuple):
    """One tensor.

    Attributes:
        path: Its `/`-joined keys in the tree.
        format: The name of its format, or of its dtype if it is an array.
        bits: For each value, scales included.
        error: The RMS difference from the original, relative to the original's RMS.
        nbytes: Its memory, or 0 if an earlier row has the same array.
        note: Its groups, or why it stayed in float.
    """

    path: str
    shape: tuple[int, ...]
    format: str
    bits: float
    error: float
    nbytes: int
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A table, as text when printed and as HTML in a notebook. Totals count a shared array once.

    Attributes:
        rows: A `Row` for each array or quantized tensor.
        original_nbytes: The memory of the tree before quantizing.
        size: The number of parameters.
    """

    rows: tuple[Row, ...]
    original_nbytes: int
    size: int

    @property
    def nbytes(self) -> int:
        """The memory of the quantized tree."""
        return sum(row.nbytes for row in self.rows)

    @property
    def bits(self) -> float:
        """Bits per parameter, over all tensors."""
        return 8 * self.nbytes / max(self.size, 1)

    def __repr__(self) -> str:
        table = self._cells()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]

        def pad(index: int, cell: str) -> str:
            return (cell.rjust if index in _NUMBERS else cell.ljust)(widths[index])

        return "\n".join("  ".join(map(pad, range(len(row)), row)).rstrip() for row in table)

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        headings, *rows, total = self._cells()
        body = "".join(line(row, "td") for row in rows)
        return f"<table>{line(headings, 'th')}{body}{line(total, 'th')}</table>"

    def _shown(self) -> list[Row]:
        vectors = [row for row in self.rows if len(row.shape) < 2 and row.nbytes and not row.error]
        if len(vectors) <= _MOST_VECTORS:
            return list(self.rows)
        size, nbytes = (
            sum(math.prod(row.shape) for row in vectors),
            sum(row.nbytes for row in vectors),
        )
        formats = ", ".join(sorted({row.format for row in vectors}))
        summary = Row(
            f"{len(vectors)} vectors", (size,), formats, 8 * nbytes / size, 0, nbytes, "unchanged"
        )
        merged = set(vectors)
        return [*(row for row in self.rows if row not in merged), summary]

    def _cells(self) -> list[tuple[str, ...]]:
        rows = [
            (
                row.path if row.path.isprintable() else repr(row.path),
                " x ".join(map(str, row.shape)),
                row.format,
                f"{row.bits:.2f}",
                f"{row.error:.2%}",
                f"{row.nbytes:,}",
                row.note,
            )
            for row in self._shown()
        ]
        shrink = f"{self.original_nbytes / max(self.nbytes, 1):.2f}x smaller"
        note = f"{shrink} than {self.original_nbytes:,} bytes"
        total = "total", f"{self.size:,}", "", f"{self.bits:.2f}", "", f"{self.nbytes:,}", note
        return [_HEADINGS, *rows, total]


def report(params: Any, qparams: Any) -> Report:
    """Compare a tree with its quantized form: each tensor's format, bits, error and bytes."""
    originals, tensors = _arrays(params), _arrays(qparams)
    for path in originals.keys() | tensors.keys():
        if len({tree[path].shape if path in tree else None for tree in (originals, tensors)}) > 1:
            raise ValueError(
                f"params and qparams differ at {path}; pass a tree and its quantized form"
            )
    why, rows = reasons.recall(jax.tree.map(_base, qparams, is_leaf=is_weight)), []
    first_paths: dict[int, str] = {}
    for path, tensor in tensors.items():
        first = first_paths.setdefault(id(tensor), path)
        if isinstance(base := _base(tensor), QuantizedTensor):
            format, note = base.format.name, f"axis {base.axis}, groups of {base.group_size}"
        else:
            format, note = str(base.dtype), why.get(first, "not quantized")
        if isinstance(tensor, Adapted):
            note += f", with an adapter of rank {len(tensor.a)}"
        error = float(_error(originals[path], tensor)) if is_weight(tensor) else 0.0
        nbytes = _nbytes(tensor)
        bits = 8 * nbytes / max(base.size, 1)
        if first != path:
            nbytes, note = 0, f"shared with {first}"
        rows.append(Row(path, tensor.shape, format, bits, error, nbytes, note))
    unique = {id(array): array for array in originals.values()}.values()
    return Report(tuple(rows), _nbytes(list(unique)), sum(math.prod(a.shape) for a in unique))


def _base(leaf: Any) -> Any:
    return leaf.base if isinstance(leaf, Adapted) else leaf


def _nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _arrays(tree: Any) -> dict[str, Any]:
    paths, leaves, _ = flatten_with_paths(tree, is_weight)
    kinds = jax.Array | np.ndarray | QuantizedTensor | Adapted
    return {path: leaf for path, leaf in zip(paths, leaves, strict=True) if isinstance(leaf, kinds)}


@jax.jit
def _error(*weights: Any) -> jax.Array:
    views = (dataclasses.replace(View.of(w, ""), dtype=np.dtype(np.float32)) for w in weights)
    original, changed = (view.floats() for view in views)
    # Relative to the largest value, squares neither overflow nor vanish.
    largest = jnp.abs(original).max(initial=0)
    parts = (changed - original, original)
    return divide(*(jnp.sqrt(jnp.square(divide(part, largest)).sum()) for part in parts))
