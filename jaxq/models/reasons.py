"""Why leaves stayed in float, kept for `report` for as long as the quantized tree's leaves live.

The tree itself has the structure of the user's, and so has no place for them.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_REASONS: dict[tuple[int, ...], tuple[Mapping[str, str], list[Any]]] = {}


def remember(tree: Any, reasons: Mapping[str, str]) -> None:
    arrays = _arrays(tree)
    key = tuple(map(id, arrays))
    # The references go with the entry. Finalizers would pile up on leaves that outlive the tree.
    _REASONS[key] = reasons, [weakref.ref(x, lambda _: _REASONS.pop(key, None)) for x in arrays]


def recall(tree: Any) -> Mapping[str, str]:
    return _REASONS.get(tuple(map(id, _arrays(tree))), ({}, []))[0]


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]
