"""Deciding how each weight of a model is quantized, and then doing it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.formats import FormatLike, get_format
from jaxq.models import reasons
from jaxq.models.usage import find_usage
from jaxq.paths import flatten_with_paths, match_rules
from jaxq.quantization.fake import fake_quantize
from jaxq.quantization.from_floats import quantize
from jaxq.tracing.wrapping import is_weight

Options = Mapping[str, Any]
Rules = Mapping[str, FormatLike | Options | None]
Scales = Mapping[str, Mapping[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class ModelPlan:
    """How each weight of one model is quantized. Make one with `plan_model`.

    Attributes:
        options: By path, the arguments of `quantize`.
        reasons: By path, why a leaf stays as it is.
        ties: For each later path of a shared array, its first one.
    """

    options: Mapping[str, Options]
    reasons: Mapping[str, str]
    ties: Mapping[str, str]

    def quantize(self, params: Any, scales: Scales | None = None) -> Any:
        """`params` with quantized weights: the very ones that `fake_quantize` stands for."""
        result = self._map(quantize, params, scales, None)
        reasons.remember(result, self.reasons)
        return result

    def fake_quantize(
        self, params: Any, scales: Scales | None = None, key: jax.Array | None = None
    ) -> Any:
        """`params` with rounded floats, to train through. A `key` makes the rounding stochastic."""
        return self._map(fake_quantize, params, scales, key)

    def scales(self, params: Any) -> Scales:
        """The fitted scales and zero points in float32, as a start for learning them."""
        paths, tensors, _ = flatten_with_paths(self._map(quantize, params, None, None), is_weight)
        learned = {}
        for path, q in zip(paths, tensors, strict=True):
            if path not in self.options:
                continue
            if q.scale_format is not None:
                raise ValueError(
                    f"{path}: scales stored as {q.scale_format.name} cannot be learned; train "
                    "without scales=, or use a format with float scales"
                )
            parts = {"scale": q.scale, "zero_point": q.zero_point}
            learned[path] = {k: v.astype(jnp.float32) for k, v in parts.items() if v is not None}
        return learned

    def _map(
        self, function: Callable[..., Any], params: Any, scales: Scales | None, key: Any
    ) -> Any:
        paths, leaves, structure = flatten_with_paths(params, is_weight)
        results = dict(zip(paths, leaves, strict=True))
        if missing := (self.options.keys() | (scales or {}).keys()) - results.keys():
            raise ValueError(f"params has no {min(missing)}; pass the tree that the plan is for")
        for index, (path, options) in enumerate(self.options.items()):
            if scales and path in scales:
                options = {**_pinned(results[path], options), **scales[path]}
            if key is not None:
                options = {
                    **options,
                    "rounding": "stochastic",
                    "key": jax.random.fold_in(key, index),
                }
            with _naming(path):
                results[path] = function(results[path], **options)
        pairs = zip(paths, leaves, strict=True)
        return structure.unflatten(
            results[first] if (first := self.ties.get(path, path)) in self.options else leaf
            for path, leaf in pairs
        )


def plan_model(
    apply: Callable[..., Any],
    params: Any,
    *example_args: Any,
    format: FormatLike | None = "int4",
    rules: Rules | None = None,
    **options: Any,
) -> ModelPlan:
    """Decide what `quantize_model` would do with the same arguments, without doing it."""
    paths, leaves, structure = flatten_with_paths(params, is_weight)
    default = None if format is None else {"format": get_format(format)}
    wanted, why, ties = _by_rules(paths, leaves, rules or {}, default, options)
    names = [first if (first := ties.get(path, path)) in wanted else None for path in paths]
    # Tensors that are quantized already must be seen through too.
    names = [path if is_weight(x) else n for path, x, n in zip(paths, leaves, names, strict=True)]
    usage = find_usage(apply, structure, leaves, names, example_args)
    arrays, planned, shaped = dict(zip(paths, leaves, strict=True)), {}, {}
    for path, own in wanted.items():
        axis = usage.products.get(path, usage.look_ups.get(path))
        if path in usage.obstacles or axis is None:
            use = usage.obstacles.get(path, usage.slices.get(path))
            why[path] = "unused" if use is None else f"no rule for {use}"
            continue
        planned[path] = {"axis": axis, **own}
        with _naming(path):
            shaped[path] = _shaped(arrays[path], planned[path])
        if shaped[path].nbytes >= arrays[path].size * arrays[path].dtype.itemsize:
            why[path] = "its contracted axis is too short to save memory"
            del planned[path]

    # Only packed weights show whether a slice or a shard would split a group.
    packed = [shaped[n] if n in planned else x for x, n in zip(leaves, names, strict=True)]
    names = [name if is_weight(x) else None for x, name in zip(packed, names, strict=True)]
    for path, use in find_usage(apply, structure, packed, names, example_args).obstacles.items():
        if planned.pop(path, None):
            why[path] = f"no rule for {use}"
    return ModelPlan(planned, why, ties)


def quantize_model(
    apply: Callable[..., Any],
    params: Any,
    *example_args: Any,
    format: FormatLike | None = "int4",
    rules: Rules | None = None,
    **options: Any,
) -> Any:
    """Quantize the weights that `apply(params, *example_args)` multiplies by or looks rows up in.

    Each gets its groups along the axis that is contracted. Other leaves stay as they are, and
    `report` says why. Run the result with `wrap(apply)`.

    Args:
        format: For weights that no rule matches. None leaves them in float.
        rules: From a pattern for `/`-joined key paths to a format, None, or a dict of `quantize`'s
            arguments. The first match counts, and a rule that matches nothing raises.
        options: More arguments of `quantize`, such as `group_size`, for every weight.

    >>> params = {"w": jnp.ones((64, 8)), "b": jnp.ones(8)}
    >>> quantize_model(lambda p, x: x @ p["w"] + p["b"], params, jnp.ones(64))["w"].axis
    -2
    """
    plan = plan_model(apply, params, *example_args, format=format, rules=rules, **options)
    return plan.quantize(params)


def quantize_tree(params: Any, rules: Rules | FormatLike, *, axis: int, **options: Any) -> Any:
    """Quantize the float matrices that `rules` match, along `axis` unless a rule names another.

    `rules` and `options` are as in `quantize_model`. A format alone stands for `{"*": format}`.
    """
    paths, leaves, _ = flatten_with_paths(params, is_weight)
    rules = rules if isinstance(rules, Mapping) else {"*": rules}
    plan = ModelPlan(*_by_rules(paths, leaves, rules, None, {"axis": axis, **options}))
    return plan.quantize(params)


def _by_rules(
    paths: list[str], leaves: list[Any], rules: Rules, default: Options | None, options: Options
) -> tuple[dict[str, Options], dict[str, str], dict[str, str]]:
    """The three parts of a `ModelPlan`, as far as the rules and the leaves alone decide them."""
    if len(set(paths)) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1)
        raise ValueError(f"two leaves of params have the path {twice}; rename a key")
    shared: dict[int, list[str]] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        shared.setdefault(id(leaf), []).append(path)
    parsed = (
        {
            pattern: (rank, _parse(pattern, rules[pattern], default))
            for rank, pattern in enumerate(rules)
        }
        if isinstance(rules, Mapping)
        else rules
    )
    matched = match_rules(parsed, paths)
    wanted: dict[str, Options] = {}
    why, ties = {}, {}
    for path, leaf in zip(paths, leaves, strict=True):
        first, *others = shared[id(leaf)]
        if path != first:
            ties[path] = first
            continue
        # A shared array follows the earliest rule that matches any of its paths.
        hits = sorted(
            (matched[p] for p in (first, *others) if p in matched), key=lambda hit: hit[0]
        )
        own = hits[0][1] if hits else default
        if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            continue
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            why[path] = "not a float array"
        elif leaf.ndim < 2:
            why[path] = "a vector or a scalar, as biases and norms are"
        elif own is None:
            why[path] = "a rule keeps it in float" if hits else "no rule gives it a format"
        else:
            wanted[path] = {**options, **own}
    return wanted, why, ties


def _parse(pattern: str, rule: Any, default: Options | None) -> Options | None:
    if rule is None:
        return None
    options = {**(default or {}), **(rule if isinstance(rule, Mapping) else {"format": rule})}
    if "format" not in options:
        raise ValueError(f"rule {pattern!r} has no 'format'; add one, as in {{'format': 'int4'}}")
    with _naming(f"rule {pattern!r}"):
        return {**options, "format": get_format(options["format"])}


def _shaped(weight: Any, options: Options) -> Any:
    """The shapes of `quantize(weight, **options)`."""
    return jax.eval_shape(functools.partial(quantize, **options), weight)


def _pinned(weight: Any, options: Options) -> Options:
    """`options` for given scales, whose shapes must not imply another group size."""
    size = options.get("group_size") or _shaped(weight, options).group_size
    kept = {name: value for name, value in options.items() if name not in ("fit", "percentile")}
    return {**kept, "group_size": size}


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what}: {error}") from error
