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
    """The input that `score` passes to the model in place of ids. Calling the model lets its hooks and wrappers run."""

    prompts: Inputs
    candidates: Sequence[Sequence[list[int]]]  # for each prompt
    first: int = 0  # the index of this batch's first prompt in the whole call, for error messages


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
    for index, (prompt, choices) in enumerate(zip(prompts, candidates, strict=True)):  # type: ignore[call-overload]
        try:
            yield prompt, read_candidates(choices, prompt, reader, context)
        except InputError as error:
            raise InputError(f"prompt {index}: {error}") from error


def score(
    call: Callable[..., Output], reader: PromptReader, groups: Iterable[Group], batch_tokens: int
) -> list[Tensor]:
    """Returns a tensor for each prompt, with the total log-probability of each of its candidates."""
    scores: list[Tensor] = []
    for batch in _batches(groups, batch_tokens):
        keywords = collate([reader.row(prompt) for prompt, _ in batch], reader.pad_id, reader.vision, reader.room)
        media = {kind: (keywords.get(pixels), keywords.get(grids)) for kind, (pixels, grids) in KEYWORDS.items()}
        inputs = Inputs(keywords["input_ids"], None, keywords["attention_mask"], None, media, None)
        logprobs = call(Continuations(inputs, [candidates for _, candidates in batch], len(scores))).logprobs
        assert logprobs is not None
        scores += (
            prompt_scores.clone()
            for prompt_scores in logprobs.sum(1).split([len(candidates) for _, candidates in batch])
        )
    return scores


def _batches(groups: Iterable[Group], token_budget: int) -> Iterator[list[Group]]:
    batch = list[Group]()
    token_count = 0
    for prompt, candidates in groups:
        size = len(prompt.ids) + sum(map(len, candidates))
        if batch and token_count + size > token_budget:
            yield batch
            batch = []
            token_count = 0
        batch.append((prompt, candidates))
        token_count += size
    if batch:
        yield batch


def run(network: Network, room: Room, job: Continuations) -> Output:
    """Runs the prompts and their candidates in one pass. The output has only `logprobs`, as [candidates, tokens].

    A candidate's last token is not fed to the network, since nothing is predicted from it.
    """
    network.require_head()
    ids, shape = read_ids(job.prompts, network)
    packing = pack(read_mask(job.prompts.attention_mask, shape, None), None)
    sequences = sequences_of(packing, None, network.config.context_length)
    all_candidates = [candidate for candidates in job.candidates for candidate in candidates]
    if room.limited:
        needed_bytes = pass_bytes(network, job.prompts, packing, sequences, 0, 2 * head_rows(network))
        needed_bytes += footprint.of_blocks(
            network, sum(map(len, all_candidates)), shape[1] + max(map(len, all_candidates))
        )
        description = f"scoring {len(all_candidates):,} candidates after {sum(packing.lengths):,} tokens"
        room.require(needed_bytes, description)
        room.expect(needed_bytes, description)
    layout = lay_out(job.prompts, ids, packing, sequences, network)
    positions, visual = join(layout.placements, network.device)

    lengths = list(packing.lengths)
    parents = list[int | None]([None] * len(sequences))
    prompt_tokens = sum(lengths)
    added_ids = list[int]()
    added_positions = list[int]()
    scoring_rows = list[int]()  # for each token of each candidate: the row whose logits predict it
    for parent, (end, placement) in enumerate(zip(np.cumsum(lengths).tolist(), layout.placements, strict=True)):
        for *fed_ids, _ in job.candidates[parent]:
            start = prompt_tokens + len(added_ids)
            scoring_rows += end - 1, *range(start, start + len(fed_ids))
            added_positions += range(placement.after.position, placement.after.position + len(fed_ids))
            added_ids += fed_ids
            if fed_ids:
                lengths.append(len(fed_ids))
                parents.append(parent)
    added = torch.tensor([added_ids, added_positions], dtype=torch.int64, device=network.device)
    positions = torch.cat([positions, added[1].expand(3, -1)], dim=1)
    batch = Batch(Segments.of(lengths, parents, network.device), positions, visual=visual)
    hidden = network(torch.cat([layout.tokens, added[0]]), batch)
    token_logprobs = log_probabilities(network, hidden, np.array(scoring_rows), np.concatenate(all_candidates))
    # Only NaN is an error. A score of -inf is valid, since a hook that bans a token produces it.
    if not (token_logprobs.requires_grad or token_logprobs.is_meta) and token_logprobs.isnan().any():
        ends = np.cumsum([sum(map(len, candidates)) for candidates in job.candidates])
        prompt = job.first + int(np.searchsorted(ends, int(token_logprobs.isnan().nonzero()[0]), "right"))
        raise not_finite(f"the logits for prompt {prompt}", network.dtype)
    token_mask = np.arange(max(map(len, all_candidates))) < np.array([[len(candidate)] for candidate in all_candidates])
    return Output(None, None, {}, logprobs=pack(token_mask, None).spread(token_logprobs[:, None])[..., 0])
