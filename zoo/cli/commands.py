"""Every command with its flags. The work of each is in the module of its name, which is imported when it runs."""

from pathlib import Path
from typing import Any

import click

from zoo import __version__
from zoo.choices import (
    BATCH_TOKENS,
    DEFAULT_MODEL,
    MAX_FRAMES,
    MAX_REQUEST_PIXELS,
    MAX_REQUEST_TOKENS,
    MAX_TOKENS,
    PARITY_TOLERANCE,
    SEND_SECONDS,
    SHUTDOWN_SECONDS,
)
from zoo.cli import flags
from zoo.cli.running import run_command

CHAT_HELP = (
    "/image PATH and /video PATH add to your next message, /system TEXT sets the system message, /clear starts again, "
    "/exit or Ctrl-D leaves. Type // to begin a message with a slash."
)
SOME_ROWS_FAILED = 3
_TOLERANCES = ", ".join(f"{limit:g} in {dtype}" for dtype, limit in PARITY_TOLERANCE.items())


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="zoo")
def main() -> None:
    """Run Qwen3, Qwen3-VL and Qwen3.5 models."""


@main.command(epilog=f"MODEL is a name from `zoo list`, a hub id, a folder or a GGUF file; by default {DEFAULT_MODEL}.")
@click.argument("words", nargs=-1, metavar="[MODEL] PROMPT")
@click.option("--image", "images", multiple=True, help="A picture's path or URL. Repeatable.")
@click.option("--video", "videos", multiple=True, help="A video's path or URL. Repeatable.")
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--token-ids", is_flag=True, help="PROMPT is a list of token ids, such as 9707,11.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole reply as JSON, with its token ids.")
@flags.scoring_flags
@flags.generation_flags
def generate(**arguments: Any) -> None:
    """Answer one prompt. A PROMPT of - is read from standard input."""
    run_command("generate", **arguments)


@main.command(epilog=CHAT_HELP)
@click.argument("name", required=False, metavar="[MODEL]")
@flags.generation_flags
def chat(**arguments: Any) -> None:
    """Hold a conversation. Ctrl-C drops the turn being answered."""
    run_command("chat", **arguments)


@main.command()
@click.argument("source", metavar="MODEL")
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets other machines in.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="ZOO_API_KEY", show_envvar=True, help="Clients must send this as their bearer token.")
@click.option("--name", help="What /v1/models calls the model.  [default: MODEL, or its folder's name]")
@click.option("--allow-urls", is_flag=True, help="Fetch media from http(s) URLs, wherever this machine can reach.")
@click.option(
    "--allow-files", multiple=True, type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Read media from files within this folder. Repeatable.",
)  # fmt: skip
@click.option("--max-body", default="32MB", show_default=True, help="The largest request.")
@click.option(
    "--max-request-pixels", default=MAX_REQUEST_PIXELS, type=click.IntRange(1), show_default=True,
    help="The most pixels in one image or frame as it is sent, and in all of a request's once they are scaled.",
)  # fmt: skip
@click.option(
    "--max-frames", default=MAX_FRAMES, type=click.IntRange(1), show_default=True, help="The most frames of a video."
)
@click.option(
    "--max-request-tokens", default=MAX_REQUEST_TOKENS, type=click.IntRange(1), show_default=True,
    help="The most tokens that one request generates, over all its choices.",
)  # fmt: skip
@click.option(
    "--max-queue", type=click.IntRange(1), help="The most open requests.  [default: 64, or twice --max-num-seqs]"
)
@click.option(
    "--send-timeout", default=SEND_SECONDS, type=click.FloatRange(0, 86_400, min_open=True), show_default=True,
    help="Seconds after which a stream that is not read is ended.",
)  # fmt: skip
@click.option(
    "--shutdown-timeout", default=SHUTDOWN_SECONDS, type=click.FloatRange(0, 86_400), show_default=True,
    help="Seconds for which open requests may go on after SIGTERM or Ctrl-C.",
)  # fmt: skip
@click.option("--allowed-origins", multiple=True, help="Let this site's pages use the server, by CORS. Repeatable.")
@click.option(
    "--lora-modules", multiple=True, metavar="NAME=ADAPTER", help="Serve a LoRA by this name too. Repeatable."
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    help=f"For requests that do not say.  [default: the model's, or {MAX_TOKENS}]",
)
@flags.thinking_flag
@flags.load_flags
@flags.cache_flags
def serve(**arguments: Any) -> None:
    """Serve a model with OpenAI's and Anthropic's APIs. Under torchrun, it is divided among the processes."""
    run_command("serve", **arguments)


@main.command(epilog=f"MODEL is {DEFAULT_MODEL} by default. The exit status is {SOME_ROWS_FAILED} if some rows failed.")
@click.argument("words", nargs=-1, metavar="[MODEL] ROWS")
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file of results.")
@click.option("--raw", is_flag=True, help="Continue each text, with no chat template.")
@flags.scoring_flags
@flags.sampling_flags
@flags.load_flags
@flags.cache_flags
def batch(**arguments: Any) -> None:
    """Answer a JSON Lines file of prompts, or of requests in OpenAI's batch format. Run it again to resume."""
    run_command("batch", **arguments)


