"""python -m benchmarks NAME ..."""

import importlib
from typing import Any

import click

from zoo import ZooError

# For each name: its click command, as `module:function` within this package, and its line in the help.
BENCHMARKS = {
    "synthesize": ("synthesize:main", "Write a full-size checkpoint with random weights."),
    "transformers": ("vs_transformers:main", "Decode, prefill and peak memory beside transformers."),
    "llama-cpp": ("vs_llama_cpp:main", "Decode and prefill beside llama.cpp, in 16, 8 and 4 bits."),
    "llama-server": ("vs_llama_server:main", "The server beside llama-server, with 1, 8 and 32 clients."),
    "soak": ("soak:main", "The server's memory under good, bad and abandoned requests."),
    "bandwidth": ("bandwidth:main", "Decode speed as a share of what the memory can deliver."),
    "moe-blocks": ("moe_blocks:main", "Routing, experts and the delta rule beside transformers."),
    "batching": ("engine:batching", "Up to 32 requests at once beside one."),
    "prefix-cache": ("engine:prefix_cache", "A second turn with and without the prefix cache."),
    "speculation": ("engine:speculation", "Greedy replies with and without n-gram drafts."),
    "startup": ("startup:main", "Seconds from starting a process to its first token."),
    "prompt-memory": ("prompt_memory:main", "Peak memory at several prompt lengths."),
    "max-memory": ("max_memory:main", "Streaming within a limit beside accelerate's disk offload."),
    "decode-step": ("decode_step:main", "Python's share of a step, and the shortlist's gain."),
    "long-attention": ("long_attention:main", "Attention over a long cache, on the CPU."),
    "long-context": ("long_context:main", "A decode step after a long prompt and after a short one."),
    "many-cores": ("many_cores:main", "A step's programs and barriers for many threads."),
    "quantization": ("quantization:main", "KL divergence of zoo's quantisation beside llama.cpp's."),
    "training": ("training:main", "A LoRA step with a shared prefix beside peft."),
    "grpo": ("grpo:main", "A step of GRPO beside TRL's GRPOTrainer."),
    "prefix-tree": ("prefix_tree:main", "A LoRA step on rollouts that branch, beside peft."),
    "patched": ("patched:main", "A LoRA step in transformers, with and without zoo's kernels."),
    "features": ("features:main", "Features of video clips beside transformers."),
    "reranking": ("reranking:main", "Reranking 64 documents beside Qwen's recipe in transformers."),
    "gpu": ("gpu.report:main", "Check and time every Triton kernel and two models on a GPU."),
}


class LazyGroup(click.Group):
    """Imports only the benchmark that is run, since each needs other packages and the help needs none."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(BENCHMARKS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in BENCHMARKS:
            return None
        module, _, function = BENCHMARKS[cmd_name][0].partition(":")
        return getattr(importlib.import_module(f"benchmarks.{module}"), function)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Benchmarks"):
            formatter.write_dl([(name, summary) for name, (_, summary) in BENCHMARKS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ZooError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            raise click.ClickException(f"{error}; `scripts/setup bench` installs what the benchmarks need") from error


@click.group(cls=LazyGroup, subcommand_metavar="NAME [ARGS]...")
def main() -> None:
    """Measure zoo. docs/performance.md has the figures and their methods."""


if __name__ == "__main__":
    main()
