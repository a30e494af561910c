"""The matrix products of a ReLU network, each on the fastest route that torch offers.

oneDNN fuses the ReLU, and takes bfloat16. In float32 it is twice as fast as torch's default library
on AMD processors with AVX-512, which that library leaves unused there. Elsewhere their products are
level, and oneDNN's calls cost more to start. Any other device or build takes the plain operators.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _onednn_dtypes() -> frozenset[torch.dtype]:
    if not (
        torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        return frozenset()
    capabilities = torch.cpu.get_capabilities()
    # Only AMD's processors have SSE4a.
    pays = {
        torch.float32: capabilities.get("avx512_f") and capabilities.get("sse4a"),
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    }
    return frozenset(dtype for dtype in pays if pays[dtype])


ONEDNN_DTYPES = _onednn_dtypes()
# Starting a oneDNN call costs about as much as this many multiplications.
MIN_ONEDNN_PRODUCTS = 450_000
# A layer with fewer inputs or outputs than this is cheap to transpose on that side.
NARROW = 64


def has_onednn(dtype: torch.dtype) -> bool:
    return dtype in ONEDNN_DTYPES


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(inputs, len(weight)):
        return _onednn_linear(inputs, weight, bias, "none")
    return functional.linear(inputs, weight, bias)


def linear_relu(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _suits_onednn(inputs, len(weight)):
        return _onednn_linear(inputs, weight, bias, "relu")
    return functional.linear(inputs, weight, bias).relu_()


def input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    return gradient * weight if len(weight) == 1 else linear(gradient, weight.t())


def weight_gradient(gradient: Tensor, inputs: Tensor, out: Tensor) -> None:
    """Put gradient.T @ inputs in `out`, which is float32."""
    outputs, features = out.shape
    if inputs.dtype != torch.float32:  # Torch already sends bfloat16 products to oneDNN.
        out.copy_(gradient.t() @ inputs)
    elif not _suits_onednn(inputs, outputs):
        torch.mm(gradient.t(), inputs, out=out)
    # oneDNN's linear layer copies its first operand into row order, so that is the narrow one.
    elif outputs < NARROW:
        out.copy_(linear(gradient.t(), inputs.t()))
    elif features < NARROW:
        out.copy_(linear(inputs.t(), gradient.t()).t())
    else:
        out.copy_(_convolution_weight_gradient(gradient, inputs))


def relu_gradient_(gradient: Tensor, outputs: Tensor) -> Tensor:
    """Zero `gradient`, in place, where a ReLU's `outputs` are zero."""
    torch.ops.aten.threshold_backward.grad_input(gradient, outputs, 0, grad_input=gradient)
    return gradient


def _suits_onednn(inputs: Tensor, outputs: int) -> bool:
    # The default library's overhead is lower only in float32.
    large = inputs.numel() * outputs >= MIN_ONEDNN_PRODUCTS
    return (
        inputs.is_cpu and inputs.dtype in ONEDNN_DTYPES and (large or inputs.dtype != torch.float32)
    )


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, then: str) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, then, [], "")
    return result


def _convolution_weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """A linear layer is a 1x1 convolution, and that is the way to oneDNN's weight gradient."""
    weight = inputs.new_empty(gradient.shape[1], inputs.shape[1], 1, 1)
    images = (rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2) for rows in (gradient, inputs))
    one, zero, only_weight = [1, 1], [0, 0], [False, True, False]
    result: Tensor = torch.ops.aten.convolution_backward.default(
        *images, weight, None, one, zero, one, False, zero, 1, only_weight
    )[1]
    return result.flatten(1)
