"""A Qwen3.5-MoE model's blocks against the read bandwidth, and its ops beside transformers' functions, on the CPU."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import zoo
from benchmarks.common.measure import block_bytes, describe_machine, read_bandwidth, seconds, time_in_turns
from benchmarks.common.options import count_option, folder_argument
from zoo import kernels
from zoo.cache.pool import CachedSequence, Pool
from zoo.kernels.cpu.tape import Tape
from zoo.models.layers.state import declared_states

Work = Callable[[], object]
_STEPS = 64
_HF_DTYPES = (torch.bfloat16, torch.float32)


def _decode_blocks(network: Any) -> float:
    """Seconds for one token to pass the blocks, replayed from a recording as in generation.

    Each replay draws a new hidden state, which is routed to other experts, so that their weights are not in the cache.
    """
    pool = Pool(declared_states(network), network.device, network.dtype, None)
    sequence = CachedSequence()
    tape = Tape()

    def batch(count: int) -> zoo.models.Batch:
        positions = torch.arange(sequence.length, sequence.length + count).expand(3, -1)
        with pool.extending([sequence], [count]) as stored:
            return zoo.models.Batch(kernels.Segments.of([count]), positions, stored)

    network(torch.randn(32, network.config.hidden_size), batch(32))
    pool.advance(sequence, 32)
    token, step = torch.empty(1, network.config.hidden_size), batch(1)
    tape.record(lambda: network(token.normal_(), step))
    return statistics.mean(seconds(tape.replay) for _ in range(_STEPS))


def _routing(block: Any, hf_block: Any, x: torch.Tensor) -> tuple[Work, Work]:
    def route() -> object:
        return kernels.route(block.gate(x), block.moe.num_experts_per_tok)

    return route, partial(hf_block.gate, x.to(hf_block.gate.weight.dtype))


def _experts(block: Any, hf_block: Any, x: torch.Tensor) -> tuple[Work, Work]:
    moe = block.moe
    hf_x = x.to(hf_block.gate.weight.dtype)
    routings = [kernels.route(torch.randn(len(x), moe.num_experts), moe.num_experts_per_tok) for _ in range(_STEPS)]
    zoo_routings = itertools.cycle(routings)
    hf_routings = itertools.cycle([(chosen.long(), shares.to(hf_x.dtype)) for shares, chosen in routings[::-1]])
    return (
        lambda: kernels.experts(x, block.experts.weights(), *next(zoo_routings)),
        lambda: hf_block.experts(hf_x, *next(hf_routings)),
    )


def _delta_rule(delta: Any, modeling: Any, tokens: int, dtype: torch.dtype) -> tuple[Work, Work]:
    heads, shape = delta.num_value_heads, (delta.num_value_heads, delta.key_head_dim, delta.value_head_dim)
    q, k = torch.randn(2, tokens, delta.num_key_heads, delta.key_head_dim)
    v, g, beta = torch.randn(tokens, heads, shape[2]), -torch.rand(tokens, heads) / 10, torch.rand(tokens, heads)
    pool = torch.randn(2, *shape)
    states = kernels.States(pool, pool, *torch.tensor([[0], [1]], dtype=torch.int32))
    hf_qkv = (x.repeat_interleave(heads // x.shape[1], 1)[None].to(dtype) for x in (q, k, v))
    hf_rule = modeling.torch_chunk_gated_delta_rule if tokens > 1 else modeling.torch_recurrent_gated_delta_rule
    options = {"initial_state": pool[:1], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return (
        partial(kernels.delta_rule, q, k, v, g, beta, kernels.Segments.of([tokens]), states=states),
        partial(hf_rule, *hf_qkv, g=g[None], beta=beta[None].to(dtype), **options),
    )


def _time_ops(folder: Path, network: Any, rounds: int) -> Iterator[tuple[str, int, list[float]]]:
    """Each op's name, its token count, and its seconds in zoo, transformers bf16 and transformers fp32."""
    import transformers
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as modeling

    block = network.decoder.layers[0].mlp
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    config._experts_implementation = "grouped_mm"  # What from_pretrained chooses.
    hf_blocks = []
    for dtype in _HF_DTYPES:
        with torch.device("meta"):
            hf_blocks.append(modeling.Qwen3_5MoeSparseMoeBlock(config))
        hf_blocks[-1].load_state_dict(
            {name: value.to(dtype) for name, value in block.state_dict().items()}, assign=True
        )
    for tokens in (1, 512):
        x = torch.randn(tokens, config.hidden_size)
        # For each op and dtype, a call in zoo and the same call in transformers.
        calls_by_op = {
            "Routing": [_routing(block, hf_block, x) for hf_block in hf_blocks],
            "Experts": [_experts(block, hf_block, x) for hf_block in hf_blocks],
            "Delta rule": [_delta_rule(network.config.delta, modeling, tokens, dtype) for dtype in _HF_DTYPES],
        }
        for name, ((in_zoo, in_bf16), (_, in_fp32)) in calls_by_op.items():
            yield name, tokens, time_in_turns([in_zoo, in_bf16, in_fp32], rounds, calls=_STEPS if tokens == 1 else 1)


@click.command()
@folder_argument
@count_option("--rounds", 5)
@torch.no_grad()
def main(folder: Path, rounds: int) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    network = zoo.load(folder, device="cpu", vision=False).network
    if not (network.config.delta and network.config.moe and network.config.moe.layout == "fused"):
        raise click.ClickException(f"{folder} is not a Qwen3.5-MoE checkpoint with fused experts")
    # A long prompt reaches most experts, so that their page faults are over before the timing.
    network(torch.randn(1024, network.config.hidden_size), zoo.models.Batch.pack([1024]))
    _decode_blocks(network)
    bandwidths, times = zip(*((read_bandwidth(), _decode_blocks(network)) for _ in range(rounds)), strict=True)
    share = statistics.median(
        block_bytes(network) / time / limit for time, limit in zip(times, bandwidths, strict=True)
    )
    bandwidth, rate = statistics.median(bandwidths), block_bytes(network) / statistics.median(times)
    click.echo(f"{folder.name} on {describe_machine()}")
    click.echo(f"The blocks decode at {rate / 1e9:.1f} GB/s: {share:.0%} of {bandwidth / 1e9:.1f} GB/s\n")
    click.echo("| Milliseconds | Tokens | zoo | transformers bf16 | transformers fp32 |\n" + "| --- " * 5 + "|")
    for name, tokens, row in _time_ops(folder, network, rounds):
        click.echo(f"| {name} | {tokens} | {' | '.join(f'{time * 1e3:.2f}' for time in row)} |")
