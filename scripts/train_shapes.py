"""Train a tiny Qwen3.5-MoE vision model from scratch to name coloured shapes, on a CPU in a few minutes.

python scripts/train_shapes.py weights/shapes
"""

import json
import random
from pathlib import Path
from typing import Any

import click
import torch
from PIL import Image, ImageDraw

import zoo
from zoo.inputs.byte_pairs import byte_pair_definition

COLOURS, SHAPES = ["red", "green", "blue", "yellow"], ["circle", "square", "triangle"]
CONTROL = [
    f"<|{name}|>" for name in ("pad", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
VOCABULARY = 96
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "qwen3_5_moe", "vision_start_token_id": 3, "vision_end_token_id": 4,
    "image_token_id": 5, "video_token_id": 6,
    "text_config": {
        "vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 256,
        "layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.06, "eos_token_id": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]},
        "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    },
    "vision_config": {
        "depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 64,
        "patch_size": 4, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 36,
        "deepstack_visual_indexes": [],
    },
}  # fmt: skip
PIXELS = {
    "patch_size": 4, "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
    "size": {"shortest_edge": 64, "longest_edge": 24 * 24}, "processor_class": "Qwen3VLProcessor",
}  # fmt: skip


def tokenizer() -> dict[str, Any]:
    """One token for each word of the task. It is byte-level, since transformers takes no other kind for Qwen."""
    space, newline = "\u0120", "\u010a"  # How a byte-level vocabulary spells these two characters.
    words = ["user", "assistant", "what", *COLOURS, *(space + word for word in ("is", "this", *SHAPES))]
    merges: list[tuple[str, str]] = []
    for word in words:
        spelling = f" {' '.join(word)} "
        for left, right in merges:
            spelling = spelling.replace(f" {left} {right} ", f" {left}{right} ")
        pieces = spelling.split()
        merges += [("".join(pieces[:index]), pieces[index]) for index in range(1, len(pieces))]
    tokens = [*CONTROL, newline, *sorted(set("".join(words))), *(left + right for left, right in merges)]
    added = {str(index): {"content": token, "special": True} for index, token in enumerate(CONTROL)}
    return byte_pair_definition({token: index for index, token in enumerate(tokens)}, merges, added)


def write_settings(folder: Path) -> None:
    """Write the config, tokenizer, chat template and pixel settings: all of a checkpoint but its weights."""
    tokens = {"eos_token": "<|im_end|>", "pad_token": "<|pad|>", "tokenizer_class": "Qwen2Tokenizer"}
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    files = {"config": CONFIG, "tokenizer": tokenizer(), "tokenizer_config": tokens, "preprocessor_config": PIXELS}
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))


def example(rng: random.Random) -> list[dict[str, Any]]:
    colour, shape, radius = rng.choice(COLOURS), rng.choice(SHAPES), rng.uniform(7, 10)
    x, y = (rng.uniform(radius, 24 - radius) for _ in range(2))
    picture = Image.new("RGB", (24, 24), tuple(rng.randrange(60) for _ in range(3)))
    draw, box = ImageDraw.Draw(picture), (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        draw.polygon([(x, box[1]), (box[0], box[3]), (box[2], box[3])], colour)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)(box, colour)
    question = [{"type": "image", "image": picture}, {"type": "text", "text": "what is this"}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": f"{colour} {shape}"}]


def picture_bytes(chat: list[dict[str, Any]]) -> bytes:
    return chat[0]["content"][0]["image"].tobytes()


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--steps", default=600, type=click.IntRange(1), show_default=True)
def main(folder: Path, steps: int) -> None:
    """Train, save into the new FOLDER, and test on pictures that were not trained on."""
    if folder.exists() and any(folder.iterdir()):
        raise click.ClickException(f"{folder} is not empty; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    write_settings(folder)
    torch.manual_seed(0)
    model, rng = zoo.from_config(folder, dtype=torch.float32).requires_grad_(), random.Random(0)
    held_out = [example(rng) for _ in range(200)]
    held_out_pictures = {picture_bytes(chat) for chat in held_out}

    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False)
    for step in range(1, steps + 1):
        drawn = (example(rng) for _ in range(32))
        chats = [chat for chat in drawn if picture_bytes(chat) not in held_out_pictures]
        loss = model(**model.processor(chats, labels=True), balance_loss=True).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if not step % 50:
            click.echo(f"step {step}: loss {loss.item():.3f}", err=True)
    model.save(folder)

    replies = zoo.load(folder).generate_batch([chat[:1] for chat in held_out], max_tokens=4)
    correct = sum(reply.text.strip() == chat[1]["content"] for reply, chat in zip(replies, held_out, strict=True))
    click.echo(f"{correct / len(held_out):.1%} of held-out pictures named rightly")


if __name__ == "__main__":
    main()
