"""The tensors of an adapter in peft's format, matched with a network. Each finds a place, or the load fails."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from zoo.checkpoint.hub import ADAPTER_WEIGHTS
from zoo.checkpoint.peft_config import PeftConfig
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.checkpoint.tensors import StoredTensor, read_tensors
from zoo.errors import CheckpointError, UnsupportedError
from zoo.models.layers.decoder import Network
from zoo.models.layers.experts import STACKS
from zoo.transforms.adapter import Adapter, Site, sites, weights
from zoo.transforms.lora import LowRank

PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")

Pair = tuple[str, Tensor, Tensor]  # the name that peft knew the layer by, A and B


def read_adapter(
    config: PeftConfig, network: Network, stored: Mapping[str, StoredTensor], left_out: Callable[[str], bool]
) -> tuple[Adapter, dict[str, Tensor]]:
    """With the weights that it replaces. `stored` is the base, and `left_out` knows the names that were not loaded."""
    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    whole: dict[str, StoredTensor] = {}
    for tensor in read_tensors(config.folder / ADAPTER_WEIGHTS):
        if left_out(bare(name := tensor.name.removeprefix(PREFIX))):
            continue
        if factor := _FACTOR.fullmatch(name):
            halves[factor[1]][factor[2]] = tensor.map().to(network.device, torch.float32, copy=True)
        else:
            whole[name] = tensor
    for name, found in halves.items():
        if len(found) < 2 or min(factor.dim() for factor in found.values()) < 2:
            raise CheckpointError(f"the adapter lacks a matrix lora_A or lora_B for {name}; download it again")

    terms = _terms([(name, found["A"], found["B"]) for name, found in halves.items()], config, network)
    replacements = _replacements(whole, config, network, stored)
    if not terms and not replacements:
        raise CheckpointError(f"the adapter in {config.folder} has nothing for the layers that were loaded")
    ends = any("lm_head" in name or "embed_tokens" in name for name in (*terms, *replacements))
    if ends and config.keeps_tie and network.config.tie_word_embeddings:
        raise UnsupportedError("the adapter sets ensure_weight_tying, which zoo does not implement; merge it with peft")
    return Adapter(network, terms, config.rslora), replacements


def _no_place(name: str) -> CheckpointError:
    return CheckpointError(f"the model has no place for the adapter's {name}; was the adapter made for this model?")


def _terms(pairs: list[Pair], config: PeftConfig, network: Network) -> dict[str, LowRank]:
    every, terms = sites(network), dict[str, LowRank]()
    ours, stacked, separate = {bare(name): name for name in every}, defaultdict(list), defaultdict(list)

    def add(site: str, A: Tensor, B: Tensor, scale: float) -> None:
        *stack, outputs, inputs = shape = every[site].shape
        if (A.shape, B.shape) != ((*stack, A.shape[-2], inputs), (*stack, outputs, A.shape[-2])):
            raise CheckpointError(
                f"the adapter's factors for {site} are {list(B.shape)} and {list(A.shape)}, and its weight is "
                f"{list(shape)}; was the adapter made for this model?"
            )
        if site in terms:
            raise CheckpointError(f"the adapter has two pairs of factors for {site}; remove one")
        terms[site] = every[site].kind(A, B, scale, config.dropout)

    for name, A, B in pairs:
        own = bare(name).replace(".base_layer", "")
        if own in ours and ".experts." not in own:
            known = f"{name}.weight" if own.endswith("mlp.gate") and config.has_parameters else name  # A router.
            add(ours[own], A.flatten(1), B.flatten(1), config.scale(known, len(A)))
        elif f"{own}.down_proj" in ours and own.endswith(".experts"):
            stacked[ours[f"{own}.down_proj"].rpartition(".")[0]].append((name.replace(".base_layer", ""), A, B))
        elif (expert := _ONE_EXPERT.fullmatch(own)) and f"{expert[1]}.down_proj" in ours:
            separate[ours[f"{expert[1]}.{STACKS[expert[3] == 'down']}"]].append((name, A, B))
        else:
            raise _no_place(name)
    for block, own_pairs in stacked.items():
        for stack, name, A, B in _unstack(own_pairs, {stack: every[f"{block}.{stack}"] for stack in STACKS}, config):
            add(f"{block}.{stack}", A, B, config.scale(f"{name}.{stack}", A.shape[1]))
    for site, own_pairs in separate.items():
        add(site, *_stack(own_pairs, every[site], config), 1.0)
    return terms


def _unstack(
    pairs: list[Pair], stacks: Mapping[str, Site], config: PeftConfig
) -> list[tuple[str, str, Tensor, Tensor]]:
    """peft puts all experts' factors into two matrices, whose sizes say which stack they are for.

    Before 0.19 it took a fused stack's outputs for its inputs. The sizes show that too, unless the stack is square.
    """
    found, turned = [], set()
    for name, A, B in pairs:
        sides = len(B), A.shape[1]
        stack = next((stack for stack, site in stacks.items() if sides in (site.shape[1:], site.shape[:0:-1])), None)
        if stack is None or A.dim() > 2 or B.shape[1:] != A.shape[:1] or len(A) % (count := stacks[stack].shape[0]):
            raise _no_place(f"{name}, with factors of {list(B.shape)} and {list(A.shape)}")
        if sides[0] != sides[1]:
            turned.add(sides != stacks[stack].shape[1:])
        A, B = rearrange(A, "(e r) i -> e r i", e=count), rearrange(B, "o (r e) -> e o r", e=count)
        found.append((stack, name, A, B))
    if not turned and [int(part) for part in re.findall(r"\d+", config.version)[:2]] < [0, 19]:
        raise UnsupportedError(
            f"the adapter's factors for {pairs[0][0]} fit either way round, and peft before 0.19 used both; "
            "merge it with the peft that wrote it"
        )
    return [(stack, name, B.mT, A.mT) if True in turned else (stack, name, A, B) for stack, name, A, B in found]


def _stack(pairs: list[Pair], site: Site, config: PeftConfig) -> tuple[Tensor, Tensor]:
    """Factors of single experts. Gate and up get ranks of their own, and the scales go into B."""
    (count, outputs, inputs), rank = site.shape, max(len(A) for _, A, _ in pairs)
    parts = 1 if pairs[0][0].endswith("down_proj") else 2
    As, Bs = (
        pairs[0][1].new_zeros(count, parts, rank, inputs),
        pairs[0][2].new_zeros(count, parts, outputs // parts, parts, rank),
    )
    for name, A, B in pairs:
        index, part = int(name.split(".")[-2]), int(name.endswith("up_proj"))
        if index >= count or A.shape[1:] != (inputs,) or B.shape != (outputs // parts, len(A)):
            raise _no_place(f"{name}, with factors of {list(B.shape)} and {list(A.shape)}")
        As[index, part, : len(A)] = A
        Bs[index, part, :, part] = F.pad(B * config.scale(name, len(A)), (0, rank - len(A)))
    return As.flatten(1, 2), Bs.view(count, outputs, parts * rank)


def _replacements(
    whole: Mapping[str, StoredTensor], config: PeftConfig, network: Network, stored: Mapping[str, StoredTensor]
) -> dict[str, Tensor]:
    every, replacements = weights(network), {}
    ours = {bare(name): name for name in every}
    for name, tensor in whole.items():
        own = bare(re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", name))
        if config.saves(name) and ".experts." in own:
            raise UnsupportedError(f"the adapter's modules_to_save holds experts ({name}); merge it with peft")
        if own not in ours or not (config.saves(name) or own in (HEAD, EMBEDDING)):
            raise _no_place(name)
        if tensor.shape != every[ours[own]].shape:
            raise CheckpointError(
                f"the adapter's {name} is {list(tensor.shape)}, and the model's {list(every[ours[own]].shape)}; "
                "if its vocabulary was resized, merge it with peft"
            )
        if config.saves(name):
            replacements[ours[own]] = tensor.map()
        elif not _same(tensor, stored.get(own) or stored[EMBEDDING]):  # peft stores these beside their factors.
            raise UnsupportedError(f"the adapter's {name} differs from the model's; merge the adapter with peft")
    return replacements


def _same(one: StoredTensor, other: StoredTensor) -> bool:
    if one.format == other.format:
        return one.equals(other)
    pieces = zip(one.map().split(1024), other.map().split(1024), strict=True)
    return all(torch.equal(a, b.to(a.dtype)) for a, b in pieces)
