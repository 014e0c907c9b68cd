"""Log-probabilities of candidates after prompts. Each prompt is a parent segment, and its candidates continue it."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.inputs.rows import KEYWORDS, collate
from zoo.kernels import Segments
from zoo.memory import footprint
from zoo.memory.room import Room
from zoo.models.batch import Batch
from zoo.models.network import Network
from zoo.models.positions import join
from zoo.tasks.finite import not_finite
from zoo.tasks.forward import Output, pass_bytes
from zoo.tasks.loss import head_rows, log_probabilities
from zoo.tasks.packing import pack, read_mask
from zoo.tasks.tokens import Inputs, lay_out, read_ids, sequences_of

Candidate = str | Sequence[int]
Group = tuple[Prepared, list[list[int]]]


@dataclass(frozen=True)
class Continuations:
    """What `score` gives the model in place of ids, so that hooks and wrappers on the model act."""

    prompts: Inputs
    candidates: Sequence[Sequence[list[int]]]  # for each prompt
    first: int = 0  # the number of the first prompt among all that are being scored


def read_candidates(candidates: Any, prompt: Prepared, reader: PromptReader, context: int) -> list[list[int]]:
    if isinstance(candidates, (str, bytes)) or not isinstance(candidates, Iterable):
        raise InputError('candidates must be a list of strings or of lists of ids, such as ["yes", "no"]')
    result = []
    for index, candidate in enumerate(candidates):
        if isinstance(candidate, str):
            vocabulary = reader.require_vocabulary()
            ids = vocabulary.encode_rendered(vocabulary.as_text(candidate))
        elif isinstance(candidate, (list, tuple, Tensor, np.ndarray)) and getattr(candidate, "ndim", None) != 0:
            ids = reader.checked_ids(candidate)
        else:
            raise InputError(f"candidate {index} must be a string or a list of ids, not {candidate!r:.60}")
        if not ids:
            raise InputError(f"candidate {index} is empty")
        if reader.vision and set(reader.vision.placeholders) & set(ids):
            raise InputError(f"candidate {index} has image tokens; pictures belong in the prompt")
        if len(prompt.ids) + len(ids) - 1 > context:
            raise InputError(f"candidate {index} takes the prompt past the model's context of {context:,} tokens")
        result.append(ids)
    if not result:
        raise InputError("there are no candidates")
    return result


def read_groups(
    prompts: Iterable[Prepared], count: int, candidates: Any, reader: PromptReader, context: int
) -> Iterator[Group]:
    if isinstance(candidates, str) or not isinstance(candidates, Sized) or len(candidates) != count:
        raise InputError(f"candidates must hold a list of candidates for each of the {count} prompts")
    for index, (prompt, own) in enumerate(zip(prompts, candidates, strict=True)):  # type: ignore[call-overload]
        try:
            yield prompt, read_candidates(own, prompt, reader, context)
        except InputError as error:
            raise InputError(f"prompt {index}: {error}") from error


def score(
    call: Callable[..., Output], reader: PromptReader, groups: Iterable[Group], batch_tokens: int
) -> list[Tensor]:
    scores: list[Tensor] = []
    for batch in _batches(groups, batch_tokens):
        keywords = collate([reader.row(prompt) for prompt, _ in batch], reader.pad_id, reader.vision, reader.room)
        media = {kind: (keywords.get(pixels), keywords.get(grids)) for kind, (pixels, grids) in KEYWORDS.items()}
        inputs = Inputs(keywords["input_ids"], None, keywords["attention_mask"], None, media, None)
        logprobs = call(Continuations(inputs, [candidates for _, candidates in batch], len(scores))).logprobs
        assert logprobs is not None
        scores += (own.clone() for own in logprobs.sum(1).split([len(candidates) for _, candidates in batch]))
    return scores


def _batches(groups: Iterable[Group], token_room: int) -> Iterator[list[Group]]:
    batch, tokens = list[Group](), 0
    for prompt, candidates in groups:
        size = len(prompt.ids) + sum(map(len, candidates))
        if batch and tokens + size > token_room:
            yield batch
            batch, tokens = [], 0
        batch.append((prompt, candidates))
        tokens += size
    if batch:
        yield batch


def run(network: Network, room: Room, job: Continuations) -> Output:
    """Fills only `logprobs`, as [candidates, tokens]. A candidate's last token predicts nothing, so it is not run."""
    network.require_head()
    ids, shape = read_ids(job.prompts, network)
    packing = pack(read_mask(job.prompts.attention_mask, shape, None), None)
    sequences = sequences_of(packing, None, network.config.context_length)
    every = [candidate for own in job.candidates for candidate in own]
    if room.limited:
        need = pass_bytes(network, job.prompts, packing, sequences, 0, 2 * head_rows(network))
        need += footprint.of_blocks(network, sum(map(len, every)), shape[1] + max(map(len, every)))
        room.require(need, name := f"scoring {len(every):,} candidates after {sum(packing.lengths):,} tokens")
        room.expect(need, name)
    laid = lay_out(job.prompts, ids, packing, sequences, network)
    positions, visual = join(laid.placements, network.device)

    lengths = list(packing.lengths)
    parents = list[int | None]([None] * len(sequences))
    prompt_tokens = sum(lengths)
    added_ids, added_positions = list[int](), list[int]()
    scoring_rows = list[int]()  # for each token of each candidate: the row whose logits predict it
    for parent, (end, placement) in enumerate(zip(np.cumsum(lengths).tolist(), laid.placements, strict=True)):
        for *fed, _ in job.candidates[parent]:
            start = prompt_tokens + len(added_ids)
            scoring_rows += end - 1, *range(start, start + len(fed))
            added_positions += range(placement.after.position, placement.after.position + len(fed))
            added_ids += fed
            if fed:
                lengths.append(len(fed))
                parents.append(parent)
    added = torch.tensor([added_ids, added_positions], dtype=torch.int64, device=network.device)
    positions = torch.cat([positions, added[1].expand(3, -1)], dim=1)
    batch = Batch(Segments.of(lengths, parents, network.device), positions, visual=visual)
    hidden = network(torch.cat([laid.tokens, added[0]]), batch)
    each = log_probabilities(network, hidden, np.array(scoring_rows), np.concatenate(every))
    # A score of -inf is left alone: a hook that bans a token gives it. Every other fault ends in NaN.
    if not (each.requires_grad or each.is_meta) and each.isnan().any():
        ends = np.cumsum([sum(map(len, candidates)) for candidates in job.candidates])
        prompt = job.first + int(np.searchsorted(ends, int(each.isnan().nonzero()[0]), "right"))
        raise not_finite(f"the logits for prompt {prompt}", network.dtype)
    real = np.arange(max(map(len, every))) < np.array([[len(candidate)] for candidate in every])
    return Output(None, None, {}, logprobs=pack(real, None).spread(each[:, None])[..., 0])
