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
from rbtool.buffers.samplers.slices import DEFAULT_SLICE_LEN, SliceSampler
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.tensors import resolve_device
from rbtool.buffers.writers.base import RoundRobinWriter
from rbtool.config.build import build_parts, build_transforms, shard_options
from rbtool.config.given_buffers import GivenParts
from rbtool.config.groups import built_in_file, option_of
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import Blueprint
from rbtool.data.dataset import Dataset
from rbtool.data.spaces import Space
from rbtool.errors import InputError
from rbtool.training.batches import Batches, divide, join, try_sampling
from rbtool.training.buffers import (
    AnyTrainingBuffer,
    RemoteTrainingBuffer,
    TrainingBuffer,
    needs_of,
)
from rbtool.training.data import TrainingData
from rbtool.training.validation import HELD_OUT_ROWS

# One-step targets leave online Q-learning swinging from one evaluation to the next.
ONLINE_DISCRETE_N_STEP = 3
REMOTE_PREFETCH = 2
DEFAULT_OFFLINE_RATIO = 0.5
_SLICE_SAMPLERS = {
    "random": "slice",
    "prioritized": "prioritized_slice",
    "without_replacement": "slice_without_replacement",
}
"""For each sampler of single steps, the one that draws slices in the same way."""


def with_buffer_defaults(config: TrainConfig, actions: Space, gamma: float | None) -> TrainConfig:
    """Fill in the buffer keys whose defaults depend on the agent.

    One that needs sequences gets slices, and finds its later steps in those. Any other gets
    targets of several steps, if it learns discrete actions from scratch.
    """
    if "sequences" in needs_of(Blueprint("agent", config.agent).target):
        is_left_open = option_of("sampler", config.sampler["_target_"]) == "random"
        slices = built_in_file("sampler/slice") | {"min_length": 1}
        return config.with_keys({"sampler": slices}) if is_left_open else config
    is_wanted = config.from_scratch and isinstance(actions, spaces.Discrete) and gamma is not None
    # With hindsight, the later steps were taken towards another goal, and would mislead.
    is_left_open = not (config.buffer.n_step or config.buffer.transforms or config.buffer.hindsight)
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
    env: Any = None
    """The run's environment, which hindsight asks for rewards."""

    def check(self) -> None:
        """Refuse bad keys by building an empty buffer, so that no data need be read first."""
        for need in {"sequences", "return_to_go", "log"} & set(self.needs):
            if self.config.buffer.hindsight:
                raise InputError(
                    f"buffer.hindsight gives single steps new goals, and the agent needs '{need}', "
                    "which holds for the stored goals. Remove it, or use another agent."
                )
        if "sequences" in self.needs:
            self._require_slices()
        TrainingBuffer(**self._arguments(0, self.config.train.batch_size))

    def batches(self, data: TrainingData | None, stack: ExitStack) -> Batches:
        """Build all the buffers, and fill those of the datasets."""
        config, datasets = self.config, data.datasets if data else ()
        if self.gamma is None and config.buffer.n_step:
            raise InputError(
                "buffer.n_step discounts by agent.gamma, and this agent has none. Pass "
                "buffer.n_step=null, or use an agent that learns values."
            )
        if config.buffer.hindsight and self._goal_env() is None:
            raise InputError(
                "buffer.hindsight asks the environment for rewards, and there is none. Pass "
                "env.id=ID."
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
            if "sequences" in self.needs:
                plain["sampler"] = sampler = self._held_out_slices(given)
                size = max(1, size // sampler.slice_len) * sampler.slice_len
            arguments = self._batch_arguments(size) | plain
            samples.append(self._filled(dataset, GivenParts(given.buffer), arguments).sample())
        return join(samples).to(resolve_device(self.config.device.policy))

    def _goal_env(self) -> Any:
        """Return the environment for hindsight: that of a buffer passed as data, or the run's."""
        theirs = (one.buffer.hindsight for one in self.given if one.buffer is not None)
        return next((env for env in theirs if env is not None), self.env)

    def _require_slices(self) -> None:
        config = self.config
        option = option_of("sampler", config.sampler["_target_"])
        is_default = option == "random" and "sampler" not in config.resolved.given
        if option in _SLICE_SAMPLERS and not is_default:
            raise InputError(
                f"The agent needs sequences, and sampler={option} draws single steps. Use "
                f"sampler={_SLICE_SAMPLERS[option]}."
            )
        if getattr(self._sampler(), "flatten", False):
            raise InputError("The agent needs sequences of [batch, time]. Remove sampler.flatten.")

    def _sampler(self) -> Any:
        return self._with_one_length(Blueprint("sampler", self.config.sampler).build())

    def _with_one_length(self, sampler: Any) -> Any:
        """Make `num_slices` count a whole batch's sequences, so that all buffers' are as long."""
        if "sequences" in self.needs and (slicing := getattr(sampler, "slicing", None)):
            sampler.slice_len = slicing.shape(self.config.train.batch_size)[1]
        return sampler

    def _held_out_slices(self, given: GivenParts) -> SliceSampler:
        """Return a uniform sampler of slices like those of training, even from short episodes."""
        sampler = (
            given.buffer.sampler
            if given.buffer is not None and given.uses_sampler
            else self._sampler()
        )
        slicing = getattr(sampler, "slicing", None)
        options = slicing.options() if slicing else {"slice_len": DEFAULT_SLICE_LEN}
        return self._with_one_length(SliceSampler(**options | {"strict_length": False}))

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
        slicing = getattr(self._sampler(), "slicing", None)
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
            sampler = given.sampler(keeps_rows and len(rows) == len(given.buffer))
            arguments["sampler"] = self._with_one_length(sampler)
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
        parts = build_parts(self.config)
        self._with_one_length(parts["sampler"])
        return parts | self._batch_arguments(batch_size) | own

    def _batch_arguments(self, batch_size: int) -> dict[str, Any]:
        """Return the arguments that decide what a batch holds."""
        options = self.config.buffer
        goal_env = self._goal_env() if options.hindsight else None
        return {
            "batch_size": batch_size,
            "needs": self.needs,
            "return_gamma": 1.0 if self.gamma is None else self.gamma,
            "transform": build_transforms(options.transforms, "buffer.transforms"),
            "n_step": options.n_step,
            "gamma": self.gamma if options.n_step else None,
            "frame_stack": self.history or options.frame_stack,
            "past_actions": self.history,
            "hindsight": goal_env,
            "hindsight_share": None if goal_env is None else options.hindsight_share,
        }


def _keeps_order(config: TrainConfig) -> bool:
    """Return whether the config's writer stores every row, in the order of arrival."""
    return type(Blueprint("writer", config.writer).build()) is RoundRobinWriter
