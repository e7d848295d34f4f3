"""A wrapped function on quantized weights equals the plain one on their floats."""

import dataclasses
import functools
import gc
import types
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def assert_close(actual, expected, tolerance=1e-5):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def check(function, q, *args, tolerance=1e-5):
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(function)(jaxq.dequantize(q), *args)
    assert_close(jaxq.wrap(function)(q, *args), expected, tolerance)


def with_gradient(function, x):
    result, pull_back = jax.vjp(function, x)
    return result, pull_back(result)


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def large(*shape):
    return jax.eval_shape(lambda: jaxq.quantize(jnp.zeros(shape), "int4"))


def either(w, x):
    return lax.cond(x[0] > 0, lambda: jnp.sqrt(x[0]) * x @ w, lambda: x @ w)


def layers(step):
    def apply(w, x):
        return step(lambda h, layer: jnp.tanh(h @ layer / 8), w, x)

    return apply


@jax.custom_jvp
def steep_jvp(w, x):
    return x @ w


steep_jvp.defjvp(lambda p, t: (steep_jvp(*p), 3 * t[1] @ p[0] + p[1] @ t[0]))


@jax.custom_vjp
def steep_vjp(w, x):
    return x @ w


steep_vjp.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (r[1].T @ g, 3 * g @ r[0].T))

# Enough for the tiled kernel, which compiles fastest.
ROWS = 17
IDS = np.array([[5, 0], [63, -2]])
MATRIX_USES = {
    "matmul": lambda w, x: x @ w,
    "on the left": lambda w, x: w.T @ x.T,
    "tied": lambda w, x: (x @ w) @ w.T,
    "heads out": lambda w, x: jnp.einsum("bd,dhk->hbk", x, w.reshape(64, 8, 12)),
    "heads in": lambda w, x: jnp.einsum("bhk,hkn->bn", x.reshape(-1, 8, 8), w.reshape(8, 8, 96)),
    "heads apart": lambda w, x: jnp.einsum(
        "bhk,hkn->bhn", x.reshape(-1, 2, 32), w.reshape(2, 32, 96)
    ),
    "unit axes": lambda w, x: x[None] @ w[None, :, :],
    "columns": lambda w, x: x @ w[:, 32:80],
    "rows": lambda w, x: x[:, :20] @ w[32:52],
    "split": lambda w, x: [x @ part for part in jnp.split(w, 3, axis=1)],
    "look-up": lambda w, x: (w[IDS], jnp.take(w, IDS % 64, axis=1), w[IDS[0, 0] + x.argmax() % 2]),
    "mapped look-up": lambda w, x: jax.vmap(lambda i: w[i])(jnp.asarray(IDS[0])) + x.sum(),
    "positions": lambda w, x: w[: len(x), :64] + x,
    "fused": lambda w, x: x @ jnp.concatenate([w[:, :32].T, x, w[:, 64:].T]).T,
    "joined inputs": lambda w, x: jnp.tile(x, 2) @ jnp.concatenate([w, w]),
    "stacked": lambda w, x: jnp.einsum(
        "bd,tdhk->tbhk", x, jnp.stack(jnp.split(w, 3, 1)).reshape(3, 64, 4, 8)
    ),
    "two weights": lambda w, x: (
        x + jnp.einsum("tk,hdk->thd", w[:ROWS], w.reshape(2, 32, 96)).reshape(x.shape)
    ),
    "mapped": lambda w, x: jax.vmap(lambda row: w.T @ row)(x),
    "nested jit": lambda w, x: jax.jit(lambda w: x @ lax.stop_gradient(w))(
        jax.jit(lambda w: w.T)(w).T
    ),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w),
    "mapped cond": lambda w, x: jax.vmap(
        lambda row: lax.cond(row[0] > 0, lambda: row @ w[:, :64], lambda: row)
    )(x),
    "remat": lambda w, x: jax.checkpoint(lambda w, x: jnp.sin(x @ w))(w, x),
    "custom_jvp": steep_jvp,
    "custom_vjp": steep_vjp,
}


