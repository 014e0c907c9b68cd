"""Tiny random checkpoints, written by transformers, with a tokenizer of single bytes."""

import json
import math
import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import zoo
from tests.oracle import load_transformers
from zoo.inputs.byte_pairs import BYTE_OF_CHARACTER, byte_pair_definition
from zoo.kernels.compare import relative_error
from zoo.models.layers.weights import set_weight
from zoo.saving.quantized import quantized_weights

CONTROL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
ID = {token: 256 + index for index, token in enumerate([*CONTROL, "<think>", "</think>"])}
TOKENS = 256 + len(ID)
VOCABULARY = 288  # More rows than the tokenizer has tokens, as in the published models.

TEMPLATE = """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.content is string %}{{ message.content }}{% else %}
        {%- for part in message.content %}
            {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' + ('<think>\\n' if enable_thinking else '') }}
{%- endif %}"""

TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 3,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024,
    "eos_token_id": ID["<|endoftext|>"],
}  # fmt: skip
VISION = {
    "depth": 3, "hidden_size": 48, "intermediate_size": 56, "num_heads": 2, "out_hidden_size": 48, "patch_size": 4,
    "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1],
}  # fmt: skip
ROPE = {"rope_type": "default", "rope_theta": 100.0}
MROPE = {**ROPE, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
HYBRID = {
    **TEXT, "head_dim": 32, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 24,
    "rope_parameters": {**MROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}  # fmt: skip
HYBRID_MOE = {
    **HYBRID,
    **MOE,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 28,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRID_YARN = {**HYBRID, "rope_parameters": {**HYBRID["rope_parameters"], **YARN}}
# The tests' sequences pass the indexer's budget. With 16 heads, no two groups tie at a score of 0.
INDEXED = {
    "hc_count": 3, "hc_lowrank": 8, "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 12,
    "indexer_budget": 8, "indexer_compress_ratio": 4,
}  # fmt: skip
WITH_TABLE = {
    **HYBRID_MOE, **INDEXED, "output_gate_type": "sigmoid", "ple_layer_ids": [3], "ple_embed_dim": 32,
    "heads_per_ngram": 2, "ngram_vocab_size_base": 101, "split_ngram_parts": 12,
}  # fmt: skip
TWO_TABLES = {**WITH_TABLE, "ple_layer_ids": [1, 3], "ngram_size": 2, "ple_embed_dim": None, "norm_topk_prob": False}


def with_vision(model_type, text, **vision):
    return {
        "model_type": model_type, "text_config": text, "vision_config": {**VISION, **vision},
        "image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"],
        "vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"],
    }  # fmt: skip


CONFIGS = {
    "qwen3": {"model_type": "qwen3", **TEXT, "rope_parameters": ROPE, "tie_word_embeddings": False},
    "qwen3_yarn": {"model_type": "qwen3", **TEXT, "rope_parameters": {**ROPE, **YARN}, "tie_word_embeddings": True},
    "llama": {"model_type": "llama", **TEXT, "rope_parameters": ROPE, "attention_bias": True,
              "mlp_bias": True, "tie_word_embeddings": True},
    "qwen3_vl": with_vision("qwen3_vl", {**TEXT, "rope_parameters": MROPE}),
    "qwen3_vl_yarn": with_vision("qwen3_vl", {**TEXT, "rope_parameters": {**MROPE, **YARN}}),
    "qwen3_moe": {"model_type": "qwen3_moe", **TEXT, **MOE, "rope_parameters": ROPE, "mlp_only_layers": [1]},
    "qwen3_moe_renormalised": {"model_type": "qwen3_moe", **TEXT, **MOE, "norm_topk_prob": True,
                               "decoder_sparse_step": 2},
    "qwen3_vl_moe": with_vision("qwen3_vl_moe", {**TEXT, **MOE, "rope_parameters": MROPE}),
    "qwen3_5": with_vision("qwen3_5", HYBRID, deepstack_visual_indexes=[]),
    "qwen3_5_yarn": with_vision("qwen3_5", HYBRID_YARN, deepstack_visual_indexes=[]),
    "qwen3_5_moe": with_vision("qwen3_5_moe", HYBRID_MOE, deepstack_visual_indexes=[]),
    "qwen3_5_text": {"model_type": "qwen3_5_text", **HYBRID, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe_text", **HYBRID_MOE},
    "qwen3_next": {"model_type": "qwen3_next", **HYBRID_MOE, "mlp_only_layers": [2],
                   "rope_parameters": {**ROPE, "partial_rotary_factor": 0.25}},
    "qwen2": {"model_type": "qwen2", **TEXT, "rope_parameters": ROPE},
    "qwen4_exp": with_vision("qwen4_exp", WITH_TABLE, deepstack_visual_indexes=[]),
    "qwen4_moe": with_vision("qwen4_moe", WITH_TABLE, deepstack_visual_indexes=[]),
    "qwen4": with_vision("qwen4", {**HYBRID, **INDEXED}, deepstack_visual_indexes=[]),
    "qwen4_exp_text": {"model_type": "qwen4_exp_text", **TWO_TABLES},
    "qwen4_moe_text": {"model_type": "qwen4_moe_text", **WITH_TABLE, "ple_layer_ids": [], "tie_word_embeddings": True},
    "qwen4_text": {"model_type": "qwen4_text", **HYBRID, **INDEXED, "indexer_budget": 9, "indexer_compress_ratio": 3},
}  # fmt: skip
VISION_FAMILIES = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
FAMILIES = ["qwen3", "llama", "qwen3_moe", *VISION_FAMILIES]

_PARTS = ("gate_proj", "up_proj", "down_proj")


def write(family, folder, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[family] | changes)))
    vision = "vision_config" in CONFIGS[family]
    model = (transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM).from_config(
        config
    )
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():  # Norms and biases too, at a scale where each moves the output.
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.data = (
                noise * 0.3 + name.endswith("weight") - 3 * name.endswith("A_log")
            )  # A memory of many chunks.
        else:
            parameter.data = noise / math.sqrt(parameter.shape[2 if "experts" in name else 1 :].numel())
    model.save_pretrained(folder)
    return write_input_files(folder, vision)


