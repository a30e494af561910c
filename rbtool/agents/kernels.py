"""The matrix products of a ReLU network, each on the fastest route that torch offers."""

import torch
from torch import Tensor
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_ONEDNN_DTYPES = {torch.float32} if _HAS_ONEDNN else set()
if _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    _ONEDNN_DTYPES.add(torch.bfloat16)


def _on_onednn(inputs: Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype in _ONEDNN_DTYPES


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, then: str) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, then, [], "")
    return result


def linear_relu(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _on_onednn(inputs):
        return _onednn_linear(inputs, weight, bias, "relu")
    return functional.linear(inputs, weight, bias).relu_()


def input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    if _on_onednn(gradient):
        return _onednn_linear(gradient, weight.t(), None, "none")
    return gradient @ weight


def weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    return gradient.t() @ inputs


def relu_gradient_(gradient: Tensor, outputs: Tensor) -> Tensor:
    """Zero `gradient`, in place, where a ReLU's `outputs` are zero."""
    torch.ops.aten.threshold_backward.grad_input(gradient, outputs, 0, grad_input=gradient)
    return gradient
