"""Llama-family language models on quantized weights.

With the `llm` extra installed::

    model = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", format="int4")
    model.generate("The capital of France is", max_tokens=20)
"""

from jaxq.llm.evaluation import evaluate
from jaxq.llm.loading import load
from jaxq.llm.model import Model
from jaxq.llm.quantizing import quantize

__all__ = ["Model", "evaluate", "load", "quantize"]
