"""TorchRL's other class names, so that its programs run with only their imports changed."""

from typing import Any

import torch

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.rows import Reduction
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.tensors import draw_seed
from rbtool.buffers.writers.base import RoundRobinWriter
from rbtool.buffers.writers.max_value import MaxValueWriter
from rbtool.collectors.collector import Collector
from rbtool.collectors.multi import MultiAsyncCollector, MultiSyncCollector
from rbtool.distributed.buffer import RemoteReplayBuffer
from rbtool.errors import InputError

__all__ = [
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "PrioritizedReplayBuffer",
    "RemoteTensorDictReplayBuffer",
    "SyncDataCollector",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
]

SyncDataCollector = Collector
MultiSyncDataCollector = MultiSyncCollector
MultiaSyncDataCollector = MultiAsyncCollector
TensorDictRoundRobinWriter = RoundRobinWriter
TensorDictMaxValueWriter = MaxValueWriter


class TensorDictReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` that can also draw its seed from a torch `generator`."""

    def __init__(self, *, generator: torch.Generator | None = None, **options: Any) -> None:
        super().__init__(**_seeded(options, generator))


class RemoteTensorDictReplayBuffer(RemoteReplayBuffer):
    """A `RemoteReplayBuffer` that can also draw its seed from a torch `generator`."""

    def __init__(self, *, generator: torch.Generator | None = None, **options: Any) -> None:
        super().__init__(**_seeded(options, generator))


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """A `ReplayBuffer` with a `PrioritizedSampler`."""

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: Reduction = "max",
        **options: Any,
    ) -> None:
        sampler = PrioritizedSampler(alpha=alpha, beta=beta, eps=eps, reduction=reduction)
        super().__init__(sampler=sampler, **options)


PrioritizedReplayBuffer = TensorDictPrioritizedReplayBuffer


def _seeded(options: dict[str, Any], generator: torch.Generator | None) -> dict[str, Any]:
    if generator is None:
        return options
    if options.get("seed") is not None:
        raise InputError("generator and seed both seed the buffer. Keep one.")
    return options | {"seed": draw_seed(generator)}
