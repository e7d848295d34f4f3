"""`wrap`: tracing a function on floats, and compiling it for the weights that it is given."""

import collections
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, get_args

import jax

from jaxq.codes import checks
from jaxq.kernels.strategy import Activations
from jaxq.support.paths import flatten_with_paths
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing import modules
from jaxq.tracing.interpreter import Interpreter
from jaxq.tracing.joined import is_view
from jaxq.tracing.mixed import jit_arrays
from jaxq.tracing.policy import OnDequantize, Policy, Ranges
from jaxq.tracing.view import View
from jaxq.tracing.weights import is_weight

# What has been compiled for each function and policy, for as long as the function lives.
_COMPILED: dict[Hashable, Callable[..., Any]] = {}
# A static number that takes this many values is likely a position or a step.
_MANY_VALUES = 4


def wrap(
    fn: Callable[..., Any],
    activations: Activations | Ranges = None,
    on_dequantize: OnDequantize = "error",
) -> Callable[..., Any]:
    """Make a function that was written for floats take quantized weights, and keep them packed.

    The result is traced and compiled as by `jax.jit`. Arguments that are not arrays are static,
    so pass a number that changes as an array. A Flax NNX module among the arguments is updated in
    place, as by `nnx.jit`.

    Args:
        activations: "int8" as in `dot`, or the ranges from `calibrate`.
        on_dequantize: What to do where `fn` would rebuild a whole float weight: "error", "warn" or
            "allow".

    >>> import jax.numpy as jnp
    >>> from jaxq import quantize
    >>> q = quantize(jnp.ones((2, 4)), "int4", axis=-1)
    >>> wrap(lambda w, x: jnp.dot(x, w.T))(q, jnp.ones(4)).tolist()
    [4.0, 4.0]
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass the function that applies the model")
    checks.choice(on_dequantize, "on_dequantize", get_args(OnDequantize))
    if isinstance(activations, Mapping):
        activations = {path: (float(low), float(high)) for path, (low, high) in activations.items()}
    else:
        checks.choice(activations, "activations", (None, "int8"))
    compiled = _shared(fn, Policy(activations, on_dequantize))

    @functools.wraps(fn, updated=())  # This also keeps `fn` alive.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    return wrapped


def _shared(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """`interpreted`, once for all calls of `wrap` on one function.

    As under `jax.jit`, each `model.method` is a new function, since `model` may have changed.
    """
    try:
        reference, key = weakref.ref(fn), (id(fn), hash(fn), repr(policy))
    except TypeError:  # It is unhashable, or takes no weak reference.
        return interpreted(_counting(lambda: fn), policy)
    if key not in _COMPILED:
        _COMPILED[key] = interpreted(_counting(reference), policy)
        weakref.finalize(fn, _COMPILED.pop, key, None)
    return _COMPILED[key]


def _counting(reference: Callable[[], Any]) -> Callable[..., Any]:
    """The function that `reference` gives, with a warning if a number keeps it being traced."""
    seen: dict[object, set[float]] = collections.defaultdict(set)

    def traced(*args: Any, **kwargs: Any) -> Any:
        for name, value in (*enumerate(args), *kwargs.items()):
            if type(value) in (int, float) and value not in seen[name]:
                seen[name].add(value)
                if len(seen[name]) == _MANY_VALUES:
                    warnings.warn(
                        f"jaxq.wrap compiles again for each value of argument {name}, since a "
                        "Python number is static; pass jnp.asarray of it to compile once",
                        stacklevel=1,
                    )
        return reference()(*args, **kwargs)

    return traced


def interpreted(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    """`fn`, compiled for weights that are used as `policy` says."""
    activations = policy.activations

    def with_changes(arguments: Any, sharing: dict[int, int]) -> Any:
        args, kwargs = modules.shared_again(arguments, sharing)
        changes = modules.watch((args, kwargs))
        try:
            return fn(*args, **kwargs), changes()
        except TypeError as error:
            if QuantizedTensor.__name__ in str(error):
                error.add_note("jaxq.wrap sees only the weights that are passed as arguments")
            raise

    def run(args: Any, kwargs: Any, sharing: dict[int, int]) -> Any:
        paths, leaves, structure = flatten_arguments(args, kwargs)
        if isinstance(activations, Mapping) and (unknown := activations.keys() - set(paths)):
            raise ValueError(
                f"activations has a range for {min(unknown)}, which is not among the arguments; "
                "use the ranges that jaxq.calibrate gave for this function"
            )
        pairs = list(zip(leaves, paths, strict=True))
        inputs = [View.of(leaf, path) if is_weight(leaf) else leaf for leaf, path in pairs]
        arguments = structure.unflatten(inputs)
        interpreter = Interpreter.of(policy, [*arguments[0], *arguments[1].values()])
        result, changes = interpreter.call(with_changes, arguments, sharing)
        given = {id(view): leaf for view, leaf in zip(inputs, leaves, strict=True)}

        def returned(x: Any) -> Any:
            return given[id(x)] if id(x) in given else interpreter.returned(x)

        changes = modules.without_weights(changes)
        return jax.tree.map(returned, (result, changes), is_leaf=is_view)

    compiled = jit_arrays(run)

    def call(*args: Any, **kwargs: Any) -> Any:
        result, changes = compiled(args, kwargs, modules.sharing((args, kwargs)))
        modules.update((args, kwargs), changes)
        return result

    return call


def flatten_arguments(args: Any, kwargs: Any) -> tuple[list[str], list[Any], Any]:
    """Paths, leaves and structure. The first tree that holds weights has its own paths alone."""
    paths, leaves, structure = flatten_with_paths((args, kwargs), is_weight)
    parts = [path.split("/", 2) for path in paths]
    trees = (own[:2] for own, x in zip(parts, leaves, strict=True) if own[2:] and is_weight(x))
    params = next(trees, ["0", "0"])

    def short(kind: str, name: str, *rest: str) -> str:
        is_own = rest and [kind, name] == params
        return rest[0] if is_own else "/".join([f"argument {name}", *rest])

    return [short(*own) for own in parts], leaves, structure
