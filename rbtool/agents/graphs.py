"""Recording an agent's update once, and replaying it without Python.

An update is hundreds of kernels that each take less time to run than to launch from Python. A
graph launches them in a row, but it holds every number and address that it was recorded with.

- `Graphs` decides when to record, when to replay, and when to update in the ordinary way.
- `_CpuRecording` and `_CudaRecording` are one graph. Each reads its batch from a fixed place.
- `AgentMakeup` notices when the agent has changed, so that its graphs no longer hold.
"""

import gc
import math
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from inspect import isfunction
from itertools import accumulate, chain, cycle
from operator import is_
from typing import Any, ClassVar, Protocol, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbtool.errors import InputError, one_line
from rbtool.models.cpu_graph import CpuGraph
from rbtool.models.state import Stateful

# The number of ordinary updates of each kind before it is recorded. They start CUDA's libraries,
# which a recording cannot do, and show that the kind recurs.
REHEARSALS = 3
MOST_GRAPHS = 8
_UPDATES_BETWEEN_LOOKS = 100
# Tensors are aligned as torch aligns its own allocations, so that the same kernels are chosen.
_ALIGNMENT = 512
_PLAIN_TYPES = (type(None), int, float, str, slice, list, tuple, set, dict)
_KNOWN_PACKAGES = {"rbtool", "torch", "gymnasium", "numpy"}


class Recordable(Protocol):
    """What graphs need from an agent. `BaseAgent` describes these members."""

    cuda_graphs: ClassVar[bool | None]
    updates: int

    def run_update(self, batch: TensorDict) -> dict[str, Tensor]: ...

    def graph_phase(self) -> Hashable: ...


class Graphs:
    """An agent's graphs: one for each layout of batch and each phase of the agent."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._makeup: AgentMakeup | None = None
        self._rehearsals = Counter[Hashable]()
        self._recordings: dict[Hashable, _CpuRecording | _CudaRecording] = {}
        self._may_record = True

    def __len__(self) -> int:
        return len(self._recordings)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy an agent without its graphs, since the copy has tensors of its own."""
        return Graphs, (self._device,)

    def step(self, agent: Recordable, batch: TensorDict) -> dict[str, Tensor]:
        """Do what `agent.run_update` does, for a batch on the host or on the device."""
        # An agent that is not recorded may change at every update, and a new snapshot is slow.
        if self._may_record or agent.updates % _UPDATES_BETWEEN_LOOKS == 0:
            self._follow_changes(agent)
        if not self._may_record:
            return self._update(agent, batch)
        entries = batch.items(include_nested=True, leaves_only=True)
        leaves = {key: leaf for key, leaf in entries if isinstance(leaf, Tensor)}
        layout = [(key, leaf.shape, leaf.dtype) for key, leaf in leaves.items()]
        kind = (agent.graph_phase(), *layout)
        if (recording := self._recordings.get(kind)) is not None:
            return recording.replay(list(leaves.values()))
        if self._rehearsals[kind] < REHEARSALS or len(self) == MOST_GRAPHS:
            self._rehearsals[kind] += 1
            return self._update(agent, batch)
        record = self._record_on_cpu if self._device.type == "cpu" else self._record_on_gpu
        return record(agent, kind, leaves, batch.shape)

    def clear(self) -> None:
        """Drop every graph, and so free its memory. Later updates are recorded anew."""
        self._rehearsals.clear()
        self._recordings.clear()

    def _update(self, agent: Recordable, batch: TensorDict) -> dict[str, Tensor]:
        return agent.run_update(batch if self._device.type == "cpu" else batch.to(self._device))

    def _record_on_cpu(
        self, agent: Recordable, kind: Hashable, leaves: Mapping[Any, Tensor], shape: torch.Size
    ) -> dict[str, Tensor]:
        """Make one update and record it. If it cannot be replayed, record no more."""
        self._recordings[kind] = recording = _CpuRecording(agent, leaves, shape)
        if not recording.graph.is_repeatable:
            self._may_record = False
            self.clear()
        return recording.metrics()

    def _record_on_gpu(
        self, agent: Recordable, kind: Hashable, leaves: Mapping[Any, Tensor], shape: torch.Size
    ) -> dict[str, Tensor]:
        """Record an update, and then make it by a replay."""
        with torch.cuda.device(self._device):
            inputs = _StagedBatch(leaves, shape, self._device)
            sibling = cast("_CudaRecording | None", next(iter(self._recordings.values()), None))
            assert self._makeup is not None
            self._recordings[kind] = _CudaRecording(agent, self._makeup, inputs, sibling)
        return self._recordings[kind].replay(list(leaves.values()))

    def _follow_changes(self, agent: Recordable) -> None:
        """Drop every graph if the agent's makeup has changed."""
        if self._makeup is None or not self._makeup.describes(agent):
            self._makeup = AgentMakeup(agent, ignored=("updates", "graphs"))
            self.clear()
            wanted = agent.cuda_graphs
            self._may_record = self._makeup.is_built_in() if wanted is None else wanted


