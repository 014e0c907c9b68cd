"""The keywords of `generate`, checked once and merged with the checkpoint's defaults."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from zoo.errors import InputError, suggestion
from zoo.inputs.rendering import ReasoningEffort, TemplateOptions, Tool
from zoo.inputs.selection import SELECTORS
from zoo.sampling.settings import ANSWER_FORMATS, FILTERS, SamplingParams
from zoo.sampling.tool_choice import ToolChoice


class Options(TypedDict, total=False):
    """The keywords that `generate` and its like share. None means the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: bool | int | None
    json_schema: Mapping[str, Any] | None
    speculate: str | None
    thinking: bool | None
    tools: Sequence[Tool] | None
    raw: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | str | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: ReasoningEffort | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop_token_ids: Sequence[int] | None
    min_tokens: int | None
    thinking_token_budget: int | None
    prompt_logprobs: bool | int | None
    echo: bool | None
    regex: str | None
    choices: Sequence[str] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


_HINTS = {
    **dict.fromkeys(
        ["input_ids", "attention_mask", "pixel_values"],
        "generation does its own processing, so give it the text or messages, or a list of ids",
    ),
    **dict.fromkeys(["n", "num_return_sequences"], "for several replies, use generate_batch(prompts, n=)"),
    "max_new_tokens": "use max_tokens",
    "min_new_tokens": "use min_tokens",
    "thinking_budget": "use thinking_token_budget",
    "do_sample": "temperature=0 is greedy, and any other temperature samples",
    "enable_thinking": "use thinking",
    **dict.fromkeys(["add_vision_id", "preserve_thinking", "documents"], "put it in chat_template_kwargs"),
    "mm_processor_kwargs": "put its options in each image or video part",
    "max_pixels": "give it to zoo.load, or put it in an image or video part",
    **dict.fromkeys(["images", "videos"], "in a batch, put each in its message's content"),
    **dict.fromkeys(SELECTORS, 'it goes with its video: videos=[{"video": path, "fps": 1}]'),
}


def parse_options(options: Mapping[str, Any], defaults: SamplingParams) -> tuple[SamplingParams, TemplateOptions]:
    known = Options.__annotations__
    if unknown := [name for name in options if name not in known]:
        hint = f"; {_HINTS[unknown[0]]}" if unknown[0] in _HINTS else suggestion(unknown[0], known)
        raise InputError(f"there is no option called {unknown[0]}{hint}")
    overrides = {name: value for name, value in options.items() if value is not None}
    for name in ("logprobs", "prompt_logprobs"):
        if isinstance(overrides.get(name), bool):
            overrides[name] = 0 if overrides[name] else None
    tool_choice, parallel = overrides.pop("tool_choice", "auto"), overrides.pop("parallel_tool_calls", True)
    if tool_choice == "none":
        overrides.pop("tools", None)
    if overrides.get("continue_final_message"):
        overrides.setdefault("add_generation_prompt", False)
    rendering_names = [field.name for field in dataclasses.fields(TemplateOptions) if field.name in overrides]
    rendering = TemplateOptions(**{name: overrides.pop(name) for name in rendering_names})
    overrides["tool_choice"] = ToolChoice.parse(tool_choice, parallel, rendering.tools or ())
    if overrides["tool_choice"].required or overrides.keys() & ANSWER_FORMATS:
        rendering = dataclasses.replace(rendering, default_thinking=False)
    for name in overrides.keys() & {"stop", "stop_token_ids", "choices"}:
        listed = overrides[name]
        overrides[name] = tuple(listed) if isinstance(listed, (list, tuple, set)) else (listed,)
    if not defaults.temperature and overrides.keys() & FILTERS:  # A filter on a greedy checkpoint would do nothing.
        overrides.setdefault("temperature", 1.0)
    return dataclasses.replace(defaults, **overrides), rendering
