"""Better rounding, from what is known of a layer's inputs.

Each function takes a weight, the Hessian `x.T @ x` of its inputs, and the arguments of
`jaxq.quantize`, and returns a `QuantizedTensor`.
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
