"""Train a LoRA on conversations with several processes, under FSDP2 or DDP.

torchrun --nproc-per-node 2 scripts/train_distributed.py Qwen3-0.6B talks.jsonl out/adapter

Each line of the file is a list of chat messages.
"""

import json
from pathlib import Path

import click
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import zoo


@click.command()
@click.argument("source", metavar="MODEL")
@click.argument("talks", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("out")
@click.option("--wrapper", type=click.Choice(["fsdp", "ddp"]), default="fsdp", show_default=True)
@click.option("--epochs", type=click.IntRange(1), default=1, show_default=True)
@click.option("--batch-size", type=click.IntRange(1), default=4, show_default=True, help="For each process.")
@click.option("--learning-rate", type=click.FloatRange(0), default=2e-4, show_default=True)
def main(source: str, talks: Path, out: str, wrapper: str, epochs: int, batch_size: int, learning_rate: float) -> None:
    if not dist.is_torchelastic_launched():
        raise click.UsageError("Start this with torchrun.")
    dist.init_process_group()
    mesh = dist.init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (dist.get_world_size(),))
    torch.manual_seed(0)  # Every rank uses the same seed, so that all start from the same LoRA weights.
    # FSDP2 moves only this process's slices to its GPU, so the model is mapped on the CPU, in the GPU's dtype.
    on_host = wrapper == "fsdp" and mesh.device_type == "cuda"
    model = (zoo.load(source, device="cpu", dtype="bfloat16") if on_host else zoo.load(source)).add_lora().train()
    model.gradient_checkpointing_enable()
    if wrapper == "fsdp":
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    # Every process has the same weights already, so DDP need not overwrite them.
    wrapped = model if wrapper == "fsdp" else DistributedDataParallel(model, init_sync=False)

    rows = [json.loads(line) for line in talks.read_text("utf-8-sig").split("\n") if line.strip()]
    sampler = DistributedSampler[int](rows)  # type: ignore[arg-type]
    loader = DataLoader(rows, batch_size, sampler=sampler, collate_fn=list)  # type: ignore[arg-type,var-annotated]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for conversations in loader:
            batch = model.processor(conversations, labels=True)
            # Both wrappers average over the processes, so this makes the loss a mean over all their tokens.
            tokens = (batch["labels"][:, 1:] != -100).sum().to(model.device)
            dist.all_reduce(tokens)
            loss = wrapped(**batch, num_items_in_batch=tokens / mesh.size()).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            dist.all_reduce(total := loss.detach() / mesh.size())
            if dist.get_rank() == 0:
                click.echo(f"epoch {epoch + 1}: loss {total.item():.4f}")
    if wrapper == "fsdp" or dist.get_rank() == 0:
        model.save_adapter(out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