@main.command(
    epilog=f"The exit status is {SOME_ROWS_FAILED} if some rows failed. Read the results with zoo.read_features."
)
@click.argument("name", metavar="MODEL")
@click.argument("manifest", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to fill.")
@click.option("--layers", multiple=True, help="Blocks, embed, final or all, such as 11,-1,final.  [default: final]")
@click.option(
    "--pool",
    type=click.Choice(["last", "mean", "frames", "none"], case_sensitive=False),
    default="last",
    show_default=True,
)
@click.option("--embed", is_flag=True, help="Store embeddings, with the model's own prompts and pooling.")
@click.option("--instruction", help="With --embed: the task, for queries.")
@click.option("--prompt-name", help="With --embed: one of the model's own prompts, such as query.")
@click.option("--dimensions", type=click.IntRange(1), help="With --embed: keep the first ones.")
@click.option("--max-length", type=click.IntRange(1), help="With --embed: cut prompts to this many tokens.")
@click.option("--recipe", type=click.Choice(["qwen"]), help="With --embed: ignore sentence-transformers' files.")
@flags.video_flags
@flags.system_flag
@flags.thinking_flag
@click.option("--raw", is_flag=True, help="Take each text as it is, with no chat template.")
@click.option(
    "--add-generation-prompt/--no-add-generation-prompt",
    default=True,
    help="End with the opening of the assistant's turn.",
)
@click.option(
    "--batch-tokens",
    type=click.IntRange(1),
    help=f"Tokens in a pass.  [default: {BATCH_TOKENS['cpu']}; {BATCH_TOKENS['gpu']} on a GPU]",
)
@click.option("--workers", type=click.IntRange(1), help="Threads that decode.  [default: half the cores, up to 8]")
@click.option(
    "--shard-size", default="32MB", show_default=True, help="A shard is written at this size, or after a minute."
)
@flags.load_flags
def features(**arguments: Any) -> None:
    """Store hidden states or embeddings of the rows of a JSON, JSON Lines or CSV MANIFEST. Run it again to resume."""
    run_command("features", **arguments)


@main.command(
    "eval",
    context_settings={"ignore_unknown_options": True},
    epilog="Other flags go to `lm-eval run`, such as --tasks, --num_fewshot, --apply_chat_template and --output_path.",
)
@click.argument("source", metavar="MODEL")
@click.argument("lm_args", nargs=-1, type=click.UNPROCESSED, metavar="--tasks NAMES")
@click.option("--max-length", type=int, help="Cut prompts on the left to this many tokens.  [default: the context]")
@click.option("--batch-tokens", type=int, help="The most tokens in one scoring pass.")
@flags.thinking_flag
@flags.load_flags
def evaluate(**arguments: Any) -> None:
    """Run tasks of lm-evaluation-harness."""
    run_command("evaluate", **arguments)


@main.command()
@click.argument("source", metavar="MODEL")
@click.argument("out", type=click.Path())
@click.option(
    "--quantize", metavar="FORMAT", default="int4", show_default=True, callback=flags.known_format, help="int4 or int8."
)
@flags.quantize_vision_flag
@click.option("--calibration", metavar="FILE", help="A file of text like that which the model will meet.")
@flags.mmproj_flag
@flags.revision_flag
def quantize(**arguments: Any) -> None:
    """Write a quantised copy of a model into the folder OUT, in far less memory than the model takes."""
    run_command("quantize", **arguments)


@main.command("list")
def list_models() -> None:
    """Show the short names, and which models are on this machine."""
    run_command("list_models")


@main.command()
@click.argument("name", metavar="MODEL")
@flags.revision_flag
def info(**arguments: Any) -> None:
    """Show what a model or an adapter's base is and the memory that it takes, from its config alone.

    A GGUF file has its config inside, so one on the hub is downloaded.
    """
    run_command("info", **arguments)


@main.command()
@flags.device_flag
@flags.dtype_flag
@flags.kernels_flag
@click.option("--all-tiles", is_flag=True, help="Check every tile that tuning may choose, and not only the first.")
def check(**arguments: Any) -> None:
    """Compare every kernel with its reference on this device. The exit status is 1 if any differs."""
    run_command("check", **arguments)


@main.command()
@click.argument("source", metavar="MODEL")
@flags.load_flags
@flags.cache_flags
def tune(**arguments: Any) -> None:
    """Compile and time the kernels that generating with this model needs, and show the fastest for each shape."""
    run_command("tune", **arguments)


@main.command()
@click.argument("source", metavar="MODEL")
@click.option("--prompt", "texts", multiple=True, help="Compare on this text. Repeatable.  [default: built-in prompts]")
@click.option("--image", "images", multiple=True, help="A picture's path or URL, for the first prompt. Repeatable.")
@click.option("--tolerance", type=float, help=f"The most mean error in any layer.  [default: {_TOLERANCES}]")
@click.option("--num-layers", type=int, help="Load only the first blocks, on both sides.")
@click.option("--max-pixels", type=int, help="Scale images down to this many pixels, on both sides.")
@flags.device_flag
@flags.dtype_flag
@flags.kernels_flag
@flags.quantize_flag
@click.option("--peer-device", default="cpu", show_default=True, help="Where transformers runs.")
@click.option("--peer-dtype", default="float32", show_default=True, help="What transformers computes in.")
@flags.revision_flag
def parity(**arguments: Any) -> None:
    """Compare a checkpoint in zoo and in transformers. The exit status is 1 if they differ."""
    run_command("parity", **arguments)
