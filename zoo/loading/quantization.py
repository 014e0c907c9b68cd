"""Quantising a network's weights as they are read.

An error in a weight counts as much as the input that it meets is large. Without calibration, that is estimated from the
weights alone: from the norm before a branch, and from the projections that feed a later one.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zoo.checkpoint.assignment import Assignment, Chunk, Destination
from zoo.kernels.formats import affine
from zoo.kernels.quantized import Matrix, Quantized, map_parts, quantize
from zoo.models.layers.norms import RMSNorm
from zoo.models.layers.weights import Role
from zoo.models.network import Network

Feedback = Callable[[int | None], Tensor | None]  # for a weight or one of its experts: see `affine.encode`


def encode(weight: Tensor, format: str) -> Matrix:
    """A matrix or a stack in any format that a recipe gives, with nothing known of its inputs."""
    if format not in affine.PACKINGS:
        return quantize(weight, format)
    rows = affine.encode(weight.cpu().flatten(0, -2), format)
    return map_parts(lambda part: part.unflatten(0, weight.shape[:-1]).to(weight.device), rows)


class Quantizer:
    """Takes the weights of a network whose norms are filled, those of each block in their order."""

    def __init__(self, network: Network, formats: Mapping[str, str]) -> None:
        self.formats = formats
        self._final_norm = network.decoder.norm
        self._parent = {child: module for module in network.modules() for child in module.children()}
        self._norm_before = {
            module: block.get_submodule(norm)
            for block in network.decoder.layers
            for branch, norm in getattr(block, "norm_before", {}).items()
            if hasattr(block, branch)
            for module in block.get_submodule(branch).modules()
        }
        self._energies: dict[nn.Module, list[Tensor]] = {}  # the mean squares of the outputs of each owner's weights

    def quantize(self, assignment: Assignment, destination: Destination, feedback: Feedback | None = None) -> Matrix:
        format, role = self.formats[assignment.name], assignment.declaration.role
        is_table = role in (Role.HEAD, Role.EMBEDDING)
        importance, energies = self._importance(assignment), torch.empty(assignment.shape[:-1])

        def convert(chunk: Chunk) -> Quantized:
            stored: Any = chunk.matrix
            rows = stored.float()
            weights = importance if importance.dim() == 1 else importance[chunk.expert]
            if is_table:  # Hidden states are large in the channels where a table is.
                weights = weights * rows.square().mean(0)
            else:
                of_matrix = energies if chunk.expert is None else energies[chunk.expert]
                of_matrix[chunk.first_row :][: len(rows)] = rows.square() @ weights
            if format not in affine.PACKINGS:
                return quantize(stored, format)
            return affine.encode(rows, format, weights, feedback(chunk.expert) if feedback else None)

        weight = assignment.assemble(destination, convert)
        if not is_table:
            self._energies.setdefault(assignment.owner, []).append(energies)
        return weight

    def _importance(self, assignment: Assignment) -> Tensor:
        """An estimate of the mean square of each input: [K], or [E, K] for the second product of experts."""
        owner, declaration, depth = assignment.owner, assignment.declaration, assignment.shape[-1]
        if declaration.fed_by:
            feeders = [owner if name == "." else self._parent[owner].get_submodule(name) for name in declaration.fed_by]
            if all(feeder in self._energies for feeder in feeders):
                energies = torch.cat([part for feeder in feeders for part in self._energies.pop(feeder)], -1)
                return energies.unflatten(-1, (-1, depth)).prod(-2)
        elif not (declaration.split and declaration.split.gives_term):
            is_table = declaration.role in (Role.HEAD, Role.EMBEDDING)
            norm = self._final_norm if is_table else self._norm_before.get(owner)
            if isinstance(norm, RMSNorm) and norm.weight.shape == (depth,):
                return (norm.weight.cpu().float() + norm.zero_centered).square()
        return torch.ones(depth)
