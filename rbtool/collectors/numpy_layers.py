"""Running a small network's first layers on NumPy, where torch's overhead exceeds the arithmetic.

docs/collectors.md says what this gains.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from rbtool.data.steps import Array

# Above this, torch is as fast, and NumPy's BLAS would start threads of its own.
_MOST_MULTIPLICATIONS = 1 << 17
_ZERO = np.zeros((), np.float32)

_Layer = Callable[[Array], Array]
_ACTIVATIONS: dict[type, _Layer] = {
    nn.ReLU: lambda values: np.maximum(values, _ZERO),
    nn.Tanh: np.tanh,
    nn.Identity: lambda values: values,
}


def with_numpy_layers(policy: Any, example: Array) -> Callable[[Array], Any] | None:
    """Return the policy as a function of arrays like this one, or None if NumPy cannot run it.

    It reads the weights where they now lie, so make it anew once the user's code has had a turn.
    """
    if type(policy) is not nn.Sequential or not _runs_as_written(policy) or _is_intercepted():
        return None
    if example.dtype != np.float32 or not example.ndim or not example.size:
        return None
    modules, width = list(policy), example.shape[-1]
    rows = example.size // width
    layers: list[_Layer] = []
    for module in modules:
        if type(module) not in (nn.Linear, *_ACTIVATIONS) or not _runs_as_written(module):
            break
        if type(module) in _ACTIVATIONS:
            layers.append(_ACTIVATIONS[type(module)])
        elif isinstance(module, nn.Linear) and _is_small_and_plain(module, rows, width):
            layers.append(_linear(module))
            width = len(module.weight)
        else:
            break
    rest = modules[len(layers) :]

    def forward(values: Any) -> Any:
        for layer in layers:
            values = layer(values)
        if rest:
            values = torch.from_numpy(values)
            for module in rest:
                values = module(values)
        return values

    return forward if layers else None


class _Hooks:
    """The forward hooks that are added through some functions, as they are at any moment."""

    def __init__(self, *registrars: Callable[..., RemovableHandle]) -> None:
        # Torch does not list hooks, but the handle of a new one leads to the table of all.
        self._tables = []
        for register in registrars:
            with register(lambda *_: None) as handle:
                self._tables.append(handle.hooks_dict_ref)

    def are_absent(self) -> bool:
        return all(table() == {} for table in self._tables)


_GLOBAL_HOOKS = _Hooks(register_module_forward_pre_hook, register_module_forward_hook)
_MODULE_HOOKS: WeakKeyDictionary[nn.Module, _Hooks] = WeakKeyDictionary()


def _runs_as_written(module: nn.Module) -> bool:
    if (hooks := _MODULE_HOOKS.get(module)) is None:
        hooks = _Hooks(module.register_forward_pre_hook, module.register_forward_hook)
        _MODULE_HOOKS[module] = hooks
    return hooks.are_absent() and "forward" not in vars(module)


def _is_intercepted() -> bool:
    return not _GLOBAL_HOOKS.are_absent() or torch.is_autocast_enabled("cpu")


def _is_small_and_plain(linear: nn.Linear, rows: int, width: int) -> bool:
    weight, bias = linear.weight, linear.bias
    return (
        _is_plain(weight)
        and (bias is None or _is_plain(bias))
        and weight.shape[1:] == (width,)
        and rows * weight.numel() <= _MOST_MULTIPLICATIONS
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is nn.Parameter and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype is torch.float32


def _linear(linear: nn.Linear) -> _Layer:
    # Calling `numpy()` would stop the user's tensor from ever being resized.
    weight = np.from_dlpack(linear.weight.detach()).T
    if linear.bias is None:
        return lambda values: values.dot(weight)
    bias = np.from_dlpack(linear.bias.detach())
    return lambda values: values.dot(weight) + bias
