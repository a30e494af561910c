"""Recording some work on the CPU as a list of kernel calls, as a CUDA graph does on a GPU.

Most of a small update's time goes to Python, to autograd, and to making views and new tensors. A
replay has none of those. Each call has fixed arguments, and writes to memory that was set aside.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rbtool.models.products import ONEDNN_LINEAR
from rbtool.models.quick_calls import PLAIN_FUNCTIONS, Call, quick_calls

_Kind = TypeVar("_Kind")
_SET_BY_OUT = ("dtype", "layout", "device", "pin_memory")
"""An operator's overload that writes to a given tensor may lack these arguments."""
_aten = torch.ops.aten
_READ_ONLY_A_SHAPE = {_aten.ones_like, _aten.zeros_like, _aten.full_like, _aten.new_zeros}
_SIMPLE_KINDS = {torch.Tag.pointwise, torch.Tag.reduction}
_OTHER_KNOWN_OPERATORS = {
    getattr(_aten, name)
    for name in (
        *("mm", "addmm", "bmm", "baddbmm", "mv", "dot", "cumsum", "sort", "topk"),
        *("empty", "zeros", "ones", "full", "scalar_tensor", "arange", "eye", "fill_", "zero_"),
        *("rand", "randn", "randint", "rand_like", "randn_like", "normal_", "uniform_"),
        *("_to_copy", "copy_", "cat", "stack", "repeat", "flip", "masked_fill_"),
        *("index", "index_select", "gather", "take", "embedding", "select_backward"),
        *("scatter", "scatter_add", "scatter_add_", "slice_backward", "softplus_backward"),
        *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
        *("native_layer_norm", "native_layer_norm_backward", "binary_cross_entropy_with_logits"),
        *("mse_loss", "huber_loss", "smooth_l1_loss", "nll_loss_forward", "nll_loss2d_forward"),
        *("mse_loss_backward", "huber_loss_backward", "smooth_l1_loss_backward"),
        *("nll_loss_backward", "nll_loss2d_backward"),
        *("_foreach_add_", "_fused_adam_", "_fused_adamw_"),
    )
} | {*_READ_ONLY_A_SHAPE, ONEDNN_LINEAR}
"""Some operators change or share memory without declaring it, so only known ones are replayed."""


class CpuGraph:
    """Does some work once, and can then repeat it on whatever its inputs hold by that time."""

    def __init__(self, work: Callable[[], Mapping[str, Tensor]]) -> None:
        with _Recorder() as recorder, _ReadWatcher() as watcher:
            self.results = {name: result.contiguous() for name, result in work().items()}
            """What the work returned. Each replay writes to these same tensors."""
        self.is_repeatable = recorder.is_repeatable and not watcher.saw_a_read
        """False if the work passed values between tensors and Python, made a shape depend on a
        value, or used an operator that is not known here. It has then been done all the same."""
        if self.is_repeatable:
            self._prepare_replays(recorder)

    @torch.inference_mode()
    def replay(self) -> None:
        with np.errstate(all="ignore"):
            for call in self._calls:
                call()

    def _prepare_replays(self, recorder: "_Recorder") -> None:
        results = self.results
        places = {name: recorder.place_of(result) for name, result in results.items()}
        calls, used = _needed_for(list(places.values()), recorder.calls)
        _allot_memory([one for one in recorder.blocks if one in used and one.memory is None])
        self._calls = [quick for call in calls for quick in call.bound()]
        self.results = {name: _in_memory(place) for name, place in places.items()}
        for name, result in results.items():
            self.results[name].copy_(result.detach())


def replayed(work: Callable[[], None]) -> Callable[[], None]:
    """Return a quicker form of some work, whose first call is recorded.

    The work must read and change only tensors that exist before that call.
    """
    graph: CpuGraph | None = None

    def without_results() -> dict[str, Tensor]:
        work()
        return {}

    def repeat() -> None:
        nonlocal graph
        if graph is None:
            graph = CpuGraph(without_results)
        elif graph.is_repeatable:
            graph.replay()
        else:
            work()

    return repeat


@dataclass(eq=False)
class _Block:
    """The memory of a tensor that the work made."""

    size: int
    first_call: int
    last_call: int
    memory: Any = None
    """A constant keeps the memory that it was made in. Others get theirs once all are known."""
    is_constant: bool = False


