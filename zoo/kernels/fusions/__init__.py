"""Work that the Triton backend does in fewer launches than the ops and PyTorch would take.

A fusion has a definition in PyTorch, with which `zoo check` compares it, and a Triton form. It has no gradient, and is
not public. A layer uses one only if `Kernels.can_fuse` allows it, and otherwise calls the ops. Only `choose_tokens` has
a CPU kernel too, and `shortlist_cpu.py` makes the logits that it reads cheaper there.
"""

import importlib
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from zoo.kernels.backends import resolve_backend
from zoo.kernels.fusions import definitions, sampling
from zoo.kernels.library import without_autocast

P = ParamSpec("P")
R = TypeVar("R")


class Fusion(Generic[P, R]):
    def __init__(
        self, definition: Callable[P, R], module: str, check: Callable[..., None] | None = None, cpu_module: str = ""
    ) -> None:
        """`module` has the Triton form, under the definition's name. It is imported at the first call."""
        self._cpu_module = f"zoo.kernels.{cpu_module}" if cpu_module else None
        self._definition = definition
        self._module = f"zoo.kernels.{module}"
        self._check = check

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        resolve_backend("triton", first.device)
        if self._check:
            self._check(*args, **kwargs)
        function = getattr(importlib.import_module(self._module), self._definition.__name__)
        return without_autocast(first.device, function, *args, **kwargs)

    def using(self, backend: str) -> Callable[P, R]:
        if backend == "cpu" and self._cpu_module:
            return getattr(importlib.import_module(self._cpu_module), self._definition.__name__)
        return {"reference": self._definition, "triton": self.__call__}[backend]


project = Fusion(definitions.project, "ops.project.gpu", definitions.check_project)
experts = Fusion(definitions.experts, "ops.experts.gpu", definitions.check_experts)
layer_norm = Fusion(definitions.layer_norm, "fusions.layer_norm_gpu", definitions.check_layer_norm)
log_probabilities = Fusion(
    definitions.log_probabilities, "fusions.log_probabilities_gpu", definitions.check_log_probabilities
)
choose_tokens = Fusion(sampling.choose_tokens, "fusions.sampling_gpu", cpu_module="fusions.sampling_cpu")

FUSIONS: dict[str, Fusion[..., Any]] = {
    "fused project": project,
    "fused experts": experts,
    "layer_norm": layer_norm,
    "log_probabilities": log_probabilities,
    "choose_tokens": choose_tokens,
}
