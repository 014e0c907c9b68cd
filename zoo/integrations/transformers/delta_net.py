"""transformers' gated delta layer, with its convolution and its delta rule on zoo's kernels.

The projections and the norm are called as modules, so their hooks and adapters run. The cache is transformers' own, and
holds what the plain layer would put there.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from transformers.integrations.accelerate import force_accelerate_hooks

from zoo import kernels
from zoo.errors import UnsupportedError
from zoo.integrations.transformers.forwards import Site
from zoo.integrations.transformers.norms import SILU
from zoo.integrations.transformers.packing import sequence_lengths
from zoo.kernels import Segments, States


def check(name: str, layer: Any) -> None:
    if layer.activation not in SILU:
        raise UnsupportedError(f"{name} uses {layer.activation}, and zoo's convolution has only silu")
    # The wrapper of peft's `modules_to_save` gives the weight of its active copy, so reading that is enough.
    convolution = getattr(layer.conv1d, "original_module", layer.conv1d)
    if (cls := type_before_parametrizations(convolution)) is not nn.Conv1d:
        raise UnsupportedError(
            f"{name}.conv1d is a {cls.__module__}.{cls.__name__}, which would be skipped, because the layer only reads "
            'its weight; to train the convolution with peft, use modules_to_save=["conv1d"]'
        )
    if convolution.bias is not None:
        raise UnsupportedError(f"{name}.conv1d has a bias, and zoo's convolution has none")


def forward(
    layer: Any, site: Site, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None,
    **keywords: Any,
) -> Tensor:  # fmt: skip
    check(site.name, layer)  # peft may have wrapped the convolution since the layer was patched.
    cache = keywords.get("cache_params", cache)  # transformers still accepts this older name.
    rows, length, _ = hidden_states.shape
    segments = Segments.of(sequence_lengths(keywords, rows, length, cache is not None), device=hidden_states.device)
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
    # Once the convolution has stored its inputs, the cache takes the layer to have a recurrent state too.
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx)

    qkv, gate, beta, decay = _project(layer, hidden_states)
    q, k, v = _convolve(layer, site, qkv, segments, cache).split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    q, k = (x.unflatten(2, (-1, layer.head_k_dim)) for x in (q, k))
    inputs = [q, k, v.unflatten(2, (-1, layer.head_v_dim)), decay, beta]
    if cache is None:
        out = _scan(layer, site, inputs, segments)
    else:
        out = _scan_with_cache(layer, site, inputs, segments, state, cache)

    out = layer.norm(out.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(out.reshape(rows, length, -1))


def _project(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input, the norm's gate, and the raw step and decay."""
    if hasattr(layer, "in_proj_qkv"):
        return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    # Qwen3-Next has two projections, whose outputs are interleaved by key head.
    *qkv, gate, beta, decay = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return torch.cat([part.flatten(2) for part in qkv], dim=2), gate, beta, decay


@force_accelerate_hooks("conv1d")  # The module is never called, so an offloaded weight would not be fetched.
def _convolve(layer: Any, site: Site, x: Tensor, segments: Segments, cache: Any) -> Tensor:
    convolve = kernels.causal_conv.using(site.backend)
    if cache is None:
        return convolve(x, layer.conv1d.weight, segments)
    with_history = cache.update_conv_state(x.mT, layer.layer_idx, conv_kernel_size=layer.conv_kernel_size).mT
    return convolve(with_history, layer.conv1d.weight)[:, -x.shape[1] :]


def _scan(layer: Any, site: Site, inputs: list[Tensor], segments: Segments, states: States | None = None) -> Tensor:
    """Each of `inputs` is [B, T, ...], and so is the result."""
    packed = (x.flatten(0, 1) for x in inputs)
    delta_rule = kernels.delta_rule.using(site.backend)
    out = delta_rule(*packed, segments, A_log=layer.A_log, dt_bias=layer.dt_bias, states=states)
    return out.unflatten(0, inputs[0].shape[:2])


def _scan_with_cache(
    layer: Any, site: Site, inputs: list[Tensor], whole_rows: Segments, state: Tensor | None, cache: Any
) -> Tensor:
    """Assisted generation takes drafted tokens back. Those run one at a time, so that the cache gets each state."""
    rows, length = inputs[0].shape[:2]
    device = inputs[0].device
    if state is None:
        state = torch.zeros(
            rows, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32, device=device
        )
    drafted = min(cache.get_recurrent_states_to_keep(layer.layer_idx), length)
    spans = [span for span in (length - drafted, *[1] * drafted) if span]
    slots = torch.arange(rows, dtype=torch.int32, device=device)
    outs, history = [], []
    for span, *part in zip(spans, *(x.split(spans, dim=1) for x in inputs), strict=True):
        states = States(state.float().contiguous(), state.new_empty(state.shape, dtype=torch.float32), slots, slots)
        segments = whole_rows if span == length else Segments.of([span] * rows, device=device)
        outs.append(_scan(layer, site, part, segments, states))
        state = states.final
        history.append(state)
    cache.update_recurrent_state(history if drafted else state, layer.layer_idx)
    return torch.cat(outs, dim=1) if drafted else outs[0]