@dataclass(frozen=True)
class _Place:
    """Stands for a view of a block, so that a recording keeps no such tensor alive."""

    block: _Block
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _KernelCall(NamedTuple):
    kernel: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    made: Sequence[_Block] = ()
    """The blocks that it fills, if that is all it does."""

    def bound(self) -> list[Call]:
        kwargs = {name: _in_memory(value) for name, value in self.kwargs.items()}
        return quick_calls(self.kernel, *_in_memory(self.args), **kwargs)


class _Recorder(TorchDispatchMode):
    """Sees every operator that torch runs in this thread, those of a backward pass included."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_KernelCall] = []
        self.blocks: list[_Block] = []
        self.is_repeatable = True
        self._block_of = WeakKeyDictionary[torch.UntypedStorage, _Block]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_repeatable and _is_made_of_others(func):
            with self:  # In inference mode these arrive whole, and may or may not give a view.
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        self.is_repeatable = self.is_repeatable and _can_be_replayed(func, args, result)
        if self.is_repeatable and not _only_makes_a_view(func):
            self._note(func, args, kwargs, result)
        return result

    def place_of(self, value: Any) -> Any:
        """Put a `_Place` for each tensor that the work made, and note that it is still needed."""
        if isinstance(value, list | tuple):
            return [self.place_of(member) for member in value]
        if not isinstance(value, Tensor):
            return value
        if (block := self._block_of.get(value.untyped_storage())) is None:
            return value.detach()
        block.last_call = len(self.calls)
        return _Place(block, value.dtype, value.shape, value.stride(), int(value.storage_offset()))

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs = self.place_of(_with_tensors_for_numbers(func, args))
        options = {name: self.place_of(value) for name, value in kwargs.items()}
        given = _all_of(Tensor, [args, *kwargs.values()])
        sources = [self._block_of.get(tensor.untyped_storage()) for tensor in given]
        if func._schema.is_mutable:
            for block in filter(None, sources):
                block.is_constant, block.memory = False, None
            self.calls.append(_KernelCall(func, inputs, options))
            return
        # Autograd, for one, makes the same ones and weights at the start of each backward pass.
        draws = torch.Tag.nondeterministic_seeded in func.tags
        is_constant = not draws and (
            func.overloadpacket in _READ_ONLY_A_SHAPE
            or all(block and block.is_constant for block in sources)
        )
        made = [self._new_block(output, is_constant) for output in _all_of(Tensor, result)]
        if func is not _aten.empty.memory_format:
            outputs = self.place_of(result if isinstance(result, tuple | list) else [result])
            call = _writing_to(outputs, func, inputs, options)
            self.calls.append(call if draws else call._replace(made=made))

    def _new_block(self, tensor: Tensor, is_constant: bool) -> _Block:
        storage, now = tensor.untyped_storage(), len(self.calls)
        block = _Block(storage.nbytes(), now, now, storage if is_constant else None, is_constant)
        self.blocks.append(block)
        self._block_of[storage] = block
        return block


class _ReadWatcher(TorchFunctionMode):
    """Notices the reads of a tensor's values that run no operator, and so pass the recorder."""

    saw_a_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_a_read |= func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        return func(*args, **kwargs or {})


def _all_of(kind: type[_Kind], value: Any) -> Iterator[_Kind]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _all_of(kind, member)


def _is_made_of_others(func: Any) -> bool:
    """Return whether torch would run an operator by calling others. A few have a kernel as well."""
    keys, has_kernel = torch.DispatchKey, func.has_kernel_for_dispatch_key
    return has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)


def _can_be_replayed(func: Any, args: Any, result: Any) -> bool:
    tensors, tags = _all_of(Tensor, [args, result]), {*func.tags}
    if any(one.is_complex() or one.layout != torch.strided for one in tensors):
        return False
    if func is _aten.index.Tensor:  # With a mask, the result's shape depends on values.
        return all(index is None or index.dtype != torch.bool for index in args[1])
    # `lift_fresh` brings in values from Python or NumPy, which may be others the next time.
    if func is _aten.lift_fresh.default or torch.Tag.data_dependent_output in tags:
        return False
    is_known = bool(_SIMPLE_KINDS & tags) or func.overloadpacket in _OTHER_KNOWN_OPERATORS
    return is_known or _only_makes_a_view(func)


