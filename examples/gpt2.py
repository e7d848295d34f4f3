"""Quantizes GPT-2, written in plain JAX, and decodes with it over a KV cache.

Needs the examples extra. The model is a download of 550 MB.
"""

import common
import jax
import jax.numpy as jnp
import optax

import jaxq

HUB_ID = "openai-community/gpt2"
LAYERS, HEADS, HEAD_WIDTH = 12, 12, 64
NEW_TOKENS = 24
PROMPT = "The best way to learn a new language is"
TEXT = (
    "The town stands where the river meets the sea, and for most of its history it lived on fish. "
    "When the railway arrived in the middle of the nineteenth century, visitors began to come from "
    "the city for the summer, and hotels were built along the beach. The harbor is now used mainly "
    "by small boats, but a market is still held in the square every Saturday morning. In recent "
    "years the council has spent a great deal of money on a new wall to protect the lower streets "
    "from floods. Not everyone is happy about it. Some residents say that the wall blocks their "
    "view of the water, while others believe that it should have been built much higher."
)


# The model, which knows nothing of jaxq.


def layer_norm(p, x):
    return jax.nn.standardize(x, epsilon=1e-5) * p["weight"] + p["bias"]


def linear(p, x):
    return x @ p["weight"] + p["bias"]


def attention(p, x, cache, start):
    batch, length, _ = x.shape
    joined = linear(p["c_attn"], x).reshape(batch, length, 3, HEADS, HEAD_WIDTH)
    query, key, value = joined.transpose(2, 0, 3, 1, 4)
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=2)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], value, start, axis=2)
    visible = jnp.arange(keys.shape[2]) <= start + jnp.arange(length)[:, None]
    scores = jnp.where(visible, query @ keys.mT * HEAD_WIDTH**-0.5, -jnp.inf)
    mixed = (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape)
    return linear(p["c_proj"], mixed), (keys, values)


def forward(params, tokens, caches, start):
    """Logits [batch, length, vocabulary] for the tokens from `start` on, and the new caches."""
    x = params["wte"][tokens] + params["wpe"][start + jnp.arange(tokens.shape[1])]
    updated = []
    for p, cache in zip(params["layers"], caches, strict=True):
        attended, cache = attention(p, layer_norm(p["ln_1"], x), cache, start)
        updated.append(cache)
        x += attended
        x += linear(p["mlp_out"], jax.nn.gelu(linear(p["mlp_in"], layer_norm(p["ln_2"], x))))
    return layer_norm(params["ln_f"], x) @ params["wte"].T, updated


def empty_caches(batch, slots):
    zeros = jnp.zeros((batch, HEADS, slots, HEAD_WIDTH))
    return [(zeros, zeros)] * LAYERS


def logits(params, tokens):
    return forward(params, tokens, empty_caches(*tokens.shape), 0)[0]


def generate(params, prompts):
    """The greedy continuations [batch, NEW_TOKENS] of `prompts` [batch, length]."""
    batch, length = prompts.shape
    caches = empty_caches(batch, length + NEW_TOKENS)
    if length > 1:
        _, caches = forward(params, prompts[:, :-1], caches, 0)

    def step(state, position):
        scores, caches = forward(params, *state, position)
        tokens = scores.argmax(-1)
        return (tokens, caches), tokens[:, 0]

    return jax.lax.scan(step, (prompts[:, -1:], caches), length - 1 + jnp.arange(NEW_TOKENS))[1].T


def load():
    tensors = common.download_tensors(HUB_ID)

    def pair(name):
        return {"weight": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    sources = {
        "ln_1": "ln_1",
        "c_attn": "attn.c_attn",
        "c_proj": "attn.c_proj",
        "ln_2": "ln_2",
        "mlp_in": "mlp.c_fc",
        "mlp_out": "mlp.c_proj",
    }
    params = {
        "wte": tensors["wte.weight"],
        "wpe": tensors["wpe.weight"],
        "layers": [
            {name: pair(f"h.{index}.{source}") for name, source in sources.items()}
            for index in range(LAYERS)
        ],
        "ln_f": pair("ln_f"),
    }
    return jax.tree.map(jnp.array, params)


def main():
    quick = common.is_quick(__doc__)
    params, tokenizer = load(), common.download_tokenizer(HUB_ID)
    prompt, text = (jnp.array([tokenizer.encode(words)]) for words in (PROMPT, TEXT))

    int8 = jaxq.quantize_model(logits, params, text, format="int8")
    # The embedding is the output layer too. In 4 bits it would raise the perplexity to over 400.
    int4 = jaxq.quantize_model(logits, params, text, format="int4", rules={"wte": "int8"})
    continuation = jaxq.wrap(generate)(int4, prompt)[0]
    print(f"int4 continues {PROMPT!r} with {tokenizer.decode(continuation.tolist())!r}\n")

    models = common.variants(logits, params, int8, int4)
    scores = {name: model(text)[0, :-1] for name, model in models.items()}
    loss = optax.softmax_cross_entropy_with_integer_labels
    perplexity = {name: jnp.exp(loss(s, text[0, 1:]).mean()) for name, s in scores.items()}
    expected = scores["float32"].argmax(-1)
    agreement = {name: jnp.mean(s.argmax(-1) == expected) for name, s in scores.items()}
    columns = {"MB": common.megabytes(models), "perplexity": perplexity, "same token": agreement}
    if not quick:
        # Prompts of one token, so that only decoding is timed.
        decoders = common.variants(generate, params, int8, int4)
        columns |= common.speed_columns(decoders, text.T, "tokens", NEW_TOKENS)
    common.print_table(columns)

    for name in models:
        assert perplexity[name] < perplexity["float32"] * (1.15 if name.startswith("int8") else 1.3)
    # Decoding over the cache chose the tokens that one pass over the whole text prefers.
    written = jnp.concatenate([prompt[0], continuation])
    rescored = models["int4"](jnp.resize(written, text.shape))[
        0, prompt.size - 1 : len(written) - 1
    ]
    assert jnp.array_equal(rescored.argmax(-1), continuation)


if __name__ == "__main__":
    main()
