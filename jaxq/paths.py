"""Naming the leaves of a tree, and matching rules to the names."""

import difflib
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

Value = TypeVar("Value")

# Flax keeps each array in a box, under one of these attributes.
_BOXED = (jax.tree_util.GetAttrKey("value"), jax.tree_util.GetAttrKey("raw_value"))


def flatten_with_paths(
    tree: Any, is_leaf: Callable[[Any], bool]
) -> tuple[list[str], list[Any], Any]:
    """Each leaf's keys joined by "/", the leaves, and the structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf)

    def name(keys: Any) -> str:
        keys = keys[:-1] if keys[1:] and keys[-1] in _BOXED else keys
        return jax.tree_util.keystr(keys, simple=True, separator="/")

    return [name(keys) for keys, _ in pairs], [leaf for _, leaf in pairs], structure


def match_rules(rules: Mapping[str, Value], paths: Sequence[str]) -> dict[str, Value]:
    """The first rule's value for each path that one matches. A rule that matches none raises."""
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules is a {type(rules).__name__}; pass a dict, as in {{'*kernel': ...}}")
    matched: dict[str, Value] = {}
    for pattern, value in rules.items():
        hits = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
        if not hits:
            near = difflib.get_close_matches(pattern.strip("*"), paths, n=3, cutoff=0)
            raise ValueError(
                f"rule {pattern!r} matches no weight; it must match a whole path, with * for any "
                f"text, and the nearest paths are {', '.join(near)}"
            )
        matched = dict.fromkeys(hits, value) | matched
    return matched