class _CpuRecording:
    """One recorded update. Recording it is a real update, on the batch with these leaves."""

    def __init__(self, agent: Recordable, leaves: Mapping[Any, Tensor], shape: torch.Size) -> None:
        self._leaves = [leaf.detach().clone() for leaf in leaves.values()]
        batch = TensorDict(dict(zip(leaves, self._leaves, strict=True)), shape)
        self.graph = CpuGraph(lambda: agent.run_update(batch))

    @torch.no_grad()
    def replay(self, leaves: list[Tensor]) -> dict[str, Tensor]:
        _copy_each(self._leaves, leaves)
        self.graph.replay()
        return self.metrics()

    def metrics(self) -> dict[str, Tensor]:
        """Return copies, since the next replay writes to the same places."""
        return {name: value.clone() for name, value in self.graph.results.items()}


class _CudaRecording:
    """One recorded update. Recording runs no kernel, so it learns and draws nothing.

    Args:
        sibling: Another recording of the agent. They never run at once, so they share memory.
    """

    def __init__(
        self,
        agent: Recordable,
        makeup: "AgentMakeup",
        inputs: "_StagedBatch",
        sibling: "_CudaRecording | None",
    ) -> None:
        self._inputs, self._graph = inputs, torch.cuda.CUDAGraph()
        self._stream: torch.cuda.Stream = sibling._stream if sibling else torch.cuda.Stream()
        for generator in makeup.generators():
            if generator.device.type == "cuda":
                self._graph.register_generator_state(generator)
        pool = sibling._graph.pool() if sibling else None
        try:
            # Other threads, such as a buffer's prefetcher, may go on using the GPU meanwhile.
            with (
                _no_garbage_collection(),
                torch.cuda.stream(self._stream),
                torch.cuda.graph(self._graph, pool, self._stream, "thread_local"),
            ):
                metrics = agent.run_update(inputs.batch)
                scalars = {name: value for name, value in metrics.items() if not value.ndim}
                self._scalars = torch.stack(list(scalars.values())) if scalars else torch.empty(0)
        except RuntimeError as error:
            cause = one_line(error.__context__ or error).rstrip(".")
            raise InputError(
                f"The update of {type(agent).__name__} cannot be recorded as a CUDA graph "
                f"({cause}). Use a subclass with cuda_graphs = False."
            ) from error
        self._names = list(scalars)
        self._others = {name: value for name, value in metrics.items() if value.ndim}

    def replay(self, leaves: list[Tensor]) -> dict[str, Tensor]:
        with torch.cuda.device(self._inputs.batch.device):
            self._inputs.fill(leaves)
            self._graph.replay()
        # These are copies, since the next replay writes to the same places.
        scalars = dict(zip(self._names, self._scalars.clone().unbind(), strict=True))
        return scalars | {name: value.clone() for name, value in self._others.items()}


