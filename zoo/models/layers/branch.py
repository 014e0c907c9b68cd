"""The parts of a block that read the residual stream and add to it."""

from typing import Any

from torch import Tensor, nn

from zoo.models.revision import is_untouched


class Branch(nn.Module):
    """A part of a block that adds to the residual stream, such as attention or an MLP. A subclass writes `compute`.

    On a mesh, every path through it must end in a projection that is split by inputs. It sums the ranks' terms.
    `working_width`, the values for each token that it holds at once, sharpens the estimates of memory if it is set.
    """

    working_width: int | None = None
    ranks: Any = None  # `parallel.mesh.Ranks`, if its weights are divided

    def compute(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The output for x [T, H], plus the keyword `residual` unless that is None. Leave the sum to `add_residual`."""
        raise NotImplementedError

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """`compute`, summed over the ranks of a mesh."""
        if self.ranks is None:
            return self.compute(x, *args, **kwargs)
        residual = kwargs.pop("residual", None)
        total = self.ranks.sum_terms(self, x, *args, **kwargs)
        return total if residual is None else residual + total


def add_residual(residual: Tensor | None, layer: nn.Module, *args: Any) -> Tensor:
    """`residual + layer(*args)`, for a `Branch` or a `Linear`, or `layer(*args)` alone if `residual` is None.

    The sum is done in the layer's last kernel, unless a hook or a patch has to see the layer's own output.
    """
    if residual is None:
        return layer(*args)
    return layer(*args, residual=residual) if is_untouched(layer) else residual + layer(*args)
