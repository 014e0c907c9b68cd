"""The parts of a block that read the residual stream and add to it."""

from typing import Any

from torch import Tensor, nn

from zoo.models.layers.norms import RMSNorm
from zoo.models.revision import is_untouched


class Branch(nn.Module):
    """A part of a block that adds to the residual stream, such as attention or an MLP. A subclass writes `compute`.

    On a mesh, every path through it must end in a projection that is split by inputs. It sums the ranks' terms.
    `working_width`, the values for each token that it holds at once, sharpens the estimates of memory if it is set.
    A class that sets `takes_norm` may be given the keyword `norm`, which it passes to `project` with x.
    """

    working_width: int | None = None
    takes_norm = False
    _compute_as_declared: Any = None
    ranks: Any = None  # `parallel.mesh.Ranks`, if its weights are divided

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "compute" in vars(cls) and "takes_norm" not in vars(cls):  # What its base promised does not hold for it.
            cls.takes_norm = False
        cls._compute_as_declared = staticmethod(cls.compute)

    @classmethod
    def _is_as_declared(cls) -> bool:
        """False once `compute` has been patched. A patch expects what the branch would be given without fusions."""
        return cls.compute is cls._compute_as_declared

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


def add_residual(residual: Tensor | None, layer: nn.Module, *args: Any, norm: nn.Module | None = None) -> Tensor:
    """`residual + layer(*args)`, for a `Branch` or a `Linear`, or `layer(*args)` alone if `residual` is None.

    `norm` is applied to the first argument. The layer's own kernels do the sum, and in a GPU's decode step the norm,
    unless a hook or a patch has to see what lies between.
    """
    keywords: dict[str, Any] = {}
    if norm is not None and _can_leave_to(layer, norm, args[0]):
        keywords["norm"] = norm
    elif norm is not None:
        args = norm(args[0]), *args[1:]
    if residual is None:
        return layer(*args, **keywords)
    return layer(*args, residual=residual, **keywords) if is_untouched(layer) else residual + layer(*args)


def _can_leave_to(layer: nn.Module, norm: nn.Module, x: Tensor) -> bool:
    """With more than one row, every program of a product would repeat the norm, which costs more than its launch."""
    if type(norm) is not RMSNorm or not norm.kernels.can_fuse(x) or x.shape[0] != 1:
        return False
    takes_it = isinstance(layer, Branch) and layer.takes_norm and layer._is_as_declared()
    return takes_it and is_untouched(layer) and is_untouched(norm)
