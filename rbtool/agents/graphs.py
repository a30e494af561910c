"""Replaying an agent's update as a CUDA graph.

An update is hundreds of kernels that each take less time to run than to launch from Python.
"""

import gc
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.makeup import Makeup
from rbtool.agents.staging import StagedBatch
from rbtool.errors import InputError, one_line

if TYPE_CHECKING:
    from rbtool.agents.base import BaseAgent

# Ordinary updates of each kind before it is recorded. They start CUDA's libraries, which a
# recording cannot do, and show that the kind recurs.
REHEARSALS = 3
MOST_GRAPHS = 8


class Graphs:
    """One graph for each layout of batch and phase of the agent.

    A graph holds the numbers and addresses that it was recorded with, so all are dropped when
    anything in the agent is assigned to.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._makeup: Makeup | None = None
        self._rehearsals = Counter[Hashable]()
        self._recordings: dict[Hashable, _Recording] = {}
        self._may_record = False

    def __len__(self) -> int:
        return len(self._recordings)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of an agent has tensors of its own, so it starts with no graphs."""
        return Graphs, (self._device,)

    def step(self, agent: "BaseAgent", batch: TensorDict) -> dict[str, Tensor]:
        """What `agent.run_update` does, for a batch on the host or on the device."""
        makeup = self._current_makeup(agent)
        if not self._may_record:
            return agent.run_update(batch.to(self._device))
        leaves = {key: leaf for key, leaf in batch.items(True, True) if isinstance(leaf, Tensor)}
        kind = agent.graph_phase(), *((key, leaf.shape, leaf.dtype) for key, leaf in leaves.items())
        recording = self._recordings.get(kind)
        if recording is None and (self._rehearsals[kind] < REHEARSALS or len(self) == MOST_GRAPHS):
            self._rehearsals[kind] += 1
            return agent.run_update(batch.to(self._device))
        with torch.cuda.device(self._device):
            if recording is None:
                inputs = StagedBatch(leaves, batch.shape, self._device)
                sibling = next(iter(self._recordings.values()), None)
                recording = self._recordings[kind] = _Recording(agent, makeup, inputs, sibling)
            return recording.replay(list(leaves.values()))

    def _current_makeup(self, agent: "BaseAgent") -> Makeup:
        if self._makeup is None or not self._makeup.describes(agent):
            self._makeup = Makeup(agent, ignored=("updates", "graphs"))
            self._rehearsals.clear()
            self._recordings.clear()
            wanted = agent.cuda_graphs
            self._may_record = self._makeup.is_built_in() if wanted is None else wanted
        return self._makeup


class _Recording:
    """Making it runs no kernel, and so neither learns nor draws a random number.

    Args:
        sibling: Another recording of the agent. They never run at once, so they share memory.
    """

    def __init__(
        self, agent: "BaseAgent", makeup: Makeup, inputs: StagedBatch, sibling: "_Recording | None"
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
        self._inputs.fill(leaves)
        self._graph.replay()
        # Copies, since the next replay writes to the same places.
        scalars = dict(zip(self._names, self._scalars.clone().unbind(), strict=True))
        return scalars | {name: value.clone() for name, value in self._others.items()}


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing another agent's graph would spoil the one that is being recorded."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
