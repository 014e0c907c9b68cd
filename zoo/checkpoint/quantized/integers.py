"""Integer codes of 4 or 8 bits with scales and zero points, as AWQ, GPTQ and compressed-tensors store them.

| | Codes, in int32 words | Scales | Zero points, in words |
| --- | --- | --- | --- |
| AWQ | `qweight` [in, out / 8], in AWQ_ORDER | `scales` [groups, out] | `qzeros` [groups, out / 8], the same |
| GPTQ | `qweight` [in / 8, out] | `scales` [groups, out] | `qzeros` [groups, out / 8] |

compressed-tensors has those of GPTQ transposed, as `weight_packed`, `weight_scale` and `weight_zero_point`.
The table is for 4 bits. With act-order, `g_idx` gives each input its group; the columns are then sorted by group.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.checkpoint.quantized.companions import Companions, expect_shape, stated_shape
from zoo.checkpoint.readable import DerivedTensor
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, UnsupportedError
from zoo.fields import Fields
from zoo.kernels.format import FORMATS
from zoo.kernels.formats import zero_point
from zoo.kernels.quantized import Matrix, Quantized
from zoo.models.config.quantization import gptq_version

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that each of its eight outputs takes
_WORDS = ("I32",)


@dataclass(frozen=True)
class _Stored:
    """One weight, whichever tool wrote it. Each function takes a range of rows."""

    shape: tuple[int, int]
    bits: int
    groups: int
    sources: Sequence[StoredTensor]  # the codes, the scales and any others
    codes: Callable[[slice], Tensor]  # bytes [rows, in * bits / 8], in the order of the columns
    scales: Callable[[slice], Tensor]  # [rows, groups]
    zeros: Callable[[slice], Tensor] | None  # the same, unsigned. None if they are all in the middle.
    group_of_column: StoredTensor | None = None
    signed: bool = False


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The integers of each row of words or bytes, a byte each."""
    raw = packed.contiguous().view(torch.uint8)
    return raw if bits == 8 else torch.stack([raw & 15, raw >> 4], -1).flatten(-2)


