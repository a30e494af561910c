"""The quickest way to run one kernel again and again on the same tensors, with the same bits.

Calling one of torch's operators takes longer than most of an update's kernels run. Its plain
function takes about half as long, and NumPy a fraction of that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Call: TypeAlias = Callable[[], Any]

_aten = torch.ops.aten
PLAIN_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    getattr(_aten, name): getattr(Tensor if name.endswith("_") else torch, name)
    for name in (
        *("add", "sub", "mul", "div", "neg", "abs", "pow", "exp", "tanh", "addcmul", "clamp"),
        *("bmm", "baddbmm", "mv", "cat", "stack", "gather", "where", "amin", "argmax", "lt", "gt"),
        *("add_", "mul_", "div_", "relu_", "copy_", "lerp_", "clamp_", "normal_"),
    )
} | {_aten._fused_adam_: torch._fused_adam_}
"""These take the same arguments as their operators."""
_UFUNCS: dict[Any, np.ufunc] = {
    _aten.add: np.add,
    _aten.sub: np.subtract,
    _aten.mul: np.multiply,
    _aten.div: np.divide,
    _aten.neg: np.negative,
    _aten.abs: np.absolute,
    _aten.lt: np.less,
    _aten.le: np.less_equal,
    _aten.gt: np.greater,
    _aten.ge: np.greater_equal,
    _aten.logical_not: np.logical_not,
}
"""IEEE 754 fixes the results of these. Those of a sum or of `exp` differ between libraries."""
# On more values than this, torch wins back the cost of its call.
_MOST_VALUES_FOR_NUMPY = 4096


def quick_calls(kernel: Any, *args: Any, **kwargs: Any) -> list[Call]:
    """Return calls that do what an operator's overload, or any function, does with these arguments.

    Make them under `np.errstate(all="ignore")`, since torch overflows without a warning.
    """
    operator = getattr(kernel, "overloadpacket", None)
    if kernel is _aten._foreach_add_.Scalar:  # This is how Adam counts its steps.
        return [
            call for one in args[0] for call in quick_calls(_aten.add.Scalar, one, args[1], out=one)
        ]
    if operator is _aten.sum:
        return [partial(torch.sum, args[0], *args[1:] or [None], **kwargs)]
    if operator is _aten.mean and (out := kwargs["out"]).dtype == torch.float32 and out.numel():
        total = quick_calls(_aten.sum.IntList_out, *args, **kwargs)
        return total + quick_calls(_aten.div.out, out, args[0].numel() // out.numel(), out=out)
    if list(kwargs) == ["out"] and (call := _on_arrays(operator, args, kwargs["out"])):
        return [call]
    return [partial(PLAIN_FUNCTIONS.get(operator, kernel), *args, **kwargs)]


def _on_arrays(operator: Any, args: tuple[Any, ...], out: Tensor) -> Call | None:
    """Return NumPy's call, if the work is small and NumPy's result is sure to be the same."""
    if operator is _aten.rsub:
        operator, args = _aten.sub, args[::-1]
    elif operator is _aten.pow and type(args[1]) in (int, float) and args[1] in (1, 2):
        operator, args = _aten.mul, (args[0], args[0] if args[1] == 2 else 1)
    if (ufunc := _UFUNCS.get(operator)) is None or len(args) != ufunc.nin:
        return None
    # Each library has its own rules for mixing other dtypes.
    dtypes = {one.dtype for one in (*args, out) if isinstance(one, Tensor)}
    if out.numel() > _MOST_VALUES_FOR_NUMPY or not dtypes <= {torch.float32, torch.bool}:
        return None
    return partial(ufunc, *map(_as_array, (*args, out)))


def _as_array(value: Tensor | float) -> Any:
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.bool if isinstance(value, bool) else torch.float32)
    return value.numpy()
