import torch
from torch import Tensor

from zoo.errors import KernelError
from zoo.kernels.contract import expect


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """Choose each token's experts: an fp32 softmax, then the `top_k` likeliest, with ties to the lower index.

    logits: [T, E]. Returns their probabilities, fp32 [T, top_k], which sum to 1 if `renormalize`, and their indices,
    int32 [T, top_k], likeliest first. A row with a NaN gets NaN probabilities and valid indices.
    """
    chosen = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    shares = logits.float().softmax(1).gather(1, chosen)
    return shares / shares.sum(1, keepdim=True) if renormalize else shares, chosen.to(torch.int32)


def check(logits: Tensor, top_k: int, *, renormalize: bool = True) -> None:
    expect("logits", logits, None, None)
    if not (isinstance(top_k, int) and 1 <= top_k <= logits.shape[1]):
        raise KernelError(f"top_k must be from 1 to the {logits.shape[1]} experts, not {top_k}")
