"""The buffers that feed a training run."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium import spaces
from tensordict import TensorDict

from rbtool.buffers.datasets import fill_buffer
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.tensors import resolve_device
from rbtool.buffers.writers.base import RoundRobinWriter
from rbtool.config.build import build_parts, build_transforms, shard_options
from rbtool.config.schemas import TrainConfig
from rbtool.data.dataset import Dataset
from rbtool.data.spaces import Space
from rbtool.errors import InputError
from rbtool.jobs.given_buffers import GivenParts
from rbtool.jobs.train_data import TrainingData
from rbtool.training.batches import try_sampling
from rbtool.training.buffer import AnyTrainingBuffer, RemoteTrainingBuffer, TrainingBuffer
from rbtool.training.holdout import ROWS
from rbtool.training.mixing import divide, join

# One-step targets leave online Q-learning swinging from one evaluation to the next.
ONLINE_DISCRETE_N_STEP = 3
REMOTE_PREFETCH = 2


class BufferPlan:
    """One buffer for each dataset, and a last one for a collector, all of the configured parts."""

    def __init__(self, config: TrainConfig, needs: Collection[str]) -> None:
        self._config, self._needs = config, needs
        self._gamma: float | None = None
        self._given: Sequence[GivenParts] = ()
        self.n_step = config.buffer.n_step
        trial = TrainingBuffer(**self._options(0, config.train.batch_size, False, parts=None))
        self._keeps_episodes = type(trial.writer) is RoundRobinWriter
        slicing: Any = getattr(trial.sampler, "slicing", None)
        self._unit = (slicing.slice_len or slicing.num_slices) if slicing else 1

    def build(
        self,
        data: TrainingData | None,
        given: Sequence[GivenParts],
        actions: Space,
        gamma: float | None,
        resuming: bool,
        stack: ExitStack,
    ) -> list[AnyTrainingBuffer]:
        """Build the buffers. `given` has each dataset's own sampler and transforms, if any."""
        self._given, self._gamma = given, gamma
        if gamma is None and (self.n_step or "return_to_go" in self._needs):
            raise InputError(
                "buffer.n_step and returns-to-go discount by agent.gamma, and this agent has none. "
                "Pass buffer.n_step=null, or use an agent that learns values."
            )
        may_look_ahead = (
            self._gamma is not None and self._keeps_episodes and not self._config.buffer.transforms
        )
        if self._config.from_scratch and isinstance(actions, spaces.Discrete) and may_look_ahead:
            self.n_step = self.n_step or ONLINE_DISCRETE_N_STEP
        datasets = data.datasets if data else ()
        sizes = divide(self._config.train.batch_size, self._shares(data), self._unit)
        buffers: list[AnyTrainingBuffer] = []
        for number, dataset in enumerate(datasets):
            buffers.append(buffer := self._filled(number, sizes[number], dataset))
            try_sampling(buffer, resuming)
        if len(sizes) > len(datasets):
            buffers.append(self._collectors_buffer(len(datasets), sizes[-1], stack))
        if len({buffer.is_prioritized for buffer in buffers}) > 1:
            raise InputError(
                "Only some of the buffers are prioritized, so a batch's rows cannot be weighted "
                "alike. Choose one sampler for all, such as sampler=prioritized or sampler=random."
            )
        return buffers

    def held_out_batch(self, data: TrainingData) -> TensorDict:
        """One fixed, uniform sample, in the form that the agent's batches have."""
        samples, config = [], self._config
        for number, dataset in enumerate(data.held_out):
            size = ROWS // len(data.held_out)
            buffer = self._filled(number, size, dataset, parts={"storage": LazyTensorStorage()})
            samples.append(buffer.sample().to(resolve_device(config.device.policy)))
        return join(samples)

    def _filled(
        self, number: int, batch_size: int, dataset: Dataset, parts: dict[str, Any] | None = None
    ) -> TrainingBuffer:
        options, given = self._options(number, batch_size, False, parts), self._given[number]
        if given.buffer is None:
            buffer = TrainingBuffer(**options)
            fill_buffer(buffer, dataset)
            return buffer
        # Copy the rows without transforms, since the write transforms have already run on them.
        rows = ReplayBuffer(storage=options["storage"], writer=options.get("writer"), seed=0)
        fill_buffer(rows, dataset)
        options["transform"] = [*given.transforms, *options["transform"]]
        options["priority_key"] = given.buffer.priority_key
        options["pin_memory"] = given.buffer.pin_memory
        if given.uses_sampler and parts is None:
            keeps_order = self._keeps_episodes and not self._config.schema
            options["sampler"] = given.sampler(keeps_order and len(rows) == len(given.buffer))
        buffer = TrainingBuffer(**options)
        buffer.metadata = rows.metadata
        return buffer

    def _shares(self, data: TrainingData | None) -> list[float]:
        if data is None:
            return [1.0]
        loop = self._config.train
        weights = loop.data_weights or [float(one.steps) for one in data.trained]
        if len(weights) != len(data.summaries):
            raise InputError(
                f"train.data_weights lists {len(weights)} for {len(data.summaries)} datasets. "
                "Give one each."
            )
        if loop.data_weights and len(weights) == 1:
            raise InputError(
                "train.data_weights divides a batch among several datasets. Remove it."
            )
        if self._config.mode == "offline":
            return weights
        ratio = loop.offline_ratio or 0.5
        return [*(ratio * weight / sum(weights) for weight in weights), 1 - ratio]

    def _collectors_buffer(
        self, number: int, batch_size: int, stack: ExitStack
    ) -> AnyTrainingBuffer:
        options = self._options(number, batch_size, is_growing=True, parts=None)
        if any(one.transforms for one in self._given):
            if any(
                one.names()["transform"] != self._given[0].names()["transform"]
                for one in self._given
            ):
                raise InputError(
                    "The buffers have different transforms, so it is not clear which of them the "
                    "fresh steps need. Give all the same, or use buffer.transforms."
                )
            options["transform"] = [*self._given[0].transforms, *options["transform"]]
        if (shards := shard_options(self._config)) is None:
            return TrainingBuffer(**options)
        if options["prefetch"] is None:
            options["prefetch"] = REMOTE_PREFETCH
        return stack.enter_context(RemoteTrainingBuffer(**shards, **options))

    def _options(
        self, number: int, batch_size: int, is_growing: bool, parts: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Return a buffer's arguments. With `parts`, its seed is fixed, for held-out scores."""
        config, options = self._config, self._config.buffer
        seeds = np.random.SeedSequence([config.seed, number])
        return dict(
            needs=self._needs,
            return_gamma=self._gamma or 0.0,
            is_growing=is_growing,
            **(parts or build_parts(config)),
            seed=0 if parts else int(seeds.generate_state(1)[0]) if number else config.seed,
            batch_size=batch_size,
            transform=build_transforms(options.transforms, "buffer.transforms"),
            prefetch=0 if parts else options.prefetch,
            n_step=self.n_step,
            gamma=self._gamma if self.n_step else None,
            frame_stack=options.frame_stack,
        )
