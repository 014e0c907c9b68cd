"""Reading an adapter in peft's format and matching its tensors with a network. An unmatched tensor is an error."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from zoo.checkpoint.file_names import ADAPTER_CONFIG
from zoo.checkpoint.selection import EMBEDDING, HEAD, bare
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, UnsupportedError
from zoo.lora.adapter import Adapter, Site, replaceable_weights, sites
from zoo.lora.terms import EmbeddingRows, HeadRows, LowRank, TokenRows
from zoo.models.layers.experts import STACKS
from zoo.models.layers.lookup import lookups_of
from zoo.models.layers.weights import Role
from zoo.models.network import Network
from zoo.peft_format.config import PeftConfig
from zoo.peft_format.tables import PREFIX, is_base_table, unwrapped

_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_TOKEN_ROWS = re.compile(r"(.*)\.trainable_tokens_delta(?:\.default)?")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")

Pair = tuple[str, Tensor, Tensor]  # the name that peft knew the layer by, A and B


def read_adapter(
    config: PeftConfig, tensors: Sequence[StoredTensor], network: Network, tied: bool, left_out: Callable[[str], bool]
) -> tuple[Adapter, dict[str, Tensor]]:
    """Returns the adapter, not yet attached, and the weights that it replaces whole.

    `left_out` says whether a name belongs to a part of the model that was not loaded. Such tensors are skipped.
    """
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    whole_weights = dict[str, StoredTensor]()
    stored_rows = dict[str, StoredTensor]()
    for tensor in tensors:
        if left_out(bare(name := tensor.name.removeprefix(PREFIX))) or is_base_table(name, config, tied):
            continue
        if factor := _FACTOR.fullmatch(name):
            factors[factor[1]][factor[2]] = tensor.map().to(network.device, torch.float32, copy=True)
        elif trained := _TOKEN_ROWS.fullmatch(unwrapped(name)):
            stored_rows[f"{trained[1]}.weight"] = tensor
        else:
            whole_weights[name] = tensor
    for name, pair in factors.items():
        if len(pair) < 2 or min(factor.dim() for factor in pair.values()) < 2:
            raise CheckpointError(f"the adapter lacks a matrix lora_A or lora_B for {name}; download it again")

    terms = _terms(_chosen(factors, config, network), config, network)
    token_rows = _token_rows(stored_rows, terms, config, network, tied)
    replacements = _replacements(whole_weights, config, network)
    if not terms and not token_rows and not replacements:
        raise CheckpointError(f"the adapter in {config.folder} has nothing for the layers that were loaded")
    adapter = Adapter(network, terms, config.rslora, token_rows)
    if tied and config.keeps_tie:
        _tie(adapter, terms, replacements)
    return adapter, replacements


def _tie(adapter: Adapter, terms: dict[str, LowRank], replacements: dict[str, Tensor]) -> None:
    """With ensure_weight_tying, the head follows what the adapter does to the embedding."""
    embedding = next((name for name in sites(adapter.network) if name.endswith("embed_tokens")), "")
    if (term := terms.get(embedding)) and "lm_head" not in terms:
        terms["lm_head"] = LowRank(term.lora_B.data.T.clone(), term.lora_A.data.T.clone(), term.scale, term.dropout)
    if (table := replacements.get(f"{embedding}.weight")) is not None:
        head = replacements.setdefault(HEAD, table)
        head_is_plain = adapter.network.lm_head is None and "lm_head" not in {*terms, *adapter.token_rows}
        if head_is_plain and torch.equal(head, table):
            adapter.keeps_tie = True
            del replacements[HEAD]


def _chosen(factors: Mapping[str, Mapping[str, Tensor]], config: PeftConfig, network: Network) -> list[Pair]:
    """Returns the factors of the layers that the config targets, and warns about the others.

    The factors of experts and routers are always kept, because peft renames those layers.
    """
    available = sites(network)
    full_names = {bare(name): name for name in available}
    pairs = []
    unused = {}
    for name, found in factors.items():
        site = full_names.get(bare(name))
        role = site and available[site].role
        exempt = role in (Role.EXPERTS, Role.ROUTER) or (config.keeps_tie and role == Role.HEAD)
        if site and not exempt and (key := config.targets.key_against((name, site))):
            unused[name] = key
        else:
            pairs.append((name, found["A"], found["B"]))
    for key in dict.fromkeys(unused.values()):
        names = [name for name in unused if unused[name] == key]
        warnings.warn(
            f"{key} in {config.folder / ADAPTER_CONFIG} leaves out {len(names)} of the layers that the adapter has "
            f"factors for, such as {names[0]}; as in peft, those are not applied",
            stacklevel=1,
        )
    return pairs


def _token_rows(
    stored: Mapping[str, StoredTensor], terms: Mapping[str, LowRank], config: PeftConfig, network: Network, tied: bool
) -> dict[str, TokenRows]:
    """Returns the trainable token rows by layer. A tied head shares the embedding's, unless it has its own."""
    layers = {f"{bare(name)}.weight": name for name in sites(network)}
    indices = dict(config.token_indices)
    shared = tied and EMBEDDING in indices and indices.get(HEAD, indices[EMBEDDING]) == indices[EMBEDDING]
    if shared:
        indices.pop(HEAD, None)
    if surplus := sorted(stored.keys() - indices.keys() - ({HEAD} if shared else set())):
        raise _no_place(f"{stored[surplus[0]].name}, which trainable_token_indices does not name")
    found = dict[str, TokenRows]()
    vocab_size = network.config.vocab_size
    hidden_size = network.config.hidden_size
    for table, ids in indices.items():
        if table not in stored or table not in layers or layers[table] in terms:
            raise UnsupportedError(
                f"trainable_token_indices names rows of {table}; zoo needs them stored in the adapter, "
                "for a layer that the model has and that has no low-rank factors"
            )
        if stored[table].shape != (len(ids), hidden_size) or max(ids) >= vocab_size:
            raise _no_place(f"{stored[table].name} of {list(stored[table].shape)}, with its trainable_token_indices")
        rows = nn.Parameter(stored[table].map().to(network.device, torch.float32, copy=True))
        found[layers[table]] = (EmbeddingRows if table == EMBEDDING else HeadRows)(ids, rows, vocab_size)
        if shared and "lm_head" in terms:
            raise UnsupportedError(
                "the adapter has both trainable_token_indices and low-rank factors for a tied head, "
                "which zoo does not combine; merge it with peft"
            )
        if shared:
            found["lm_head"] = HeadRows(ids, rows, vocab_size)
    return found


