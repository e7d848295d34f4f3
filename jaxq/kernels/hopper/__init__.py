"""The product on NVIDIA Hopper GPUs, in Pallas with the Mosaic GPU back end.

`products` fits operands to the kernel in `pipeline`, which `plans` shares out, `memory` makes room
for, and `weights` feeds. Pallas is slow to import, so import them only once `has_hopper` is true.
"""

import functools

import jax


@functools.cache
def has_hopper() -> bool:
    """Whether this process runs on Hopper GPUs, with a JAX that can compile the kernel."""
    if jax.__version_info__ < (0, 11, 2) or jax.default_backend() != "gpu":
        return False
    return all(getattr(gpu, "compute_capability", "") == "9.0" for gpu in jax.local_devices())
