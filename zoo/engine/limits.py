"""How much one call may do in a step, within the memory that it has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from zoo.cache.pool import Pool
from zoo.devices import kind_of
from zoo.memory import footprint
from zoo.memory.room import Room
from zoo.models.layers.state import PAGE_SIZE
from zoo.models.layers.vision import Grid
from zoo.models.network import Network

# Prompt tokens in one step. Enough to keep the matrix products efficient; activations grow with it.
PREFILL_CHUNK = {"cpu": 512, "gpu": 4096}
_SHORT_REPLY = 64  # A reply with no `max_tokens` is cut to what fits, but not below this.
_SMALLEST_CHUNK = 128
_LOGIT_COPIES = 14  # that computing and sampling from one row can take


def prefill_chunk(network: Network) -> int:
    return PREFILL_CHUNK[kind_of(network.device)]


def step_bytes(network: Network, tokens: int, context: int, sampled: int) -> int:
    logits = footprint.of_rows(network, _LOGIT_COPIES * max(1, sampled), network.config.vocab_size)
    return footprint.of_blocks(network, tokens, context) + logits


@dataclass(frozen=True)
class PromptSize:
    """All that has to be known of a prompt before its turn comes."""

    tokens: int
    grids: list[Grid]  # of its pictures


@dataclass(frozen=True)
class StepLimits:
    prefill_tokens: int  # in a step
    running: int  # requests at a time
    max_length: float  # tokens that any one may come to hold

    @classmethod
    def of(
        cls, network: Network, pool: Pool, room: Room, prompts: Sequence[PromptSize], reply_tokens: int,
        max_running: int, *, may_cut_replies: bool,
    ) -> Self:  # fmt: skip
        """The largest limits that fit. Raises if not even one request at a time would."""
        chunk = prefill_chunk(network)
        if not (room.limited and prompts):
            return cls(chunk, max_running, pool.max_tokens)
        pool.shrink()
        prompt_tokens = max(prompt.tokens for prompt in prompts)
        grids = [grid for prompt in prompts for grid in prompt.grids]
        tower_bytes = max((footprint.of_tower(network, [grid]) for grid in grids), default=0)
        visual_bytes = max(footprint.of_visual_tokens(network, prompt.grids) for prompt in prompts)

        def needed(chunk: int, running: int, length: int) -> int:
            step = step_bytes(network, min(chunk, running * prompt_tokens) + running, length, running)
            return pool.bytes_to_add([length] * running) + max(step, tower_bytes) + running * visual_bytes

        running = min(max_running, len(prompts))
        length = int(min(network.config.context_length, pool.max_tokens, prompt_tokens + reply_tokens))
        shortest = min(length, prompt_tokens + _SHORT_REPLY) if may_cut_replies else length
        pictures = ", with its pictures," if grids else ""
        job = f"a prompt of {prompt_tokens:,} tokens{pictures} and a reply of {shortest - prompt_tokens:,}"
        room.require(needed(_SMALLEST_CHUNK, 1, shortest), job)
        spare = room.spare(needed(chunk, running, length))
        while running > 1 and needed(chunk, running, length) > spare:
            running -= 1
        while chunk > _SMALLEST_CHUNK and needed(chunk, running, length) > spare:
            chunk //= 2
        while length > shortest and needed(chunk, running, length) > spare:
            length = max(shortest, length - max(PAGE_SIZE, length // 64))
        return cls(chunk, running, length)

    def halved(self) -> Self:
        """The limits for another try after a step ran out of memory. The smallest stay as they are."""
        prefill_tokens = max(self.prefill_tokens // 2, min(self.prefill_tokens, _SMALLEST_CHUNK))
        return replace(self, prefill_tokens=prefill_tokens, running=max(1, self.running // 2))


def require_a_short_exchange(network: Network, pool: Pool, room: Room) -> None:
    tokens = _SMALLEST_CHUNK + _SHORT_REPLY
    room.require(pool.bytes_to_add([tokens]) + step_bytes(network, _SMALLEST_CHUNK + 1, tokens, 1), "this model")
