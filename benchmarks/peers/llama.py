"""A whole model in llama.cpp, through the C API that llama-cpp-python exposes."""

import ctypes

import llama_cpp as api
import numpy as np

_QUIET = api.llama_log_callback(lambda *_: None)
api.llama_log_set(_QUIET, None)
api.llama_backend_init()
_BATCH = 512


def quantize(source, target, name: str) -> None:
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{name}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {name}")


class Model:
    def __init__(self, path) -> None:
        self.pointer = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self.pointer:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.pointer))

    def close(self) -> None:
        api.llama_model_free(self.pointer)


class Context:
    """A cache of `length` tokens for each sequence, in llama.cpp's default float16."""

    def __init__(self, model: Model, length: int, sequences: int, threads: int, flash: bool):
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max = length * sequences, sequences
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self._pointer = api.llama_init_from_model(model.pointer, options)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary, self._sequences = model.vocabulary, sequences

    def close(self) -> None:
        api.llama_batch_free(self._batch)
        api.llama_free(self._pointer)

    def forget(self, start: int = 0) -> None:
        for sequence in range(self._sequences):
            api.llama_memory_seq_rm(api.llama_get_memory(self._pointer), sequence, start, -1)

    def read(self, tokens, sequence: int = 0, every_logit: bool = False) -> np.ndarray:
        """The logits after the last token, or after each."""
        entries = [
            (token, position, sequence, every_logit or position == len(tokens) - 1)
            for position, token in enumerate(tokens)
        ]
        pieces = [self._decode(entries[i : i + _BATCH]) for i in range(0, len(entries), _BATCH)]
        return np.concatenate([piece for piece in pieces if piece is not None])

    def generate(self, tokens, start: int, count: int) -> None:
        """Continue each sequence greedily from its token in `tokens`, which stands at `start`."""
        for position in range(start, start + count):
            entries = [(token, position, index, True) for index, token in enumerate(tokens)]
            tokens = self._decode(entries).argmax(1).tolist()

    def _decode(self, entries) -> np.ndarray | None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        if api.llama_decode(self._pointer, batch):
            raise RuntimeError("llama_decode failed")
        if not (rows := sum(entry[-1] for entry in entries)):
            return None
        logits = api.llama_get_logits(self._pointer)
        return np.ctypeslib.as_array(logits, (rows, self._vocabulary)).copy()
