"""An ensemble's matrix products, on whichever of torch's two libraries is faster for them.

Torch gives float32 to MKL, which uses AVX-512 on Intel's processors alone. On AMD's that have it,
oneDNN multiplies twice as fast. Elsewhere the two are level, and oneDNN's calls cost more.
"""

import math
from typing import Any

import torch
from torch import Tensor

ONEDNN_LINEAR: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
"""The operator that torch's compiler calls for a linear layer, or None in a build without it."""
# Only AMD's processors have SSE4a.
_IS_ONEDNN_FASTER = ONEDNN_LINEAR is not None and all(
    torch.cpu.get_capabilities().get(feature) for feature in ("avx512_f", "sse4a")
)
# A smaller product does not win back the call and the copy of its result.
_FEWEST_MULTIPLICATIONS = 2**23
# oneDNN compiles and keeps a kernel for each shape, so it is given only round ones, which recur.
_ROUND_SIDE = 64


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return [members, a, b] @ [members, b, c], plus a bias of [members, 1, c]."""
    if _IS_ONEDNN_FASTER and _suits_onednn(left, right) and torch.backends.mkldnn.enabled:
        result: Tensor = _OneDnnProduct.apply(left, right, bias)
        return result
    return left.bmm(right) if bias is None else torch.baddbmm(bias, left, right)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    sides = (*left.shape[1:], right.shape[2])
    pays = math.prod(sides) >= _FEWEST_MULTIPLICATIONS and math.gcd(*sides) % _ROUND_SIDE == 0
    return pays and left.is_cpu and left.dtype == torch.float32


class _OneDnnProduct(torch.autograd.Function):
    """oneDNN's linear layer for each member, with the gradient that torch does not give it."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(left, right)
        # oneDNN takes a thousand times as long over weights that have gaps in memory.
        weights = [one.mT if one.is_contiguous() else one.mT.contiguous() for one in right]
        biases = [None] * len(left) if bias is None else bias[:, 0]
        members = zip(left, weights, biases, strict=True)
        return torch.stack([ONEDNN_LINEAR.default(*one, "none", [], "") for one in members])

    @staticmethod
    def backward(context: Any, at_result: Tensor) -> tuple[Tensor | None, ...]:
        left, right = context.saved_tensors
        for_left, for_right, for_bias = context.needs_input_grad
        return (
            product(at_result, right.mT) if for_left else None,
            product(at_result.mT, left).mT if for_right else None,
            at_result.sum(dim=1, keepdim=True) if for_bias else None,
        )
