"""A Qwen3.5-MoE model's blocks against the read bandwidth, and its ops beside transformers' functions, on the CPU.

python -m scripts.benchmark_blocks weights/Qwen3.5-35B-A3B-slice
"""

import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import zoo
from scripts.measure import alternate, block_bytes, machine, read_bandwidth, seconds
from zoo import kernels
from zoo.cache.pool import CachedSequence, Pool
from zoo.kernels.cpu.tape import Tape

Work = Callable[[], object]
_STEPS = 64


def _decode_blocks(network: Any) -> float:
    """Seconds for one token to pass the blocks, replayed as in generation. It is random, so its experts are too."""
    pool, history, tape = Pool(network.config, network.device, network.dtype, None), CachedSequence(), Tape()

    def batch(count: int) -> zoo.models.Batch:
        positions = torch.arange(history.length, history.length + count).expand(3, -1)
        with pool.extending([history], [count]) as stored:
            return zoo.models.Batch(kernels.Segments.of([count]), positions, stored)

    network(torch.randn(32, network.config.hidden_size), batch(32))
    pool.advance(history, 32)
    token, step = torch.empty(1, network.config.hidden_size), batch(1)
    tape.record(lambda: network(token.normal_(), step))
    return statistics.mean(seconds(tape.replay) for _ in range(_STEPS))


def _routing(block: Any, peer: Any, x: torch.Tensor) -> tuple[Work, Work]:
    def ours() -> object:
        return kernels.route(block.gate(x), block.moe.num_experts_per_tok)

    return ours, partial(peer.gate, x.to(peer.gate.weight.dtype))


def _experts(block: Any, peer: Any, x: torch.Tensor) -> tuple[Work, Work]:
    moe, narrow = block.moe, x.to(peer.gate.weight.dtype)
    draws = [kernels.route(torch.randn(len(x), moe.num_experts), moe.num_experts_per_tok) for _ in range(_STEPS)]
    ours, theirs = itertools.cycle(draws), itertools.cycle([(c.long(), s.to(narrow.dtype)) for s, c in draws[::-1]])
    return lambda: kernels.experts(x, block.experts.weights(), *next(ours)), lambda: peer.experts(narrow, *next(theirs))


def _delta_rule(delta: Any, modeling: Any, tokens: int, dtype: torch.dtype) -> tuple[Work, Work]:
    heads, shape = delta.num_value_heads, (delta.num_value_heads, delta.key_head_dim, delta.value_head_dim)
    q, k = torch.randn(2, tokens, delta.num_key_heads, delta.key_head_dim)
    v, g, beta = torch.randn(tokens, heads, shape[2]), -torch.rand(tokens, heads) / 10, torch.rand(tokens, heads)
    pool = torch.randn(2, *shape)
    states = kernels.States(pool, pool, *torch.tensor([[0], [1]], dtype=torch.int32))
    wide = (x.repeat_interleave(heads // x.shape[1], 1)[None].to(dtype) for x in (q, k, v))
    theirs = modeling.torch_chunk_gated_delta_rule if tokens > 1 else modeling.torch_recurrent_gated_delta_rule
    options = {"initial_state": pool[:1], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return (
        partial(kernels.delta_rule, q, k, v, g, beta, kernels.Segments.of([tokens]), states=states),
        partial(theirs, *wide, g=g[None], beta=beta[None].to(dtype), **options),
    )


def _ops(folder: Path, network: Any, rounds: int) -> Iterator[tuple[str, int, list[float]]]:
    import transformers
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as modeling

    block, config = network.decoder.layers[0].mlp, transformers.AutoConfig.from_pretrained(folder).get_text_config()
    config._experts_implementation = "grouped_mm"  # What from_pretrained chooses.
    peers = []
    for dtype in (torch.bfloat16, torch.float32):
        with torch.device("meta"):
            peers.append(modeling.Qwen3_5MoeSparseMoeBlock(config))
        peers[-1].load_state_dict({name: value.to(dtype) for name, value in block.state_dict().items()}, assign=True)
    for tokens in (1, 512):
        x = torch.randn(tokens, config.hidden_size)
        contests = {
            "Routing": [_routing(block, peer, x) for peer in peers],
            "Experts": [_experts(block, peer, x) for peer in peers],
            "Delta rule": [_delta_rule(network.config.delta, modeling, tokens, p.gate.weight.dtype) for p in peers],
        }
        for name, ((ours, narrow), (_, wide)) in contests.items():
            yield name, tokens, alternate([ours, narrow, wide], rounds, calls=_STEPS if tokens == 1 else 1)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True)
@torch.no_grad()
def main(folder: Path, rounds: int) -> None:
    """Benchmark the checkpoint in FOLDER. Figures are medians over the rounds."""
    try:
        network = zoo.load(folder, device="cpu", vision=False).network
    except zoo.ZooError as error:
        raise click.ClickException(str(error)) from error
    if not (network.config.delta and network.config.moe and network.config.moe.layout == "fused"):
        raise click.ClickException(f"{folder} is not a Qwen3.5-MoE checkpoint with fused experts")
    network(torch.randn(1024, network.config.hidden_size), zoo.models.Batch.pack([1024]))  # Maps the experts' pages.
    _decode_blocks(network)
    bandwidths, times = zip(*((read_bandwidth(), _decode_blocks(network)) for _ in range(rounds)), strict=True)
    bandwidth, rate = max(bandwidths), block_bytes(network) / statistics.median(times)
    click.echo(f"{folder.name} on {machine()}")
    click.echo(f"The blocks decode at {rate / 1e9:.1f} GB/s: {rate / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s\n")
    click.echo("| Milliseconds | Tokens | zoo | transformers bf16 | transformers fp32 |\n" + "| --- " * 5 + "|")
    for name, tokens, row in _ops(folder, network, rounds):
        click.echo(f"| {name} | {tokens} | {' | '.join(f'{time * 1e3:.2f}' for time in row)} |")


if __name__ == "__main__":
    main()
