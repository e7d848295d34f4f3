"""Naming the leaves of a tree, and matching rules to the names."""

import contextlib
import difflib
import fnmatch
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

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


def match_rules(rules: Mapping[str, Any], paths: Sequence[str]) -> dict[str, str]:
    """The first pattern that matches each path, if any. A rule that matches none raises."""
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules is a {type(rules).__name__}; pass a dict, as in {{'*kernel': ...}}")
    matched: dict[str, str] = {}
    for pattern in rules:
        # A path matches itself, even if a key holds brackets.
        hits = [path for path in paths if path == pattern or fnmatch.fnmatchcase(path, pattern)]
        if not hits:
            near = difflib.get_close_matches(pattern.strip("*"), paths, n=3, cutoff=0)
            raise ValueError(
                f"rule {pattern!r} matches no weight; it must match a whole path, with * for any "
                f"text, and the nearest paths are {', '.join(near)}"
            )
        matched = dict.fromkeys(hits, pattern) | matched
    return matched


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Say which leaf or rule an error about bad input belongs to."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what}: {error}") from error
