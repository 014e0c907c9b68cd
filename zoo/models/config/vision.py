"""The sizes of the vision tower."""

import math
from dataclasses import dataclass

from zoo.errors import UnsupportedError
from zoo.fields import Fields


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    num_position_embeddings: int
    deepstack_visual_indexes: tuple[int, ...]
    rope_theta: float
    image_token_id: int
    video_token_id: int

    @property
    def placeholders(self) -> tuple[int, int]:
        return self.image_token_id, self.video_token_id

    @property
    def patch_values(self) -> int:
        return self.in_channels * self.temporal_patch_size * self.patch_size**2


def read_vision(top: Fields, text_width: int, vocab_size: int) -> VisionConfig:
    fields = top.section("vision_config")
    if fields.text("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise UnsupportedError(f'{fields.where} asks for "{fields.text("hidden_act")}", not "gelu_pytorch_tanh"')
    vision = VisionConfig(
        depth=fields.integer("depth"),
        hidden_size=fields.integer("hidden_size"),
        intermediate_size=fields.integer("intermediate_size"),
        num_heads=fields.integer("num_heads"),
        out_hidden_size=fields.integer("out_hidden_size"),
        in_channels=fields.integer("in_channels", 3),
        patch_size=fields.integer("patch_size"),
        temporal_patch_size=fields.integer("temporal_patch_size"),
        spatial_merge_size=fields.integer("spatial_merge_size"),
        num_position_embeddings=fields.integer("num_position_embeddings"),
        deepstack_visual_indexes=fields.integers("deepstack_visual_indexes"),
        rope_theta=fields.section("rope_parameters").number("rope_theta", 10_000),
        image_token_id=top.integer("image_token_id", least=0),
        video_token_id=top.integer("video_token_id", top.integer("image_token_id", least=0) + 1, least=0),
    )
    if vision.out_hidden_size != text_width:
        fields.refuse("out_hidden_size", f"the text model's hidden size, {text_width}")
    if vision.hidden_size % (4 * vision.num_heads):
        fields.refuse("hidden_size", f"a multiple of 4 x {vision.num_heads} heads")
    if math.isqrt(vision.num_position_embeddings) ** 2 != vision.num_position_embeddings:
        fields.refuse("num_position_embeddings", "a square number")
    if any(index >= vision.depth for index in vision.deepstack_visual_indexes):
        fields.refuse("deepstack_visual_indexes", f"blocks of the tower, 0 to {vision.depth - 1}")
    for key in ("image_token_id", "video_token_id"):
        if getattr(vision, key) >= vocab_size:
            top.refuse(key, f"below the vocabulary's size, {vocab_size}")
    return vision