def _no_place(name: str) -> CheckpointError:
    return CheckpointError(f"the model has no place for the adapter's {name}; was the adapter made for this model?")


def _terms(pairs: list[Pair], config: PeftConfig, network: Network) -> dict[str, LowRank]:
    """Turns pairs of factors into low-rank terms by site. The factors of a block's experts become stacks."""
    available = sites(network)
    terms = dict[str, LowRank]()
    full_names = {bare(name): name for name in available}
    stacked = defaultdict(list)
    separate = defaultdict(list)

    def add(site: str, A: Tensor, B: Tensor, scale: float) -> None:
        *stack, outputs, inputs = shape = available[site].shape
        if (A.shape, B.shape) != ((*stack, A.shape[-2], inputs), (*stack, outputs, A.shape[-2])):
            raise CheckpointError(
                f"the adapter's factors for {site} are {list(B.shape)} and {list(A.shape)}, and its weight is "
                f"{list(shape)}; was the adapter made for this model?"
            )
        if site in terms:
            raise CheckpointError(f"the adapter has two pairs of factors for {site}; remove one")
        terms[site] = available[site].kind(A, B, scale, config.dropout)

    for name, A, B in pairs:
        layer = bare(name).replace(".base_layer", "")
        if layer in full_names and available[full_names[layer]].role != Role.EXPERTS:
            is_router = available[full_names[layer]].role == Role.ROUTER and config.has_parameters
            peft_name = f"{name}.weight" if is_router or config.targets.chooses_weight(name) else name
            add(full_names[layer], A.flatten(1), B.flatten(1), config.scale(peft_name, len(A)))
        elif f"{layer}.down_proj" in full_names and layer.endswith(".experts"):
            stacked[full_names[f"{layer}.down_proj"].rpartition(".")[0]].append((name.replace(".base_layer", ""), A, B))
        elif (expert := _ONE_EXPERT.fullmatch(layer)) and f"{expert[1]}.down_proj" in full_names:
            separate[full_names[f"{expert[1]}.{'down_proj' if expert[3] == 'down' else 'gate_up_proj'}"]].append(
                (name, A, B)
            )
        else:
            raise _no_place(name)
    for block, site_pairs in stacked.items():
        for stack, name, A, B in _unstack(
            site_pairs, {stack: available[f"{block}.{stack}"] for stack in STACKS}, config
        ):
            add(f"{block}.{stack}", A, B, config.scale(f"{name}.{stack}", A.shape[1]))
    for site, site_pairs in separate.items():
        add(site, *_stack(site_pairs, available[site], config), 1.0)
    return terms


