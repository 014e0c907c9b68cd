"""llama.cpp on the weights of a Qwen3 or Llama checkpoint: writing its GGUF, quantising that, and running it.

It needs the `bench` extra, which builds llama.cpp for this processor.
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

import zoo

_FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
_QUIET = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_QUIET, None)


def write_gguf(folder: Path, target: Path) -> Path:
    """Write the checkpoint in `folder` as a bf16 GGUF with no tokenizer, and return its path."""
    network = zoo.load(folder, device="cpu").network
    config = network.config
    if config.model_type not in ("llama", "qwen3"):
        raise click.ClickException(f"llama.cpp is compared on llama and qwen3, not {config.model_type}")
    writer = gguf.GGUFWriter(target, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope.theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    architecture = gguf.MODEL_ARCH.LLAMA if config.model_type == "llama" else gguf.MODEL_ARCH.QWEN3
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in network.state_dict().items():
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's RoPE rotates adjacent channels as a pair; the checkpoint pairs the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.dim() == 1:
            writer.add_tensor(gguf_name, tensor.float().numpy())
        else:
            writer.add_tensor(
                gguf_name, tensor.bfloat16().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantize(source: Path, kind: str) -> Path:
    """Write a quantised copy beside `source`. llama.cpp's rules apply, which give the LM head more bits."""
    target, settings = source.with_name(f"{kind}.gguf"), llama_cpp.llama_model_quantize_default_params()
    settings.ftype = _FILE_TYPES[kind]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise click.ClickException(f"llama.cpp could not make {kind}")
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
        self._context: Any = llama_cpp.llama_init_from_model(model, settings)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch, self._length = llama_cpp.llama_batch_init(context, 0, 1), 0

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
