"""`load`, and the model that it returns. Arguments are checked here, on the host."""

import numbers
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import jaxq
from jaxq.files.container import INDEX_SUFFIX, SINGLE_FILE, shard_names
from jaxq.files.folders import ModelFiles
from jaxq.llm.checkpoint import Checkpoint
from jaxq.llm.config import CONFIG_FILE, GENERATION_FILE, read_config
from jaxq.llm.decoder import Activations, Decoder
from jaxq.llm.generation import Tokens, greedy_tokens, sequence_logits
from jaxq.llm.tokenizer import TOKENIZER_FILE, Tokenizer
from jaxq.llm.weights import Matrix, Weights, read_weights

if TYPE_CHECKING:
    from jaxq.formats import FormatLike
    from jaxq.quantization.fitting import Method
    from jaxq.quantization.planning import GroupSize


class Model:
    """A language model, made by `load`. It keeps no state between calls."""

    def __init__(self, decoder: Decoder, weights: Weights, tokenizer: Tokenizer | None) -> None:
        self.config = decoder.config
        self.weights = weights
        self._decoder = decoder
        self._tokenizer = tokenizer

    def __repr__(self) -> str:
        config = self.config
        return f"Model({config.layers} layers, width {config.width}, {self.nbytes / 1e6:.1f} MB)"

    @property
    def nbytes(self) -> int:
        """The memory that the weights hold, scales included."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.weights))

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise FileNotFoundError(
                f"this model has no {TOKENIZER_FILE}; add one to its folder and load it again, "
                "or pass token ids to logits or generate_tokens"
            )
        return self._tokenizer

    def logits(self, tokens: ArrayLike) -> jax.Array:
        """Float32 [T, vocabulary] for T token ids. Row t scores the token after `tokens[t]`."""
        ids = self._token_ids(tokens, "tokens")
        if len(ids) > self.config.context:
            raise ValueError(
                f"tokens has {len(ids)} ids, beyond the model's context of {self.config.context}; "
                "split it into shorter sequences"
            )
        return sequence_logits(self._decoder, self.weights, ids)

    def apply(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        """`logits` as a pure function of a tree like `self.weights`, for `jit`, `vmap` and `grad`.

        The ids may be traced, so they are not checked. Activations are never rounded.
        """
        decoder = Decoder(self.config, activations=None)
        hidden, _ = decoder.forward(weights, decoder.empty_cache(len(tokens)), tokens, 0)
        return decoder.logits(weights, hidden)

    def generate(self, prompt: str, max_tokens: int = 20) -> str:
        """The greedy continuation of `prompt`, up to `max_tokens` or the end of the sequence."""
        if not isinstance(prompt, str):
            raise TypeError(
                f"prompt is a {type(prompt).__name__}; pass a string, or give token ids to "
                "generate_tokens"
            )
        if not prompt:
            raise ValueError("prompt is empty; pass some text to continue")
        tokens = self.tokenizer.encode(prompt)
        return self.tokenizer.decode(self.generate_tokens(tokens, max_tokens), after=tokens)

    def generate_tokens(
        self, prompt: ArrayLike, max_tokens: int = 20, *, stop_tokens: Sequence[int] | None = None
    ) -> list[int]:
        """Like `generate`, from token ids to token ids.

        Any of `stop_tokens` ends the continuation and is left out of it. They default to the
        model's end-of-sequence tokens; with `()` the result has exactly `max_tokens` ids.
        """
        ids = self._token_ids(prompt, "prompt")
        if not isinstance(max_tokens, numbers.Integral) or isinstance(max_tokens, bool):
            raise TypeError(f"max_tokens is {max_tokens!r}; pass an integer")
        if max_tokens < 0:
            raise ValueError(f"max_tokens is {max_tokens}; pass 0 or more")
        if len(ids) + int(max_tokens) > self.config.context:
            raise ValueError(
                f"prompt has {len(ids)} tokens and max_tokens is {max_tokens}, together beyond the "
                f"model's context of {self.config.context}; shorten the prompt or lower max_tokens"
            )
        if stop_tokens is None:
            stop_tokens = self.config.stop_tokens
        elif np.size(stop_tokens):
            self._token_ids(stop_tokens, "stop_tokens")
        return greedy_tokens(self._decoder, self.weights, ids, int(max_tokens), stop_tokens)

    def _token_ids(self, tokens: ArrayLike, argument: str) -> Tokens:
        ids = np.asarray(tokens)
        if ids.size == 0:
            raise ValueError(f"{argument} is empty; pass at least one token")
        if not np.issubdtype(ids.dtype, np.integer):
            raise TypeError(
                f"{argument} has dtype {ids.dtype}; pass integer token ids, such as those of "
                "model.tokenizer.encode(text)"
            )
        if ids.ndim != 1:
            raise ValueError(f"{argument} has shape {ids.shape}; pass one sequence, of shape [T]")
        # On the device, an index out of range would silently select another row.
        outside = ids[(ids < 0) | (ids >= self.config.vocabulary)]
        if outside.size:
            raise ValueError(
                f"{argument} holds the id {outside[0]}, outside the vocabulary of 0 to "
                f"{self.config.vocabulary - 1}; use this model's own tokenizer"
            )
        return ids.astype(np.int32)


def load(
    source: str | os.PathLike[str],
    format: "FormatLike | None" = None,
    *,
    group_size: "GroupSize | None" = None,
    fit: "Method" = "mse",
    activations: Activations = "int8",
) -> Model:
    """Loads a Llama model, quantizing each matrix as it is read.

    Args:
        source: A hub id, or a folder with `config.json` and safetensors weights.
        format: The format of every matrix, as in `jaxq.quantize`. None keeps them in float32.
        group_size: As in `jaxq.quantize`. Groups run along each matrix's input axis.
        fit: As in `jaxq.quantize`. "minmax" loads faster, and rounds a little worse.
        activations: "int8" rounds the inputs of quantized matrices, for speed, and None does not.
            A float32 model never rounds them.
    """

    def convert(matrix: jax.Array) -> Matrix:
        if format is None:
            return matrix
        return jaxq.quantize(matrix, format, axis=-1, group_size=group_size, fit=fit)

    if activations not in ("int8", None):
        raise ValueError(f"activations is {activations!r}; use 'int8' or None")
    if format is None and group_size is not None:
        raise ValueError(f"group_size is {group_size!r} but format is None; pass a format too")
    # A dry run reports a bad format or group size before anything is downloaded.
    jax.eval_shape(lambda: convert(jnp.ones((256, 256), jnp.float32)))

    files = ModelFiles(source)
    files.fetch(CONFIG_FILE, GENERATION_FILE, SINGLE_FILE + INDEX_SUFFIX)
    config = read_config(files.folder)  # Refuses an unsupported model before the large download.
    files.fetch(TOKENIZER_FILE, *shard_names(files.folder / SINGLE_FILE))
    tokenizer_file = files.folder / TOKENIZER_FILE
    tokenizer = Tokenizer(tokenizer_file) if tokenizer_file.is_file() else None
    weights = read_weights(Checkpoint(files.folder), config, convert)
    return Model(Decoder(config, activations), weights, tokenizer)
