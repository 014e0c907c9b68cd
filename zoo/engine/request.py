"""One prompt on its way to a reply."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zoo.cache.pool import CachedSequence
from zoo.engine.layout import PromptLayout
from zoo.engine.ngram import NgramDrafter
from zoo.models.revision import Revision
from zoo.replies.writer import ReplyWriter
from zoo.sampling.sampler import Sampler


@dataclass
class DraftState:
    """How far the draft head has followed a sequence."""

    sequence: CachedSequence = field(default_factory=CachedSequence)  # in the head's own pool
    hidden: Tensor | None = None  # the model's final states for the tokens that the head has yet to read


@dataclass(eq=False)
class Request:
    index: int  # among the prompts of its call
    tokens: list[int]  # the prompt's, then the reply's
    layout: PromptLayout
    sampler: Sampler
    writer: ReplyWriter
    reusable_length: int  # of the part of the prompt that the conversation's next turn will begin with
    ngrams: NgramDrafter | None
    uses_draft_head: bool
    sequence: CachedSequence | None = None  # None while it waits
    draft_state: DraftState | None = None
    draft_depth: float = 1  # how many tokens the head drafts
    lengths_to_keep: set[int] = field(default_factory=set)  # at which the prefix cache takes a copy
    revision: Revision | None = None  # of the network that filled its cache, or None if that must not be reused
    group: object = None  # Requests of one group are replies to one prompt, which the first reads for all.

    @property
    def fork_length(self) -> int:
        """Where its group parts. Each request reads the prompt's last token itself, for the logits."""
        return len(self.layout.keys) - 1 if self.group else 0

    @property
    def cached_length(self) -> int:
        return self.sequence.length if self.sequence else 0

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.cached_length

    @property
    def is_decoding(self) -> bool:
        return self.pending_tokens == 1 and bool(self.writer.tokens)

    @property
    def is_predictable(self) -> bool:
        """Whether the step after its next one may be needed, and depends on nothing but the token between them."""
        speculates = self.ngrams is not None or self.uses_draft_head
        return self.writer.tokens_left > 1 and self.sampler.can_look_ahead and not speculates

    def prefix_keys(self) -> NDArray[np.int64]:
        return np.concatenate([self.layout.keys, np.array(self.writer.tokens, np.int64)])
