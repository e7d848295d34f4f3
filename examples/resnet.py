"""Quantizes ResNet-18, written in Equinox, and classifies photos with it.

Needs the examples extra. The model is a download of 47 MB.
"""

import common
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_sample_images

import jaxq

HUB_ID = "timm/resnet18.a1_in1k"
SIZE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


# The model, which knows nothing of jaxq. As usual in Equinox, it takes one example.


class ConvNorm(eqx.Module):
    """A convolution, then batch normalization with frozen statistics."""

    conv: eqx.nn.Conv2d
    gain: jax.Array
    bias: jax.Array

    def __init__(self, tensors, conv, norm, stride=1):
        weight = tensors[f"{conv}.weight"]
        outputs, inputs, size, _ = weight.shape
        layer = eqx.nn.Conv2d(
            inputs, outputs, size, stride, size // 2, use_bias=False, key=jax.random.key(0)
        )
        self.conv = eqx.tree_at(lambda layer: layer.weight, layer, weight)
        self.gain = tensors[f"{norm}.weight"] / jnp.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
        self.bias = tensors[f"{norm}.bias"] - self.gain * tensors[f"{norm}.running_mean"]

    def __call__(self, x):
        return self.conv(x) * self.gain[:, None, None] + self.bias[:, None, None]


class Block(eqx.Module):
    first: ConvNorm
    second: ConvNorm
    shortcut: ConvNorm | eqx.nn.Identity

    def __init__(self, tensors, name):
        shrinks = f"{name}.downsample.0.weight" in tensors
        self.first = ConvNorm(tensors, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1)
        self.second = ConvNorm(tensors, f"{name}.conv2", f"{name}.bn2")
        if shrinks:
            self.shortcut = ConvNorm(tensors, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        else:
            self.shortcut = eqx.nn.Identity()

    def __call__(self, x):
        return jax.nn.relu(self.second(jax.nn.relu(self.first(x))) + self.shortcut(x))


class ResNet(eqx.Module):
    stem: ConvNorm
    pool: eqx.nn.MaxPool2d
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, tensors):
        self.stem = ConvNorm(tensors, "conv1", "bn1", stride=2)
        self.pool = eqx.nn.MaxPool2d(3, stride=2, padding=1)
        self.blocks = [Block(tensors, f"layer{i}.{j}") for i in (1, 2, 3, 4) for j in (0, 1)]
        self.head = eqx.tree_at(
            lambda layer: (layer.weight, layer.bias),
            eqx.nn.Linear(512, 1000, key=jax.random.key(0)),
            (tensors["fc.weight"], tensors["fc.bias"]),
        )

    def __call__(self, image):
        """ImageNet logits for an image [3, height, width]."""
        x = self.pool(jax.nn.relu(self.stem(image)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def classify(model, images):
    return jax.vmap(model)(images)


def load():
    return ResNet(jax.tree.map(jnp.array, common.download_tensors(HUB_ID)))


def photos():
    """[32, 3, SIZE, SIZE]: 16 crops each of scikit-learn's photos of a palace and a flower."""
    crops = [
        photo[top : top + SIZE, left : left + SIZE]
        for photo in load_sample_images().images
        for top in (50, 85, 120, 155)
        for left in (100, 140, 180, 220)
    ]
    return jnp.array((np.float32(crops) / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)


def main():
    quick = common.is_quick(__doc__)
    model, images = load(), photos()[:: 4 if quick else 1]

    # An Equinox module is its own tree of parameters.
    int8 = jaxq.quantize_model(classify, model, images, format="int8")
    # The early layers and the shortcuts hold 7% of the weights, and most of the error in 4 bits.
    rules = {"stem/*": "int8", "blocks/[0-3]/*": "int8", "*/shortcut/*": "int8"}
    int4 = jaxq.quantize_model(classify, model, images, format="int4", rules=rules)
    print(jaxq.report(model, int4), end="\n\n")

    models = common.variants(classify, model, int8, int4, jit=eqx.filter_jit)
    logits = {name: run(images) for name, run in models.items()}
    expected = logits["float32"]
    spread = jnp.linalg.norm(expected - expected.mean())
    error = {name: jnp.linalg.norm(y - expected) / spread for name, y in logits.items()}
    agreement = {name: jnp.mean(y.argmax(1) == expected.argmax(1)) for name, y in logits.items()}
    columns = {"MB": common.megabytes(models), "logit error": error, "same class": agreement}
    if not quick:
        columns |= common.speed_columns(models, images, "images")
    common.print_table(columns)

    for name in models:
        assert error[name] < (0.1 if name.startswith("int8") else 0.35)


if __name__ == "__main__":
    main()
