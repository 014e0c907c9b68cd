"""The drafting heads of Qwen3.5 and Qwen4, as transformers' generic layers compute them."""

import copy
import math

import torch

from tests import tiny

_NAMES = {
    "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc",
    "mtp_block": "layers.0", "post_norm": "norm",
    "e_proj": "fc_embedding", "h_proj": "fc_hidden", "hyper_connection_mixer": "hyper_connection_mixer",
}  # fmt: skip


class Oracle:
    def __init__(self, folder):
        from transformers.modeling_layers import MtpLayer, MtpLayerHC

        self.model = tiny.load_oracle(folder)
        self.text = self.model.get_decoder()
        config = copy.deepcopy(self.text.config)
        config._attn_implementation = "eager"
        block = self.text.layers[1]  # It has attention.
        self.has_streams = hasattr(self.text, "hyper_connection_mixer")
        if self.has_streams:
            self.head = MtpLayerHC(
                config, type(block), type(block.self_attn.q_norm), type(block.mlp_hyper_connection), 1
            )
        else:
            self.head = MtpLayer(config, type(block), type(self.text.norm), 1)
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
        with (
            self.text.rotary_emb.register_forward_pre_hook(lambda module, args: seen.update(positions=args[1])),
            self.text.layers[-1].register_forward_hook(lambda module, args, out: seen.update(streams=out)),
        ):
            states = self.model(**inputs, output_hidden_states=True).hidden_states
        embeddings = states[0][..., : self.text.config.hidden_size]
        return embeddings, seen["streams"] if self.has_streams else states[-1], seen["positions"]

    def __call__(self, embeddings, hidden, positions):
        """What the LM head reads. What a further draft begins from is left in `fed_back`."""
        from transformers.masking_utils import create_compression_mask

        mask, angles = (
            torch.full((hidden.shape[1],) * 2, -math.inf).triu(1)[None, None],
            self.text.rotary_emb(hidden, positions[-3:] if positions.dim() == 3 else positions),
        )
        if not self.has_streams:
            self.fed_back = self.head(embeddings, hidden, angles, mask, None, None)
            return self.fed_back
        mask = create_compression_mask(
            config=self.head.config, inputs_embeds=embeddings, attention_mask=None, cache=None
        )
        with self.head.mtp_block.register_forward_hook(lambda module, args, out: setattr(self, "fed_back", out)):
            return self.head(embeddings, hidden, angles, mask, None, None)

    def drafts(self, embeddings, hidden, positions, count):
        """After the last of these tokens."""
        embeddings, hidden, tokens = embeddings[:, 1:], hidden[:, :-1], []
        for _ in range(count):
            last = self(embeddings, hidden, positions[..., :-1])[:, -1:]
            tokens.append(self.model.lm_head(last)[..., : tiny.TOKENS].argmax(2))
            embeddings, hidden = (
                torch.cat([embeddings, self.text.embed_tokens(tokens[-1])], 1),
                torch.cat([hidden, self.fed_back[:, -1:]], 1),
            )
            positions = torch.cat([positions, positions[..., -1:] + 1], -1)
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
