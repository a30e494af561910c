"""The one rollout loop, which steps environments and emits flat, valid steps.

Every collector runs it, in this process or in workers. A `RolloutPlan` says what to run. `Rollout`
is the loop, and it writes each run of steps into a `StepBlock`.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict.nn import InteractionType, set_interaction_type

from rbtool.buffers.tensors import CPU
from rbtool.collectors.episodes import EpisodeNumbering, Reserve
from rbtool.collectors.exploration import Exploration, FrameClock, Perturb, choose
from rbtool.collectors.policies import Act, ActingPolicy, takes_mask
from rbtool.collectors.randomness import MaskAt, RandomDraws, RandomStreams, TorchStream
from rbtool.collectors.transformed import Past, TransformedEnvs, require_alike
from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import Space
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    OBSERVATION,
    Array,
    Key,
    Steps,
    concatenate,
    count_rows,
    outcome_fields,
    take_rows,
    without_next,
)
from rbtool.envs.base import Environments, ResetError, Seeds, as_space_array, empty_leaves, value_of
from rbtool.envs.gymnasium_envs import declared_space
from rbtool.envs.infos import InfoKeys, InfoReader, MaskReader
from rbtool.envs.recipes import EnvSource, make_environments
from rbtool.envs.vector_envs import VectorEnvs
from rbtool.errors import InputError
from rbtool.transforms.compose import Compose
from rbtool.transforms.episodes import StepCounter


@dataclass(frozen=True)
class RolloutPlan:
    """All that a rollout needs, here or in a worker. Most fields are the collectors' options.

    Attributes:
        policy: None where the actions are random.
        random_space: What a `RandomPolicy` draws from, if one was given.
        shapes_may_vary: Whether the steps go where an observation may change its shape.
    """

    policy: Callable[..., Any] | None
    random_space: Space | None
    num_envs: int
    transform: Compose
    info_keys: InfoKeys
    init_random_frames: int
    max_frames_per_traj: int | None
    exploration_type: InteractionType
    exploration: Exploration | None
    policy_device: torch.device | None
    env_device: torch.device
    shapes_may_vary: bool

    def __post_init__(self) -> None:
        InfoReader(self.info_keys)  # This refuses bad keys before any worker starts.
        if self.exploration is not None and self.policy is None:
            raise InputError(
                "exploration adds noise to a policy, and these actions are random already."
            )
        if self.exploration is not None and self.exploration_type is not InteractionType.RANDOM:
            raise InputError(
                f"exploration adds noise, which exploration_type '{self.exploration_type.value}' "
                "forbids. Keep one."
            )

    def make_envs(self, source: EnvSource) -> Environments:
        """Make the environments, wrapped if they need a transform, info fields or a history."""
        wants_mask = takes_mask(self.policy)
        reader = InfoReader(self.info_keys, wants_mask) if self.info_keys or wants_mask else None
        chain, past = list(self.transform), Past.needed_by(self.policy)
        envs = make_environments(
            source,
            self.num_envs,
            step_limit=self.max_frames_per_traj,
            info_names=reader.names if reader else (),
            boxes_vary=self.shapes_may_vary and not (chain or any(past)),  # Those need one shape.
            device=str(self.env_device),
        )
        try:
            if self.max_frames_per_traj is not None and isinstance(envs, VectorEnvs):
                envs.require_early_resets()
                chain.insert(0, StepCounter(self.max_frames_per_traj, step_count_key="_frames"))
            self._require_suitable(envs)
        except InputError:
            envs.close()
            raise
        if chain or reader or any(past):
            return TransformedEnvs(envs, Compose(chain), reader, past, self.env_device)
        return envs

    def _require_suitable(self, envs: Environments) -> None:
        drawn, taken = self.random_space, envs.action_space
        if self.exploration is not None:
            self.exploration.require_suitable(taken)
        if drawn is not None and (type(drawn), drawn.shape) != (type(taken), taken.shape):
            raise InputError(
                f"The RandomPolicy draws from {drawn}, and one environment takes {taken}. "
                "Leave the policy out."
            )
        device = getattr(envs, "device", CPU)
        if self.env_device not in (CPU, device) and not len(self.transform):
            where = "the CPU" if device == CPU else device
            raise InputError(
                f"env_device is {self.env_device}, but the environment runs on {where} and there "
                f"is no transform to run there. Use {where}."
            )


@dataclass(frozen=True)
class EnvDescription:
    """What a collector learns of one rollout's environments. `width` is how many there are."""

    observation_space: Space
    action_space: Space
    width: int
    recipe: EnvRecipe | None


