"""`wrap`: tracing a function on floats, and compiling it for the weights that it is given."""

import functools
from collections.abc import Callable, Mapping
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


def wrap(
    fn: Callable[..., Any],
    activations: Activations | Ranges = None,
    on_dequantize: OnDequantize = "error",
) -> Callable[..., Any]:
    """Make a function that was written for floats take quantized weights, and keep them packed.

    The result is traced and compiled as by `jax.jit`. Arguments that are not arrays are static.
    A Flax NNX module among the arguments is updated in place, as by `nnx.jit`.

    Args:
        activations: "int8" as in `dot`, or the ranges from `calibrate`.
        on_dequantize: What to do where `fn` would rebuild a whole float weight: "error", "warn" or
            "allow".

    >>> from jaxq import quantize
    >>> q = quantize(jnp.ones((2, 4)), "int4", axis=-1)
    >>> wrap(lambda w, x: jnp.dot(x, w.T))(q, jnp.ones(4)).tolist()
    [4.0, 4.0]
    """
    checks.choice(on_dequantize, "on_dequantize", get_args(OnDequantize))
    if isinstance(activations, Mapping):
        activations = {path: (float(low), float(high)) for path, (low, high) in activations.items()}
    else:
        checks.choice(activations, "activations", (None, "int8"))
    return interpreted(fn, Policy(activations, on_dequantize))


def interpreted(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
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
        interpreter, arguments = Interpreter(policy), structure.unflatten(inputs)
        result, changes = interpreter.call(with_changes, arguments, sharing)
        given = {id(view): leaf for view, leaf in zip(inputs, leaves, strict=True)}

        def returned(x: Any) -> Any:
            return given[id(x)] if id(x) in given else interpreter.returned(x)

        changes = modules.without_weights(changes)
        return jax.tree.map(returned, (result, changes), is_leaf=is_view)

    compiled = jit_arrays(run)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result, changes = compiled(args, kwargs, modules.sharing((args, kwargs)))
        modules.update((args, kwargs), changes)
        return result

    return wrapped


def flatten_arguments(args: Any, kwargs: Any) -> tuple[list[str], list[Any], Any]:
    """Paths, leaves and structure. The first argument's paths are those of that tree alone."""
    paths, leaves, structure = flatten_with_paths((args, kwargs), is_weight)

    def short(path: str) -> str:
        kind, name, *rest = path.split("/", 2)
        if (kind, name) == ("0", "0") and rest:
            return rest[0]
        return "/".join([f"argument {name}", *rest])

    return list(map(short, paths)), leaves, structure
