"""`Collector`, which runs its rollout in this process, and the base that all collectors share.

`BaseCollector` has the options, the counts and the public methods. It makes a batch in three
moves: `_gather` runs the rollouts, `_take` collects their steps, and `Delivery` hands those on.
"""

import inspect
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType

from rbtool.buffers.altered import is_altered
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.tensors import CPU, canonical_device, draw_seed, resolve_device, to_host
from rbtool.collectors.background import BackgroundThread, FairLock, LeadLimit
from rbtool.collectors.delivery import Delivery, record_environments, up_to_episode
from rbtool.collectors.episodes import IdCounter, StepTally
from rbtool.collectors.exploration import Exploration
from rbtool.collectors.policies import RandomPolicy, Weights, copy_weights
from rbtool.collectors.randomness import RandomStreams
from rbtool.collectors.rollout import EnvDescription, Rollout, RolloutPlan
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.infos import InfoKeys
from rbtool.envs.recipes import EnvSource, with_kwargs
from rbtool.errors import InputError, nearest
from rbtool.interrupts import uninterrupted
from rbtool.options import Count, CountOrZero, Positive, Wanted, check, checked
from rbtool.transforms.compose import Compose, Function

Device = str | torch.device | None

_Noise = Annotated[Exploration | None, Wanted("an EpsilonGreedy or a GaussianNoise")]
_Callable = Annotated[Callable[..., Any] | None, Wanted("callable or None")]
_STATE_KEYS = ("frames", "episodes", "next_episode_id", "seed", "policy", "transforms")