class Rollout:
    """Runs a policy in environments. Its steps wait, oldest first, until they are taken.

    Call `begin`, and then `fill` and `take` in turn.

    Args:
        in_worker: Whether the rollout has its process, and so its policy, to itself.
    """

    def __init__(
        self, plan: RolloutPlan, source: EnvSource, reserve_ids: Reserve, in_worker: bool = False
    ) -> None:
        self.plan, self._in_worker = plan, in_worker
        envs = self.envs = plan.make_envs(source)
        self.actor: ActingPolicy | None = None
        if plan.policy is not None:
            with ExitStack() as on_error:
                on_error.callback(envs.close)
                check_range = not plan.transform.has_inverse
                self.actor = ActingPolicy(plan.policy, envs, plan.policy_device, check_range)
                on_error.pop_all()
            if in_worker:
                self.actor.is_users_policy = False
        self.width = math.prod(envs.batch_shape)
        recipe = source if isinstance(source, EnvRecipe) else None
        observation_space = declared_space(envs.observation_space)
        self.description = EnvDescription(observation_space, envs.action_space, self.width, recipe)
        self.steps_begun = 0
        self.cut_short = False
        """Another thread sets this to make `fill` return after the step that it is in."""
        self.lock = threading.Lock()
        """Another thread holds this while it calls `emit_finished` and takes steps."""
        self._running: StepBlock | None = None
        self._numbering = EpisodeNumbering(envs.idles_after_end, reserve_ids)
        self._example_extras: Steps | None = None
        self._steps_per_second = 0.0

    @property
    def altered(self) -> set[Key]:
        """Which of observations and actions a transform has changed so far."""
        return set(self.envs.altered) if isinstance(self.envs, TransformedEnvs) else set()

    def begin(self, streams: RandomStreams, delivered: int, share: float = 1.0) -> None:
        """Start anew from these streams. `share` is this rollout's part of all frames."""
        drawn = self.plan.random_space
        space = self.envs.action_space if drawn is None else drawn
        self._draws = RandomDraws(streams, space, self.envs.batch_shape)
        self._masks = MaskReader(self.envs, space)
        self._torch = TorchStream(streams.global_seed(), self.actor.device if self.actor else CPU)
        self._env_seeds: Seeds | None = streams.env_seeds()
        self._clock = FrameClock(self.plan.init_random_frames, streams.places, share)
        self.reset()
        self.set_clock(delivered)

    def set_clock(self, delivered: int) -> None:
        """Say how many frames, of all workers, come before the waiting steps."""
        self._clock.set(delivered, self.waiting)

    def reset(self, mask: Array | None = None) -> None:
        """Leave all episodes unfinished, or those in `mask`, and drop their waiting steps."""
        if mask is None or mask.all():
            self._observation: Any = None
            self._waiting_parts: list[Steps] = []
            self.waiting = 0
        elif self._observation is not None and mask.any():
            self._observation = None  # If a reset fails, all start anew.
            with self._torch_stream():
                self._observation = self.envs.reset_where(mask)
            cut = self._numbering.restart(mask)
            parts, self._waiting_parts, self.waiting = self._waiting_parts, [], 0
            for steps in parts:
                self._keep(take_rows(steps, ~np.isin(steps[EPISODE_ID], cut)))

    def fill(self, frames: int, seconds: float | None = None) -> None:
        """Step until `frames` are waiting, or some are and about `seconds` have passed.

        After an error, the steps made so far are still waiting.
        """
        interaction = set_interaction_type(self.plan.exploration_type, thread_local=True)
        started = now = time.perf_counter()
        acting = self.actor.leaving_policy_unchanged() if self.actor else nullcontext()
        wanted = frames - self.waiting
        with torch.no_grad(), interaction, self._torch_stream(), acting:
            while wanted > 0 and not self.cut_short:
                length = math.ceil(wanted / self.width)
                if seconds is not None:
                    if self.waiting and now - started >= seconds:
                        return
                    length = min(length, int(seconds * self._steps_per_second) + 1)
                block = self._run_block(length)
                wanted -= block.rows_emitted
                before, now = now, time.perf_counter()
                self._steps_per_second = block.steps_emitted / max(now - before, 1e-9)

    def take(self, frames: int) -> Steps:
        """Return up to `frames` of the oldest waiting steps, in arrays that never change again."""
        if not self.waiting:
            return {}
        steps, frames = concatenate(self._waiting_parts), min(frames, self.waiting)
        self.waiting -= frames
        self._waiting_parts = [take_rows(steps, slice(frames, None))] if self.waiting else []
        return take_rows(steps, slice(frames)) if self.waiting else steps

    def emit_finished(self) -> bool:
        """Make a running block's finished steps wait, and return whether a block is running."""
        if (block := self._running) is not None:
            self._emit(block, self.steps_begun - self._steps_before_block - 1)
        return block is not None

    def open_episodes(self) -> Array:
        """Return the ids that later steps may have, besides new ones."""
        waiting = (steps[EPISODE_ID] for steps in self._waiting_parts)
        return np.unique(np.concatenate([self._numbering.current, *waiting]))

    def _run_block(self, length: int) -> "StepBlock":
        """Take up to `length` steps of every environment. This is the hot loop."""
        if self._observation is None:
            self._observation = self.envs.reset(self._env_seeds)
            self._env_seeds = None  # Seeding again would repeat the same episodes.
            self._numbering.begin(self.width)
        if self.actor is not None and self._clock.is_warming_up:
            length = min(length, max(self._clock.random_steps, 1))
        block = (_FieldBlock if isinstance(self.envs, TransformedEnvs) else StepBlock)(
            self.envs, length
        )
        # After an error the observation stays None, so that the next call starts new episodes.
        block.observations[0], self._observation = self._observation, None
        act, step = self._choose_how_to_act(block), self.envs.step
        seen, successors, rewards = block.observations, block.successors, block.rewards
        terminated, truncated = block.terminated, block.truncated
        self._steps_before_block, self._running = self.steps_begun, block
        t, failure = 0, None
        try:
            while t < length and not self.cut_short:
                self.steps_begun += 1
                successors[t], rewards[t], terminated[t], truncated[t], seen[t + 1] = step(act(t))
                t += 1
        except ResetError as error:
            successors[t], rewards[t], terminated[t], truncated[t], seen[t + 1] = error.result
            t, failure = t + 1, error.cause
        finally:
            with self.lock:
                self._running = None
                self._emit(block, t)
            self._clock.advance(block.rows_emitted)
        if failure is not None:
            raise failure
        self._observation = block.observation(t)
        return block

    def _choose_how_to_act(self, block: "StepBlock") -> Callable[[int], Any]:
        """Return a function that records the action of the block's step, and returns it."""
        if self.actor is None or self._clock.random_steps:
            return self._act_at_random(block)
        perturb = None
        if (noise := self.plan.exploration) is not None:
            frames = self._clock.frames_before(block.length)
            perturb = noise.for_block(self._draws, frames, self._masks_of(block))
            perturb = self.actor.keeping_limits(perturb, block.fields)
        policy = self.actor.for_block(block.fields(0))
        if self._clock.is_warming_up:
            return partial(self._act_partly_at_random, block, policy, perturb)
        return partial(block.act, policy, perturb)

    def _act_at_random(self, block: "StepBlock") -> Callable[[int], Any]:
        if self.actor is not None and self.actor.is_recurrent:
            # Its memory must follow the episode, which may go on after the warm-up.
            random = self._draws.actions_by_step(block.length, self._masks_of(block))
            return partial(block.act, self.actor, lambda t, _: random(t))
        if self.actor is not None and self.actor.may_have_extras:
            if self._example_extras is None:
                self._example_extras = self.actor(block.fields(0))[1]
            block.blank_extras(self._example_extras)
        if (mask_at := self._masks_of(block)) is not None:
            draw = self._draws.actions_by_step(block.length, mask_at)
            return lambda t: block.record(t, draw(t))
        return block.record_all(self._draws.actions(block.length)).__getitem__

    def _act_partly_at_random(
        self, block: "StepBlock", policy: Act, perturb: Perturb | None, t: int
    ) -> Any:
        """Act in the warm-up's last step, in which only some environments act at random."""
        is_random = self._clock.take_partial_round(self._numbering.idle)
        is_random = is_random.reshape(self.envs.batch_shape)
        drawn = self._draws.actions_by_step(1, self._masks_of(block))(t)

        def mix(t: int, action: Steps) -> Steps:
            for rows in block.extras.leaves.values():
                rows[t, ...][is_random] = _blank(rows)
            return choose(is_random, drawn, action if perturb is None else perturb(t, action))

        return block.act(policy, mix, t)

    def _masks_of(self, block: "StepBlock") -> MaskAt | None:
        if not self._masks.finds_mask(block.fields(0)):
            return None
        return lambda t: self._masks.flags(block.fields(t))

    def _emit(self, block: "StepBlock", until: int) -> None:
        """Number the block's new steps, drop the idle ones, and make the rest wait."""
        span = slice(block.steps_emitted, until)
        if until <= span.start:
            return
        steps = block.steps(span)
        ended = (block.terminated[span] | block.truncated[span]).reshape(-1, self.width)
        steps[EPISODE_ID], kept = self._numbering.number(ended)
        if kept is not None:
            steps = {key: rows.take(kept, 0) for key, rows in steps.items()}
        block.steps_emitted = until
        block.rows_emitted += count_rows(steps)
        self._keep(steps)

    def _keep(self, steps: Steps) -> None:
        self._waiting_parts.append(steps)
        self.waiting += count_rows(steps)

    def _torch_stream(self) -> AbstractContextManager[None]:
        # The generators are global, so another thread would swap them under the learner's feet.
        in_main = threading.current_thread() is threading.main_thread()
        return self._torch.in_use() if in_main or self._in_worker else nullcontext()


