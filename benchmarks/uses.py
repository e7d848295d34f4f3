"""What `usage.py` times: each public call, beside what a user would write without jaxq."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

import jaxq

Shape = tuple[int, ...]

TINY, SMALL, MEDIUM = (64, 64), (384, 1536), (768, 3072)
LARGE, HUGE = (5120, 3584), (8192, 53248)
FORMATS = ["uint4", "int3", "int6", "float8_e4m3fn", "nf4", "mxfp4", "nvfp4", "ternary"]


@dataclasses.dataclass(frozen=True)
class Weight:
    """An argument that is quantized for jaxq, and holds the same values as floats for the other."""

    shape: Shape
    format: str = "int4"
    axis: int = -2

    def __str__(self) -> str:
        return f"{self.format} {'x'.join(map(str, self.shape))}"


@dataclasses.dataclass(frozen=True)
class Use:
    """A call, and its equivalent if that is another function.

    Attributes:
        arguments: Arrays, weights, or functions that make an array.
        same: Whether both give the same result, which is then checked.
    """

    name: str
    call: Callable[..., Any]
    arguments: tuple[Any, ...]
    equivalent: Callable[..., Any] | None = None
    jit: bool = True
    same: bool = True


def normal(*shape: int, dtype: Any = np.float32) -> jax.Array:
    """A prime number of values, repeated, as drawing all of a huge matrix would take seconds."""
    values = np.random.default_rng(shape).standard_normal(min(np.prod(shape), 100_003), np.float32)
    return jnp.asarray(np.resize(values.astype(dtype), shape))


def _later(*shape: int, dtype: Any = np.float32) -> Callable[[], jax.Array]:
    return functools.partial(normal, *shape, dtype=dtype)


def _times(
    how: str, call: Any, w: Weight, rows: int, dtype: Any = np.float32, **options: Any
) -> Use:
    name = f"{how}, {w}, {rows} {np.dtype(dtype).name} row{'s' * (rows > 1)}"
    return Use(name, call, (_later(rows, w.shape[w.axis], dtype=dtype), w), **options)


def _product(x: Any, w: Any) -> jax.Array:
    return x @ w


def products() -> Iterator[Use]:
    for format, shape in itertools.product(["int4", "int8"], [TINY, SMALL, MEDIUM, LARGE]):
        for rows in (1, 16) if shape == TINY else (1, 8, 16, 64, 512):
            yield _times("x @ q", _product, Weight(shape, format), rows)
    for rows in (1, 32):
        yield _times("x @ q", _product, Weight(HUGE), rows)
    for shape, rows in itertools.product([(384, 384), (1536, 384)], (16, 128)):
        yield _times("x @ q", _product, Weight(shape, "int8"), rows)
    for rows in (1, 64):
        yield _times("x @ q", _product, Weight(MEDIUM), rows, jnp.bfloat16)
        yield _times("q @ x", lambda x, w: w @ x.T, Weight(MEDIUM[::-1], axis=-1), rows)


def formats() -> Iterator[Use]:
    for format, rows in itertools.product(FORMATS, (1, 8, 64)):
        yield _times("x @ q", _product, Weight(MEDIUM, format), rows)


def eager() -> Iterator[Use]:
    for shape in (TINY, SMALL):
        yield _times("eager x @ q", _product, Weight(shape), 1, jit=False)
    yield _times("eager x @ q.T", lambda x, w: x @ w.T, Weight(TINY, axis=-1), 1, jit=False)
    yield _times(
        "eager wrap", jaxq.wrap(_product), Weight(TINY), 1, equivalent=jax.jit(_product), jit=False
    )
    ours, theirs = (functools.partial(m.einsum, "bk,kn->bn") for m in (jaxq, jnp))
    yield _times("eager einsum", ours, Weight(TINY), 1, equivalent=theirs, jit=False)


def _gradient(x: Any, w: Any) -> jax.Array:
    return jax.grad(lambda x: jnp.square(x @ w).sum())(x)


def _layers(x: Any, stack: Any) -> jax.Array:
    return lax.scan(lambda h, w: (h @ w / 32, None), x, stack)[0]


def _unrolled(x: Any, *weights: Any) -> jax.Array:
    return functools.reduce(lambda h, w: h @ w / 32, weights, x)


def transforms() -> Iterator[Use]:
    for shape, rows in itertools.product([SMALL, MEDIUM, LARGE], (1, 4, 16, 128)):
        yield _times("grad", _gradient, Weight(shape), rows)
    yield _times("vmap over rows", jax.vmap(_product, (0, None)), Weight(MEDIUM), 8)
    for shape, rows in itertools.product([(8, 512, 512), (4, 2048, 2048)], (1, 32)):
        yield _times("scan", _layers, Weight(shape), rows)
    for rows in (1, 32):
        yield _times(
            "vmap over weights", jax.vmap(_product, (None, 0)), Weight((8, 512, 512)), rows
        )
    for rows in (16, 256):
        layers = [Weight(shape, "int8") for shape in (SMALL, SMALL[::-1])] * 2
        name, arguments = (
            f"wrap, 4 layers of {layers[0]}, {rows} rows",
            (_later(rows, 384), *layers),
        )
        yield Use(name, jaxq.wrap(_unrolled), arguments, _unrolled)


def contractions() -> Iterator[Use]:
    for format, rows in itertools.product(["int8", "float8_e4m3fn"], (1, 64)):
        a, b = Weight((rows, 768), format, axis=-1), Weight(MEDIUM, format)
        yield Use(f"q @ q, {a} by {b}", _product, (a, b))
    for rows in (1, 64):
        ours, theirs = (functools.partial(m.einsum, "bd,dhk->bhk") for m in (jaxq, jnp))
        yield _times("einsum", ours, Weight((768, 12, 64), axis=0), rows, equivalent=theirs)
    options = {"window_strides": (1, 1), "padding": "SAME"}
    options |= {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    ours, theirs = (functools.partial(m.conv_general_dilated, **options) for m in (jaxq, lax))
    for side, width in ((56, 64), (14, 320)):
        w, x = Weight((3, 3, width, width), "int8"), _later(1, side, side, width)
        yield Use(f"conv, {w}, {side}x{side} image", ours, (x, w), theirs)
    for rows in (8, 256):
        w, sizes = Weight((8, 512, 512)), np.bincount(np.arange(rows) % 11 % 8, minlength=8)
        arguments = _later(rows, 512), w, sizes
        yield Use(f"ragged_dot, {w}, {rows} rows", jaxq.ragged_dot, arguments, lax.ragged_dot)


def _update(module: Any) -> Callable[..., Any]:
    def fill(cache: Any, rows: jax.Array) -> Any:
        def step(index: jax.Array, cache: Any) -> Any:
            return module.dynamic_update_slice(cache, rows[index, None], (index, 0, 0))

        return lax.fori_loop(0, len(rows), step, cache)

    return fill


def indexing() -> Iterator[Use]:
    table = Weight((30522, 384), axis=-1)
    for count, jit in itertools.product((1, 512), (True, False)):
        tokens = np.random.default_rng(0).integers(table.shape[0], size=count)
        name = f"{'' if jit else 'eager '}q[rows], {table}, {count} of them"
        yield Use(name, lambda w, tokens: w[tokens], (table, tokens), jit=jit)
    cache = Weight((1024, 8, 64), "int8", axis=-1)
    name, arguments = f"dynamic_update_slice, {cache}", (cache, _later(64, 8, 64))
    yield Use(f"{name}, 64 in a loop", _update(jaxq), arguments, _update(lax), same=False)
    ours, theirs = (
        functools.partial(m.dynamic_update_slice, start_indices=(5, 0, 0)) for m in (jaxq, lax)
    )
    yield Use(f"eager {name}", ours, (cache, _later(1, 8, 64)), theirs, jit=False, same=False)


def _round(w: Any, xp: Any = np) -> tuple[Any, Any]:
    """int4 in groups of 32, by hand and not packed."""
    groups = xp.asarray(w).reshape(-1, 32, w.shape[1])
    scale = xp.abs(groups).max(1, keepdims=True) / 7
    return xp.round(groups / scale).astype(np.int8), scale


def _round_trip(w: jax.Array) -> jax.Array:
    codes, scale = _round(w, jnp)
    return w + lax.stop_gradient((codes * scale).reshape(w.shape) - w)


def _nibbles(codes: Any) -> Any:
    codes = np.asarray(codes).clip(-8, 7).view(np.uint8) & 15
    return codes[..., ::2] | codes[..., 1::2] << 4


def _signed_nibbles(data: Any) -> Any:
    data = np.asarray(data).view(np.int8)
    return np.stack([data << 4 >> 4, data >> 4], -1).reshape(len(data), -1)


def _conversions(shape: Shape) -> Iterator[Use]:
    size, w, fp8 = "x".join(map(str, shape)), _later(*shape), ml_dtypes.float8_e4m3fn
    codes = np.random.default_rng(0).integers(-8, 8, shape, np.int8)
    data, scale = codes.view(np.uint8) & 0x77, np.ones((shape[0] // 32, shape[1]), np.float32)

    def use(name: str, call: Any, arguments: Any, equivalent: Any, same: bool = True) -> Use:
        return Use(f"eager {name} {size}", call, arguments, equivalent, jit=False, same=same)

    for format in ("int4", "int8", "nf4"):
        quantize = functools.partial(jaxq.quantize, format=format)
        yield use(f"quantize, {format}", quantize, (w,), _round, same=False)
    yield use("dequantize, int4", jaxq.dequantize, (Weight(shape),), jnp.negative, same=False)
    yield use(
        "from_codes, int4",
        lambda codes, scale: jaxq.from_codes(codes, "int4", scale),
        (codes, scale),
        lambda codes, scale: (_nibbles(codes), np.isfinite(np.asarray(scale)).all()),
        same=False,
    )
    yield use("pack, int4", lambda codes: jaxq.pack(codes, "int4"), (codes,), _nibbles)
    unpack = functools.partial(jaxq.unpack, format="int4", count=2 * shape[1])
    yield use("unpack, int4", unpack, (data,), _signed_nibbles)
    encode, decode = (functools.partial(f, format=fp8) for f in (jaxq.encode, jaxq.decode))
    yield use("encode, fp8", encode, (w,), lambda w: np.asarray(w).astype(fp8).view(np.uint8))
    yield use("decode, fp8", decode, (data,), lambda b: np.asarray(b).view(fp8).astype(np.float32))
    fake = functools.partial(jaxq.fake_quantize, format="int4")
    yield use("fake_quantize, int4", fake, (w,), _round_trip, same=False)
    yield Use(f"fake_quantize, int4 {size}", fake, (w,), _round_trip, same=False)
    ours, theirs = (jax.grad(lambda w, f=f: jnp.square(f(w)).sum()) for f in (fake, _round_trip))
    yield Use(f"grad of fake_quantize, int4 {size}", ours, (w,), theirs, same=False)
    ours = jax.vmap(functools.partial(jaxq.quantize, format="int4"))
    theirs, stack = jax.vmap(functools.partial(_round, xp=jnp)), _later(4, *shape)
    yield Use(f"vmap of quantize, int4 4x{size}", ours, (stack,), theirs, same=False)


def conversions() -> Iterator[Use]:
    return itertools.chain(_conversions(TINY), _conversions(MEDIUM))


PARTS = {
    part.__name__: part
    for part in (products, formats, eager, transforms, contractions, indexing, conversions)
}
