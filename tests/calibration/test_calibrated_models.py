import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from jaxq.calibration import shelf

RNG = np.random.default_rng(0)
MIXING = RNG.normal(size=(8, 32)) / 3


def normal(*shape):
    return jnp.asarray(RNG.normal(size=shape) / 4, jnp.float32)


def inputs(*shape):
    noise = 0.1 * RNG.normal(size=(*shape, 32))
    return jnp.asarray(RNG.normal(size=(*shape, 8)) @ MIXING + noise, jnp.float32)


def layer(x, w):
    return x + jnp.tanh(x @ w)


def looped(p, x):
    return lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w.T), None), x, p, reverse=True)[0]


def indexed(p, x):
    return lax.fori_loop(0, 2, lambda i, x: layer(x, p[i]), layer(x, p[2]))


def branched(p, x):
    step = jax.jit(lambda x: lax.cond(x.sum() < 1e9, layer, lambda x, w: x, x, p))
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, step(s[1])), (0, x))[1]


def convolved(p, x):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x[None], p, [1], "SAME", dimension_numbers=numbers)


def gated(p, x):
    gate, up = jnp.split(p, 2, 1)
    return jnp.tanh(x @ gate) * (x @ up)


MODELS = {
    "scan": (looped, (3, 32, 32)),
    "indexed stack with an unused layer": (indexed, (4, 32, 32)),
    "while and cond": (branched, (32, 32)),
    "heads": (lambda p, x: jnp.einsum("thd,hdo->to", jnp.stack([x, x * x], 1), p), (2, 32, 32)),
    "convolution": (convolved, (3, 32, 32)),
    "experts": (lambda p, x: lax.ragged_dot(x, p, jnp.array([40, 24])), (2, 32, 32)),
    "split": (gated, (32, 32)),
    "sliced": (lambda p, x: (x @ p[:8].T) * (x @ p[24:].T), (32, 32)),
    "joined": (lambda p, x: x @ jnp.concatenate([p[0], p[1]], 1), (2, 32, 32)),
}
BATCHES, UNSEEN = [inputs(64) for _ in range(4)], inputs(64)


def error(apply, params, quantized):
    floats = jax.tree.map(jaxq.dequantize, quantized, is_leaf=lambda x: hasattr(x, "codes"))
    return float(jnp.square(apply(floats, UNSEEN) - apply(params, UNSEEN)).mean())


def mlp(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"] + 1e-3 * x @ p["slight"]


PARAMS = {name: normal(32, 32) for name in ("up", "down", "slight")}


def calibrated(params=PARAMS, batches=BATCHES, **options):
    return jaxq.quantize_model(mlp, params, UNSEEN, calibration=batches, **options)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_gptq_reaches_weights_in_any_use(name):
    apply, shape = MODELS[name]
    params = normal(*shape)
    plain = jaxq.quantize_model(apply, params, UNSEEN, format="int4", fit="mse")
    q = jaxq.quantize_model(apply, params, UNSEEN, calibration=BATCHES)
    assert error(apply, params, q) < 0.6 * error(apply, params, plain)
    np.testing.assert_allclose(
        jaxq.wrap(apply)(q, UNSEEN), apply(jaxq.dequantize(q), UNSEEN), atol=1e-4
    )


@pytest.mark.parametrize("method", ["importance", ("awq", "outliers", "tune")])
def test_each_method_beats_plain_rounding(method):
    plain = jaxq.quantize_model(mlp, PARAMS, UNSEEN, format="int4")
    assert error(mlp, PARAMS, calibrated(method=method)) < error(mlp, PARAMS, plain)


def test_smoothquant_halves_the_spread_of_inputs():
    sizes = np.geomspace(1, 256, 32, dtype=np.float32)
    q = calibrated(batches=[jnp.sign(UNSEEN) * sizes], method="smoothquant")
    evened = sizes * q["up"].basis.scale[:, 0]
    assert 10 < evened.max() / evened.min() < 26  # 16, times what the weights bring.


def test_a_layer_corrects_the_error_of_those_before_it():
    # With its own error next to nothing, the second layer can only gain by correcting.
    rules = {"up": "int3", "down": "int8"}
    both = calibrated(method="gptq", rules=rules)
    uncorrected = {**both, "down": jaxq.quantize(PARAMS["down"], "int8")}
    assert error(mlp, PARAMS, both) < 0.9 * error(mlp, PARAMS, uncorrected)


def test_a_budget_is_kept_and_spent_where_it_counts():
    q = calibrated(bits=5.0)
    assert 4.6 < 8 * sum(x.nbytes for x in q.values()) / (3 * 32 * 32) <= 5.0
    assert q["slight"].format.bits == 2
    assert min(q["up"].format.bits, q["down"].format.bits) >= 5
    tied = calibrated(bits=5.0, rules={"up": "int4"}, together=["*"])
    assert [tied[name].format.bits for name in ("up", "down", "slight")] == [4, 4, 4]
    with pytest.raises(ValueError, match=r"needs 12\.34"):
        calibrated(bits=5.0, rules={"slight": None})


def test_a_budget_keeps_a_given_group_size():
    assert {q.group_size for q in calibrated(bits=5.0, group_size=16).values()} == {16}


@pytest.mark.parametrize(
    ("apply", "count", "message"), [(mlp, 1, "2 batches"), (lambda *a: mlp(*a) > 0, 2, "no floats")]
)
def test_what_would_stop_tuning_is_raised_before_any_rounding(apply, count, message):
    batches = [UNSEEN * jnp.nan] * count  # Rounding would raise for these.
    with pytest.raises((TypeError, ValueError), match=message):
        jaxq.quantize_model(apply, PARAMS, UNSEEN, calibration=batches, method="tune")


def test_activations_beyond_the_memory_limit_give_the_same_result(monkeypatch):
    expected, moved, move = calibrated(), [], shelf.Held.move
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 0)
    monkeypatch.setattr(shelf.Held, "move", lambda *args: (moved.append(args[1]), move(*args)))
    chex.assert_trees_all_equal(calibrated(batches=iter(BATCHES)), expected)
    assert moved
    assert not moved[0].parent.exists()


