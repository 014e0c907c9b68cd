"""llama.cpp on the weights of a checkpoint: its GGUF files, and running one.

It needs the `bench` extra, which builds llama.cpp for this processor.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

from tests import llama_cpp as tools

_QUIET = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_QUIET, None)


def gguf_of(folder: Path, kind: str) -> Path:
    """The file of this kind, such as "bf16" or "Q4_K_M", from llama.cpp's own tools. It is kept beside the folder."""
    target = folder.resolve().with_name(f"{folder.resolve().name}-{kind}.gguf")
    if not target.exists():
        draft = target.with_suffix(".part")
        if kind == "bf16":
            tools.convert([folder.resolve(), "--outtype=bf16", f"--outfile={draft}"])
        else:
            tools.program("llama-quantize", gguf_of(folder, "bf16"), draft, kind)
        draft.rename(target)
    return target


def with_few_tokens(source: Path, target: Path, count: int) -> Path:
    """Write a copy whose embedding and head have only their first `count` rows, and which has no tokenizer."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.", "tokenizer.")) and not name.endswith(".vocab_size"):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_vocab_size(count)
    writer.add_tokenizer_model("none")
    for tensor in reader.tensors:
        is_cut = tensor.name in ("token_embd.weight", "output.weight")
        writer.add_tensor(tensor.name, tensor.data[:count] if is_cut else tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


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
