"""How much one call of the engine may do at a time, within `max_memory` or the memory that there is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from zoo.cache.pool import PAGE_SIZE, Pool
from zoo.devices import kind_of
from zoo.memory import footprint
from zoo.memory.room import Room
from zoo.models.layers.decoder import Network
from zoo.models.layers.vision import Grid

MAX_RUNNING = 32
# Prompt tokens in one step. Enough to keep the matrix products efficient; activations grow with it.
PREFILL_CHUNK = {"cpu": 512, "gpu": 4096}
SHORT_REPLY = 64  # A reply with no `max_tokens` is cut to what fits, but not below this.
_SMALLEST_CHUNK = 128
_SAMPLING = 12  # Rows of logits that choosing a token can take.


def prefill_chunk(network: Network) -> int:
    return PREFILL_CHUNK[kind_of(network.device)]


def step_bytes(network: Network, tokens: int, context: int, sampled: int) -> int:
    logits = footprint.of_rows(network, (2 + _SAMPLING) * max(1, sampled), network.config.vocab_size)
    return footprint.of_blocks(network, tokens, context) + logits


@dataclass(frozen=True)
class PromptSize:
    """All that has to be known of a prompt before its turn comes."""

    tokens: int
    grids: list[Grid]  # of its pictures


@dataclass(frozen=True)
class StepLimits:
    chunk: int  # prompt tokens in a step
    running: int  # requests at a time
    longest: float  # tokens that any one may come to hold

    @classmethod
    def of(
        cls, network: Network, pool: Pool, room: Room, prompts: Sequence[PromptSize], reply: int, exactly: bool
    ) -> Self:
        """For replies of up to `reply` tokens. If they must be able to reach `exactly` that and cannot, it raises."""
        chunk = prefill_chunk(network)
        if not room.limited or not prompts:
            return cls(chunk, MAX_RUNNING, pool.most_tokens)
        pool.shrink()
        prompt = max(prompt.tokens for prompt in prompts)
        grids = [grid for prompt in prompts for grid in prompt.grids]
        tower = max((footprint.of_tower(network, [grid]) for grid in grids), default=0)
        visual = max(footprint.of_visual_tokens(network, prompt.grids) for prompt in prompts)
        token_room = int(min(network.config.context_length, pool.most_tokens))

        def need(chunk: int, running: int, longest: int) -> int:
            step = step_bytes(network, min(chunk, running * prompt) + running, longest, running)
            return pool.bytes_to_add([longest] * running) + max(step, tower) + running * visual

        longest, running = min(token_room, prompt + reply), min(MAX_RUNNING, len(prompts))
        shortest = longest if exactly else min(longest, prompt + SHORT_REPLY)
        room.require(need(_SMALLEST_CHUNK, 1, shortest), _describe(prompt, shortest - prompt, bool(grids)))
        spare = room.spare(need(chunk, running, longest))
        while running > 1 and need(chunk, running, longest) > spare:
            running -= 1
        while chunk > _SMALLEST_CHUNK and need(chunk, running, longest) > spare:
            chunk //= 2
        while longest > shortest and need(chunk, running, longest) > spare:
            longest = max(shortest, longest - max(PAGE_SIZE, longest // 64))
        return cls(chunk, running, longest)

    def halved(self) -> Self:
        """For another try after a step ran out of memory. The smallest allowance gives itself."""
        chunk = max(self.chunk // 2, min(self.chunk, _SMALLEST_CHUNK))
        return replace(self, chunk=chunk, running=max(1, self.running // 2))


def require_a_short_exchange(network: Network, pool: Pool, room: Room) -> None:
    tokens = _SMALLEST_CHUNK + SHORT_REPLY
    room.require(pool.bytes_to_add([tokens]) + step_bytes(network, _SMALLEST_CHUNK + 1, tokens, 1), "this model")


def _describe(prompt: int, reply: int, pictures: bool) -> str:
    return f"a prompt of {prompt:,} tokens{', with its pictures,' if pictures else ''} and a reply of {reply:,}"
