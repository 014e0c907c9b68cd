"""Prompts to the keywords of a forward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.image_files import ImageSource
from zoo.inputs.prompts import Prompt, PromptReader, Rendering, as_prompts


class Processor:
    """`model(**model.processor(prompts))`. It holds no weights and can be pickled, so it serves as a `collate_fn`."""

    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader

    def __call__(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        images: Sequence[ImageSource] | None = None,
        thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        raw: bool = False,
        add_generation_prompt: bool = True,
    ) -> dict[str, Tensor]:
        """`input_ids` and `attention_mask`, padded on the right, and the pixels and grids of any images."""
        batch = as_prompts(prompts)
        if not batch:
            raise InputError("there are no prompts")
        if images is not None and len(batch) > 1:
            raise InputError("images= goes with a single prompt; in a batch, put each image in its message's content")
        rendering = Rendering(thinking, tools, raw, add_generation_prompt)
        rows = [self._reader.prepare(prompt, rendering, images) for prompt in batch]
        longest = max(len(row.ids) for row in rows)
        inputs = {
            "input_ids": torch.tensor([row.ids + [self._reader.pad_id] * (longest - len(row.ids)) for row in rows]),
            "attention_mask": torch.tensor([[1] * len(row.ids) + [0] * (longest - len(row.ids)) for row in rows]),
        }
        if pictures := [picture for row in rows for picture in row.pictures]:
            patcher = self._reader.require_patcher()
            inputs["pixel_values"] = torch.cat([patcher.patches(picture) for picture in pictures])
            inputs["image_grid_thw"] = torch.tensor([picture.grid for picture in pictures])
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == patcher.vision.image_token_id).long()
        return inputs

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone: no template, nothing added, and control tokens in it are recognised."""
        if not isinstance(text, str):
            raise InputError(f"encode takes a string, not {type(text).__name__}")
        return self._reader.require_vocabulary().encode(text)

    def decode(self, ids: Sequence[int] | Tensor, *, skip_special_tokens: bool = False) -> str:
        """The text of one sequence of ids."""
        return self._reader.require_vocabulary().decode(
            self._reader.checked_ids(ids), skip_special_tokens=skip_special_tokens
        )
