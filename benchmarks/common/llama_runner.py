"""llama.cpp in this process.

It needs the `bench` extra, which builds llama.cpp for this processor.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import llama_cpp
import numpy as np
import torch
from torch import Tensor

_QUIET = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_QUIET, None)


class Runner:
    """One sequence in llama.cpp, with a KV cache of `context` tokens."""

    def __init__(self, path: Path, context: int) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise click.ClickException(f"llama.cpp could not load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._model = model
        self._context: Any = llama_cpp.llama_init_from_model(model, settings)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch, self._length = llama_cpp.llama_batch_init(context, 0, 1), 0

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens in the KV cache."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, length, -1)
        self._length = length

    def logits(self, ids: Sequence[int], rows: int = 1) -> Tensor:
        """Append `ids` and return the logits of the last `rows` of them, in memory that the next call overwrites."""
        batch = self._batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, self._length + i, 1, 0
            batch.logits[i] = i >= len(ids) - rows
        if llama_cpp.llama_decode(self._context, batch):
            raise click.ClickException("llama.cpp could not decode")
        self._length += len(ids)
        return torch.from_numpy(
            np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self._vocab_size))
        )
