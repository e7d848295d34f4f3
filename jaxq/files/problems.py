"""Errors that say which file and tensor they are about."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxq.tensors.tensor import QuantizedTensor, plain_grid

NOT_FINITE = "a scale is NaN or Inf, or a code is not a number; use an undamaged copy of the tensor"
_LFS_POINTER = b"version https://git-lfs"


def check_is_weights(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the weights; run git lfs pull in its folder"
            )


@contextlib.contextmanager
def reading(path: Path, tensor: str | None = None) -> Iterator[None]:
    """What a damaged file makes a reader raise becomes a `ValueError` that names the place."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        place = path if tensor is None else f"{path}, tensor {tensor!r}"
        is_ours = type(error) is ValueError
        cause = error if is_ours else f"it is damaged ({error!r}); download or save it again"
        raise ValueError(f"{place}: {cause}") from error


@jax.jit
def has_finite_scales(q: QuantizedTensor) -> jax.Array:
    return jnp.stack([jnp.isfinite(part).all() for part in jax.tree.leaves(plain_grid(q))]).all()


def check_scales(q: QuantizedTensor) -> None:
    if not has_finite_scales(q):
        raise ValueError(NOT_FINITE)
