"""The model that `load` returns. Arguments are checked here, on the host."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxq.llm import saving
from jaxq.llm.cache import Storage, cache_slots, empty_cache
from jaxq.llm.chat import Messages, encode_chat
from jaxq.llm.config import Config
from jaxq.llm.decoder import Activations, Decoder
from jaxq.llm.generation import continuations
from jaxq.llm.prompts import Tokens, sequence_logits
from jaxq.llm.sampling import make_sampler
from jaxq.llm.stopping import Stop, context, single_tokens, stop_texts, until
from jaxq.llm.tokenizer import TOKENIZER_FILE, Tokenizer
from jaxq.llm.weights import Weights, check_weights
from jaxq.tensors.tensor import is_tensor

Prompt: TypeAlias = str | Messages


class Options(TypedDict, total=False):
    """How tokens are chosen. `Model.generate` explains each."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: Stop
    stop_tokens: Sequence[int] | None


class Model:
    """A language model, made by `load`. It keeps no state between calls.

    Attributes:
        config: Its sizes, such as `layers`, `width`, `vocabulary` and `context`.
        weights: A pytree whose matrices are `[out, in]` arrays or quantized tensors.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        tokenizer: Tokenizer | None,
        activations: Activations,
        storage: Storage | None,
    ) -> None:
        self.config = config
        self.weights = weights
        self._tokenizer = tokenizer
        self._options = activations, storage
        # Beside int8 activations, the rounding of a 16-bit cache is lost.
        rounds = activations and any(map(is_tensor, jax.tree.leaves(weights.layers, is_tensor)))
        default = np.dtype(np.float16 if rounds else np.float32)
        self._decoder = Decoder(config, activations, default if storage is None else storage)

    def __repr__(self) -> str:
        config = self.config
        return f"Model({config.layers} layers, width {config.width}, {self.nbytes / 1e6:.1f} MB)"

    @property
    def nbytes(self) -> int:
        """The memory that the weights hold, scales included."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.weights))

    def cache_nbytes(self, length: int) -> int:
        """The memory that the KV cache of one sequence holds at `length` tokens."""
        layer = empty_cache.eval_shape(self.config, self._decoder.storage, cache_slots(length))
        return self.config.layers * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(layer))

    @property
    def tokenizer(self) -> Tokenizer:
        """Has `encode(text)` and `decode(ids)`."""
        if self._tokenizer is None:
            raise FileNotFoundError(
                f"this model has no {TOKENIZER_FILE}; add one to its folder and load it again, "
                "or pass token ids to logits or generate_tokens"
            )
        return self._tokenizer

    def with_weights(self, weights: Weights) -> "Model":
        """This model with another tree like `self.weights`, whose matrices may be in any format."""
        check_weights(weights, self.config)
        return Model(self.config, weights, self._tokenizer, *self._options)

    def save(self, folder: saving.Target) -> None:
        """Write a folder for `load`. It replaces an earlier save whole, or not at all."""
        saving.save_folder(folder, self.weights, self.config, self._tokenizer)

    def to_gguf(self, path: saving.Target) -> None:
        """Write a file for llama.cpp, with the weights exactly as they are, or raise."""
        saving.save_gguf(path, self.weights, self.config, self._tokenizer)

    def to_compressed_tensors(self, folder: saving.Target) -> None:
        """Write a folder for transformers, or raise. The embedding's values go in as floats."""
        saving.save_compressed_tensors(folder, self.weights, self.config, self._tokenizer)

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

        The ids may be traced, so they are not checked. Nothing is rounded, and there is no cache.
        """
        decoder = dataclasses.replace(self._decoder, activations=None, storage=np.dtype("f4"))
        return decoder.logits(weights, decoder.forward(weights, tokens))

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids of some text, or of chat messages with the start of the assistant's answer."""
        if not _is_prompt(prompt):
            raise TypeError(
                f"prompt is a {type(prompt).__name__}; pass a string or a list of messages with "
                "'role' and 'content', or give token ids to generate_tokens"
            )
        if not prompt:
            raise ValueError("prompt is empty; pass some text to continue")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return encode_chat(self.tokenizer, prompt)

    def generate(self, prompt: Prompt, max_tokens: int = 20, **options: Unpack[Options]) -> str:
        """The continuation of some text, or the answer to chat messages.

        Keyword Args:
            temperature: 0 takes the likeliest token, and above 0 tokens are drawn. By default it
                is 0, or 1 with `top_k` or `top_p`.
            top_k: Draw from this many of the likeliest tokens.
            top_p: Draw from the fewest tokens that have this much probability together.
            seed: Makes the draws repeatable.
            stop: A string, or several, that end the continuation and are left out of its text.
            stop_tokens: Ids that end the continuation, and are left out of it. They default to
                the model's end-of-sequence tokens; with `()` it has exactly `max_tokens` ids.
        """
        return "".join(self.stream(prompt, max_tokens, **options))

    def stream(
        self, prompt: Prompt, max_tokens: int = 20, **options: Unpack[Options]
    ) -> Iterator[str]:
        """`generate` piece by piece, as soon as each character is whole."""
        ids = self.encode(prompt)
        return self._text(ids, self.stream_tokens(ids, max_tokens, **options), options)

    def generate_tokens(
        self, prompt: ArrayLike, max_tokens: int = 20, **options: Unpack[Options]
    ) -> list[int]:
        """Like `generate`, from token ids to token ids."""
        return list(self.stream_tokens(prompt, max_tokens, **options))

    def stream_tokens(
        self, prompt: ArrayLike, max_tokens: int = 20, **options: Unpack[Options]
    ) -> Iterator[int]:
        """Like `stream`, from token ids to token ids."""
        return (step[0] for step in self.stream_batch([prompt], max_tokens, **options))

    def generate_batch(
        self,
        prompts: Sequence[Prompt | ArrayLike],
        max_tokens: int = 20,
        **options: Unpack[Options],
    ) -> list[Any]:
        """Continue prompts of any lengths together: text and messages as text, and ids as ids."""
        if isinstance(prompts, str):
            raise TypeError("prompts is one string; pass a list of them, or call generate")
        given: list[Any] = list(prompts)
        ids = [self.encode(prompt) if _is_prompt(prompt) else prompt for prompt in given]
        results: list[Any] = [[] for _ in given]
        for step in self.stream_batch(ids, max_tokens, **options):
            for index, token in step.items():
                results[index].append(token)
        return [
            "".join(self._text(before, result, options)) if _is_prompt(prompt) else result
            for prompt, before, result in zip(given, ids, results, strict=True)
        ]

    def stream_batch(
        self,
        prompts: Sequence[ArrayLike],
        max_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        stop_tokens: Sequence[int] | None = None,
    ) -> Iterator[dict[int, int]]:
        """For each step, a dict from the index of each running prompt to its new token id."""
        ids = [self._token_ids(prompt, "prompt") for prompt in prompts]
        if not isinstance(max_tokens, numbers.Integral) or isinstance(max_tokens, bool):
            raise TypeError(f"max_tokens is {max_tokens!r}; pass an integer")
        if max_tokens < 0:
            raise ValueError(f"max_tokens is {max_tokens}; pass 0 or more")
        if (longest := max(map(len, ids), default=0)) + int(max_tokens) > self.config.context:
            raise ValueError(
                f"prompt has {longest} tokens and max_tokens is {max_tokens}, together beyond the "
                f"model's context of {self.config.context}; shorten the prompt or lower max_tokens"
            )
        if stop_tokens is None:
            stop_tokens = self.config.stop_tokens
        elif np.size(stop_tokens):
            stop_tokens = self._token_ids(stop_tokens, "stop_tokens").tolist()
        sampler = make_sampler(temperature, top_k, top_p, seed)
        steps = continuations(self._decoder, self.weights, ids, int(max_tokens), sampler)
        return self._running(ids, steps, set(stop_tokens), stop_texts(stop))

    def _running(
        self, prompts: list[Tokens], steps: Iterable[list[int]], ends: set[int], texts: list[str]
    ) -> Iterator[dict[int, int]]:
        """Each step's tokens, for the sequences that have reached no stop."""
        if texts:
            ends |= single_tokens(self.tokenizer, texts)
        contexts = [context(self.tokenizer, prompt.tolist()) for prompt in prompts if texts]

        def is_open(index: int, tokens: list[int]) -> bool:
            written = self.tokenizer.decode(tokens, after=contexts[index])
            return not any(text in written for text in texts)

        running: dict[int, list[int]] = {index: [] for index in range(len(prompts))}
        for step in steps:
            running = {i: [*own, step[i]] for i, own in running.items() if step[i] not in ends}
            if running:
                yield {index: own[-1] for index, own in running.items()}
            running = {i: own for i, own in running.items() if not texts or is_open(i, own)}
            if not running:
                return

    def _text(self, prompt: Any, tokens: Iterable[int], options: Options) -> Iterator[str]:
        return until(self.tokenizer.pieces(tokens, after=prompt), stop_texts(options.get("stop")))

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


def _is_prompt(prompt: object) -> bool:
    return isinstance(prompt, str) or (
        isinstance(prompt, Sequence)
        and all(isinstance(each, Mapping) and {"role", "content"} <= set(each) for each in prompt)
    )