def test_a_tied_embedding_stays_one_tensor_that_can_be_looked_up():
    def apply(p, ids):
        return jnp.tanh(p["embed"][ids]) @ p["head"].T

    table, ids = normal(32, 32), jnp.arange(16)
    params = {"embed": table, "head": table}
    q = jaxq.quantize_model(
        apply, params, ids, calibration=[ids, ids[:8] + 16], bits=6.5, loss="kl"
    )
    assert q["embed"] is q["head"]
    np.testing.assert_allclose(jaxq.wrap(apply)(q, ids), apply(params, ids), atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "calibration is empty"),
        ({"batches": None, "method": "gptq"}, "pass calibration"),
        ({"batches": [UNSEEN * jnp.nan]}, "input of up holds NaN"),
        ({"method": "gtpq"}, "method='gtpq' is unknown"),
        ({"bits": 0}, "bits=0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        calibrated(**options)


def test_layers_are_rounded_alike_in_a_loop_and_stacked_for_a_scan():
    def in_turn(p, x):
        return layer(layer(x, p[0]), p[1])

    def scanned(p, x):
        return lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack(p))[0]

    params = [PARAMS["up"], PARAMS["down"]]
    expected, q = (
        jaxq.quantize_model(f, params, UNSEEN, calibration=BATCHES[:1]) for f in (in_turn, scanned)
    )
    chex.assert_trees_all_equal(q, expected)


def test_layers_that_differ_only_in_a_constant_keep_their_own():
    def apply(p, x):
        for gain, w in zip([1.0, 1.0, np.inf], p.values(), strict=True):
            x = jax.nn.relu(gain * x) @ w
        return x

    with pytest.raises(ValueError, match="input of up holds NaN"):
        jaxq.quantize_model(apply, PARAMS, UNSEEN, calibration=BATCHES[:1])


def test_a_weight_in_a_loop_is_calibrated_on_every_step():
    def by_rows(w, x):
        return lax.map(lambda row: row @ w, x)

    w, batches = PARAMS["up"], [batch[:8] for batch in BATCHES[:2]]
    looped, at_once = (
        jaxq.quantize_model(f, w, UNSEEN, calibration=batches)
        for f in (by_rows, lambda w, x: x @ w)
    )
    assert (looped.codes == at_once.codes).mean() > 0.99  # Sums in another order may move a tie.


def test_a_model_that_returns_only_ids_is_calibrated():
    def classify(p, x):
        return mlp(p, x).argmax(-1)

    q = jaxq.quantize_model(classify, PARAMS, UNSEEN, calibration=BATCHES)
    chex.assert_trees_all_equal(q, calibrated())


def test_inputs_that_were_nearly_silent_get_no_huge_weights():
    def apply(p, x, gains):
        return (jnp.tanh(x @ p["up"]) * gains) @ p["down"]

    quiet = jnp.where(jnp.arange(32) < 24, 1e-5, 1)
    q = jaxq.quantize_model(apply, PARAMS, UNSEEN, quiet, calibration=[(BATCHES[0], quiet)])
    assert jnp.abs(jaxq.dequantize(q["down"])).max() < 2 * jnp.abs(PARAMS["down"]).max()
