"""One projection of all experts, with the LoRA that peft may have put on it kept as two factors.

For the length of a call, peft parametrises the stack as `weight + scaling * B @ A`. Reading that sum copies every
expert, and its gradient is as large again. Multiplying the rows by the factors needs neither. PyTorch still forms the
sum once in each call, to check the parametrisation, and drops it.
"""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from zoo import kernels

_PEFTS_FACTORS = "peft.tuners.lora.layer._LoraFactorsProxy"


@dataclass(frozen=True)
class Stack:
    weight: Tensor  # [E, out, in]
    factors: tuple[Tensor, ...] = ()  # none, or A [E, rank, in] and the scaled B [E, out, rank]

    @classmethod
    def read(cls, experts: Any, name: str) -> Self:
        """Any other parametrisation, such as that of several adapters at once, is evaluated by PyTorch as usual."""
        if is_parametrized(experts, name):
            steps = experts.parametrizations[name]
            if [f"{type(step).__module__}.{type(step).__name__}" for step in steps] == [_PEFTS_FACTORS]:
                lora = steps[0]
                return cls(steps.original, (lora.rhs.contiguous(), (lora.lhs * lora.scaling).contiguous()))
        return cls(getattr(experts, name))

    def multiply(self, backend: str, rows: Tensor, counts: Tensor) -> Tensor:
        """The first `counts[0]` rows meet the first expert, and so on."""
        grouped_project = kernels.grouped_project.using(backend)
        out = grouped_project(rows, self.weight, counts)
        if not self.factors:
            return out
        a, b = self.factors
        return out + grouped_project(grouped_project(rows, a, counts), b, counts)