@pytest.mark.parametrize("use", MATRIX_USES)
@pytest.mark.parametrize(("format", "axis"), [("uint4", -2), ("int8", -1)])
def test_uses_of_a_matrix_and_their_gradients(use, format, axis):
    q, x = jaxq.quantize(normal(64, 96), format, axis=axis), normal(ROWS, 64)

    def run(function, w):
        return jax.jit(lambda w, x: with_gradient(functools.partial(function, w), x))(w, x)

    with jax.default_matmul_precision("highest"):
        expected = run(MATRIX_USES[use], jaxq.dequantize(q))
    assert_close(run(jaxq.wrap(MATRIX_USES[use]), q), expected)


STACK_USES = {
    "scan": layers(lambda f, w, x: lax.scan(lambda h, layer: (f(h, layer), None), x, w)[0]),
    "reverse scan": layers(
        lambda f, w, x: lax.scan(lambda h, w: (f(h, w), h), x, w, reverse=True)[1]
    ),
    "stacked inside": layers(
        lambda f, w, x: lax.scan(
            lambda h, step: (f(h, step[0]) + step[1], h),
            x,
            (jnp.stack([w[2], w[0].T, x.T @ x / 8]), jnp.arange(3.0)),
            reverse=True,
        )
    ),
    "python loop": layers(lambda f, w, x: functools.reduce(f, w, x)),
    "fori_loop": layers(lambda f, w, x: lax.fori_loop(0, 3, lambda i, h: f(h, w[i]), x)),
    "while": layers(
        lambda f, w, x: lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1], f(s[2], s[1][s[0]])), (0, w, x)
        )[2]
    ),
    "experts by index": lambda w, x: jnp.einsum("bk,bkn->bn", x[:2], w[jnp.array([2, 0])]),
    "one expert": lambda w, x: x @ w[:1][jnp.array([0, 0])],
    "all experts": lambda w, x: jnp.einsum("bk,ekn->ben", x, w),
    "flipped": lambda w, x: x @ w[::-1, :, ::-1],
    "fused layers": lambda w, x: lax.map(lambda layer: x @ layer, jnp.concatenate([w, w], 2)),
    "mapped switch": lambda w, x: jax.vmap(
        lambda row: lax.switch(row.argmax() % 2, [lambda: row @ w[0], lambda: row @ w[2]])
    )(x),
    "mapped while": lambda w, x: jax.vmap(
        lambda row: lax.while_loop(lambda h: h[0] < 1, lambda h: jnp.abs(h @ w[1]) / 4, row)
    )(x),
    "gradient inside": lambda w, x: jax.grad(
        lambda x: lax.scan(lambda h, layer: (jnp.tanh(h @ layer.T / 8), None), x, w)[0].sum()
    )(x),
    "layers returned": lambda w, x: x @ lax.map(jax.checkpoint(lambda layer: layer.T), w),
    "merged": lambda w, x: jnp.tile(x, 3) @ w.reshape(192, 64),
}


@pytest.mark.parametrize("use", STACK_USES)
def test_uses_of_a_stack(use):
    check(STACK_USES[use], jaxq.quantize(normal(3, 64, 64), "int4"), normal(ROWS, 64))


@pytest.mark.parametrize("seed", range(15))
def test_random_contractions(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 5, 12], rng.integers(2, 5))
    axis = rng.integers(len(shape))
    shape[axis] = rng.choice([7, 40, 64, 300])
    format, options = [
        ("int4", {}),
        ("uint3", {"group_size": 16}),
        ("int8", {"group_size": "tensor"}),
        ("nvfp4", {}),
        ("uint4", {"super_group_size": 64}),
    ][seed % 5]
    q = jaxq.quantize(normal(*shape), format, axis=int(axis), **options)
    roles = rng.choice(["contracted", "batch", "free"], len(shape))
    roles[axis] = rng.choice(["contracted", "free"], p=[0.7, 0.3])
    letters = np.array(list("abcd"))[: len(shape)]
    x_letters = rng.permutation([*letters[roles != "free"], "m"])
    result = "".join(rng.permutation([*letters[roles != "contracted"], "m"]))
    x = normal(
        *(
            {**dict(zip(letters, shape, strict=True)), "m": ROWS if seed % 4 else 3}[i]
            for i in x_letters
        )
    )
    formula = f"{''.join(x_letters)},{''.join(letters)}->{result}"
    expected = np.einsum(formula, np.float64(x), np.asarray(jaxq.dequantize(q), np.float64))
    assert_close(jaxq.einsum(formula, x, q), expected.astype(np.float32))