class BaseCollector(ABC):
    """Runs a policy in environments, a batch at a time. docs/collectors.md has the options.

    A subclass makes its rollouts, calls `_open`, and implements the abstract methods.

    Attributes:
        frames, episodes: How many steps and finished episodes have been delivered.
    """

    @checked
    def __init__(
        self,
        policy: Callable[..., Any] | None = None,
        *,
        frames_per_batch: Count,
        total_frames: int | None = -1,
        total_episodes: int | None = None,
        replay_buffer: ReplayBuffer | None = None,
        num_envs: Count = 1,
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
        seed: CountOrZero | None = None,
    ) -> None:
        self.frames_per_batch, self.reset_at_each_iter = frames_per_batch, bool(reset_at_each_iter)
        self.total_frames = _limit("total_frames", total_frames) or -1
        self.total_episodes = _limit("total_episodes", total_episodes)
        self.frames = self.episodes = 0
        self._policy = check("policy", policy, _Callable)
        self._seed = draw_seed() if seed is None else seed

        # `device` applies only where it is of use: to batches that are seen, and to a transform.
        is_seen = replay_buffer is None or postproc is not None
        storing = _device(storing_device, device if is_seen else None) or CPU
        postproc = check("postproc", postproc, _Callable)
        self._delivery = Delivery(replay_buffer, postproc, bool(split_trajs), storing)
        chain = Compose([] if transform is None else transform)
        random_space = policy.action_space if type(policy) is RandomPolicy else None
        interaction = str(getattr(exploration_type, "value", exploration_type)).lower()
        into_list = replay_buffer is not None and replay_buffer.storage.holds_items
        self._plan = RolloutPlan(
            policy=policy if random_space is None else None,
            random_space=random_space,
            num_envs=num_envs,
            transform=chain,
            info_keys=info_keys,
            init_random_frames=_limit("init_random_frames", init_random_frames or None) or 0,
            max_frames_per_traj=_limit("max_frames_per_traj", max_frames_per_traj),
            exploration_type=check("exploration_type", interaction, InteractionType),
            exploration=check("exploration", exploration, _Noise),
            policy_device=_device(policy_device, device),
            env_device=_device(env_device, device if len(chain) else None) or CPU,
            shapes_may_vary=into_list or use_buffers is False,
        )

        self._own_ids = IdCounter()
        self._reserve_ids = (
            self._own_ids if replay_buffer is None else replay_buffer.reserve_episode_ids
        )
        self._background: BackgroundThread | None = None
        self._lead: LeadLimit | None = None
        self._batch_seconds: float | None = None
        self._lock = FairLock()
        """This lock is held while a batch is made, so other holders run between batches."""
        self._closed = self._has_lost_steps = False

    @property
    def policy(self) -> Callable[..., Any] | None:
        """The policy that was given. `update_policy_weights_` changes the one that acts."""
        return self._policy

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        return self._delivery.buffer

    def __iter__(self) -> Iterator[TensorDictBase | None]:
        while self._frames_left():
            yield self.next()

    def next(self) -> TensorDictBase | None:
        """Collect one batch. Return None if it went into the buffer, or if collecting is over."""
        if not self._frames_left():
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

    @checked
    def start(
        self, *, max_lead: int | None = None, frames_per_sample: Positive | None = None
    ) -> None:
        """Fill the buffer from a thread, with a copy of the policy.

        Args:
            max_lead: The frames that may be collected before the buffer is sampled at all. With
                None there is no bound.
            frames_per_sample: How many more each `sample` allows. The default is 1.
        """
        self._require_open()
        buffer = self.replay_buffer
        if buffer is None:
            raise InputError("start() needs somewhere to put the steps. Pass replay_buffer.")
        if self._background is not None and self._background.is_running:
            raise RuntimeError("The collector has already been started.")
        lead = LeadLimit(buffer, self.frames, self.frames_per_batch, max_lead, frames_per_sample)

        def may_advance() -> bool:
            return self.frames + self._next_size() <= lead.most_frames()

        def advance() -> bool:
            if self._frames_left():
                self._next_batch()
            return self._frames_left() > 0

        self._prepare_for_background()
        self._lead, self._background = lead, BackgroundThread(advance, may_advance)
        self._background.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for what `start` began, and raise any error of it. Return False on a timeout."""
        if self._background is None:
            return True
        self._background.join(timeout)
        self._background.raise_any_error()
        return not self._background.is_running

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Act with the policy's current weights from now on, or with those given."""
        self._require_open()
        if self._plan.policy is not None:
            self._push(self.policy if policy_or_weights is None else policy_or_weights)
        elif policy_or_weights is not None:
            raise InputError(
                "The collector acts at random, so it takes no weights. Give it a policy."
            )

    def reset(self, index: Any = None) -> None:
        """Start new episodes, and leave the present ones unfinished.

        Args:
            index: Which environments to reset, or with workers which workers, as numbers or as
                one flag for each. By default all are reset.
        """
        self._require_open()
        with self._lock:
            self._reset(self._mask_of(index))

    @checked
    def set_seed(self, seed: CountOrZero) -> int:
        """Start new episodes with the random streams of a new collector, and return the seed."""
        self._require_open()
        with self._lock:
            self._seed = seed
            self._begin(first_frame=0)
        return seed

    def state_dict(self) -> dict[str, Any]:
        """Return the counts, the seed, and the state of the acting policy and the transforms."""
        with self._lock:
            acting = {} if self._plan.policy is None else self._acting_weights()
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
        for key in _STATE_KEYS:
            if not isinstance(state_dict, Mapping) or key not in state_dict:
                raise InputError(
                    f"The state has no '{key}'. Pass what an rbtool collector's state_dict gave."
                )
        self._require_open()
        with self._lock:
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
        """Do as `shutdown` does. This is TorchRL's name for it after `start`."""
        self.shutdown(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    # Making a batch

    def _next_batch(self) -> TensorDictBase | None:
        with self._lock:
            if self._closed:
                return None
            if self._has_lost_steps:  # Their episodes must not go on after the hole.
                self._reset(self._mask_of(None))
                self._has_lost_steps = False
            elif self.reset_at_each_iter and self.frames:
                self._reset_for_batch()
            if not self._frames_left():  # A reset counts the steps that workers had written ahead.
                return None
            goal = self.frames + self._next_size()
            batch = self._collect(goal - self.frames)
            # Workers may give a short batch, and one for a buffer is topped up.
            tops_up = self.replay_buffer is not None and self._batch_seconds is None
            while tops_up and self.frames < goal and self._frames_left() and not self._closed:
                self._collect(goal - self.frames)
            return batch

    def _collect(self, frames: int) -> TensorDictBase | None:
        try:
            self._gather(frames)
        except BaseException:
            if self.replay_buffer is not None:
                self._deliver(frames, is_partial=True)
            raise
        return self._deliver(frames, is_partial=self._closed)

    def _deliver(self, frames: int, is_partial: bool) -> TensorDictBase | None:
        """Take the gathered steps, count them, and hand them to the buffer or the caller."""
        batch = None
        with uninterrupted():
            self._has_lost_steps = True
            parts = self._take(frames, is_partial)
            if self.total_episodes is not None:
                parts = up_to_episode(parts, self.total_episodes - self.episodes)
            if any(parts):
                tally = sum(map(StepTally.of, parts), StepTally())  # A postproc may change them.
                batch = self._delivery.deliver(parts, self._altered())
                self._count(tally)
            # An interrupt that was held back is raised next, and would lose a returned batch.
            self._has_lost_steps = batch is not None
        self._has_lost_steps = False
        return batch

    def _count(self, tally: StepTally) -> None:
        self.frames += tally.steps
        self.episodes += tally.episodes

    def _frames_left(self) -> float:
        if self.total_episodes is not None and self.episodes >= self.total_episodes:
            return 0
        return max(0, self.total_frames - self.frames) if self.total_frames > 0 else math.inf

    def _next_size(self) -> int:
        return int(min(self.frames_per_batch, self._frames_left()))

    def _mask_of(self, index: Any) -> Array:
        count = self._reset_choices
        mask = np.zeros(count, bool)
        chosen = np.arange(count) if index is None else to_host(index).reshape(-1)
        try:
            mask[chosen if chosen.size else []] = True
        except IndexError as error:
            raise InputError(
                f"index must be numbers below {count}, or {count} flags, not {index!r}."
            ) from error
        return mask

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The collector has been shut down.")
        if self._background is not None:
            self._background.raise_any_error()

    # What a subclass calls and implements

    def _open(self, envs: Sequence[EnvDescription], reset_choices: int) -> None:
        """Finish setting up, once the rollouts exist.

        `reset_choices` is the number of environments or workers that `reset` can choose among.
        """
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._reset_choices = reset_choices
        if self.replay_buffer is not None:
            record_environments(self.replay_buffer, envs)
        self._begin(first_frame=0)

    @abstractmethod
    def _begin(self, first_frame: int) -> None:
        """Start every rollout anew, from the streams of the seed and this frame."""

    @abstractmethod
    def _gather(self, frames: int) -> None:
        """Run the rollouts until a batch of about this size is ready."""

    @abstractmethod
    def _take(self, frames: int, is_partial: bool) -> list[Steps]:
        """Return that batch in parts, or whatever steps there are if `_gather` did not finish."""

    @abstractmethod
    def _altered(self) -> set[Key]:
        """Return which of observations and actions a transform has changed."""

    @abstractmethod
    def _reset(self, mask: Array) -> None: ...

    def _reset_for_batch(self) -> None:
        self._reset(self._mask_of(None))

    @abstractmethod
    def _push(self, source: Any) -> None:
        """Hand over weights, without waiting for the batch in progress."""

    @abstractmethod
    def _acting_weights(self) -> Weights: ...

    @abstractmethod
    def _prepare_for_background(self) -> None:
        """Stop reading the user's policy, which a learner may now change at any moment."""

    @abstractmethod
    def _transform_states(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _load_transform_states(self, states: Sequence[Mapping[str, Any]]) -> None: ...

    @abstractmethod
    def _interrupt(self) -> None:
        """Make a `_gather` in another thread return soon."""

    @abstractmethod
    def _close(self, timeout: float) -> None: ...

    def _close_while_busy(self) -> None:
        """Close without waiting, though another thread is still making a batch."""
        self._close(0)


class Collector(BaseCollector):
    """Runs a policy in one or many environments, a batch of steps at a time.

    Args:
        create_env_fn: A Gymnasium id, environment or vector environment, or a function that
            returns one. The collector closes it.
        policy: A module or function from observations to actions, or a `TensorDictModule`.
            With None, the actions are random.
        create_env_kwargs: Arguments for the id or the function.
        options: `frames_per_batch` and the rest that all collectors take.
    """

    def __init__(
        self,
        create_env_fn: EnvSource,
        policy: Callable[..., Any] | None = None,
        *,
        create_env_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        require_known_options(type(self), options)
        super().__init__(policy, **options)
        source = with_kwargs(create_env_fn, create_env_kwargs)
        self._rollout = Rollout(self._plan, source, self._reserve_ids)
        # Any thread may push weights, and the collecting one loads them before its next batch.
        self._pushed: Weights | None = None
        self._loaded: Weights | None = None
        try:
            self._open([self._rollout.description], self._rollout.width)
        except BaseException:
            self._rollout.envs.close()
            raise

    def _begin(self, first_frame: int) -> None:
        members, width = range(self._plan.num_envs), self._rollout.width
        streams = RandomStreams(self._seed, members, range(width), width, first_frame)
        self._rollout.begin(streams, self.frames)

    def _gather(self, frames: int) -> None:
        if (pushed := self._pushed) is not self._loaded:
            assert self._rollout.actor is not None and pushed is not None
            self._rollout.actor.load(pushed)
            self._loaded = pushed
        self._rollout.set_clock(self.frames)  # Steps that were dropped do not count.
        self._rollout.fill(frames, None if self.reset_at_each_iter else self._batch_seconds)

    def _take(self, frames: int, is_partial: bool) -> list[Steps]:
        return [self._rollout.take(frames)]

    def _altered(self) -> set[Key]:
        return self._rollout.altered

    def _reset(self, mask: Array) -> None:
        self._rollout.reset(mask)

    def _push(self, source: Any) -> None:
        actor = self._rollout.actor
        acts_already = actor is not None and actor.policy is source and self._pushed is self._loaded
        if not acts_already:
            self._pushed = copy_weights(source, self.policy)

    def _acting_weights(self) -> Weights:
        assert self._rollout.actor is not None
        is_pending = self._pushed is not self._loaded
        return copy_weights(self._pushed if is_pending else self._rollout.actor.policy, self.policy)

    def _prepare_for_background(self) -> None:
        if self._rollout.actor is not None:
            self._rollout.actor.take_copy()

    def _transform_states(self) -> list[dict[str, Any]]:
        return [self._plan.transform.state_dict()]

    def _load_transform_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._plan.transform.load_state_dict(states[0])

    def _interrupt(self) -> None:
        self._rollout.cut_short = True

    def _close(self, timeout: float) -> None:
        self._rollout.envs.close()

    def _close_while_busy(self) -> None:
        def close_after_the_step() -> None:
            with self._lock:
                self._rollout.envs.close()

        threading.Thread(target=close_after_the_step, daemon=True).start()


def limit_batch_seconds(collector: object, seconds: float) -> None:
    """Have a `Collector` deliver a short batch where a whole one takes longer than about this."""
    if isinstance(collector, Collector):
        collector._batch_seconds = seconds


def transform_alters_steps(collector: BaseCollector) -> bool:
    """Return whether the collector's transform has changed an observation or an action so far."""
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


def require_known_options(collector: type, given: Iterable[str]) -> None:
    """Refuse an option that neither the class nor its bases take, and offer the nearest."""
    known = {
        name
        for base in collector.__mro__
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    for name in given:
        if name not in known:
            advice = nearest(name, known, "See docs/collectors.md and docs/porting.md.")
            raise InputError(f"{collector.__name__} has no option '{name}'. {advice}")


def _limit(name: str, value: float | None) -> int | None:
    """Return a count, or None for no limit, which TorchRL also spells -1 or infinity."""
    return None if value is None or value in (-1, math.inf) else check(name, value, Count)


def _device(own: Device, default: Device) -> torch.device | None:
    chosen = default if own is None else own
    return None if chosen is None else canonical_device(resolve_device(chosen))
