"""Joining and picking the rows of `[out, in]` matrices. No code or scale changes.

This runs on the host, where each new shape costs no compilation.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from jaxq.codes.checks import to_device
from jaxq.tensors.tensor import QuantizedTensor, per_column

Matrix: TypeAlias = jax.Array | QuantizedTensor  # Always [out, in].
# Matrices that share an input and could not be joined. Their results are.
Projection: TypeAlias = Matrix | tuple[Matrix, ...]
Stored: TypeAlias = Matrix | NDArray[Any]


def parts_of(projection: Projection) -> tuple[Matrix, ...]:
    return projection if isinstance(projection, tuple) else (projection,)


def take_rows(matrix: Stored, rows: NDArray[Any]) -> Stored:
    if not isinstance(matrix, QuantizedTensor):
        return np.asarray(matrix)[rows]
    if matrix.axis != -1:
        raise ValueError("its groups run along its output axis; quantize it with axis=-1")
    return _map_rows(lambda part: np.take(part, rows, -1), [per_column(matrix)])


def join_rows(matrices: Sequence[Stored]) -> list[Stored]:
    """Join each run of neighbours that are stored alike."""
    runs: list[list[Any]] = []
    for matrix in matrices:
        if runs and _are_alike(runs[-1][0], matrix):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _joined(run: list[Any]) -> Stored:
    if isinstance(run[0], QuantizedTensor):
        return _map_rows(lambda *parts: np.concatenate(parts, -1), run)
    return np.concatenate(run)


def have_one_structure(a: Stored, b: Stored) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def _are_alike(a: Stored, b: Stored) -> bool:
    if not (isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)):
        return not (isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor))
    if a.axis != -1 or a.scaling.columns or not have_one_structure(a, b):
        return False

    def agree(x: jax.Array, y: jax.Array) -> bool:
        if 1 in (x.shape[-1], y.shape[-1]):  # What all rows share, such as the order of columns.
            return x.dtype == y.dtype and np.array_equal(x, y)
        return x.dtype == y.dtype

    return len(a) > 1 and all(map(agree, jax.tree.leaves(a), jax.tree.leaves(b)))


def _map_rows(function: Callable[..., Any], tensors: list[QuantizedTensor]) -> QuantizedTensor:
    """Apply `function` to the leaves that have an entry for each row, along their last axis."""

    def each(*leaves: jax.Array) -> jax.Array:
        if leaves[0].shape[-1] == 1:
            return leaves[0]
        return to_device(function(*map(np.asarray, leaves)))

    return jax.tree.map(each, *tensors)
