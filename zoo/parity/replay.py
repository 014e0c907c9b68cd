"""Whether recorded decode steps give the same bits as steps that Python launches, on a small random model."""

import torch

from zoo.loading.from_config import from_config

# One block of the delta rule and one of attention, both with experts, so that a step has every kind of kernel.
_CONFIG = {
    "model_type": "qwen3_5_moe_text", "vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 4, "num_key_value_heads": 2,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "max_position_embeddings": 1024, "initializer_range": 0.1,
}  # fmt: skip


def replay_equals_eager(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU the recordings are CUDA graphs, and their steps are queued ahead."""
    model = from_config(_CONFIG, device=device, dtype=dtype, prefix_memory=0)
    recordings = model._driver.engine.runner.recordings
    prompts = [list(range(1, 10 + 7 * index)) for index in range(4)]

    def replies(record: bool) -> list[tuple[list[int], list[float] | None]]:
        recordings.enabled = record
        return [
            (reply.tokens, reply.logprobs)
            for batch in (prompts[:1], prompts)
            for reply in model.generate_batch(
                batch, max_tokens=24, temperature=1, top_k=20, presence_penalty=1, seed=0, logprobs=True
            )
        ]

    return replies(record=False) == replies(record=True) and recordings.count > 0
