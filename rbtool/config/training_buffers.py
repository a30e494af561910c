"""Building the buffers that feed a training run.

Each dataset gets a buffer of its own, and a run that collects gets a last one for its fresh steps.
All are made of the config's storage, writer and sampler, and each gives its share of every batch.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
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
from rbtool.config.given_buffers import GivenParts
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import Blueprint
from rbtool.data.dataset import Dataset
from rbtool.data.spaces import Space
from rbtool.errors import InputError
from rbtool.training.batches import Batches, divide, join, try_sampling
from rbtool.training.buffers import AnyTrainingBuffer, RemoteTrainingBuffer, TrainingBuffer
from rbtool.training.data import TrainingData
from rbtool.training.validation import HELD_OUT_ROWS

# One-step targets leave online Q-learning swinging from one evaluation to the next.
ONLINE_DISCRETE_N_STEP = 3
REMOTE_PREFETCH = 2
DEFAULT_OFFLINE_RATIO = 0.5


def with_default_n_step(config: TrainConfig, actions: Space, gamma: float | None) -> TrainConfig:
    """Give an agent that learns discrete actions from scratch targets of several steps."""
    is_wanted = config.from_scratch and isinstance(actions, spaces.Discrete) and gamma is not None
    is_left_open = not (config.buffer.n_step or config.buffer.transforms)
    if is_wanted and is_left_open and _keeps_order(config):
        return config.with_keys({"buffer.n_step": ONLINE_DISCRETE_N_STEP})
    return config


@dataclass(frozen=True)
class BufferPlan:
    """Builds the config's buffers for one agent."""

    config: TrainConfig
    needs: Collection[str]
    """What the agent needs in its batches."""
    gamma: float | None = None
    given: Sequence[GivenParts] = ()
    """For each dataset, the sampler and the transforms that came with it."""
    history: int | None = None
    """How many observations and actions the agent's policy remembers."""

    def check(self) -> None:
        """Refuse bad keys by building an empty buffer, so that no data need be read first."""
        TrainingBuffer(**self._arguments(0, self.config.train.batch_size))

    def batches(self, data: TrainingData | None, stack: ExitStack) -> Batches:
        """Build all the buffers, and fill those of the datasets."""
        config, datasets = self.config, data.datasets if data else ()
        if self.gamma is None and (config.buffer.n_step or "return_to_go" in self.needs):
            raise InputError(
                "buffer.n_step and returns-to-go discount by agent.gamma, and this agent has none. "
                "Pass buffer.n_step=null, or use an agent that learns values."
            )
        sizes = divide(config.train.batch_size, self._shares(data), self._rows_drawn_together())
        buffers: list[AnyTrainingBuffer] = []
        for number, dataset in enumerate(datasets):
            arguments = self._arguments(number, sizes[number])
            buffers.append(self._filled(dataset, self.given[number], arguments))
            try_sampling(buffers[-1], config.resuming)
        if config.mode != "offline":
            buffers.append(self._for_fresh_steps(self._arguments(len(datasets), sizes[-1]), stack))
        return Batches(buffers, resolve_device(config.device.policy))

    def held_out_batch(self, data: TrainingData) -> TensorDict:
        """Draw one fixed, uniform sample of the held-out steps, in the form of a batch."""
        samples, size = [], HELD_OUT_ROWS // len(data.held_out)
        for dataset, given in zip(data.held_out, self.given, strict=True):
            plain = {"storage": LazyTensorStorage(), "seed": 0, "prefetch": 0}
            arguments = self._batch_arguments(size) | plain
            samples.append(self._filled(dataset, GivenParts(given.buffer), arguments).sample())
        return join(samples).to(resolve_device(self.config.device.policy))

    def _shares(self, data: TrainingData | None) -> list[float]:
        """Return the weight of each buffer in a batch."""
        if data is None:
            return [1.0]
        loop = self.config.train
        weights = loop.data_weights or [float(one.steps) for one in data.trained_summaries]
        if len(weights) != len(data.datasets):
            raise InputError(
                f"train.data_weights lists {len(weights)} for {len(data.datasets)} datasets. "
                "Give one each."
            )
        if loop.data_weights and len(weights) == 1:
            raise InputError(
                "train.data_weights divides a batch among several datasets. Remove it."
            )
        if self.config.mode == "offline":
            return weights
        ratio = loop.offline_ratio or DEFAULT_OFFLINE_RATIO
        return [*(ratio * weight / sum(weights) for weight in weights), 1 - ratio]

    def _rows_drawn_together(self) -> int:
        """Return the number that a buffer's share must be a multiple of, for a slice sampler."""
        slicing = getattr(Blueprint("sampler", self.config.sampler).build(), "slicing", None)
        return int(slicing.slice_len or slicing.num_slices) if slicing else 1

    def _filled(
        self, dataset: Dataset, given: GivenParts, arguments: dict[str, Any]
    ) -> TrainingBuffer:
        if given.buffer is None:
            buffer = TrainingBuffer(**arguments)
            fill_buffer(buffer, dataset)
            return buffer
        # Copy the rows without transforms, since the write transforms have already run on them.
        rows = ReplayBuffer(storage=arguments["storage"], writer=arguments.get("writer"), seed=0)
        fill_buffer(rows, dataset)
        arguments["transform"] = [*given.transforms, *arguments["transform"]]
        arguments["priority_key"] = given.buffer.priority_key
        arguments["pin_memory"] = given.buffer.pin_memory
        if given.uses_sampler:
            keeps_rows = _keeps_order(self.config) and not self.config.schema
            arguments["sampler"] = given.sampler(keeps_rows and len(rows) == len(given.buffer))
        buffer = TrainingBuffer(**arguments)
        buffer.metadata = rows.metadata
        return buffer

    def _for_fresh_steps(self, arguments: dict[str, Any], stack: ExitStack) -> AnyTrainingBuffer:
        arguments["is_growing"] = True
        if any(one.transforms for one in self.given):
            first, *others = (one.names()["transform"] for one in self.given)
            if any(names != first for names in others):
                raise InputError(
                    "The buffers have different transforms, so it is not clear which of them the "
                    "fresh steps need. Give all the same, or use buffer.transforms."
                )
            arguments["transform"] = [*self.given[0].transforms, *arguments["transform"]]
        if (shards := shard_options(self.config)) is None:
            return TrainingBuffer(**arguments)
        if arguments["prefetch"] is None:
            arguments["prefetch"] = REMOTE_PREFETCH
        return stack.enter_context(RemoteTrainingBuffer(**shards, **arguments))

    def _arguments(self, number: int, batch_size: int) -> dict[str, Any]:
        """Return all the arguments of one of the run's buffers, with a seed of its own."""
        seed = self.config.seed
        if number:
            seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        own = {"seed": seed, "prefetch": self.config.buffer.prefetch}
        return build_parts(self.config) | self._batch_arguments(batch_size) | own

    def _batch_arguments(self, batch_size: int) -> dict[str, Any]:
        """Return the arguments that decide what a batch holds."""
        options = self.config.buffer
        return {
            "batch_size": batch_size,
            "needs": self.needs,
            "return_gamma": self.gamma or 0.0,
            "transform": build_transforms(options.transforms, "buffer.transforms"),
            "n_step": options.n_step,
            "gamma": self.gamma if options.n_step else None,
            "frame_stack": self.history or options.frame_stack,
            "past_actions": self.history,
        }


def _keeps_order(config: TrainConfig) -> bool:
    """Return whether the config's writer stores every row, in the order of arrival."""
    return type(Blueprint("writer", config.writer).build()) is RoundRobinWriter
