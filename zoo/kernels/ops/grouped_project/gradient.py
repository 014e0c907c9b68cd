from typing import Any

from torch import Tensor

from zoo.kernels.autograd import Backend, Gradients, Step, node
from zoo.kernels.layout import Matrices
from zoo.kernels.quantized import Matrix, parts


def grouped_project(backend: Backend, x: Tensor, weights: Matrices, counts: Tensor) -> Tensor:
    kernels, stacked = backend.backward("grouped_project"), isinstance(weights, Matrix)
    matrices: Any = weights if stacked else list(weights)  # type: ignore[arg-type]
    leaves = [parts(matrix)[0] for matrix in ([matrices] if stacked else matrices)]
    trained = any(leaf.requires_grad for leaf in leaves)

    def forward(x: Tensor, *leaves: Tensor) -> Any:
        return [backend.forward("grouped_project")(x, matrices, counts)], [x if trained else None, counts, *leaves]

    def backward(step: Step) -> Gradients:
        (x, counts, *leaves), (grad,) = step.kept, step.grads
        of_input = kernels.input_gradient(grad, matrices, counts) if step.wanted[0] else None
        if not trained:
            return of_input, *(None for _ in leaves)
        of_weights = kernels.weight_gradient(grad, x, counts, leaves[0].dtype)
        return of_input, *([of_weights] if stacked else of_weights.unbind())

    return node(forward, backward, x, *leaves)[0]