class StepBlock:
    """Arrays for a run of steps of every environment, with time first.

    The loop assigns the environments' values to `observations[t]`, `successors[t]` and so on.
    `extras` holds what the policy gives beside its action.
    """

    _prefix: Key = OBSERVATION

    def __init__(self, envs: Environments, length: int) -> None:
        self._envs, self.length = envs, length
        self.steps_emitted = self.rows_emitted = 0
        shape = (length, *envs.batch_shape)
        self._is_discrete = isinstance(envs.action_space, spaces.Discrete)
        self._actions = empty_leaves(envs.action_space, shape)
        self.extras = _FieldArray(length, "policy")
        self.rewards = np.empty(shape, np.float32)
        self.terminated, self.truncated = np.empty(shape, bool), np.empty(shape, bool)
        self._allocate_observations()

    def _allocate_observations(self) -> None:
        space, batch = self._envs.observation_space, self._envs.batch_shape
        self._observations = empty_leaves(space, (self.length + 1, *batch))
        self._successors = empty_leaves(space, (self.length, *batch))
        self.observations = as_space_array(space, self._observations)
        self.successors = as_space_array(space, self._successors)
        self._only_leaf = self._observations.get(())

    def observation(self, t: int) -> Any:
        """Return a copy of what the environments gave to act on at step `t`."""
        leaves = {key: rows[t, ...].copy() for key, rows in self._observations.items()}
        return value_of(self._envs.observation_space, leaves)

    def fields(self, t: int) -> Steps:
        """Return the observation at step `t` as fields, by key."""
        if self._only_leaf is not None:
            return {OBSERVATION: self._only_leaf[t, ...].copy()}
        return {OBSERVATION + key: rows[t, ...].copy() for key, rows in self._observations.items()}

    def act(self, policy: Act, perturb: Perturb | None, t: int) -> Any:
        """Record what the policy gives, and return the action for the environments."""
        action, extras = policy(self.fields(t))
        if extras or self.extras.leaves:
            self.extras[t] = extras
        return self.record(t, action if perturb is None else perturb(t, action))

    def record(self, t: int, action: Steps) -> Any:
        """Record an action. Return a copy, since some environments change theirs in place."""
        if self._is_discrete and (rows := self._actions[()]).ndim == 1:
            rows[t] = action[()]
            return rows.item(t)
        for key, rows in self._actions.items():
            rows[t, ...] = action[key]
            action[key] = rows[t, ...].copy()
        return action[()][()] if () in action else value_of(self._envs.action_space, action)

    def record_all(self, actions: Steps) -> Any:
        """Record the actions of every step, and return a copy that can be indexed by step."""
        self._actions = actions
        copies = {key: rows.copy() for key, rows in actions.items()}
        by_step = as_space_array(self._envs.action_space, copies)
        are_scalars = isinstance(by_step, np.ndarray) and by_step.ndim == 1
        return by_step.tolist() if are_scalars else by_step

    def blank_extras(self, example: Steps) -> None:
        """Fill the policy's other outputs, in a block where it does not act."""
        for key, value in example.items():
            shape = (self.length, *value.shape)
            self.extras.leaves[key] = np.full(shape, _blank(value), value.dtype)

    def steps(self, span: slice) -> Steps:
        """Return these steps as flat rows, without private fields."""
        leading, count = self.rewards.ndim, self.rewards[span].size

        def flat(prefix: Key, leaves: Steps) -> Steps:
            return {
                prefix + key: rows[span].reshape(count, *rows.shape[leading:])
                for key, rows in leaves.items()
                if not is_private(prefix + key)
            }

        return {
            **flat((), self.extras.leaves),
            **flat(self._prefix, self._observations),
            **flat(ACTION, self._actions),
            **flat(("next", *self._prefix), self._successors),
            **outcome_fields(self.rewards[span], self.terminated[span], self.truncated[span]),
        }