def _only_makes_a_view(func: Any) -> bool:
    return func.is_view or func is _aten._unsafe_view.default or torch.Tag.inplace_view in func.tags


def _with_tensors_for_numbers(func: Any, args: Any) -> Any:
    """Wrap the 2 of `x * 2` once, since torch would take longer for that than for the product."""
    if not args or getattr(args[0], "dtype", None) != torch.float32:
        return args
    return [
        torch.tensor(value, dtype=torch.float32)
        if type(value) in (int, float) and isinstance(declared.type, torch.TensorType)
        else value
        for value, declared in zip(args, func._schema.arguments, strict=False)
    ]


def _writing_to(outputs: list[Any], func: Any, args: Any, kwargs: dict[str, Any]) -> _KernelCall:
    """Return a call that puts an operator's results in these places."""
    if func in (_aten._to_copy.default, _aten.clone.default):
        return _KernelCall(_aten.copy_.default, [outputs[0], args[0]], {})
    if None in outputs or (kernel := _overload_with_out(func)) is None:
        return _KernelCall(_copy_results, [outputs, func, *args], kwargs)
    declared = kernel._schema.arguments
    options = {one.name: kwargs[one.name] for one in declared if one.name in kwargs}
    names = (one.name for one in declared if one.is_out)
    return _KernelCall(kernel, args, options | dict(zip(names, outputs, strict=True)))


def _copy_results(outputs: list[Tensor | None], func: Any, *args: Any, **kwargs: Any) -> None:
    found = func(*args, **kwargs)
    for output, result in zip(
        outputs, [found] if isinstance(found, Tensor) else found, strict=True
    ):
        if output is not None:
            output.copy_(result)


@cache
def _overload_with_out(func: Any) -> Any:
    """Return the operator's overload that writes to given tensors, if it has a sound one."""
    # Some others, such as the losses, use their output as scratch space of another size.
    if not (_SIMPLE_KINDS & {*func.tags} or func.overloadpacket in PLAIN_FUNCTIONS):
        return None

    def inputs(overload: Any) -> list[tuple[str, str]]:
        arguments = (one for one in overload._schema.arguments if not one.is_out)
        return [(one.name, str(one.type)) for one in arguments if one.name not in _SET_BY_OUT]

    for name in func.overloadpacket.overloads():
        overload = getattr(func.overloadpacket, name)
        outs = [str(one.type) for one in overload._schema.arguments if one.is_out]
        if set(outs) == {"Tensor"} and inputs(overload) == inputs(func):
            return overload
    return None


def _needed_for(
    results: list[Any], calls: list[_KernelCall]
) -> tuple[list[_KernelCall], set[_Block]]:
    """Return the calls that a replay needs, and the blocks that they and the results use.

    It needs none that gives a constant, or a value that nothing reads, as is true of most losses.
    """
    used = {place.block for place in _all_of(_Place, results)}
    needed = []
    for call in reversed(calls):
        if not call.made or any(block in used and not block.is_constant for block in call.made):
            needed.append(call)
            used |= {place.block for place in _all_of(_Place, [call.args, *call.kwargs.values()])}
    return needed[::-1], used


def _allot_memory(blocks: list[_Block]) -> None:
    """Give each block the memory of one that has just ended, which the cache may still hold."""
    in_use: list[_Block] = []
    ended: list[_Block] = []
    for block in blocks:
        in_use.sort(key=lambda one: -one.last_call)
        while in_use and in_use[-1].last_call < block.first_call:
            ended.append(in_use.pop())
        earlier = next((one for one in reversed(ended) if one.size == block.size), None)
        if earlier is None:
            block.memory = torch.UntypedStorage(block.size)
        else:
            block.memory = earlier.memory
            ended.remove(earlier)
        in_use.append(block)


def _in_memory(value: Any) -> Any:
    """Put a tensor for each `_Place`."""
    if isinstance(value, list):
        return [_in_memory(member) for member in value]
    if not isinstance(value, _Place):
        return value
    tensor = torch.empty(0, dtype=value.dtype)
    return tensor.set_(value.block.memory, value.offset, value.shape, value.strides)