def write_input_files(folder, vision=False):
    added = {
        str(index): {"content": token, "special": token in CONTROL, "normalized": False} for token, index in ID.items()
    }
    alphabet = {character: index for index, character in enumerate(sorted(BYTE_OF_CHARACTER))}
    (folder / "tokenizer.json").write_text(json.dumps(byte_pair_definition(alphabet, [], added)))
    settings = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "tokenizer_class": "Qwen2Tokenizer"}))
    if vision:
        images = {
            "patch_size": 4,
            "temporal_patch_size": 2,
            "merge_size": 2,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        images |= {"size": {"shortest_edge": 64, "longest_edge": 1 << 20}, "processor_class": "Qwen3VLProcessor"}
        (folder / "preprocessor_config.json").write_text(
            json.dumps({**images, "image_processor_type": "Qwen2VLImageProcessor"})
        )
        videos = {**images, "video_processor_type": "Qwen3VLVideoProcessor"}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(videos))
    return folder


def load_oracle(folder):
    return load_transformers(folder, torch.float32).requires_grad_(False)


def dequantised(source, recipe):
    """The model that `quantize` gives, with its codes decoded, on the reference kernels."""
    model = zoo.load(source, device="cpu", kernels="reference", quantize=recipe)
    for name, weight in quantized_weights(model.network).items():
        path, _, attribute = name.rpartition(".")
        set_weight(model.network.get_submodule(path), attribute, weight.dequantize())
    return model


