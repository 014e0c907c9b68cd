"""The order and the states of a scan over packed segments, for the two scans' references and gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zoo.kernels.layout import Segments, States, generations
from zoo.kernels.tree import parents_first


def scan(
    step: Callable[[int, Tensor], tuple[Tensor, Tensor]], zeros: Tensor,
    segments: Segments, states: States | None, snapshots: Tensor | None,
) -> Tensor:  # fmt: skip
    """Call `step(token, state)` for each token's output and next state: parents first, then their children."""
    starts, parents = segments.starts.tolist(), segments.parents.tolist()
    reads, writes = (states.read.tolist(), states.write.tolist()) if states else ([], [])
    outs: dict[int, Tensor] = {}
    finals: dict[int, Tensor] = {}
    for segment in parents_first([None if parent < 0 else parent for parent in parents]):
        state = zeros
        if parents[segment] >= 0:
            state = finals[parents[segment]]
        elif states and reads[segment] >= 0:
            state = states.initial[reads[segment]].clone()  # Autograd may keep it while `final` is written.
        for token in range(starts[segment], starts[segment + 1]):
            outs[token], state = step(token, state)
            if snapshots is not None:
                snapshots[token] = state
        finals[segment] = state
        if states and writes[segment] >= 0:
            states.final[writes[segment]] = state
    return torch.stack([outs[token] for token in range(segments.tokens)])


Run = Callable[[Sequence[Tensor], Segments, Tensor], Sequence[Tensor]]


def chain(
    run: Run, inputs: Sequence[Tensor], shape: Sequence[int], segments: Segments, states: States | None
) -> Tensor:
    """A differentiable scan, from one that knows no parents and no slots.

    `run(inputs, segments, first states)` gives the output and the last states. Each input has a row for each token.
    """
    roots = [index for index, parent in enumerate(segments.lineage) if parent is None]
    initial = inputs[0].new_zeros(len(roots), *shape, dtype=torch.float32)
    if states and max(reads := states.read[roots].tolist()) >= 0:
        initial = torch.stack([initial[0] if slot < 0 else states.initial[slot] for slot in reads])

    if segments.has_parents:
        split = generations(segments)
        ordered = inputs if split.order is None else [x.index_select(0, split.order) for x in inputs]
        parts = zip(*(x.split([each.tokens for each in split.segments]) for x in ordered), strict=True)
        outs: list[Tensor] = []
        finals: list[Tensor] = []
        for part, generation, parents in zip(parts, split.segments, [None, *split.parents], strict=True):
            out, final = run(part, generation, initial if parents is None else finals[-1].index_select(0, parents))
            outs.append(out)
            finals.append(final)
        out, members = torch.cat(outs), split.members
        out = out if split.order is None else out.index_select(0, split.order.argsort())
    else:
        out, *finals = run(inputs, segments, initial)
        members = [roots]

    if states:
        order = [segment for generation in members for segment in generation]
        for slot, state in zip(states.write[order].tolist(), torch.cat(finals), strict=True):
            if slot >= 0:
                states.final[slot] = state
    return out


def slot_for_each_segment(initial: Tensor) -> States:
    """Segment s starts from `initial[s]`, and leaves its last state at the same place of a new tensor."""
    slots = torch.arange(len(initial), dtype=torch.int32, device=initial.device)
    return States(initial.contiguous(), initial.new_empty(initial.shape), slots, slots)