def test_dot_general_takes_either_operand_or_both():
    q, x = jaxq.quantize(normal(2, 64, 5), "int8"), normal(2, 3, 64)
    w, numbers = jaxq.dequantize(q), (((1,), (2,)), ((0,), (0,)))
    assert_close(jaxq.dot_general(q, x, numbers), lax.dot_general(w, x, numbers))
    rounded = jaxq.quantize(x, "int8", axis=-1)
    assert_close(
        jaxq.dot_general(q, rounded, numbers), lax.dot_general(w, jaxq.dequantize(rounded), numbers)
    )


@pytest.mark.parametrize(
    ("layouts", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), {"window_strides": (1, 1), "padding": "SAME"}),
        (("NCHW", "OIHW", "NCHW"), {"window_strides": (2, 3), "padding": [(1, 2), (-1, 0)]}),
        (
            ("NHWC", "OHWI", "HNWC"),
            {"window_strides": (2, 1), "padding": "VALID", "rhs_dilation": (2, 3)},
        ),
        (
            ("NHWC", "HWIO", "NHWC"),
            {"window_strides": (1, 1), "padding": [(2, 2)] * 2, "lhs_dilation": (2, 2)},
        ),
        (
            ("NCHW", "OIHW", "NHWC"),
            {"window_strides": (1, 2), "padding": "SAME", "feature_group_count": 3},
        ),
        (
            ("NWC", "WIO", "NWC"),
            {"window_strides": (2,), "padding": "SAME", "feature_group_count": 2},
        ),
    ],
)
@pytest.mark.parametrize("outputs", [6, 960], ids=["one tile", "patches"])
def test_convolutions(layouts, options, outputs):
    groups = options.get("feature_group_count", 1)
    x = normal(*({"N": 2, "H": 9, "W": 11, "C": 20 * groups}[i] for i in layouts[0]))
    kernel = normal(*({"H": 3, "W": 2, "I": 20, "O": outputs}[i] for i in layouts[1]))
    q = jaxq.quantize(kernel, "int4", axis=layouts[1].index("I"))

    def run(convolve, w):
        function = functools.partial(convolve, dimension_numbers=layouts, **options)
        return jax.jit(lambda x, w: with_gradient(lambda x: function(x, w), x))(x, w)

    assert_close(
        run(jaxq.conv_general_dilated, q), run(lax.conv_general_dilated, jaxq.dequantize(q))
    )


def test_operations_take_numpy_options_and_name_a_remedy_that_they_have():
    q, x = jaxq.quantize(normal(3, 32, 8), "int4", axis=1), normal(1, 5, 32)
    options = np.array([2]), np.array([[1, 1]]), None, None, ("NWC", "WIO", "NWC")
    assert jax.eval_shape(lambda: jaxq.conv_general_dilated(x, q, *options)).shape == (1, 3, 8)
    numbers = (np.array([2]), np.array([1])), ((), ())
    assert jax.eval_shape(lambda: jaxq.dot_general(x, q, numbers)).shape == (1, 5, 3, 8)
    with pytest.raises(TypeError, match=r"argument 2 .* reduce_sum.* Pass jaxq.dequantize\(q\)"):
        jaxq.einsum("abk,ekn->abn", x, q)


