"""Quantizing whole models, and reporting on them."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq import lora

# The model here has a weight for each reason to stay in float.
pytestmark = pytest.mark.filterwarnings("ignore:.* stay in float")


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32) / 8)


def is_tensor(x):
    return isinstance(x, jaxq.QuantizedTensor)


def floats(tree):
    return jax.tree.map(
        lambda x: jaxq.dequantize(x) if is_tensor(x) else x, tree, is_leaf=is_tensor
    )


def apply(p, ids):
    h = p["embed"][ids] + p["positions"][: len(ids)]
    h = jnp.einsum("thk,hkd->td", jnp.einsum("td,dhk->thk", h, p["in"]), p["out"]) * p["norm"]
    h, _ = lax.scan(
        lambda h, layer: (jnp.tanh(h @ layer["w"].T + layer["b"]), None), h, p["layers"]
    )
    h = h @ (2 * p["<scaled>"]) + h[:, :20] @ p["cut"][:20] + h[:, 20:] @ p["cut"][20:]
    return h @ p["head"].T


@pytest.fixture(scope="module")
def params():
    embed = normal(100, 64)
    return {
        "embed": embed,
        "head": embed,
        "positions": normal(16, 64),
        "in": normal(64, 2, 32),
        "out": normal(2, 32, 64),
        "norm": normal(64),
        "layers": {"w": normal(3, 64, 64), "b": normal(3, 64)},
        "<scaled>": normal(64, 64),
        "cut": normal(64, 64),
        "spare": normal(64, 65),
        "steps": jnp.zeros((2, 2), jnp.int32),
    }


IDS = jnp.array([3, 99, 0])


@pytest.fixture(scope="module")
def qparams(params):
    return jaxq.quantize_model(apply, params, IDS, format="int4")


def test_each_weight_gets_the_axis_of_its_use(params, qparams):
    axes = {k: q.axis for k, q in {**qparams, **qparams["layers"]}.items() if is_tensor(q)}
    assert axes == {"embed": -1, "head": -1, "in": -3, "out": -2, "w": -1}
    assert qparams["embed"] is qparams["head"]
    assert qparams["cut"] is params["cut"]
    result = jaxq.wrap(apply)(qparams, IDS)
    np.testing.assert_allclose(result, apply(floats(qparams), IDS), atol=1e-5)


def test_the_report(params, qparams):
    report = jaxq.report(params, qparams)
    rows = {row.path: row for row in report.rows}
    for path, why in {
        "norm": "vector",
        "layers/b": "add",
        "<scaled>": "no rule for mul at",
        "cut": "would split a group",
        "positions": "only in add",
        "spare": "unused",
        "steps": "not a float",
        "head": "shared with embed",
    }.items():
        assert why in rows[path].note
    difference = np.linalg.norm(floats(qparams)["in"] - params["in"]) / np.linalg.norm(params["in"])
    assert (rows["in"].format, rows["in"].bits) == ("int4", 4.5)
    assert rows["in"].error == pytest.approx(difference, rel=1e-4)
    assert report.nbytes == sum({id(a): a.nbytes for a in jax.tree.leaves(qparams)}.values())
    assert f"{report.nbytes:,}" in str(report).splitlines()[-1]
    assert "<td>&lt;scaled&gt;</td>" in report._repr_html_()


def test_many_vectors_are_printed_as_one_line():
    params = [normal(32, 8), *(jnp.full(5, float(i)) for i in range(20))]
    report = jaxq.report(params, jaxq.quantize_tree(params, "int8", axis=0))
    _, matrix, vectors, _ = map(str.split, str(report).splitlines())
    assert (matrix[0], len(report.rows)) == ("0", 21)
    assert vectors == ["20", "vectors", "100", "float32", "32.00", "0.00%", "400", "unchanged"]


def test_rules_match_in_order(params):
    rules = {"head": "int8", "layers/*": {"group_size": 64}, "in": None, "*t": "nf4"}
    q = jaxq.quantize_model(apply, params, IDS, format="uint3", rules=rules)
    assert [q[k].format.name for k in ("embed", "head", "out")] == ["int8", "int8", "nf4"]
    assert (q["layers"]["w"].format.name, q["layers"]["w"].group_size) == ("uint3", 64)
    assert q["in"] is params["in"]


def test_quantize_tree(params):
    q = jaxq.quantize_tree(
        params, {"embed": {"format": "int8", "axis": -1}, "layers/w": "int4"}, axis=-2
    )
    assert (q["head"].axis, q["layers"]["w"].axis) == (-1, -2)
    assert sum(map(is_tensor, jax.tree.leaves(q, is_tensor))) == 3
    with pytest.raises(TypeError, match="out has no axis"):
        jaxq.quantize_tree(params, {"out": "int4"})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"rules": {"*embde*": "int8"}}, r"'\*embde\*' matches no weight.*embed"),
        ({}, {"rules": {"in": "int9"}}, "rule 'in': format='int9'"),
        ({}, {"rules": {"in": {"axis": 7}}}, "in: axis=7"),
        ({"out": jnp.full((2, 32, 64), jnp.nan)}, {}, "out: x must be finite"),
    ],
)
def test_errors_name_the_rule_or_the_weight(params, change, options, message):
    with pytest.raises(ValueError, match=message):
        jaxq.quantize_model(apply, {**params, **change}, IDS, **options)


@pytest.mark.parametrize("format", ["int2", "uint3"])
@pytest.mark.parametrize("learns_scales", [False, True])
@pytest.mark.slow
def test_converting_gives_the_weights_that_were_trained_against(params, format, learns_scales):
    plan = jaxq.plan_model(apply, params, IDS, format=format)
    state = params, plan.scales(params) if learns_scales else None
    gradient = jax.jit(
        jax.grad(lambda s: apply(plan.fake_quantize(*s), IDS).sum(), allow_int=True)
    )(state)
    assert gradient[0]["in"].any()
    assert not learns_scales or all(parts["scale"].any() for parts in gradient[1].values())
    state = jax.tree.map(lambda x, g: x - 1e-4 * g if x.dtype == "f4" else x, state, gradient)
    chex.assert_trees_all_equal(jax.jit(plan.fake_quantize)(*state), floats(plan.quantize(*state)))


def test_stochastic_rounding_follows_the_key(params):
    plan = jaxq.plan_model(apply, params, IDS)
    first, again, other = (plan.fake_quantize(params, key=jax.random.key(k)) for k in (0, 0, 1))
    chex.assert_trees_all_equal(first, again)
    assert (first["in"] != other["in"]).any()


def test_weights_that_only_began_as_one_array_keep_their_own_values():
    def two_layers(p, x):
        return x @ p["a"] @ p["b"]

    start = jnp.zeros((32, 32))
    plan = jaxq.plan_model(two_layers, {"a": start, "b": start}, start, format="int4")
    trained = {"a": start + 1, "b": start - 2}
    np.testing.assert_array_equal(jaxq.dequantize(plan.quantize(trained)["b"]), trained["b"])
    np.testing.assert_array_equal(jax.jit(plan.fake_quantize)(trained)["b"], trained["b"])


def test_the_default_is_four_bits_only_with_calibration():
    w, x = normal(32, 32), normal(8, 32)
    plain, calibrated = (
        jaxq.quantize_model(lambda w, x: x @ w, w, x, calibration=c) for c in (None, [x])
    )
    assert (plain.format.name, calibrated.format.name) == ("int8", "int4")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, x: x @ p["v"] @ (2 * p["w[0]"]), r"50% .* w\[0\]: no rule for mul"),
        (lambda p, x: x, "100% .* unused"),
    ],
)
def test_a_model_that_stays_largely_in_float_is_pointed_out(function, message):
    params = {"v": normal(64, 64), "w[0]": normal(64, 64)}
    with pytest.warns(UserWarning, match=message):
        jaxq.plan_model(function, params, normal(64))
    with warnings.catch_warnings(action="error"):
        jaxq.plan_model(function, params, normal(64), rules=dict.fromkeys(params))


def test_more_layers_compile_nothing_more():
    compilations = []

    def count(event, *args, **kwargs):
        compilations.append(event.endswith("backend_compile_duration"))

    def stack(layers, x):
        for w in layers:
            x = jax.nn.relu(x @ w)
        return x

    def job(layers):
        compilations.clear()
        params, x = [normal(32, 32) for _ in range(layers)], normal(7, 32)
        q = jaxq.quantize_model(stack, params, x)
        jaxq.report(params, jaxq.quantize_tree(params, "int8", axis=0))
        lora.merge(q, lora.init(q, {"*": 2}, key=jax.random.key(0)))
        jaxq.quantize_model(stack, params, x, calibration=[x], method="importance")
        return sum(compilations)

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        first, few, many = job(3), job(3), job(30)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert first > few == many
