"""The model that `load` returns. Arguments are checked here, on the host."""

import numbers
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxq.llm import saving
from jaxq.llm.decoder import Decoder
from jaxq.llm.generation import Tokens, greedy_tokens, sequence_logits
from jaxq.llm.tokenizer import TOKENIZER_FILE, Tokenizer
from jaxq.llm.weights import Weights, check_weights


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

    def with_weights(self, weights: Weights) -> "Model":
        """This model with another tree like `self.weights`, whose matrices may be in any format."""
        check_weights(weights, self.config)
        return Model(self._decoder, weights, self._tokenizer)

    def save(self, folder: saving.Target) -> None:
        """Write a folder for `load`. It replaces an earlier save whole, or not at all."""
        saving.save_folder(folder, self.weights, self.config, self._tokenizer)

    def to_gguf(self, path: saving.Target) -> None:
        """Write a file for llama.cpp, with the weights exactly as they are, or raise."""
        saving.save_gguf(path, self.weights, self.config, self._tokenizer)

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
