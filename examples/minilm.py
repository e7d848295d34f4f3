"""Quantizes the MiniLM sentence encoder, written in Flax Linen, and searches with it.

Needs the examples extra. The model is a download of 90 MB.
"""

import common
import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxq

HUB_ID = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH = 6, 12, 384
LENGTH = 16  # Sentences are padded to this many tokens, with the id 0.
PARAPHRASES = {
    "The train was late because of the snow.": "Winter weather delayed the rail service.",
    "How do I reset my password?": "I can't log in and need new credentials.",
    "She plays the violin in an orchestra.": "The woman is a classical musician.",
    "Prices rose sharply last year.": "Inflation has been high recently.",
    "The puppy chewed my shoes.": "A young dog ruined my footwear.",
    "Bake the dough for forty minutes.": "Leave the bread in the oven until it is done.",
    "The telescope found a distant planet.": "Astronomers discovered a new world.",
    "He scored in the last minute of the match.": "A late goal decided the game.",
    "My head hurts and I have a fever.": "I am feeling ill today.",
    "The rent for this flat is too high.": "This apartment is expensive.",
    "Bees carry pollen between flowers.": "Insects help plants to reproduce.",
    "The judge sent the thief to prison.": "A burglar was jailed by the court.",
    "My phone's battery drains quickly.": "This mobile needs charging all the time.",
    "Voters will choose a president in May.": "The election takes place in spring.",
    "They climbed to the summit at dawn.": "The hikers reached the mountain top early.",
    "The students are revising for their exams.": "Pupils study before a test.",
}


# The model, which knows nothing of jaxq.


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(HEADS, name="attention")(x, mask=mask)
        x = nn.LayerNorm(1e-12, name="attention_norm")(x)
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(x), approximate=False)
        return nn.LayerNorm(1e-12, name="mlp_norm")(x + nn.Dense(WIDTH, name="down")(hidden))


class MiniLM(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        """Unit vectors [batch, WIDTH] for token ids [batch, length]."""
        present = tokens != 0
        x = nn.Embed(30522, WIDTH, name="words")(tokens)
        x += nn.Embed(512, WIDTH, name="positions")(jnp.arange(tokens.shape[1]))
        x += nn.Embed(2, WIDTH, name="segments")(jnp.zeros_like(tokens))
        x = nn.LayerNorm(1e-12, name="norm")(x)
        for index in range(LAYERS):
            x = Layer(name=f"layer_{index}")(x, present[:, None, None, :])
        pooled = jnp.sum(x * present[..., None], axis=1)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)


def load():
    tensors = common.download_tensors(HUB_ID)

    def embed(name):
        return {"embedding": tensors[f"embeddings.{name}_embeddings.weight"]}

    def norm(name):
        return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    def dense(name, inputs=(WIDTH,), outputs=(WIDTH,)):
        kernel, bias = tensors[f"{name}.weight"].T, tensors[f"{name}.bias"]
        return {"kernel": kernel.reshape(inputs + outputs), "bias": bias.reshape(outputs)}

    def layer(prefix):
        heads = (HEADS, WIDTH // HEADS)
        attention = {
            name: dense(f"{prefix}.attention.self.{name}", outputs=heads)
            for name in ("query", "key", "value")
        }
        return {
            "attention": attention | {"out": dense(f"{prefix}.attention.output.dense", heads)},
            "attention_norm": norm(f"{prefix}.attention.output.LayerNorm"),
            "up": dense(f"{prefix}.intermediate.dense", outputs=(4 * WIDTH,)),
            "down": dense(f"{prefix}.output.dense", inputs=(4 * WIDTH,)),
            "mlp_norm": norm(f"{prefix}.output.LayerNorm"),
        }

    params = {
        "words": embed("word"),
        "positions": embed("position"),
        "segments": embed("token_type"),
        "norm": norm("embeddings.LayerNorm"),
        **{f"layer_{index}": layer(f"encoder.layer.{index}") for index in range(LAYERS)},
    }
    return {"params": jax.tree.map(jnp.array, params)}


def sentences():
    """Token ids [32, LENGTH]: sixteen sentences, then their paraphrases."""
    tokenizer = common.download_tokenizer(HUB_ID)
    encoded = map(tokenizer.encode, [*PARAPHRASES, *PARAPHRASES.values()])
    return jnp.array([ids + [0] * (LENGTH - len(ids)) for ids in encoded])


def share_matched(embeddings):
    """The share of the sentences whose nearest paraphrase is their own."""
    originals, paraphrases = jnp.split(embeddings, 2)
    return jnp.mean((originals @ paraphrases.T).argmax(1) == jnp.arange(len(originals)))


def main():
    quick = common.is_quick(__doc__)
    model, variables, tokens = MiniLM(), load(), sentences()

    int8 = jaxq.quantize_model(model.apply, variables, tokens, format="int8")
    int4 = jaxq.quantize_model(model.apply, variables, tokens, format="int4")
    vectors = jaxq.wrap(model.apply)(int4, tokens)
    nearest = list(PARAPHRASES.values())[jnp.argmax(vectors[len(PARAPHRASES) :] @ vectors[0])]
    print(f"int4 matches {next(iter(PARAPHRASES))!r} with {nearest!r}\n")

    models = common.variants(model.apply, variables, int8, int4)
    embeddings = {name: encode(tokens) for name, encode in models.items()}
    cosine = {name: jnp.vecdot(e, embeddings["float32"]).min() for name, e in embeddings.items()}
    matched = {name: share_matched(e) for name, e in embeddings.items()}
    columns = {"MB": common.megabytes(models), "worst cosine": cosine, "matched": matched}
    if not quick:
        columns |= common.speed_columns(models, tokens, "sentences")
    common.print_table(columns)

    for name in models:
        assert cosine[name] > (0.998 if name.startswith("int8") else 0.94)
        assert matched[name] > 0.9


if __name__ == "__main__":
    main()
