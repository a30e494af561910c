"""What all collectors share: their options, their counts, and the way from steps to batches."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType

from rbtool.buffers.altered import is_altered
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.tally import Tally
from rbtool.buffers.tensors import CPU, draw_seed
from rbtool.collectors import options, weights
from rbtool.collectors.background import Background, Lead
from rbtool.collectors.batches import up_to_episode
from rbtool.collectors.counts import frame_count
from rbtool.collectors.delivery import Delivery
from rbtool.collectors.exploration import Exploration
from rbtool.collectors.fair_lock import FairLock
from rbtool.collectors.infos import InfoKeys, InfoReader
from rbtool.collectors.numbering import IdCounter
from rbtool.collectors.plan import Plan
from rbtool.collectors.policies import RandomPolicy
from rbtool.collectors.source import Source, record_sources
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.ragged import has_sequence
from rbtool.errors import InputError, require_count
from rbtool.interrupts import uninterrupted
from rbtool.transforms.compose import Compose, Function

Device = str | torch.device | None

_STATE_KEYS = ("frames", "episodes", "next_episode_id", "seed", "policy", "transforms")


class BaseCollector(ABC):
    """Runs a policy in environments, a batch at a time. docs/collectors.md has the options.

    A subclass starts its rollouts, calls `_started`, and implements the abstract methods.
    """

    def __init__(
        self,
        policy: Callable[..., Any] | None = None,
        *,
        frames_per_batch: int,
        total_frames: int | None = -1,
        total_episodes: int | None = None,
        replay_buffer: ReplayBuffer | None = None,
        num_envs: int = 1,
        transform: Function | Sequence[Function] | None = None,
        info_keys: InfoKeys = None,
        init_random_frames: int | None = 0,
        max_frames_per_traj: int | None = None,
        reset_at_each_iter: bool = False,
        exploration_type: str | InteractionType = "random",
        exploration: Exploration | None = None,
        postproc: Function | None = None,
        split_trajs: bool | None = False,
        use_buffers: bool | None = None,
        device: Device = None,
        policy_device: Device = None,
        env_device: Device = None,
        storing_device: Device = None,
        seed: int | None = None,
    ) -> None:
        require_count("num_envs", num_envs)
        self.frames_per_batch = frame_count("frames_per_batch", frames_per_batch)
        self.total_frames = options.limit("total_frames", total_frames) or -1
        self.total_episodes = options.limit("total_episodes", total_episodes)
        self._policy, self._replay_buffer = policy, replay_buffer
        self.reset_at_each_iter = bool(reset_at_each_iter)
        self.frames = self.episodes = 0
        """How many steps and finished episodes have been delivered."""
        self._seed = options.seed(draw_seed() if seed is None else seed)
        random_space = policy.action_space if type(policy) is RandomPolicy else None
        self._acts = policy is not None and random_space is None

        InfoReader(info_keys)  # Refuses bad keys before any worker starts.
        options.check_callables(policy=policy, postproc=postproc)
        options.check_buffer(replay_buffer, split_trajs)
        chain = Compose([] if transform is None else transform)
        interaction = options.interaction_type(exploration_type)
        options.check_exploration(exploration, interaction, self._acts)
        is_seen = replay_buffer is None or postproc is not None
        into_list = replay_buffer is not None and replay_buffer.storage.holds_items
        self._plan = Plan(
            policy=policy if self._acts else None,
            random_space=random_space,
            num_envs=int(num_envs),
            transform=chain,
            info_keys=info_keys,
            init_random_frames=options.limit("init_random_frames", init_random_frames or None) or 0,
            max_frames_per_traj=options.limit("max_frames_per_traj", max_frames_per_traj),
            exploration_type=interaction,
            exploration=exploration,
            policy_device=options.device(policy_device, device),
            env_device=options.env_device(env_device, device, has_transform=len(chain) > 0),
            shapes_may_vary=into_list or use_buffers is False,
        )
        storing = options.device(storing_device, device if is_seen else None) or CPU
        self._delivery = Delivery(replay_buffer, postproc, bool(split_trajs), storing)
        self._own_ids = IdCounter()
        self._reserve = (
            self._own_ids if replay_buffer is None else replay_buffer.reserve_episode_ids
        )
        self._background: Background | None = None
        self._most_frames: Callable[[], float] = lambda: math.inf
        """The count of frames that `max_lead` allows by now."""
        self._lock = FairLock()
        self._closed = self._has_lost_steps = False

    @property
    def policy(self) -> Callable[..., Any] | None:
        """The one that was given. `update_policy_weights_` changes what acts."""
        return self._policy

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        return self._replay_buffer

    # Collecting

    def __iter__(self) -> Iterator[TensorDictBase | None]:
        while not self._is_done():
            yield self.next()

    def next(self) -> TensorDictBase | None:
        """One more batch. None where it went into the buffer, or collecting is over."""
        if self._is_done():
            return None
        if self._background is not None and self._background.is_running:
            raise RuntimeError("The collector is running in the background. Call wait().")
        self._require_open()
        return self._next_batch()

    def __len__(self) -> int:
        if self.total_frames < 0 or self.total_episodes is not None:
            raise TypeError("A collector has a length only where total_frames alone ends it.")
        return -(-self.total_frames // self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def start(self, *, max_lead: int | None = None, frames_per_sample: float | None = None) -> None:
        """Fill the buffer from a thread, with a copy of the policy.

        Args:
            max_lead: The frames that may be collected before the buffer is sampled at all. With
                None there is no bound.
            frames_per_sample: How many more each `sample` allows; by default 1.
        """
        self._require_open()
        buffer = self.replay_buffer
        if buffer is None:
            raise InputError("start() needs somewhere to put the steps. Pass replay_buffer.")
        if self._background is not None and self._background.is_running:
            raise RuntimeError("The collector has already been started.")
        lead = Lead(buffer, self.frames, self.frames_per_batch, max_lead, frames_per_sample)

        def may_advance() -> bool:
            return self.frames + self._next_size() <= self._most_frames()

        def advance() -> bool:
            if not self._is_done():
                self._next_batch()
            return not self._is_done()

        self._leave_policy_to_learner()
        self._most_frames = lead.most_frames
        self._background = Background(advance, may_advance)
        self._background.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for what `start` began, and raise any error that ended it. False on a timeout."""
        if self._background is None:
            return True
        self._background.join(timeout)
        self._background.raise_any_error()
        return not self._background.is_running

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Act with the policy's current weights from now on, or with those given."""
        self._require_open()
        if self._acts:
            source = self.policy if policy_or_weights is None else policy_or_weights
            self._push(source)
        elif policy_or_weights is not None:
            raise InputError(
                "The collector acts at random, so it takes no weights. Give it a policy."
            )

    def reset(self, index: Any = None) -> None:
        """Start new episodes, and leave the present ones unfinished.

        Args:
            index: Numbers, or one flag each, of environments or else of workers. None is all.
        """
        with self._between_batches():
            self._reset(options.mask(index, self._reset_choices))

    def set_seed(self, seed: int) -> int:
        """Start new episodes, with the random streams of a new collector. Returns the seed."""
        with self._between_batches():
            self._seed = options.seed(seed)
            self._begin(first_frame=0)
        return self._seed

    # State

    def state_dict(self) -> dict[str, Any]:
        """The counts, the seed, and the acting policy's and the transforms' state."""
        with self._between_batches(may_be_closed=True):
            acting = self._acting_weights() if self._acts else {}
            return {
                "frames": self.frames,
                "episodes": self.episodes,
                "next_episode_id": self._own_ids.next,
                "seed": self._seed,
                "policy": {} if callable(acting) else acting,
                "transforms": self._transform_states(),
            }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on from a state, in new episodes: an environment's own state cannot be saved."""
        if missing := [
            k for k in _STATE_KEYS if not isinstance(state_dict, Mapping) or k not in state_dict
        ]:
            raise InputError(
                f"The state has no '{missing[0]}'. Pass what an rbtool collector's state_dict gave."
            )
        with self._between_batches():
            saved, workers = state_dict["transforms"], len(self._transform_states())
            if len(saved) != workers and any(saved):
                raise InputError(
                    f"The state has the transforms of {len(saved)} workers, not {workers}. Load it "
                    "into a collector with as many."
                )
            if state_dict["policy"]:
                self.update_policy_weights_(state_dict["policy"])  # The user's own is left alone.
            self._load_transform_states(saved)
            self.frames, self.episodes = state_dict["frames"], state_dict["episodes"]
            self._seed = state_dict["seed"]
            self._own_ids.next = max(self._own_ids.next, state_dict["next_episode_id"])
            self._begin(first_frame=self.frames)

    # Ending

    def shutdown(self, timeout: float = 5.0) -> None:
        """Close the environments and end any workers, by force after `timeout` seconds.

        Nothing is written to the buffer afterwards.
        """
        if self._closed:
            return
        self._closed, background = True, self._background
        deadline = time.monotonic() + timeout
        self._interrupt()
        if background is not None:
            background.stop()
            background.join(timeout)
        if self._lock.acquire(deadline - time.monotonic()):
            self._lock.release()
            self._close(deadline - time.monotonic())
        else:
            if background is not None:
                background.abandon()
            self._delivery.close()
            self._close_while_busy()
        if background is not None:
            background.raise_any_error()

    def async_shutdown(self, timeout: float = 5.0) -> None:
        """TorchRL's name for `shutdown` after `start`."""
        self.shutdown(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    # For subclasses

    _reset_choices: int
    """How many things `reset` can pick from."""

    @abstractmethod
    def _begin(self, first_frame: int) -> None:
        """Start every rollout anew, from the streams of the seed and this frame."""

    @abstractmethod
    def _gather(self, frames: int) -> None:
        """Wait for a batch of about this size."""

    @abstractmethod
    def _take(self, frames: int) -> list[Steps]:
        """That batch, in parts that may be empty."""

    @abstractmethod
    def _salvage(self, frames: int) -> list[Steps]:
        """Whatever steps there are, once `_gather` has failed or been interrupted."""

    @abstractmethod
    def _altered(self) -> set[Key]: ...

    @abstractmethod
    def _reset(self, mask: Array) -> None: ...

    @abstractmethod
    def _push(self, source: Any) -> None:
        """Hand over weights, without waiting for the batch in progress."""

    @abstractmethod
    def _acting_weights(self) -> weights.Weights: ...

    @abstractmethod
    def _transform_states(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _load_transform_states(self, states: Sequence[Mapping[str, Any]]) -> None: ...

    @abstractmethod
    def _interrupt(self) -> None:
        """Make a `_gather` in another thread return soon."""

    @abstractmethod
    def _close(self, timeout: float) -> None: ...

    @abstractmethod
    def _close_while_busy(self) -> None:
        """Close without waiting, though another thread is still making a batch."""

    @abstractmethod
    def _leave_policy_to_learner(self) -> None:
        """From now on the user's policy may change at any moment."""

    def _must_fill_batch(self) -> bool:
        """Whether steps are gathered until there are `frames_per_batch` of them."""
        return self.replay_buffer is not None

    def _started(self, sources: Sequence[Source]) -> None:
        self.observation_space = sources[0].observation_space
        self.action_space = sources[0].action_space
        if (buffer := self.replay_buffer) is not None:
            if has_sequence(self.observation_space) and not buffer.storage.holds_items:
                raise InputError(
                    "A Sequence space changes its shape, which only a list storage can hold. "
                    "Use ListStorage, or storage=list."
                )
            record_sources(buffer.metadata, sources)
        self._begin(first_frame=0)

    def _frames_left(self) -> float:
        if self.total_episodes is not None and self.episodes >= self.total_episodes:
            return 0
        return max(0, self.total_frames - self.frames) if self.total_frames > 0 else math.inf

    # The way of a batch

    def _is_done(self) -> bool:
        return not self._frames_left()

    def _next_size(self) -> int:
        return int(min(self.frames_per_batch, self._frames_left()))

    def _next_batch(self) -> TensorDictBase | None:
        with self._between_batches(may_be_closed=True):
            if self._closed:
                return None
            if self._has_lost_steps:  # Or their episodes would go on after a hole.
                self._reset(np.ones(self._reset_choices, bool))
                self._has_lost_steps = False
            elif self.reset_at_each_iter and self.frames:
                self._reset_for_batch()
            if self._is_done():  # A reset counts the steps that workers had written ahead.
                return None
            goal = self.frames + self._next_size()
            batch = self._collect(goal - self.frames)
            while self._must_fill_batch() and self.frames < goal:
                if self._closed or self._is_done():
                    break
                self._collect(goal - self.frames)
            return batch

    def _reset_for_batch(self) -> None:
        self._reset(np.ones(self._reset_choices, bool))

    def _collect(self, frames: int) -> TensorDictBase | None:
        try:
            self._gather(frames)
        except BaseException:
            if self.replay_buffer is not None:
                self._take_and_deliver(self._salvage, frames)
            raise
        return self._take_and_deliver(self._salvage if self._closed else self._take, frames)

    def _take_and_deliver(
        self, take: Callable[[int], list[Steps]], frames: int
    ) -> TensorDictBase | None:
        with uninterrupted():
            self._has_lost_steps = True
            batch = self._deliver(take(frames))
            self._has_lost_steps = batch is not None  # An interrupt that was held back drops it.
        self._has_lost_steps = False
        return batch

    def _deliver(self, parts: list[Steps]) -> TensorDictBase | None:
        if self.total_episodes is not None:
            parts = up_to_episode(parts, self.total_episodes - self.episodes)
        if not any(parts):
            return None
        tally = sum(map(Tally.of, parts), Tally())  # First, since a postproc may work in place.
        batch = self._delivery(parts, self._altered())
        self.frames += tally.steps
        self.episodes += tally.episodes
        return batch

    @contextmanager
    def _between_batches(self, may_be_closed: bool = False) -> Iterator[None]:
        if not may_be_closed:
            self._require_open()
        with self._lock:
            yield

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The collector has been shut down.")
        if self._background is not None:
            self._background.raise_any_error()


def transform_alters_steps(collector: BaseCollector) -> bool:
    """Whether the collector's transform has changed an observation or an action so far."""
    return bool(collector._altered())


def require_raw_postproc(collector: BaseCollector) -> None:
    """Refuse to learn online from observations or actions that a postproc has changed."""
    buffer, has_postproc = collector.replay_buffer, collector._delivery.postproc is not None
    if has_postproc and buffer is not None and is_altered(buffer.metadata):
        raise InputError(
            "collector.postproc changes observations or actions, and the saved policy would act "
            "without that change. Remove it: rbtool standardises observations itself. A fixed "
            "change can go in env.wrappers, which also hold in evaluation."
        )
