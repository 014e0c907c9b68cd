"""GGUF files with the weights of a checkpoint."""

from pathlib import Path

import gguf

from tests import llama_cpp as tools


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
