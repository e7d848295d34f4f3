"""Deciding how each weight of a model is quantized, and then doing it."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.codes.formats import FormatLike, get_format
from jaxq.models import reasons
from jaxq.models.selection import Options, Rules, select
from jaxq.models.usage import find_usage
from jaxq.quantization.fake import fake_quantize
from jaxq.quantization.from_floats import quantize
from jaxq.support.paths import flatten_with_paths, naming
from jaxq.tracing import modules
from jaxq.tracing.weights import is_weight

Scales = Mapping[str, Mapping[str, jax.Array]]

# Stacked biases, position tables and the like are well below this share of a model.
_MOST_IN_FLOAT = 0.25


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
        return self.finished(self._map(quantize, params, scales, None), params)

    def finished(self, result: Any, params: Any) -> Any:
        """`result`, a quantized copy of `params`, with what its leaves alone do not carry over."""
        reasons.remember(result, self.reasons)
        return modules.shared_again(result, modules.sharing(params))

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
            if self.ties.get(path, path) not in self.options:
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
        given, scales = dict(zip(paths, leaves, strict=True)), scales or {}
        if missing := (self.options.keys() | scales.keys()) - given.keys():
            raise ValueError(f"params has no {min(missing)}; pass the tree that the plan is for")
        results = dict(given)
        for index, (path, leaf) in enumerate(given.items()):
            if (first := self.ties.get(path, path)) not in self.options:
                continue
            # Training gives each place of a shared array a value of its own.
            if first != path and leaf is given[first] and path not in scales:
                results[path] = results[first]
                continue
            options = self.options[first]
            if path in scales:
                options = {**_pinned(leaf, options), **scales[path]}
            if key is not None:
                own_key = jax.random.fold_in(key, index)
                options = {**options, "rounding": "stochastic", "key": own_key}
            with naming(path):
                results[path] = function(leaf, **options)
        return structure.unflatten(results.values())


def plan_model(
    apply: Callable[..., Any],
    params: Any,
    *example_args: Any,
    format: FormatLike | None = "int8",
    rules: Rules | None = None,
    **options: Any,
) -> ModelPlan:
    """What `quantize_model` would do with the same arguments, as a `ModelPlan` to train with."""
    if unknown := options.keys() - inspect.signature(quantize).parameters.keys():
        raise TypeError(
            f"{min(unknown)} is not an argument of quantize; if it is one of apply's, bind it "
            "first with functools.partial"
        )
    paths, leaves, structure = flatten_with_paths(params, is_weight)
    default = None if format is None else {"format": get_format(format)}
    wanted, why, ties = select(paths, leaves, rules or {}, default, options)
    names = [first if (first := ties.get(path, path)) in wanted else None for path in paths]
    # Tensors that are quantized already must be seen through too.
    names = [path if is_weight(x) else n for path, x, n in zip(paths, leaves, names, strict=True)]
    usage = find_usage(apply, structure, leaves, names, example_args)
    arrays, planned, shapes = dict(zip(paths, leaves, strict=True)), {}, {}
    for path, own in wanted.items():
        axis = usage.products.get(path, usage.look_ups.get(path))
        if path in usage.obstacles or axis is None:
            why[path] = "unused"
            if path in usage.obstacles:
                why[path] = f"no rule for {usage.obstacles[path]}"
            elif path in usage.slices:
                why[path] = f"in no product or look-up, only in {usage.slices[path]}"
            continue
        planned[path] = {"axis": axis, **own}
        with naming(path):
            shapes[path] = shaped(arrays[path], planned[path])
        if shapes[path].nbytes >= arrays[path].size * arrays[path].dtype.itemsize:
            why[path] = "its contracted axis is too short to save memory"
            del planned[path]

    # Only packed weights show whether a slice or a shard would split a group. One that stays in
    # float may in turn be in the way of another.
    while True:
        packed = [shapes[n] if n in planned else x for x, n in zip(leaves, names, strict=True)]
        names = [name if is_weight(x) else None for x, name in zip(packed, names, strict=True)]
        obstacles = find_usage(apply, structure, packed, names, example_args).obstacles
        if obstacles.keys().isdisjoint(planned):
            # `apply` may be one half of a model, but must use something.
            used = [path for path in wanted if why.get(path) != "unused"] or wanted
            _warn_of_floats({path: arrays[path].size for path in used}, why)
            return ModelPlan(planned, why, ties)
        for path, use in obstacles.items():
            if planned.pop(path, None):
                why[path] = f"no rule for {use}"


def _warn_of_floats(sizes: Mapping[str, int], why: Mapping[str, str]) -> None:
    """Say so if much of what was to be quantized, whose `sizes` these are, stays in float."""
    left = {path: size for path, size in sizes.items() if path in why}
    if sum(left.values()) > _MOST_IN_FLOAT * sum(sizes.values()):
        largest, share = max(left, key=left.__getitem__), sum(left.values()) / sum(sizes.values())
        warnings.warn(
            f"{share:.0%} of the weights stay in float, such as {largest}: {why[largest]}. "
            "jaxq.report gives each reason, and a rule of None accepts it",
            stacklevel=3,
        )


def quantize_tree(
    params: Any, rules: Rules | FormatLike, *, axis: int | None = None, **options: Any
) -> Any:
    """Quantize the float matrices that `rules` match, along `axis` unless a rule names another.

    `rules` and `options` are as in `quantize_model`. A format alone stands for `{"*": format}`.
    """
    paths, leaves, _ = flatten_with_paths(params, is_weight)
    rules = rules if isinstance(rules, Mapping) else {"*": rules}
    plan = ModelPlan(*select(paths, leaves, rules, None, {"axis": axis, **options}))
    for path, own in plan.options.items():
        if own["axis"] is None:
            raise TypeError(
                f"{path} has no axis to group along; pass axis=-2 for [in, out] weights or axis=-1 "
                "for [out, in], or use quantize_model, which finds it"
            )
    return plan.quantize(params)


def shaped(weight: Any, options: Options) -> Any:
    """The shapes of `quantize(weight, **options)`."""
    return jax.eval_shape(functools.partial(quantize, **options), weight)


def _pinned(weight: Any, options: Options) -> Options:
    """`options` for given scales, whose shapes must not imply another group size."""
    size = options.get("group_size") or shaped(weight, options).group_size
    kept = {name: value for name, value in options.items() if name not in ("fit", "percentile")}
    return {**kept, "group_size": size}
