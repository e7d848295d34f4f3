"""Rounds a digit classifier to 2 bits, then trains against the rounding to win its accuracy back.

Needs the examples extra. No download: scikit-learn ships the data.
"""

import common
import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxq

FORMAT = "int2"
STEPS, BATCH_SIZE = 2000, 128
SEEDS = 5


class Classifier(nn.Module):
    """Small, so that it has few weights to spare and rounding hurts."""

    @nn.compact
    def __call__(self, pixels):
        return nn.Dense(10)(nn.relu(nn.Dense(32)(pixels)))


def train(predict, state, images, labels, key):
    """Fits `state`, any tree of arrays, so that `predict(state, images)` gives the labels."""
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))

    def loss(state, rows):
        logits = predict(state, images[rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

    def step(carry, rows):
        state, moments = carry
        updates, moments = optimizer.update(jax.grad(loss)(state, rows), moments)
        return (optax.apply_updates(state, updates), moments), None

    batches = jax.random.randint(key, (STEPS, BATCH_SIZE), 0, len(images))
    return jax.lax.scan(step, (state, optimizer.init(state)), batches)[0][0]


def accuracies(seed):
    """On held-out digits: in float, after rounding, and after training against the rounding."""
    pixels, digits = load_digits(return_X_y=True)
    split = train_test_split(pixels / 16, digits, test_size=0.3, random_state=seed, stratify=digits)
    images, test_images, labels, test_labels = map(jax.numpy.asarray, split)
    model, keys = Classifier(), jax.random.split(jax.random.key(seed), 3)
    params = train(model.apply, model.init(keys[0], images), images, labels, keys[1])

    # The plan knows each weight's format and axis. The model itself is not changed.
    plan = jaxq.plan_model(model.apply, params, images, format=FORMAT)
    rounded = plan.quantize(params)

    def predict(state, images):
        params, scales = state
        return model.apply(plan.fake_quantize(params, scales), images)

    state = train(predict, (params, plan.scales(params)), images, labels, keys[2])
    trained = plan.quantize(*state)

    run = jaxq.wrap(model.apply)
    logits = [
        model.apply(params, test_images),
        run(rounded, test_images),
        run(trained, test_images),
    ]
    # The packed model is the one that was trained, up to the order of float32 sums.
    np.testing.assert_allclose(logits[-1], predict(state, test_images), atol=1e-3)
    return [np.mean(scores.argmax(1) == test_labels) for scores in logits]


def main():
    seeds = range(1 if common.is_quick(__doc__) else SEEDS)
    results = np.array([accuracies(seed) for seed in seeds])

    print(f"{'held-out accuracy':24}{'mean':>7}  each seed")
    names = ("float32", f"{FORMAT}, rounded", f"{FORMAT}, trained")
    for name, values in zip(names, results.T, strict=True):
        print(f"{name:24}{values.mean():7.1%} ", *(f"{value:.1%}" for value in values))
    exact, rounded, trained = results.mean(0)
    won_back = (trained - rounded) / (exact - rounded)
    print(f"training wins back {won_back:.0%} of what rounding lost")
    assert exact - rounded > 0.03
    assert won_back > 0.5


if __name__ == "__main__":
    main()