@pytest.mark.parametrize("sizes", [[0, 2, 0, 0], [9, 0, 30, 1], [3, 3, 3, 3]])
def test_ragged_dot_reads_only_the_experts_in_use(sizes):
    w, x = np.array(normal(4, 64, 10)), normal(max(sum(sizes), 2) + (sizes[0] == 3), 64)
    floats = jaxq.dequantize(jaxq.quantize(w, "int4"))
    w[np.equal(sizes, 0)] = np.nan
    q, sizes = jax.jit(lambda w: jaxq.quantize(w, "int4"))(w), jnp.array(sizes)

    def run(product, w):
        return jax.jit(lambda x, w: with_gradient(lambda x: product(x, w, sizes), x))(x, w)

    assert_close(run(jaxq.ragged_dot, q), run(lax.ragged_dot, floats))


def test_a_callers_vmap_of_branches_or_experts_copies_no_weight():
    q, x = jaxq.quantize(normal(64, 8), "int4"), normal(ROWS, 64)
    packed, plain = (jax.vmap(f, (None, 0)) for f in (jaxq.wrap(either), either))

    def run(function, w, x):
        return function(w, x), with_gradient(functools.partial(function, w), x)

    expected = jax.jit(functools.partial(run, plain))(jaxq.dequantize(q), x)
    assert_close(jax.jit(functools.partial(run, packed))(q, x), expected)
    q = large(2048, 2048)
    assert temporary_bytes(functools.partial(run, packed), q, normal(ROWS, 2048)) < 4 * q.nbytes

    q, x, sizes = jaxq.quantize(normal(2, 64, 8), "int4"), normal(2, 1, 64), jnp.eye(2, dtype=int)
    experts = jax.vmap(jaxq.ragged_dot, (0, None, 0))
    assert_close(experts(x, q, sizes), x @ jaxq.dequantize(q))
    q = large(64, 512, 512)
    assert temporary_bytes(experts, normal(2, 1, 512), q, jnp.eye(2, 64, dtype=int)) < q.nbytes / 2


def test_casts_keep_the_weight_packed():
    q, x = jaxq.quantize(normal(64, 8), "int4"), normal(3, 64).astype(jnp.bfloat16)
    check(lambda w, x: x @ w.astype(x.dtype), q, x, tolerance=1e-2)  # The floats get rounded.


def test_under_the_callers_transformations():
    stack, x = jaxq.quantize(normal(3, 64, 8), "int4"), normal(3, 64)
    apply = jaxq.wrap(lambda w, x: jnp.tanh(jnp.dot(x, w)))
    expected = jnp.tanh(jnp.einsum("lk,lkn->ln", x, jaxq.dequantize(stack)))
    assert_close(jax.jit(jax.vmap(apply))(stack, x), expected)
    assert_close(lax.map(lambda pair: apply(*pair), (stack, x)), expected)


def test_other_leaves_are_static_and_a_second_call_does_not_trace():
    chex.clear_trace_counter()

    @jaxq.wrap
    @chex.assert_max_traces(n=1)
    def apply(model, x, *, twice):
        return {"y": model["act"](x @ model["w"]) * (2 if twice else 1), "model": model}

    model = {"w": jaxq.quantize(normal(64, 8), "int4"), "act": jnp.tanh, "name": "mlp"}
    for x in (normal(64), normal(64, seed=1)):
        result = apply(model, x, twice=True)
        assert_close(result["y"], 2 * jnp.tanh(x @ model["w"]))
    assert result["model"]["name"] == "mlp"
    assert result["model"]["w"].words is model["w"].words  # Not a copy.


def test_wrapping_a_function_again_traces_nothing_and_does_not_keep_it_alive():
    traces, q, x = [], jaxq.quantize(normal(64, 8), "int4"), normal(ROWS, 64)

    def apply(w, x, gain):
        traces.append(None)
        return gain * x @ w

    for gain in np.float32([1, 2]):
        assert_close(jaxq.wrap(apply)(q, x, gain), gain * x @ jaxq.dequantize(q))
    assert len(traces) == 1
    jax.eval_shape(jaxq.wrap(apply, activations="int8"), q, x, gain)
    assert len(traces) == 2
    reference = weakref.ref(apply)
    del apply
    gc.collect()
    assert reference() is None


