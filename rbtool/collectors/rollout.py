"""The one rollout loop: it steps a simulator and emits flat, valid steps."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict.nn import set_interaction_type

from rbtool.buffers.tensors import CPU
from rbtool.collectors.actor import Act
from rbtool.collectors.block import Block
from rbtool.collectors.chance import Chance
from rbtool.collectors.exploration import Perturb, choose
from rbtool.collectors.masks import MaskAt, MaskReader
from rbtool.collectors.numbering import EpisodeNumbering
from rbtool.collectors.plan import Plan
from rbtool.collectors.streams import Streams, TorchStream
from rbtool.data.steps import EPISODE_ID, Array, Steps, concatenate, count_rows, take_rows
from rbtool.envs.base import ResetError
from rbtool.envs.making import EnvSource


@dataclass
class _Running:
    block: Block
    first_step: int
    """The rollout's `steps_begun` before this block."""
    steps_emitted: int = 0
    rows_emitted: int = 0


class Rollout:
    """Steps wait here, oldest first, until they are taken. Call `begin` before the first `fill`.

    Args:
        new_episode_ids: Reserves a number of consecutive episode ids, and returns the first.
    """

    def __init__(
        self, plan: Plan, source: EnvSource, new_episode_ids: Callable[[int], int]
    ) -> None:
        self.plan, self.simulator = plan, plan.simulator(source)
        try:
            self.actor = plan.actor(self.simulator)
        except BaseException:
            self.simulator.close()
            raise
        self.width = math.prod(self.simulator.batch_shape)
        self._clock = 0.0
        """The frames that schedules go by, counted over all workers."""
        self.cut_short = False
        """Another thread sets this to make `fill` return after the step that it is in."""
        self.owns_process = False
        """Whether no learner runs in this process."""
        self.steps_begun = 0
        self.lock = threading.Lock()
        """Held by another thread while it calls `emit_finished` and takes steps."""
        self._running: _Running | None = None
        self._numbering = EpisodeNumbering(self.simulator.idles_after_end, new_episode_ids)
        self._extras: Steps | None = None
        self._steps_per_second = 0.0

    def begin(self, streams: Streams, clock: int, share: float = 1.0) -> None:
        """Start anew from these streams. `share` is this rollout's part of the clock's frames."""
        simulator, drawn = self.simulator, self.plan.random_space
        space = simulator.action_space if drawn is None else drawn
        self._chance = Chance(streams, space, simulator.batch_shape)
        self._masks = MaskReader(simulator, space)
        self._torch = TorchStream(streams.global_seed(), self.actor.device if self.actor else CPU)
        self._env_seeds: Any = streams.for_envs()
        self._share, self._place = share, streams.places.start if share < 1 else 0
        self.reset()
        self.set_clock(clock)

    def set_clock(self, delivered: int) -> None:
        """The waiting steps come after this many frames of all workers.

        The random frames that are left are dealt to all environments in turn. So in the last round
        of the warm-up, only the first few act at random.
        """
        self._clock = float(delivered + self.waiting)
        all_places = round(self.width / self._share)
        made_ahead = self.waiting if all_places > self.width else 0
        left = self.plan.init_random_frames - delivered - self.waiting + made_ahead
        rounds, rest = divmod(max(left, 0), all_places)
        own_rest = min(max(rest - self._place, 0), self.width)
        self._random_left = max(rounds * self.width + own_rest - made_ahead, 0)
        # All workers make that round alike, so that their streams stay those of one process.
        self._random_in_last_round = own_rest if rest else None

    def reset(self, mask: Array | None = None) -> None:
        """Leave all episodes unfinished, or those in `mask`, and drop their waiting steps."""
        if mask is None or mask.all():
            self._observation: Any = None
            self._blocks: list[Steps] = []
            self.waiting = 0
        elif self._observation is not None and mask.any():
            self._observation = None  # If a reset fails, all start anew.
            with self._torch_stream():
                self._observation = self.simulator.reset_where(mask)
            cut = self._numbering.restart(mask)
            blocks, self._blocks, self.waiting = self._blocks, [], 0
            for steps in blocks:
                self._keep(take_rows(steps, ~np.isin(steps[EPISODE_ID], cut)))

    def fill(self, frames: int, seconds: float | None = None) -> None:
        """Step until `frames` are waiting, or some are and about `seconds` have passed.

        On an error, the steps made so far are still waiting.
        """
        interaction = set_interaction_type(self.plan.exploration_type, thread_local=True)
        started = now = time.perf_counter()
        acting = self.actor.leaving_policy_unchanged() if self.actor else nullcontext()
        wanted = frames - self.waiting
        with torch.no_grad(), interaction, self._torch_stream(), acting:
            while wanted > 0 and not self.cut_short:
                length = -(-wanted // self.width)
                if seconds is not None:
                    if self.waiting and now - started >= seconds:
                        return
                    length = min(length, int(seconds * self._steps_per_second) + 1)
                ran = self._run(length)
                wanted -= ran.rows_emitted
                before, now = now, time.perf_counter()
                self._steps_per_second = ran.steps_emitted / max(now - before, 1e-9)

    def emit_finished(self) -> bool:
        """From another thread, have the steps made so far wait. False if none is being made."""
        if (running := self._running) is not None:
            self._emit(running, self.steps_begun - running.first_step - 1)
        return running is not None

    def take(self, frames: int) -> Steps:
        """Up to `frames` of the oldest waiting steps, in arrays that are never written to again."""
        if not self.waiting:
            return {}
        steps, frames = concatenate(self._blocks), min(frames, self.waiting)
        self.waiting -= frames
        self._blocks = [take_rows(steps, slice(frames, None))] if self.waiting else []
        return take_rows(steps, slice(frames)) if self.waiting else steps

    def open_episodes(self) -> Array:
        """The ids that later steps may have, besides new ones."""
        waiting = (steps[EPISODE_ID] for steps in self._blocks)
        return np.unique(np.concatenate([self._numbering.current, *waiting]))

    def _torch_stream(self) -> Any:
        # The generators are global, so another thread would swap them under the learner's feet.
        in_main = threading.current_thread() is threading.main_thread()
        return self._torch.in_use() if in_main or self.owns_process else nullcontext()

    def _run(self, length: int) -> _Running:
        simulator = self.simulator
        if self._observation is None:
            self._observation = simulator.reset(self._env_seeds)
            self._env_seeds = None  # Seeding again would repeat the same episodes.
            self._numbering.begin(self.width)
        block, act = self._prepare(length)
        observations, successors = block.observations, block.successors
        rewards, terminated, truncated = block.rewards, block.terminated, block.truncated
        step, t, failure = simulator.step, 0, None
        running = self._running = _Running(block, self.steps_begun)
        try:
            for t in range(block.length):
                if self.cut_short:
                    break
                self.steps_begun += 1
                successors[t], rewards[t], terminated[t], truncated[t], observations[t + 1] = step(
                    act(t)
                )
            else:
                t = block.length
        except ResetError as error:
            successors[t], rewards[t], terminated[t], truncated[t], observations[t + 1] = (
                error.outcome
            )
            t, failure = t + 1, error.cause
        finally:
            with self.lock:
                self._running = None
                self._emit(running, t)
            self._clock += running.rows_emitted / self._share
            self._random_left = max(self._random_left - running.rows_emitted, 0)
        if failure is not None:
            raise failure
        # After an error this stays None, so that the next call starts new episodes.
        self._observation = block.observation(t)
        return running

    def _prepare(self, length: int) -> tuple[Block, Callable[[int], Any]]:
        """A block of up to `length` steps, within the warm-up or after it, and how to act in it."""
        actor, pace = self.actor, self.width / self._share
        last_round = self._random_in_last_round
        random_steps = (self._random_left - (last_round or 0)) // self.width
        is_mixed = random_steps <= 0 and (self._random_left > 0 or last_round is not None)
        if actor is not None and (random_steps > 0 or is_mixed):
            length = min(length, max(random_steps, 1))
        block = Block(self.simulator, length)
        block.observations[0], self._observation = self._observation, None
        if actor is not None and random_steps <= 0:
            noise, frames = self.plan.exploration, self._clock + pace * np.arange(length)
            perturb = (
                None if noise is None else noise.plan(self._chance, frames, self._masks_of(block))
            )
            policy = actor.for_block(block.fields(0))
            if is_mixed:
                return block, partial(self._act_partly_at_random, block, policy, perturb)
            return block, partial(block.act, policy, perturb)
        if actor is not None and actor.may_have_extras:
            self._extras = actor(block.fields(0))[1] if self._extras is None else self._extras
            block.blank_extras(self._extras)
        if (mask_at := self._masks_of(block)) is not None:
            draw = self._chance.actions_by_step(length, mask_at)
            return block, lambda t: block.record(t, draw(t))
        block.actions = self._chance.actions(length)
        return block, block.copy_of_actions().__getitem__

    def _act_partly_at_random(
        self, block: Block, policy: Act, perturb: Perturb | None, t: int
    ) -> Any:
        """Take the warm-up's last step, in which only some environments act at random."""
        working = ~self._numbering.idle  # An environment that is only being reset gives no frame.
        is_random = working & (working.cumsum() <= self._random_left)
        is_random = is_random.reshape(self.simulator.batch_shape)
        drawn = self._chance.actions_by_step(1, self._masks_of(block))(t)
        self._random_in_last_round = None

        def mix(t: int, action: Steps) -> Steps:
            for rows in block.extras.leaves.values():
                rows[t, ...][is_random] = None if rows.dtype.hasobject else 0
            return choose(is_random, drawn, action if perturb is None else perturb(t, action))

        return block.act(policy, mix, t)

    def _masks_of(self, block: Block) -> MaskAt | None:
        if not self._masks.finds_mask(block.fields(0)):
            return None
        return lambda t: self._masks.flags(block.fields(t))

    def _emit(self, running: _Running, until: int) -> None:
        block, span = running.block, slice(running.steps_emitted, until)
        if until <= span.start:
            return
        steps = block.steps(span)
        ended = (block.terminated[span] | block.truncated[span]).reshape(-1, self.width)
        steps[EPISODE_ID], kept = self._numbering.number(ended)
        if kept is not None:
            steps = {key: rows.take(kept, 0) for key, rows in steps.items()}
        running.steps_emitted = until
        running.rows_emitted += count_rows(steps)
        self._keep(steps)

    def _keep(self, steps: Steps) -> None:
        self._blocks.append(steps)
        self.waiting += count_rows(steps)
