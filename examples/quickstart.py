"""Quantizes a weight to 4 bits, and prints its size, its error and the speed-up. No download."""

import statistics
import time

import jax
import jax.numpy as jnp

import jaxq

LAYERS = 4  # Several weights in turn, as in a model, so that none stays in the cache.


def milliseconds(product, x, weights):
    product = jax.jit(product)
    times = []
    for weight in weights * 25:
        start = time.perf_counter()
        product(x, weight).block_until_ready()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


weights = [jax.random.normal(jax.random.key(layer), (4096, 11008)) for layer in range(LAYERS)]
x = jax.random.normal(jax.random.key(LAYERS), (1, 4096))

quantized = [jaxq.quantize(w, "int4", group_size=32) for w in weights]
w, q = weights[0], quantized[0]
print(q)

error = jnp.linalg.norm(x @ q - x @ w) / jnp.linalg.norm(x @ w)
bits = 8 * q.nbytes / q.size
print(f"size   {w.nbytes / 1e6:.0f} MB -> {q.nbytes / 1e6:.0f} MB, {bits} bits a weight")
print(f"error  {error:.1%} of the product's norm")

dense = milliseconds(jnp.dot, x, weights)
print(f"speed  {dense:.2f} ms in float32")
for label, product in {
    "x @ q": lambda x, q: x @ q,
    'jaxq.dot(x, q, activations="int8")': lambda x, q: jaxq.dot(x, q, activations="int8"),
}.items():
    fused = milliseconds(product, x, quantized)
    print(f"       {fused:.2f} ms, {dense / fused:.1f}x as fast, with {label}")
