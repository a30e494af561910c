"""The collector that runs in the calling process."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict

from rbtool.buffers.leaves import resolve_device, to_host
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.samplers.base import draw_seed
from rbtool.buffers.sampling import Function
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.collectors.policies import Actor, RandomPolicy
from rbtool.collectors.rollout import Rollout
from rbtool.collectors.source import forget_changed, forget_space, record_source
from rbtool.collectors.transformed import Transformed
from rbtool.data.steps import ACTION, Array, Steps, count_rows, take_rows
from rbtool.envs.making import EnvSource, make_simulator
from rbtool.errors import require_count
from rbtool.interrupts import uninterrupted
from rbtool.transforms.compose import Compose


class Collector:
    """Runs a policy in one or many environments, a batch of steps at a time.

    Args:
        create_env_fn: A Gymnasium id, environment or vector environment, or a function that
            returns one. The collector closes it.
        policy: A module or function from observations to actions, or a `TensorDictModule`.
            None acts at random.
        frames_per_batch: Steps in each batch, over all environments.
        total_frames: Exactly how many steps to collect. -1 has no end.
        num_envs: How many copies of the environment to run.
        replay_buffer: Where the steps go. Iterating then yields None instead of the batches.
        transform: Runs at every reset and step, before the policy acts, and may add keys.
        policy_device: Where the policy runs; by default where its weights are.
        seed: Seeds the environments and random actions. None draws it from torch's generator.
    """

    def __init__(
        self,
        create_env_fn: EnvSource,
        policy: Callable[..., Any] | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        num_envs: int = 1,
        replay_buffer: ReplayBuffer | None = None,
        transform: Function | Sequence[Function] | None = None,
        policy_device: str | torch.device | None = None,
        seed: int | None = None,
    ) -> None:
        require_count("frames_per_batch", frames_per_batch)
        if total_frames != -1:
            require_count("total_frames", total_frames)
        seed = draw_seed() if seed is None else seed
        require_count("seed", seed, minimum=0)
        device = None if policy_device is None else resolve_device(policy_device)
        self.frames_per_batch, self.total_frames = int(frames_per_batch), int(total_frames)
        self.replay_buffer = replay_buffer
        self.frames = 0
        """How many steps have been delivered."""
        self.batch_seconds: float | None = None
        """When set, a batch that takes longer than about this is delivered short."""
        self._next_episode_id = 0
        self._closed = False
        chain = Compose([] if transform is None else transform)
        simulator = make_simulator(create_env_fn, num_envs)
        self._simulator = simulator = Transformed(simulator, chain) if len(chain) else simulator
        try:
            if replay_buffer is not None:
                record_source(replay_buffer.metadata, simulator, create_env_fn)
            policy = RandomPolicy(simulator.action_space) if policy is None else policy
            actor = (
                policy
                if type(policy) is RandomPolicy
                else Actor(policy, simulator, device, check_range=not chain.has_inverse)
            )
        except BaseException:
            simulator.close()
            raise
        ids = (
            self._new_episode_ids
            if replay_buffer is None
            else replay_buffer.storage.episodes.reserve_ids
        )
        self._rollout = Rollout(simulator, actor, np.random.SeedSequence(int(seed)), ids)

    def __iter__(self) -> Iterator[TensorDict | None]:
        while True:
            left = self.total_frames - self.frames if self.total_frames > 0 else np.inf
            if not left:
                return
            if self._closed:
                raise RuntimeError("The collector has been shut down.")
            frames = int(min(self.frames_per_batch, left))
            try:
                self._rollout.fill(frames, self.batch_seconds)
            except BaseException:
                if self.replay_buffer is not None and self._rollout.waiting:
                    self._deliver(min(frames, self._rollout.waiting))
                raise
            yield self._deliver(min(frames, self._rollout.waiting))

    def __len__(self) -> int:
        if self.total_frames < 0:
            raise TypeError("A collector with no total_frames has no length.")
        return -(-self.total_frames // self.frames_per_batch)

    def shutdown(self) -> None:
        """Close the environments. Calling it again does nothing."""
        if not self._closed:
            self._closed = True
            self._simulator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _deliver(self, frames: int) -> TensorDict | None:
        with uninterrupted():
            steps = self._rollout.take(frames)
            batch = steps_to_tensordict(steps)
            if self.replay_buffer is not None:
                # A function that transforms writes may do so in place.
                raw = steps if self.frames else {key: rows.copy() for key, rows in steps.items()}
                slots = self.replay_buffer.extend(batch)
                if not self.frames:
                    self._check_record(self.replay_buffer, raw, to_host(slots))
            self.frames += frames
        return batch.refine_names("time") if self.replay_buffer is None else None

    def _new_episode_ids(self, count: int) -> int:
        self._next_episode_id += count
        return self._next_episode_id - count

    def _check_record(self, buffer: ReplayBuffer, steps: Steps, slots: Array) -> None:
        """The recorded spaces and environment hold only for values that no transform changed."""
        if isinstance(self._simulator, Transformed):
            raw, transformed = self._simulator.first_reset
            forget_changed(buffer.metadata, raw, transformed.get)
            if self._simulator.transform.has_inverse:
                forget_space(buffer.metadata, ACTION)
        if buffer.transform.has_inverse and len(slots) == count_rows(steps):
            last = np.flatnonzero(slots >= 0)[-1:]
            stored = partial(buffer.storage.field, slots=slots[last])
            forget_changed(buffer.metadata, take_rows(steps, last), stored)