def _unstack(
    pairs: list[Pair], stacks: Mapping[str, Site], config: PeftConfig
) -> list[tuple[str, str, Tensor, Tensor]]:
    """Splits peft's factors for fused experts by expert. Returns (stack, name, A, B) for each pair.

    peft puts the factors of all experts into two matrices, whose sizes say which stack they are for. Before 0.19 it
    swapped a fused stack's inputs and outputs. The sizes show that too, unless the stack is square.
    """
    found = []
    transposed = set()
    for name, A, B in pairs:
        sides = len(B), A.shape[1]
        stack = next((stack for stack, site in stacks.items() if sides in (site.shape[1:], site.shape[:0:-1])), None)
        if stack is None or A.dim() > 2 or B.shape[1:] != A.shape[:1] or len(A) % (count := stacks[stack].shape[0]):
            raise _no_place(f"{name}, with factors of {list(B.shape)} and {list(A.shape)}")
        if sides[0] != sides[1]:
            transposed.add(sides != stacks[stack].shape[1:])
        A, B = rearrange(A, "(e r) i -> e r i", e=count), rearrange(B, "o (r e) -> e o r", e=count)
        found.append((stack, name, A, B))
    if not transposed and [int(part) for part in re.findall(r"\d+", config.version)[:2]] < [0, 19]:
        raise UnsupportedError(
            f"the adapter's factors for {pairs[0][0]} fit either way round, and peft before 0.19 used both; "
            "merge it with the peft that wrote it"
        )
    return [(stack, name, B.mT, A.mT) if True in transposed else (stack, name, A, B) for stack, name, A, B in found]


def _stack(pairs: list[Pair], site: Site, config: PeftConfig) -> tuple[Tensor, Tensor]:
    """Stacks the factors of separate experts into one A and one B, with the scales multiplied into B.

    For `gate_up_proj`, the gate's and the up projection's A are concatenated, and B is block-diagonal.
    """
    expert_count, outputs, inputs = site.shape
    rank = max(len(A) for _, A, _ in pairs)
    parts = 1 if pairs[0][0].endswith("down_proj") else 2
    stacked_A = pairs[0][1].new_zeros(expert_count, parts, rank, inputs)
    stacked_B = pairs[0][2].new_zeros(expert_count, parts, outputs // parts, parts, rank)
    for name, A, B in pairs:
        index = int(name.split(".")[-2])
        part = int(name.endswith("up_proj"))
        if index >= expert_count or A.shape[1:] != (inputs,) or B.shape != (outputs // parts, len(A)):
            raise _no_place(f"{name}, with factors of {list(B.shape)} and {list(A.shape)}")
        stacked_A[index, part, : len(A)] = A
        stacked_B[index, part, :, part] = F.pad(B * config.scale(name, len(A)), (0, rank - len(A)))
    return stacked_A.flatten(1, 2), stacked_B.view(expert_count, outputs, parts * rank)


def _replacements(whole_weights: Mapping[str, StoredTensor], config: PeftConfig, network: Network) -> dict[str, Tensor]:
    available = replaceable_weights(network)
    replacements = {}
    tables = tuple(f"{bare(path)}." for path in lookups_of(network))
    full_names = {bare(name): name for name in available}
    for name, tensor in whole_weights.items():
        bare_name = unwrapped(name)
        if config.saves(name) and ".experts." in bare_name:
            raise UnsupportedError(f"the adapter's modules_to_save holds experts ({name}); merge it with peft")
        if bare_name.startswith(tables):
            raise UnsupportedError(f"the adapter holds a table that zoo does not train ({name}); merge it with peft")
        if (
            bare_name not in full_names
            or ".original_module." in name
            or not (config.saves(name) or bare_name in (HEAD, EMBEDDING))
        ):
            raise _no_place(name)
        if tensor.shape != (shape := available[full_names[bare_name]].shape):
            raise CheckpointError(
                f"the adapter's {name} is {list(tensor.shape)}, and the model's {list(shape)}; "
                "was the adapter made for this model?"
            )
        replacements[full_names[bare_name]] = tensor.map()
    return replacements
