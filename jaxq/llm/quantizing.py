"""Quantizing a language model with calibration text."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from jaxq.calibration.recipe import Recipe
from jaxq.calibration.spending import check_bits
from jaxq.codes.formats import FormatLike
from jaxq.llm import chunks
from jaxq.llm.gguf.metadata import from_config
from jaxq.llm.gguf.vocabulary import from_tokenizer
from jaxq.llm.model import Model
from jaxq.llm.prompts import Tokens
from jaxq.support.progress import progress
from jaxq.tensors.tensor import is_tensor

DEFAULT_BITS = 4.5
_CHUNKS = 32
_PROJECTIONS = ("query_key_value", "attention_out", "gate_up", "down")
_WRITTEN_AT_ONCE = 16
_GGUF_BLOCK = 32
_GGUF_FORMATS = ("int4", "uint4", "int5", "uint5", "int8", "iq4_nl")


def quantize(
    model: Model,
    *,
    bits: float | None = None,
    format: FormatLike | None = None,
    method: str | Sequence[str] | None = None,
    calibration: str | None = None,
    for_gguf: bool = False,
) -> Model:
    """A float model's weights, rounded to change its predictions least.

    Args:
        bits: A budget for the mean bits of all parameters. It is 4.5 if `format` is not given.
        format: One format for every matrix, in the place of a budget.
        method: As in `jaxq.quantize_model`.
        calibration: A text like those that the model will meet. By default it writes its own.
        for_gguf: Make what `to_gguf` can write: `format`, or int4, with an int8 embedding and head.
    """
    options = checked_options(bits, format, method, for_gguf)
    if any(map(is_tensor, jax.tree.leaves(model.weights, is_tensor))):
        raise ValueError("the model is quantized already, and would lose more; pass the float one")
    if for_gguf:
        _check_fits_gguf(model)
        ends = ["embedding"] if model.weights.head is None else ["embedding", "head"]
        options["rules"] = dict.fromkeys(ends, "int8")
    if calibration is None:
        batches = _written_by(model)
    else:
        batches = chunks.chunks(model, calibration, _CHUNKS, least=2, spread=True)
    if options["bits"] is not None and Recipe.of(method).stores_more:
        options["bits"] -= _repeated_bits(model)
    # Layers that are alike share their compiled code.
    options["together"] = [f"layers/*/{name}" for name in _PROJECTIONS]
    weights = jaxq.quantize_model(
        model.apply, model.weights, batches[0], calibration=list(batches), loss="kl", **options
    )
    return model.with_weights(weights)


def checked_options(
    bits: float | None, format: FormatLike | None, method: Any, for_gguf: bool
) -> dict[str, Any]:
    """The arguments of `quantize_model`. This needs no model, and so can raise before any work."""
    check_bits(bits)
    if bits is not None and format is not None:
        raise ValueError("bits picks each matrix's format, so format has no use; pass only one")
    if not for_gguf:
        Recipe.of(method)
        if format is None:
            return {"method": method, "bits": DEFAULT_BITS if bits is None else bits}
        return {"method": method, "bits": None, "format": jaxq.get_format(format)}
    method, name = method or "gptq", jaxq.get_format(format or "int4").name
    if bits is not None or name not in _GGUF_FORMATS or Recipe.of(method).changes_basis:
        raise ValueError(
            f"for GGUF, leave bits out, and use a format among {', '.join(_GGUF_FORMATS)} and "
            "methods among importance, gptq and tune; or write a folder"
        )
    return {
        "method": method,
        "bits": None,
        "format": name,
        "group_size": _GGUF_BLOCK,
        "scale_dtype": jnp.float16,
    }


def _check_fits_gguf(model: Model) -> None:
    """Raise what `to_gguf` would, before the work and not after it."""
    from_config(model.config)
    with contextlib.suppress(FileNotFoundError):  # A file needs no tokenizer.
        from_tokenizer(model.tokenizer, model.config)
    for matrix in jax.tree.leaves(model.weights):
        if matrix.ndim == 2 and matrix.shape[1] % _GGUF_BLOCK:
            raise ValueError(
                f"the model has a matrix of {matrix.shape[1]} inputs, and GGUF needs a multiple "
                f"of {_GGUF_BLOCK}; write a folder"
            )


def _written_by(model: Model) -> Tokens:
    """Texts that the model samples, each from one random token."""
    config, rng = model.config, np.random.default_rng(0)
    length = min(chunks.LENGTH, config.context)
    to_int8 = functools.partial(jaxq.quantize, format="int8", axis=-1)
    writer = model.with_weights(
        jax.tree.map(lambda x: x if x.ndim < 2 else to_int8(x), model.weights)
    )
    prompts = rng.integers(
        config.vocabulary, size=(_CHUNKS // _WRITTEN_AT_ONCE, _WRITTEN_AT_ONCE, 1)
    )
    texts = []
    for seed, group in enumerate(progress(prompts.tolist(), "writing calibration text", "parts")):
        rest = writer.generate_batch(group, length - 1, temperature=1.0, seed=seed, stop_tokens=())
        texts += [[*prompt, *each] for prompt, each in zip(group, rest, strict=True)]
    return np.array(texts, np.int32)


def _repeated_bits(model: Model) -> float:
    """A save splits joined matrices, and so holds three more copies of a layer's input changes."""
    each = 2 * model.config.width + 4 * -(-model.config.width // 256)
    return 8 * 3 * model.config.layers * each / sum(x.size for x in jax.tree.leaves(model.weights))