class _StagedBatch:
    """Fixed addresses on the GPU for one batch after another, all laid out as `like` is.

    The tensors share one block, so a batch crosses from the host in a single copy.
    """

    def __init__(self, like: Mapping[Any, Tensor], shape: torch.Size, device: torch.device) -> None:
        sizes = (math.ceil(leaf.nbytes / _ALIGNMENT) * _ALIGNMENT for leaf in like.values())
        *starts, size = accumulate(sizes, initial=0)

        def views(block: Tensor) -> list[Tensor]:
            return [
                block[start : start + leaf.nbytes].view(leaf.dtype).view(leaf.shape)
                for start, leaf in zip(starts, like.values(), strict=True)
            ]

        self._block = torch.empty(size, dtype=torch.uint8, device=device)
        self._leaves = views(self._block)
        self.batch = TensorDict(dict(zip(like, self._leaves, strict=True)), shape, device=device)
        # The host fills one pinned block while the other is sent, so it is never far ahead.
        pinned = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        self._pinned = cycle([(block, views(block), torch.cuda.Event()) for block in pinned])

    @torch.no_grad()
    def fill(self, leaves: list[Tensor]) -> None:
        if not all(leaf.is_cpu for leaf in leaves):
            _copy_each(self._leaves, leaves)
            return
        block, views, sent = next(self._pinned)
        sent.synchronize()
        _copy_each(views, leaves)
        self._block.copy_(block, non_blocking=True)
        sent.record()


class AgentMakeup:
    """A snapshot of every attribute of an agent and its parts, such as options and tensors.

    Args:
        ignored: The agent's own attributes that are left out.
    """

    def __init__(self, agent: Recordable, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._classes: set[type] = {type(agent)}
        self._namespaces: dict[int, Collection[Any]] = {}
        for value in self._own_values(agent):
            self._explore(value)
        self._values = self._read(agent)
        self._tensors = [value for value in self._values if isinstance(value, torch.Tensor)]
        self._places = self._read_places()

    def describes(self, agent: Recordable) -> bool:
        """Return whether nothing was assigned, moved, frozen or hooked. Values may differ."""
        values = self._read(agent)
        are_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return are_same and self._read_places() == self._places

    def is_built_in(self) -> bool:
        """Return whether no class, method, part or hook is the user's own."""
        classes = {base for cls in self._classes for base in cls.__mro__}
        methods = filter(isfunction, chain.from_iterable(vars(cls).values() for cls in classes))
        parts = (value for value in self._values if not isinstance(value, _PLAIN_TYPES))
        kinds = {part if isfunction(part) else type(part) for part in parts}
        has_hooks = any(tensor._backward_hooks for tensor in self._tensors)
        return not has_hooks and all(map(_is_known, (*self._classes, *methods, *kinds)))

    def generators(self) -> set[torch.Generator]:
        return {value for value in self._values if isinstance(value, torch.Generator)}

    def _explore(self, value: Any) -> None:
        """Note the attributes of a part, and of the parts inside it."""
        if isinstance(value, Stateful | nn.Module):
            self._classes.add(type(value))
            value = vars(value)
        if isinstance(value, dict) and id(value) not in self._namespaces:
            self._namespaces[id(value)] = value.values()
            for member in value.values():
                self._explore(member)

    def _own_values(self, agent: Recordable) -> list[Any]:
        return [value for name, value in vars(agent).items() if name not in self._ignored]

    def _read(self, agent: Recordable) -> list[Any]:
        return list(chain(self._own_values(agent), *self._namespaces.values()))

    def _read_places(self) -> list[tuple[int, bool, bool]]:
        return [
            (one.data_ptr(), one.requires_grad, bool(one._backward_hooks)) for one in self._tensors
        ]


def _is_known(code: Any) -> bool:
    """Return whether a class or a function belongs to rbtool or to one of its libraries."""
    package = code.__module__.partition(".")[0]
    # With `functools.wraps`, a user's function has the `__module__` of the one that it replaces.
    written_in = getattr(code, "__globals__", {}).get("__name__", package).partition(".")[0]
    return package in _KNOWN_PACKAGES and (
        written_in in _KNOWN_PACKAGES or written_in in sys.stdlib_module_names
    )


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause garbage collection, since freeing another agent's graph would spoil a recording."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
