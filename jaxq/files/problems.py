"""Errors that say which file and tensor they are about."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxq.tensors.tensor import QuantizedTensor, plain_grid

NOT_FINITE = "a scale is NaN or Inf, or a code is not a number; use an undamaged copy of the tensor"
_LFS_POINTER = b"version https://git-lfs"


def existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; check the name, or download it")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is only a Git LFS pointer; run git lfs pull in its folder")
    return path


class Version:
    """A file as it is now. What its header says holds only until it is replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first = self._status()

    def check(self) -> None:
        if self._status() != self._first:
            raise ValueError(f"{self._path} changed while it was being read; load it again")

    def _status(self) -> tuple[int, int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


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
