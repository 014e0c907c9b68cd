"""Train a LoRA by GRPO, with one model that both generates and learns.

python scripts/train_grpo.py SmolLM2-135M out/adder

The task is to add two numbers in a few tokens. Replace `sums` and `reward` with your own.
"""

import random
import re
import time

import click
import torch

import zoo

Problem = tuple[str, str]  # a prompt and its answer


def sums() -> list[Problem]:
    problems = [(f"What is {a} + {b}?", str(a + b)) for a in range(20) for b in range(20)]
    random.Random(0).shuffle(problems)
    return problems


def reward(reply: zoo.Reply, answer: str) -> float:
    """1 if the reply ends within its limit, and its last number is the sum."""
    return float(reply.finish_reason == "stop" and re.findall(r"\d+", reply.text)[-1:] == [answer])


def grpo_loss(model: zoo.Model, replies: list[zoo.Reply], rewards: torch.Tensor, temperature: float) -> torch.Tensor:
    """`rewards` is [prompts, rollouts]. Each batch is used once, so the ratio that GRPO clips is always 1."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    batch = model.processor(replies, labels=True)
    logprobs = model(**batch, share_prefix=True, hidden=False, temperature=temperature).logprobs
    return -(advantages.view(-1, 1).to(logprobs) * logprobs).sum() / (batch["labels"] != -100).sum()


@click.command()
@click.argument("source", metavar="MODEL")
@click.argument("out")
@click.option("--steps", type=click.IntRange(1), default=30, show_default=True)
@click.option("--prompts", type=click.IntRange(1, 300), default=4, show_default=True, help="In each step.")
@click.option("--rollouts", type=click.IntRange(2), default=8, show_default=True, help="For each prompt.")
@click.option("--max-tokens", type=click.IntRange(1), default=16, show_default=True)
@click.option("--temperature", type=click.FloatRange(0, min_open=True), default=1.0, show_default=True)
@click.option("--learning-rate", type=click.FloatRange(0), default=2e-4, show_default=True)
def main(
    source: str, out: str, steps: int, prompts: int, rollouts: int, max_tokens: int, temperature: float,
    learning_rate: float,
) -> None:  # fmt: skip
    random.seed(0)
    torch.manual_seed(0)
    model = zoo.load(source).add_lora()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], learning_rate)
    held_out, training = sums()[:64], sums()[64:]

    def roll_out(problems: list[Problem], count: int, temperature: float) -> tuple[list[zoo.Reply], torch.Tensor]:
        # With no filter and no penalty, the tokens come from the distribution that the loss is about.
        replies = model.generate_batch(
            [prompt for prompt, _ in problems], n=count, max_tokens=max_tokens, thinking=False,
            temperature=temperature, top_k=0, top_p=1, min_p=0, repetition_penalty=1, presence_penalty=0,
        )  # fmt: skip
        rewards = [reward(reply, problems[index // count][1]) for index, reply in enumerate(replies)]
        return replies, torch.tensor(rewards).view(-1, count)

    def evaluate(moment: str) -> None:
        sampled, greedy = roll_out(held_out, 2, temperature)[1].mean(), roll_out(held_out, 1, 0)[1].mean()
        click.echo(f"held out, {moment}: reward {sampled:.3f} when sampling, {greedy:.3f} when greedy")

    evaluate("before")
    start = time.monotonic()
    for step in range(1, steps + 1):
        replies, rewards = roll_out(random.sample(training, prompts), rollouts, temperature)
        optimizer.zero_grad()
        grpo_loss(model, replies, rewards, temperature).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        click.echo(f"step {step}: reward {rewards.mean():.3f} after {time.monotonic() - start:.0f} s")
    evaluate("after")
    model.save_adapter(out)


if __name__ == "__main__":
    main()