def test_wrapping_a_method_again_sees_what_changed_in_its_object():
    @dataclasses.dataclass(frozen=True)
    class Model:
        gain: object

        def apply(self):
            return self.gain.value

    model = Model(type("Gain", (), {"value": 1})())
    assert jaxq.wrap(model.apply)() == 1
    model.gain.value = 2
    assert jaxq.wrap(model.apply)() == 2


def test_a_number_that_keeps_changing_is_pointed_out():
    step = jaxq.wrap(lambda *, position: position)
    assert [step(position=i) for i in range(3)] == [0, 1, 2]
    with pytest.warns(UserWarning, match=r"argument position.*jnp\.asarray"):
        step(position=3)


def test_a_gradient_inside_keeps_the_barrier_that_makes_a_checkpoint_recompute():
    def gradient(w, x):
        return jax.grad(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x) @ w).sum()))(x)

    def barriers_on_cotangent(function, w):
        lines = jax.jit(function).lower(w, normal(ROWS, 64)).as_text().splitlines()
        return sum("optimization_barrier" in line and "tensor<f32>" in line for line in lines)

    assert barriers_on_cotangent(gradient, normal(64, 8)) == 1
    assert barriers_on_cotangent(jaxq.wrap(gradient), large(64, 8)) == 1


def test_a_weight_that_is_no_argument_is_pointed_out():
    q = jaxq.quantize(normal(64, 8), "int4")
    with pytest.raises(TypeError, match="passed as arguments"):
        jaxq.wrap(lambda x: jnp.dot(x, q))(normal(64))


def test_a_static_argument_that_can_change_is_refused():
    q, config = jaxq.quantize(normal(64, 8), "int4"), types.SimpleNamespace(gain=2)
    with pytest.raises(TypeError, match=r"SimpleNamespace.*hashable"):
        jaxq.wrap(lambda w, x, config: config.gain * x @ w)(q, normal(64), config)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, x: x @ (2 * p["mlp"]["w"]), r"mlp/w would be .* mul at test_wrapping.py:\d+"),
        (lambda p, x: x[:8] @ p["mlp"]["w"][8:16].reshape(8, 8), "would split a group of 32"),
        (lambda p, x: lax.scan(lambda w, _: (w + 1, 0), p["mlp"]["w"], length=2), "mlp/w"),
        (lambda p, x: jnp.tanh(jnp.concatenate(jnp.split(p["mlp"]["w"], 2))), "mlp/w .* tanh"),
        (lambda p, x: x @ p["mlp"]["w"][::-1], "mlp/w .* reversed axis"),
        (lambda p, x: x[:8] @ (p["mlp"]["w"][:60] / 8).T, "mlp/w .* div .* dot_general"),
        (
            lambda p, x: jnp.take(p["mlp"]["w"].reshape(64, 2, 4), IDS, 1, fill_value=0),
            "filled only with NaN",
        ),
    ],
)
def test_rebuilding_a_weight_raises_unless_allowed(function, message):
    q, x = jaxq.quantize(normal(64, 8), "int4"), normal(64)
    with pytest.raises(TypeError, match=message):
        jaxq.wrap(function)({"mlp": {"w": q}}, x)
    with pytest.warns(UserWarning, match="mlp/w"):
        result = jaxq.wrap(function, on_dequantize="warn")({"mlp": {"w": q}}, x)
    assert_close(result, function({"mlp": {"w": jaxq.dequantize(q)}}, x))


@pytest.mark.parametrize(
    "use", ["tied", "heads in", "look-up", "remat", "custom_jvp", "custom_vjp"]
)
def test_no_float_copy_is_made_forward_or_backward(use):
    def grown(w, x):
        if use == "heads in":
            return jnp.einsum("bhk,hkn->bn", x.reshape(3, 256, 8), w.reshape(256, 8, 2048))
        return jax.tree.leaves(MATRIX_USES[use](w, x))[0] * x.sum()

    q, step = large(2048, 2048), jax.value_and_grad(lambda x, q: jaxq.wrap(grown)(q, x).sum())
    assert temporary_bytes(step, normal(3, 2048), q) < 4 * q.size / 4
