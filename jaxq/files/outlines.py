"""A tree's structure as JSON. Nothing in it names code to import or run."""

import json
from collections.abc import Callable
from typing import Any

from jaxq.support.paths import flatten_with_paths

DEEPEST = 100


class _OtherNodeError(Exception):
    pass


def describe(structure: Any) -> Any:
    """Nested dicts, lists and tuples of leaf numbers; or the name of some other node."""

    def node(structure: Any, depth: int) -> Any:
        if depth > DEEPEST:
            raise ValueError(f"tree is nested over {DEEPEST} deep; flatten some of it")
        if (data := structure.node_data()) is None:
            return 0
        kind, keys = data
        children = [node(child, depth + 1) for child in structure.children()]
        if kind is dict and all(type(key) in (str, int) for key in keys):
            return {"dict": children, "keys": list(keys)}
        if kind in (list, tuple):
            return {kind.__name__: children}
        if kind is type(None):
            return None
        raise _OtherNodeError(
            "dict with keys other than str or int" if kind is dict else kind.__name__
        )

    try:
        return node(structure, 0)
    except _OtherNodeError as error:
        return {"other": str(error)}


def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"its description is nested over {DEEPEST} deep; save it again") from None


def structure_for(
    outline: Any, paths: list[str], like: Any, is_leaf: Callable[[Any], bool]
) -> tuple[Any, list[Any]]:
    """The structure to put the saved leaves in, and the leaves that `like` has there."""
    if like is None:
        own_paths, leaves, structure = flatten_with_paths(_tree(outline, 0), is_leaf)
        if own_paths != paths:
            raise ValueError("its tree does not agree with its list of leaves; save it again")
        return structure, leaves
    own_paths, leaves, structure = flatten_with_paths(like, is_leaf)
    if own_paths != paths:
        odd = min(set(paths) ^ set(own_paths), default="the order of the leaves")
        raise ValueError(f"it differs from like at {odd}; pass a tree like the one that was saved")
    return structure, leaves


def _tree(outline: Any, depth: int) -> Any:
    if depth > DEEPEST:
        raise ValueError(f"its description is nested over {DEEPEST} deep; save it again")
    if not isinstance(outline, dict):
        return None if outline is None else 0
    if "other" in outline:
        raise ValueError(
            f"it holds a {outline['other']}; pass like= with a tree of that structure, or "
            "flat=True for a dict from paths to leaves"
        )
    (kind,) = outline.keys() - {"keys"}
    children = [_tree(child, depth + 1) for child in outline[kind]]
    if kind == "dict":
        return dict(zip(outline["keys"], children, strict=True))
    return {"list": list, "tuple": tuple}[kind](children)
