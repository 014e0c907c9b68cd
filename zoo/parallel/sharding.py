"""Dividing a network among the ranks of a mesh, as its layers have declared."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.errors import InputError, UnsupportedError
from zoo.kernels.format import FORMATS
from zoo.kernels.quantized import Matrix, concatenate, contiguous, take_columns
from zoo.models.layers.branch import Branch
from zoo.models.layers.linear import Linear
from zoo.models.layers.split import WHOLE, Split
from zoo.models.layers.state import states_of
from zoo.models.layers.weights import Role, declarations_of
from zoo.models.network import Network


@dataclass(frozen=True)
class Cut:
    """A split, among a given number of ranks."""

    split: Split
    ranks: int

    @property
    def parts(self) -> int:
        """With fewer parts than ranks, neighbouring ranks hold the same one."""
        return min(self.ranks, self.split.count) if self.split.repeated else self.ranks

    def part_of(self, rank: int) -> int:
        return rank * self.parts // self.ranks

    def shape_of_part(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(size // self.parts if axis == self.split.axis else size for axis, size in enumerate(shape))

    def take(self, whole: Matrix, rank: int, *, whole_rows: bool = False) -> Matrix:
        """This rank's part: a view if it is contiguous, and else a copy. `whole_rows` is for `take_columns`."""
        if self.parts == 1:
            return whole
        axis = self.split.axis - len(whole.shape)
        pieces, start = [], 0
        for length in self.section_lengths(whole.shape):
            place = start + self.part_of(rank) * length // self.parts, length // self.parts
            is_one_range = axis == -1 and len(self.split.sections) == 1
            pieces.append(
                take_columns(whole, *place, whole_rows=whole_rows) if is_one_range else whole.narrow(axis, *place)
            )
            start += length
        return contiguous(concatenate(pieces, axis) if len(pieces) > 1 else pieces[0])

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        by_part = [part.split(self.section_lengths(part.shape), self.split.axis) for part in parts]
        return torch.cat([piece for section in zip(*by_part, strict=True) for piece in section], self.split.axis)

    def section_lengths(self, shape: Sequence[int]) -> list[int]:
        return [shape[self.split.axis] * share // sum(self.split.sections) for share in self.split.sections]


def cut_of(module: nn.Module, attribute: str, ranks: int) -> Cut:
    declaration = declarations_of(module).get(attribute)
    return Cut((declaration and declaration.split) or WHOLE, ranks)


def require_divisible(network: Network, ranks: int) -> None:
    """Raise unless every layer has said how it divides, and the sizes divide among this many ranks."""
    _require_declarations(network)
    if obstacle := _obstacle(network, ranks):
        sizes = range(1, network.config.num_attention_heads + 1)
        working = ", ".join(str(size) for size in sizes if not _obstacle(network, size))
        raise InputError(f"{obstacle} do not divide among {ranks} ranks; a mesh of {working} would work")


def divide(network: Network, ranks: int) -> list[Branch]:
    """Give the states and biases their shares, and return the branches whose terms have to be summed."""
    for module in network.modules():
        for attribute, state in states_of(module).items():
            shape = Cut(state.split or WHOLE, ranks).shape_of_part(state.shape)
            setattr(module, attribute, dataclasses.replace(state, shape=shape))
        if isinstance(module, Linear) and cut_of(module, "weight", ranks).split.gives_term:
            module.bias_share = 1 / ranks
    return [part for _, part in _parts(network) if isinstance(part, Branch) and _is_divided(part)]


def _parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost branches, and the modules that are in none."""
    yield path, module
    if not isinstance(module, Branch):
        for name, child in module.named_children():
            yield from _parts(child, f"{path}.{name}".lstrip("."))


def _splits(module: nn.Module) -> dict[str, Split | None]:
    """What this one module has declared of its weights and states, by their attributes."""
    declared = {**declarations_of(module), **states_of(module)}
    return {attribute: declaration.split for attribute, declaration in declared.items()}


def _is_divided(branch: nn.Module) -> bool:
    return any(split not in (None, WHOLE) for module in branch.modules() for split in _splits(module).values())


def _require_declarations(network: Network) -> None:
    def refuse(reason: str) -> UnsupportedError:
        return UnsupportedError(f"{type(network).__name__} cannot be loaded on a mesh: {reason}")

    in_blocks = set(network.decoder.layers.modules())
    for path, module in network.named_modules():
        for attribute, split in _splits(module).items():
            if split is None and module in in_blocks:
                raise refuse(f"{path}.{attribute} does not say how it is divided; give it split=, or Split.whole()")
    for path, part in _parts(network):
        if not isinstance(part, Branch):
            for attribute, split in _splits(part).items():
                if split not in (None, WHOLE):
                    raise refuse(f"{path}.{attribute} is divided, and is in no Branch that would sum the ranks' terms")
            continue
        splits = [split for module in part.modules() for split in _splits(module).values() if split]
        if _is_divided(part) and not any(split.gives_term for split in splits):
            raise refuse(f"{path} is divided, and none of its projections is split by inputs")


def _obstacle(network: Network, ranks: int) -> str | None:
    """Describes the first units that do not divide."""
    block = FORMATS["fp8"].block[0]
    for module in network.modules():
        for attribute, split in _splits(module).items():
            cut = Cut(split or WHOLE, ranks)
            units = f"the {cut.split.count} {cut.split.noun}"
            if cut.split.count % cut.parts or ranks % cut.parts:
                return units
            declaration = declarations_of(module).get(attribute)
            is_quantized = declaration and declaration.role not in (None, Role.ROUTER) and not declaration.precise
            if network.config.fp8 and is_quantized and cut.parts > 1:
                lengths = cut.section_lengths(getattr(module, attribute).shape)
                if any(length // cut.parts % block for length in lengths):
                    return f"{units}, in FP8's blocks of {block},"
    return None
