"""Qwen3.5's drafting head as transformers' generic layer computes it."""

import copy
import math

import torch

from tests import tiny

_NAMES = {
    "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc",
    "mtp_block": "layers.0", "post_norm": "norm",
}  # fmt: skip


class Oracle:
    def __init__(self, folder):
        from transformers.modeling_layers import MtpLayer

        self.model = tiny.load_oracle(folder)
        self.text = self.model.model.language_model
        config = copy.deepcopy(self.text.config)
        config._attn_implementation = "eager"
        self.head = MtpLayer(config, type(self.text.layers[1]), type(self.text.norm), 1)  # Block 1 has full attention.
        generator = torch.Generator().manual_seed(3)
        for own in self.head.parameters():
            own.data = torch.randn(own.shape, generator=generator) * (0.3 if own.dim() == 1 else own.shape[-1] ** -0.5)

    def read(self, inputs, reply):
        """The model's embeddings, final hidden states and positions for a prompt and its reply."""
        seen, extra = {}, torch.tensor([reply], dtype=torch.int64)
        inputs = {**inputs, "input_ids": torch.cat([inputs["input_ids"], extra], 1)}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(extra)], 1)
        with self.text.rotary_emb.register_forward_pre_hook(lambda module, args: seen.update(positions=args[1])):
            states = self.model(**inputs, output_hidden_states=True).hidden_states
        return states[0], states[-1], seen["positions"][-3:]

    def __call__(self, embeddings, hidden, positions):
        mask = torch.full((hidden.shape[1],) * 2, -math.inf).triu(1)[None, None]
        return self.head(embeddings, hidden, self.text.rotary_emb(hidden, positions), mask, None, None)

    def drafts(self, embeddings, hidden, positions, count):
        """After the last of these tokens."""
        embeddings, hidden, tokens = embeddings[:, 1:], hidden[:, :-1], []
        for _ in range(count):
            last = self(embeddings, hidden, positions[..., :-1])[:, -1:]
            tokens.append(self.model.lm_head(last)[..., : tiny.TOKENS].argmax(2))
            embeddings, hidden = (
                torch.cat([embeddings, self.text.embed_tokens(tokens[-1])], 1),
                torch.cat([hidden, last], 1),
            )
            positions = torch.cat([positions, positions[..., -1:] + 1], 2)
        return [token.item() for token in tokens]

    def store(self, checkpoint):
        """With the experts separate, as they are published."""
        own = {
            f"mtp.{_NAMES[name.partition('.')[0]]}.{name.partition('.')[2]}": x
            for name, x in self.head.state_dict().items()
        }
        checkpoint.store(checkpoint.tensors() | tiny.experts_as(own, "separate", self.text.config.hidden_size))
        return self


def add_head(checkpoint):
    return Oracle(checkpoint.folder).store(checkpoint)
