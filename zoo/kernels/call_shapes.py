"""The exported form of the ops, which takes batches as other libraries hold them and packs them for the op itself.

A model's `Kernels` table holds the ops of `table.py`, so its own calls never come through here.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels import table
from zoo.kernels.fla_delta_rule import delta_rule as _delta_rule
from zoo.kernels.layout import Segments, States
from zoo.kernels.op import Op


class ExportedOp:
    """Calling an op runs the tuned kernel for its tensors' device. `op.using(backend)` chooses one."""

    def __init__(self, op: Op[..., Any], adapter: Callable[..., Any], signature: inspect.Signature, note: str) -> None:
        """`adapter` takes the op on some backend before the caller's arguments. `note` ends the docstring."""
        self.name = self.__name__ = self.__qualname__ = op.name
        self.__doc__ = f"{inspect.getdoc(op)}\n\n{note}"
        self.__signature__ = signature
        self.__wrapped__ = op  # `inspect.getsource` then shows the reference.
        self._op = op
        self._adapter = adapter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The same as `using("auto")`."""
        return self._adapter(self._op, *args, **kwargs)

    def __reduce__(self) -> str:
        return self.name

    def using(self, backend: str) -> Callable[..., Any]:
        """This op on "triton", "cpu", "reference" or "auto"."""
        return functools.partial(self._adapter, self._op.using(backend))


def _leading_shape(name: str, x: Tensor, axes: int) -> torch.Size:
    if x.dim() < axes:
        raise KernelError(f"{name} must have at least {axes} axes, but has shape {list(x.shape)}")
    return x.shape[: x.dim() - axes]


def _packed(name: str, x: Tensor, leading: torch.Size, axes: int) -> Tensor:
    """[*leading, ...] as [T, ...]. The op sees only the number of tokens, so their arrangement is checked here."""
    if _leading_shape(name, x, axes) != leading:
        raise KernelError(f"{name} must have shape {list(leading)} and {axes} more axes, not {list(x.shape)}")
    return x.reshape(leading.numel(), *x.shape[len(leading) :])


def _unpacked(result: Tensor | tuple[Tensor, ...], leading: torch.Size) -> Any:
    if isinstance(result, tuple):
        return tuple(_unpacked(tensor, leading) for tensor in result)
    return result.reshape(leading + result.shape[1:])


def _call_by_token(
    names: tuple[str, ...], axes: Mapping[str, int], broadcast: Collection[str],
    op: Callable[..., Any], /, *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    first = args[0] if args else kwargs.get(names[0])
    if not isinstance(first, Tensor) or first.dim() == axes[names[0]] + 1:
        return op(*args, **kwargs)
    leading = _leading_shape(names[0], first, axes[names[0]])

    def pack(name: str, x: Any) -> Any:
        if name not in axes or x is None:
            return x
        if name in broadcast and x.shape[:-1] == leading[-1:]:
            x = x.expand(*leading, -1)
        return _packed(name, x, leading, axes[name])

    positional = [*map(pack, names, args), *args[len(names) :]]
    return _unpacked(op(*positional, **{name: pack(name, x) for name, x in kwargs.items()}), leading)


def _by_token(op: Op[..., Any], broadcast: Collection[str] = (), **axes: int) -> ExportedOp:
    """For an op that treats each token by itself. `axes` counts one token's axes in each argument that has tokens."""
    signature = inspect.signature(op)
    adapter = functools.partial(_call_by_token, tuple(signature.parameters), axes, broadcast)
    return ExportedOp(op, adapter, signature, "Any leading dimensions may stand in place of the tokens' axis.")


def _with_adapter(op: Op[..., Any], adapter: Callable[..., Any]) -> ExportedOp:
    signature = inspect.signature(adapter)
    without_op = signature.replace(parameters=list(signature.parameters.values())[1:])
    return ExportedOp(op, adapter, without_op, inspect.getdoc(adapter) or "")


def _segment_for_each_row(leading: torch.Size, device: torch.device) -> Segments:
    return Segments.of([leading[-1]] * leading[:-1].numel(), device=device)


def _attention(
    op: Callable[..., Tensor], /, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None = None,
    *, causal: bool = True, lse: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Dimensions may come before T, as in [B, T, heads, D]. Without `segments`, each row of T tokens is one."""
    leading = _leading_shape("q", q, 3) + q.shape[-3:-2]
    if lse is not None and not lse.is_contiguous():
        raise KernelError("lse must be contiguous")  # Packing would copy it, and the op would fill the copy.
    out = op(
        *(_packed(name, x, leading, 2) for name, x in (("q", q), ("k", k), ("v", v))),
        _segment_for_each_row(leading, q.device) if segments is None else segments,
        causal=causal,
        lse=None if lse is None else _packed("lse", lse, leading, 1),
    )
    return _unpacked(out, leading)


def _causal_conv(
    op: Callable[..., Tensor], /, x: Tensor, weight: Tensor, segments: Segments | None = None,
    *, states: States | None = None, snapshots: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Dimensions may come before T, as in [B, T, C]. Without `segments`, each row of T tokens is one."""
    leading = _leading_shape("x", x, 2) + x.shape[-2:-1]
    if snapshots is not None and not snapshots.is_contiguous():
        raise KernelError("states and snapshots must be contiguous")  # Or the op would fill a copy.
    out = op(
        _packed("x", x, leading, 1),
        weight,
        _segment_for_each_row(leading, x.device) if segments is None else segments,
        states=states,
        snapshots=None if snapshots is None else _packed("snapshots", snapshots, leading, 2),
    )
    return _unpacked(out, leading)


attention = _with_adapter(table.attention, _attention)
causal_conv = _with_adapter(table.causal_conv, _causal_conv)
delta_rule = _with_adapter(table.delta_rule, _delta_rule)
experts = _by_token(table.experts, x=1, shares=1, chosen=1, shared=1, shared_gate=1, residual=1)
output_gate = _by_token(table.output_gate, x=2, gate=2)
patch_embed = _by_token(table.patch_embed, patches=1)
project = _by_token(table.project, x=1, residual=1)
read_streams = _by_token(table.read_streams, streams=2, gates=2)
rms_norm = _by_token(table.rms_norm, x=1, gate=1)
rotary = _by_token(table.rotary, broadcast=("cos", "sin"), q=2, k=2, cos=1, sin=1, v=2, slots=0)
route = _by_token(table.route, logits=1)
stream_norm = _by_token(table.stream_norm, streams=2)
swiglu = _by_token(table.swiglu, gate=1, up=1)
write_streams = _by_token(table.write_streams, streams=2, x=1, gates=1)