class _FieldBlock(StepBlock):
    """A block for `TransformedEnvs`, whose observations are fields that no space describes."""

    _prefix = ()

    def _allocate_observations(self) -> None:
        self.observations = _RootArray(self.length + 1, "transform")
        self.successors = _FieldArray(self.length, "transform")
        self._observations, self._successors = self.observations.leaves, self.successors.leaves

    def fields(self, t: int) -> Steps:
        return self.observations[t]

    observation = fields


class _FieldArray:
    """Arrays that are allocated once a value shows its fields. `maker` is blamed for a change."""

    def __init__(self, length: int, maker: str) -> None:
        self._length, self._maker = length, maker
        self.leaves: Steps = {}

    def __setitem__(self, t: int, fields: Steps) -> None:
        if not self.leaves:
            for key, value in fields.items():
                self.leaves[key] = np.empty((self._length, *value.shape), value.dtype)
        require_alike({key: value[None] for key, value in fields.items()}, self.leaves, self._maker)
        for key, rows in self.leaves.items():
            rows[t, ...] = fields[key]


class _RootArray(_FieldArray):
    """A `_FieldArray` that its second value lays out, since a reset's info may lack keys."""

    def __setitem__(self, t: int, fields: Steps) -> None:
        if t == 0:
            self._first = {key: value.copy() for key, value in fields.items()}
            return
        super().__setitem__(t, fields)
        if t == 1:
            for key, rows in self.leaves.items():
                first = self._first[key]
                same_kind = first.dtype.hasobject == rows.dtype.hasobject
                fits = same_kind and first.shape == rows.shape[1:]
                rows[0, ...] = first if fits else _blank(rows)

    def __getitem__(self, t: int) -> Steps:
        if t == 0:
            return {key: value.copy() for key, value in self._first.items()}
        return {key: rows[t, ...].copy() for key, rows in self.leaves.items()}


def is_private(key: Key) -> bool:
    """Return whether a field is left out for its underscore. An observation's names never are."""
    names = without_next(key)
    return names[:1] not in (OBSERVATION, ACTION) and any(name.startswith("_") for name in names)


def _blank(array: Array) -> Any:
    return None if array.dtype.hasobject else 0
