"""Which leaves of a tree the rules select, and with what arguments."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes.formats import FormatLike, get_format
from jaxq.support.paths import match_rules, naming

# The arguments of `quantize`.
Options = Mapping[str, Any]
Rules = Mapping[str, FormatLike | Options | None]


def select(
    paths: list[str], leaves: list[Any], rules: Rules, default: Options | None, options: Options
) -> tuple[dict[str, Options], dict[str, str], dict[str, str]]:
    """The three parts of a `ModelPlan`, as far as the rules and the leaves alone decide them."""
    if len(set(paths)) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1)
        raise ValueError(f"two leaves of params have the path {twice}; rename a key")
    patterns = match_rules(rules, paths)
    parsed = {pattern: _parse(pattern, rule, default) for pattern, rule in rules.items()}
    shared: dict[int, list[str]] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            shared.setdefault(id(leaf), []).append(path)

    arrays = dict(zip(paths, leaves, strict=True))
    wanted: dict[str, Options] = {}
    why: dict[str, str] = {}
    ties: dict[str, str] = {}
    for path, *others in shared.values():
        ties |= dict.fromkeys(others, path)
        # A shared array follows the earliest rule that matches any of its paths.
        hits = {patterns.get(each) for each in (path, *others)}
        own = next((rule for pattern, rule in parsed.items() if pattern in hits), default)
        if not jnp.issubdtype(arrays[path].dtype, jnp.floating):
            why[path] = "not a float array"
        elif arrays[path].ndim < 2:
            why[path] = "a vector or a scalar, as biases and norms are"
        elif own is None:
            why[path] = (
                "no rule gives it a format" if hits == {None} else "a rule keeps it in float"
            )
        else:
            wanted[path] = {**options, **own}
    return wanted, why, ties


def _parse(pattern: str, rule: Any, default: Options | None) -> Options | None:
    if rule is None:
        return None
    options = {**(default or {}), **(rule if isinstance(rule, Mapping) else {"format": rule})}
    if "format" not in options:
        raise ValueError(f"rule {pattern!r} has no 'format'; add one, as in {{'format': 'int4'}}")
    with naming(f"rule {pattern!r}"):
        return {**options, "format": get_format(options["format"])}
