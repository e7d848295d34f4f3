"""No way of calling the product builds the float matrix, and each lowers for every platform."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.kernels import budget, cpus, strategy
from jaxq.kernels.rows.floats import float_row_bytes


@pytest.fixture(params=["AVX2", "AVX512"])
def cpu(request, monkeypatch):
    """Choose kernels as that kind of CPU does. `jit` must be given a new function to see it."""
    monkeypatch.setattr(cpus, "this_cpu", lambda: getattr(cpus, request.param))


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def weight(*shape, format="int4", **options):
    return jax.eval_shape(lambda w: jaxq.quantize(w, format, **options), shaped(*shape))


def product(x, q, activations=None):
    return jax.jit(lambda x, q: strategy.matmul(x, q, activations, "cpu"))(x, q)


def temporary_bytes(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("columns", [4096, 11008])
@pytest.mark.parametrize("rows", [1, 2, 10, 32, 512])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_temporaries_are_under_an_eighth_of_the_matrix(columns, rows, activations):
    dot = functools.partial(jaxq.dot, activations=activations)
    assert temporary_bytes(dot, shaped(rows, 4096), weight(4096, columns)) < 4096 * columns / 2


@pytest.mark.parametrize(
    ("format", "group_size"),
    [
        ("int8", "channel"),
        ("float8_e4m3fn", (128, 128)),
        ("uint5", 100),
        ("nf4", None),
        ("nvfp4", None),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("axis", [-2, -1])
def test_temporaries_are_small_for_other_formats_and_odd_shapes(format, group_size, rows, axis):
    q = weight(2001, 3001, format=format, group_size=group_size, axis=axis)
    used = temporary_bytes(jaxq.dot, shaped(rows, 2001, dtype=jnp.bfloat16), q)
    assert used < 4 * 2001 * 3001 / 6


def test_a_very_wide_matrix_is_taken_in_pieces_of_columns(cpu, monkeypatch):
    monkeypatch.setattr(budget, "_REUSED_BYTES", 1000)
    rng = np.random.default_rng(0)
    codes, x = rng.integers(-128, 128, (32, 12_300), np.int8), rng.normal(size=(3, 32))
    q = jaxq.from_codes(codes, "int8", np.full((1, 12_300), 0.5, np.float32), group_size=32)
    assert budget.is_too_wide(q, len(x), float_row_bytes(q))
    np.testing.assert_allclose(product(np.float32(x), q), x @ codes / 2, atol=1e-3)


def test_a_table_format_fits_the_pieces_of_a_vocabulary():
    q = weight(2048, 128_256, format="nf4")
    assert temporary_bytes(lambda x, q: x @ q, shaped(1, 2048), q) < 4 * q.size / 8


@pytest.mark.parametrize("rows", [1, 40])
def test_two_quantized_operands_keep_the_larger_packed(rows):
    x, q = weight(rows, 2048, format="int8", axis=-1), weight(2048, 2048, group_size="channel")
    for operands in ((x, q), (jax.eval_shape(lambda q: q.T, q), jax.eval_shape(lambda x: x.T, x))):
        assert temporary_bytes(jaxq.dot, *operands) < 4 * 2048 * 2048 / 5


@pytest.mark.parametrize(("format", "rows"), [("int4", 50), ("int8", 9), ("nf4", 3), ("mxfp4", 50)])
def test_each_kind_of_cpu_gets_a_right_kernel(cpu, format, rows):
    rng = np.random.default_rng(0)
    q = jaxq.quantize(rng.standard_normal((1024, 1024), np.float32), format)
    x = rng.standard_normal((rows, 1024), np.float32)
    expected = x @ np.asarray(jaxq.dequantize(q), np.float64)
    assert np.linalg.norm(product(x, q, "int8") - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(20, 300, 700), (40, 900, 1100), (99, 150, 600), (20, 7000, 250)]
)
def test_each_kind_of_cpu_gets_right_tiles(cpu, rows, depth, columns):
    rng = np.random.default_rng(0)
    q = jaxq.from_codes(rng.integers(-8, 8, (depth, columns)), "int4", 1.0)
    for matrix in (q, q.T):
        x = np.float32(rng.integers(-8, 8, (rows, len(matrix))))
        np.testing.assert_array_equal(product(x, matrix), x @ np.asarray(matrix.codes))


@pytest.mark.parametrize(
    ("rows", "shape"), [(32, (384, 1536)), (40, (1536, 384)), (40, (512, 512))]
)
def test_a_small_matrix_is_still_cut_into_pieces(cpu, rows, shape):
    q = weight(*shape)
    used = temporary_bytes(lambda x, q: x @ q, shaped(rows, shape[0]), q)
    assert used < 4 * q.size * 3 / 4


def test_a_deep_and_narrow_matrix_needs_no_copy_of_x(cpu):
    assert temporary_bytes(lambda x, q: x @ q, shaped(32, 65536), weight(65536, 64)) < 4e6


@pytest.mark.skipif(cpus.this_cpu() is not cpus.AVX512, reason="needs AVX-512")
@pytest.mark.parametrize("format", ["uint4", "nvfp4"])
def test_strips_compile_to_unguarded_vectors_of_512_bits(tmp_path, format):
    """Behind a check for overlapping arrays, LLVM would decode the weights again for each row."""
    options = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "llvm"}
    dot = jax.jit(lambda x, q: x @ q, compiler_options=options)
    with jax.default_device(jax.devices("cpu")[0]):
        dot.lower(shaped(8, 2048), weight(2048, 4096, format=format)).compile()
    codes = [path.read_text() for path in tmp_path.glob("*with-opt.ll")]
    loop = max(codes, key=lambda code: code.count("fmul"))
    assert "vector.memcheck" not in loop
    assert loop.count("fmul") == len(re.findall(r"fmul [a-z ]*<16 x float>", loop)) >= 32


@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="needs JAX 0.11")
def test_layers_share_one_few_row_product():
    def layers(x, weights):
        return functools.reduce(lambda h, q: h @ q, weights, x)

    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(layers).lower(shaped(1, 256), [weight(256, 256)] * 3).as_text()
    assert text.count('inlineable = "xla_late"') == 1


@pytest.mark.parametrize(("rows", "activations"), [(8, None), (200, "int8")])
def test_strips_and_int8_tiles_run_under_shard_map(monkeypatch, rows, activations):
    monkeypatch.setattr(cpus, "this_cpu", lambda: cpus.AVX512)
    rng = np.random.default_rng(0)
    codes, x = rng.integers(-8, 8, (2112, 640)), rng.standard_normal((rows, 2112), np.float32)
    by_columns = jax.shard_map(
        functools.partial(jaxq.dot, activations=activations),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], ("columns",)),
        in_specs=(jax.P(), jax.P(None, "columns")),
        out_specs=jax.P(None, "columns"),
    )
    q = jaxq.from_codes(codes, "int4", np.ones((66, 640), np.float32), group_size=32)
    error = np.linalg.norm(jax.jit(by_columns)(x, q) - x @ codes) / np.linalg.norm(x @ codes)
    assert error < (0.02 if activations else 1e-6)


def decode_loop(x, q):
    return lax.scan(lambda h, _: (jnp.tanh(h @ q), None), x, length=3)[0]


TRANSFORMS = {
    "vmap": lambda x, q: jax.vmap(lambda row: row @ q)(x),
    "scan over rows": lambda x, q: lax.map(lambda row: row @ q, x),
    "loop": decode_loop,
    "grad": lambda x, q: jax.grad(lambda x: jnp.square(x @ q).sum())(x),
    "grad of a loop": lambda x, q: jax.grad(lambda x: decode_loop(x, q).sum())(x),
    "jvp": lambda x, q: jax.jvp(lambda x: x @ q, (x,), (x,)),
    "on the left": lambda x, q: q.T @ x.T,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rows", [1, 16])
def test_transformations_keep_the_weight_packed(transform, rows):
    used = temporary_bytes(TRANSFORMS[transform], shaped(rows, 2048), weight(2048, 2048))
    assert used < 4 * 2048 * 2048 / 4  # A loop may hold a packed copy, which is 1/7.


@pytest.mark.parametrize(
    "apply",
    [
        jax.vmap(jaxq.dot, (None, 0)),
        lambda x, stack: lax.scan(lambda h, q: (h @ q, None), x, stack)[0],
    ],
    ids=["vmap", "scan"],
)
def test_stacked_weights_stay_packed(apply):
    # Each step copies one packed matrix out of the stack.
    assert temporary_bytes(apply, shaped(2048), weight(3, 2048, 2048)) < 4 * 2048 * 2048 / 3


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("shape", [(512, 512), (64, 32)])
def test_a_closed_over_weight_is_not_folded_into_floats(rows, shape):
    q = jaxq.quantize(jax.random.normal(jax.random.key(0), shape), "int4")
    text = jax.jit(lambda x: x @ q).lower(shaped(rows, shape[0])).compile().as_text()
    constants = [line for line in text.splitlines() if " constant(" in line and "= f32[" in line]
    sizes = [line.split("f32[")[1].split("]")[0].split(",") for line in constants]
    largest = max((functools.reduce(lambda a, b: a * int(b or 1), s, 1) for s in sizes), default=0)
    assert largest <= q.scale.size


def test_vmap_over_rows_compiles_to_the_batched_kernel():
    x, q = shaped(24, 512), weight(512, 512)

    def operations(function):
        lines = jax.jit(function).lower(x, q).as_text().splitlines()
        return sorted(
            line.split("stablehlo.")[1].split()[0] for line in lines if "stablehlo." in line
        )

    assert operations(TRANSFORMS["vmap"]) == operations(lambda x, q: x @ q)
