"""Better rounding, from what is known of a layer's inputs.

Each function takes a weight, the Hessian `x.T @ x` of its inputs, and the arguments of
`jaxq.quantize`, and returns a `QuantizedTensor`. Those that change the inputs leave the rounding to
`then`, another of these functions. They nest in the order `outliers`, then `awq` or `smoothquant`,
then `hadamard`, and the result makes the change itself, inside each product.
"""

from jaxq.algorithms.bases import awq, hadamard, outliers, smoothquant
from jaxq.algorithms.budget import allocate
from jaxq.algorithms.feedback import gptq, importance
from jaxq.algorithms.tuning import tune_scales

__all__ = [
    "allocate",
    "awq",
    "gptq",
    "hadamard",
    "importance",
    "outliers",
    "smoothquant",
    "tune_scales",
]