class Copy:
    """A checkpoint that a test may edit."""

    def __init__(self, source, folder):
        self.folder = shutil.copytree(source, folder)

    def __fspath__(self):
        return str(self.folder)

    def edit(self, file="config.json", section=None, **changes):
        path = self.folder / file
        values = json.loads(path.read_text()) if path.exists() else {}
        (values[section] if section else values).update(changes)
        path.write_text(json.dumps(values))
        return self

    def tensors(self):
        return {name: tensor.clone() for name, tensor in load_file(self.folder / "model.safetensors").items()}

    def store(self, tensors):
        (self.folder / "model.safetensors").unlink()
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        return self

    def shard(self, choose):
        """`choose(name)` is the number of a tensor's shard."""
        tensors = self.tensors()
        where = {name: f"model-{choose(name):05}.safetensors" for name in tensors}
        (self.folder / "model.safetensors").unlink()
        for file in set(where.values()):
            save_file({name: tensors[name] for name in tensors if where[name] == file}, self.folder / file)
        return self.edit("model.safetensors.index.json", weight_map=where)


def experts_as(tensors, layout, hidden):
    """The same tensors with their experts in this layout, from any."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for block in {name.partition(".experts.")[0] + ".experts" for name in tensors.keys() - result.keys()}:
        if f"{block}.down_proj" in tensors:
            gate_up, down = tensors[f"{block}.gate_up_proj"], tensors[f"{block}.down_proj"]
            gate_up, down = (gate_up, down) if down.shape[1] == hidden else (gate_up.mT, down.mT)
        else:
            count = sum(name.startswith(f"{block}.") for name in tensors) // 3
            gate, up, down = (
                torch.stack([tensors[f"{block}.{i}.{part}.weight"] for i in range(count)]) for part in _PARTS
            )
            gate_up = torch.cat([gate, up], dim=1)
        if layout == "separate":
            for part, stack in zip(_PARTS, (*gate_up.chunk(2, dim=1), down), strict=True):
                result |= {f"{block}.{i}.{part}.weight": own.contiguous().clone() for i, own in enumerate(stack)}
        else:
            for name, stack in (("gate_up_proj", gate_up), ("down_proj", down)):
                result[f"{block}.{name}"] = (stack.mT if layout == "transposed" else stack).contiguous()
    return result


def picture(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def turn(*parts, role="user"):
    """Of texts, pictures and ready content parts."""

    def wrap(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}

    return {"role": role, "content": [part if isinstance(part, dict) else wrap(part) for part in parts]}


def random_ids(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed))


def assert_equal(actual, expected, tolerance=1e-4):
    """Row by row, so that one wrong token cannot hide among many right ones."""
    assert actual.shape == expected.shape
    assert actual.numel()
    for index, (ours, theirs) in enumerate(zip(*(x.reshape(-1, x.shape[-1]) for x in (actual, expected)), strict=True)):
        assert relative_error(ours, theirs) <= tolerance, f"row {index}"


def conversation(*parts):
    """One exchange, with a picture if the parts have one."""
    return [turn(*parts), {"role": "assistant", "content": "Yes."}]


def gradients(module, loss):
    module.zero_grad()
    loss.backward()
    trained = {name: own for name, own in module.named_parameters() if own.requires_grad}
    return {name: (torch.zeros_like(own) if own.grad is None else own.grad).cpu() for name, own in trained.items()}


def assert_same_gradients(actual, expected, tolerance=1e-3):
    """One that is zero but for rounding, such as that of a key's bias, is measured against the largest."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max(own.norm() for own in expected.values())
    for name, theirs in expected.items():
        assert (actual[name] - theirs).norm() <= tolerance * max(theirs.norm(), floor), name


def saying(model, text):
    """Make the model's head spell `text`, a byte or control token at a time, and then repeat its last token."""
    script = model.processor.encode(text)

    def spell(module, args, logits):
        token = script.pop(0) if script[1:] else script[0]
        return torch.zeros_like(logits).index_fill(1, torch.tensor([token]), 99)

    model.network.lm_head.register_forward_hook(spell)
    return model


def assert_nothing_held(model):
    model.clear_prefix_cache()
    engine = model._driver.engine
    pools = [pool for pool in (engine.pool, engine.prefixes.draft_pool) if pool]
    assert model._driver.idle
    assert [store.in_use for pool in pools for store in (pool.pages, pool.states)] == [0, 0] * len(pools)
