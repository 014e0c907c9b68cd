"""The flags that several commands share."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from zoo.choices import BACKENDS, MAX_RUNNING, MAX_TOKENS, SPECULATIONS

Command = TypeVar("Command", bound=Callable[..., Any])


def known_format(context: click.Context, flag: click.Parameter, name: str | None) -> str | None:
    """The formats are looked up only once one is named, because that imports PyTorch."""
    if name is None:
        return None
    from zoo.loading.recipes import recipe_names

    return click.Choice(recipe_names()).convert(name, flag, context)


def token_ids(text: str) -> list[int]:
    """Reads ids with commas or spaces between them, in brackets or not."""
    words = re.findall(r"[^\s,\[\]]+", text)
    if not all(word.isdecimal() and len(word) < 12 for word in words):
        raise click.BadParameter(f"expected token ids such as 12,345, not {text!r:.60}")
    return list(map(int, words))


def _biases(context: click.Context, flag: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float] | None:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)} or None
    except ValueError as error:
        raise click.BadParameter("expected ID=BIAS, such as 15=-100") from error


quantize_flag = click.option(
    "--quantize", metavar="FORMAT", callback=known_format, help="Narrow the weights as they load, to int8 or int4."
)
quantize_vision_flag = click.option(
    "--quantize-vision", metavar="FORMAT", callback=known_format, help="The same for the vision tower."
)
mmproj_flag = click.option("--mmproj", help="The GGUF file with the vision tower.  [default: the one beside the model]")
vision_flag = click.option("--vision/--no-vision", default=True, help="Load the vision tower.")
device_flag = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
kernels_flag = click.option("--kernels", type=click.Choice(BACKENDS), default="auto", show_default=True)
dtype_flag = click.option("--dtype", help="float32, float16 or bfloat16, for weights and activations.")
revision_flag = click.option("--revision", help="A branch, tag or commit on the hub.")
system_flag = click.option("--system", help="A system message.")
thinking_flag = click.option(
    "--thinking/--no-thinking", default=None, help="Think before answering.  [default: the model's]"
)

_VIDEO_FLAGS = [
    click.option("--fps", type=float, help="Take this many frames a second of video.  [default: 2]"),
    click.option("--num-frames", type=int, help="Take this many frames, evenly spread."),
    click.option("--indices", help="Take these frames, such as 0,12,-1."),
    click.option("--times", help="Take the frames shown at these seconds, such as 0,1.5."),
    click.option("--total-pixels", type=click.IntRange(1), help="The most pixels in all frames of a video together."),
]
_LOAD_FLAGS = [
    click.option("--max-pixels", type=int, help="Scale images and frames down to this many pixels; 1024 make a token."),
    vision_flag,
    mmproj_flag,
    device_flag,
    dtype_flag,
    kernels_flag,
    quantize_flag,
    quantize_vision_flag,
    click.option("--experts-device", metavar="cpu", help="Keep routed experts in the host's memory, beside a GPU."),
    click.option(
        "--quantize-activations/--no-quantize-activations",
        default=None,
        help="Round the inputs of quantised weights to 8 bits.  [default: on a CPU, for models of up to 5 bits]",
    ),
    click.option("--adapter", help="A LoRA in peft's format: a folder or a hub id."),
    click.option("--max-memory", help="Stay within this much memory, such as 4GB, by streaming the weights."),
    click.option("--num-layers", type=int, help="Load only the first blocks."),
    click.option("--config", help="A config.json, or a model that has it, in place of the checkpoint's own."),
    click.option("--key-prefix", help="The prefix of the decoder's tensors, if the checkpoint has several."),
    revision_flag,
]
_CACHE_FLAGS = [
    click.option("--cache-memory", help="The limit for keys and values, such as 4GB."),
    click.option("--cache-dtype", help="The dtype of keys and values, which may be int8."),
    click.option("--prefix-memory", help="The limit for prompts that are kept for reuse; 0 for none.  [default: 1GB]"),
    click.option(
        "--speculate", type=click.Choice(SPECULATIONS), help="Draft tokens from the text, or with Qwen3.5's head."
    ),
    click.option("--max-num-seqs", type=int, help=f"Requests that run at a time.  [default: {MAX_RUNNING}]"),
]
_SAMPLING_FLAGS = [
    system_flag,
    thinking_flag,
    click.option(
        "--max-tokens", type=int, help=f"The most tokens to generate.  [default: the model's, or {MAX_TOKENS}]"
    ),
    click.option("--min-tokens", type=int, help="Do not let the reply end before this many tokens."),
    click.option("--thinking-token-budget", type=int, help="Close the thinking after this many tokens."),
    click.option("--temperature", type=float, help="0 is greedy.  [default for all sampling flags: the model's]"),
    click.option("--top-k", type=int, help="Sample among this many tokens; 0 for all."),
    click.option("--top-p", type=float, help="Sample among the tokens that make up this probability."),
    click.option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    click.option("--presence-penalty", type=float, help="Subtracted from the logits of tokens already generated."),
    click.option("--frequency-penalty", type=float, help="The same for each time that a token was generated."),
    click.option(
        "--logit-bias", multiple=True, callback=_biases, metavar="ID=BIAS", help="Add to a logit. Repeatable."
    ),
    click.option("--repetition-penalty", type=float, help="Divides the logits of tokens already seen."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", multiple=True, help="End the answer before this text. Repeatable."),
    click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn."),
    click.option(
        "--stop-token-ids", type=token_ids, metavar="IDS", help="End the reply at any of these, such as 13,198."
    ),
    click.option("--regex", help="Hold the answer to this regular expression."),
    click.option("--choice", "choices", multiple=True, help="Hold the answer to one of these texts. Repeatable."),
]
_SCORING_FLAGS = [
    click.option("--logprobs", type=int, metavar="N", help="Give each token's log-probability, and the N likeliest."),
    click.option("--prompt-logprobs", type=int, metavar="N", help="The same for the prompt's tokens."),
    click.option("--echo", is_flag=True, help="Begin the text with the prompt, as the model sees it."),
]


def _combine(flags: list[Any]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


generation_flags = _combine([*_SAMPLING_FLAGS, *_VIDEO_FLAGS, *_LOAD_FLAGS, *_CACHE_FLAGS])
sampling_flags = _combine(_SAMPLING_FLAGS)
scoring_flags = _combine(_SCORING_FLAGS)
video_flags = _combine(_VIDEO_FLAGS)
load_flags = _combine(_LOAD_FLAGS)
cache_flags = _combine(_CACHE_FLAGS)