def _packed(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes.contiguous()
    codes = F.pad(codes, (0, 1)) if codes.shape[1] % 2 else codes
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


def _width(name: str, words: int, count: int) -> int:
    """The bits of each of `count` integers that fill so many words."""
    for bits in (4, 8):
        if words == math.ceil(count * bits / 32):
            return bits
    raise UnsupportedError(f"{name} has about {32 * words / count:.0f} bits for each number; zoo reads 4 and 8")


def _awq(values: StoredTensor, companions: Companions) -> _Stored:
    scales, zeros = companions.require("scales", axes=2), companions.require("qzeros", _WORDS)
    (groups, count), depth = scales.shape, values.shape[0]
    expect_shape(values, (depth, math.ceil(count / 8)))
    expect_shape(zeros, (groups, math.ceil(count / 8)))

    def by_output(tensor: StoredTensor, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(count)
        nibbles = _unpacked(tensor.raw()[:, start // 8 : math.ceil(stop / 8)], 4)
        return nibbles.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T[start % 8 :][: stop - start]

    return _Stored(
        (count, depth), 4, groups, [values, scales, zeros],
        lambda rows: _packed(by_output(values, rows), 4), lambda rows: scales.raw().T[rows],
        functools.partial(by_output, zeros),
    )  # fmt: skip


def _gptq(values: StoredTensor, companions: Companions, zeros_are_lowered: bool) -> _Stored:
    scales, zeros = companions.require("scales", axes=2), companions.require("qzeros", _WORDS, axes=2)
    groups, count = scales.shape
    bits = _width(zeros.name, zeros.shape[1], count)
    expect_shape(values, (values.shape[0], count))
    expect_shape(zeros, (groups, zeros.shape[1]))
    order = companions.require("g_idx", ("I32", "I64"), axes=1) if "g_idx" in companions else None
    depth = order.shape[0] if order else values.shape[0] * 32 // bits
    expect_shape(values, (math.ceil(depth * bits / 32), count))
    # The first version stores each word less 1 in every place, so a zero of 0 has borrowed from its neighbour.
    ones = (0x11111111 if bits == 4 else 0x01010101) * zeros_are_lowered
    return _Stored(
        (count, depth), bits, groups, [values, scales, zeros, *filter(None, [order])],
        lambda rows: values.raw()[:, rows].T.contiguous().view(torch.uint8), lambda rows: scales.raw().T[rows],
        lambda rows: _unpacked(zeros.raw() + ones, bits)[:, :count].T[rows], order,
    )  # fmt: skip


def _compressed_tensors(values: StoredTensor, companions: Companions) -> _Stored:
    """Packed into words with the middle code added, or as signed bytes."""
    scales, signed = companions.require("weight_scale"), values.format == "I8"
    sources, (count, depth), bits = [values, scales], values.shape, 8
    if not signed:
        sources.append(companions.require("weight_shape", ("I32", "I64")))
        count, depth = stated_shape(sources[-1], 2)
        bits = _width(values.name, values.shape[1], depth)
        expect_shape(values, (count, values.shape[1]))
    groups = scales.shape[1] if len(scales.shape) == 2 and scales.size else 1
    by_group = (), (1,), (1, 1), (count, groups)
    expect_shape(scales, *by_group)

    def spread(tensor: Tensor, rows: slice) -> Tensor:
        return tensor.view(-1, groups).expand(count, groups)[rows]

    def read_zeros(tensor: StoredTensor, rows: slice) -> Tensor:
        if tensor.format == "I8":
            return spread(tensor.raw().int() + (1 << bits - 1), rows)
        return _unpacked(tensor.raw().T, bits).T[:count][rows]

    zeros = order = None
    if "weight_zero_point" in companions:
        sources.append(zeros := companions.require("weight_zero_point", ("I32", "I8")))
        expect_shape(zeros, scales.shape if zeros.format == "I8" else (math.ceil(count * bits / 32), groups))
    if "weight_g_idx" in companions:
        sources.append(order := companions.require("weight_g_idx", ("I32", "I64")))
        expect_shape(order, (depth,))
    return _Stored(
        (count, depth), bits, groups, sources,
        lambda rows: values.raw()[rows].view(torch.uint8), lambda rows: spread(scales.raw(), rows),
        functools.partial(read_zeros, zeros) if zeros else None, order, signed,
    )  # fmt: skip


def _group_sizes(settings: Any) -> Iterator[int]:
    """Every group size that the settings name, at any depth."""
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        yield from [value] if key in ("group_size", "q_group_size") and isinstance(value, int) else _group_sizes(value)


class Reader:
    """Reads the integer weights of one checkpoint."""

    def __init__(self, settings: Fields, stored: Sequence[StoredTensor]) -> None:
        self._settings = settings
        self._stored = stored

    @functools.cached_property
    def _has_act_order(self) -> bool:
        """Decided for all weights at once, since the experts of a block must be alike."""
        orders = (
            tensor for tensor in self._stored if tensor.name.endswith("g_idx") and tensor.format in ("I32", "I64")
        )
        return any(bool((order.copy().flatten().diff() < 0).any()) for order in orders)

    def read(self, values: StoredTensor, companions: Companions) -> DerivedTensor | None:
        attribute = values.name.rpartition(".")[2]
        if attribute == "weight" and not (values.format == "I8" and "weight_scale" in companions):
            return None
        companions.require(attribute, ("I8",) if attribute == "weight" else _WORDS, axes=2)
        method = self._settings.text("quant_method", "").lower()
        if attribute != "qweight":
            stored = _compressed_tensors(values, companions)
        elif method == "awq":
            stored = _awq(values, companions)
        elif method == "gptq":
            stored = _gptq(values, companions, zeros_are_lowered=gptq_version(self._settings).lower() == "gptq")
        else:
            raise CheckpointError(
                f'{values.name} is from AWQ or GPTQ, and config.json has no "quantization_config" whose "quant_method" '
                "says which; add it from the checkpoint's quantize_config.json or quant_config.json"
            )
        return self._derive(companions.name("weight"), stored)

    def _group_size(self, name: str, stored: _Stored) -> int:
        depth, smallest = stored.shape[1], zero_point.GROUPS[-1]
        if stored.groups == 1:
            return math.ceil(depth / zero_point.GROUPS[0]) * zero_point.GROUPS[0]
        sizes = [*_group_sizes(self._settings.values), depth // stored.groups]
        size = next((size for size in sizes if size > 0 and math.ceil(depth / size) == stored.groups), None)
        if size is None:
            raise CheckpointError(f"{name} has {stored.groups} groups of {depth} inputs, which no group_size gives")
        if size % smallest:
            raise UnsupportedError(f"{name} has groups of {size}; zoo reads multiples of {smallest}, and whole rows")
        return size

    def _derive(self, name: str, stored: _Stored) -> DerivedTensor:
        depth, bits, group = stored.shape[1], stored.bits, self._group_size(name, stored)
        format = FORMATS[zero_point.format_name(bits, next(size for size in zero_point.GROUPS if not group % size))]
        if stored.zeros is None and (stored.signed or (bits, format.group) == (4, 32)):  # Zeros would only take room.
            format = FORMATS[f"int{bits}"]
        flip = 0 if stored.signed == (format.packing is None) else 0x88 if bits == 4 else 0x80
        reordered = stored.group_of_column is not None and self._has_act_order
        row_bytes, blocks = format.shapes(stored.shape)[0][1], math.ceil(depth / format.group)

        def reader(rows: slice) -> Matrix:
            codes, order = stored.codes(rows), _column_order(stored.group_of_column, group)
            if order is not None and reordered:
                codes = _packed(_unpacked(codes, bits)[:, order], bits)
            codes = codes if codes.shape[1] == row_bytes else F.pad(codes, (0, row_bytes - codes.shape[1]))
            scales = stored.scales(rows)[..., None]
            if format.packing:
                zeros = stored.zeros(rows)[..., None] if stored.zeros else torch.full_like(scales, 1 << bits - 1)
                scales = torch.cat([scales, zeros.to(scales.dtype)], -1)
            if group > format.group:
                scales = scales.repeat_interleave(group // format.group, 1)[:, :blocks]
            values = (codes ^ flip if flip else codes).view(format.value_dtype)
            columns = order[None] if order is not None and reordered else None
            return Quantized(values, scales.flatten(1).contiguous(), depth, format.name, columns)

        converts = bool(flip) or reordered or stored.sources[0].name.endswith("qweight")
        return DerivedTensor(
            name, stored.shape, stored.sources[1].dtype, stored.sources, reader,
            quantization=format.name, reordered=reordered, converts=converts,
        )  # fmt: skip


def _column_order(group_of_column: StoredTensor | None, group: int) -> Tensor | None:
    """The columns, sorted by their groups."""
    if group_of_column is None:
        return None
    groups, order = group_of_column.copy().sort(stable=True)
    is_unset = bool((groups == -1).all())  # as compressed-tensors leaves it without act-order
    if not is_unset and not torch.equal(groups.long(), torch.arange(len(groups)) // group):
        raise CheckpointError(f"{group_of_column.name} does not give {group} inputs to each group; it is damaged")
    return order
