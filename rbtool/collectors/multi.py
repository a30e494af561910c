"""The collectors that run their rollouts in workers."""

import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import nn

from rbtool.buffers.altered import SPACE_NAMES, forget_spaces
from rbtool.buffers.tensors import CPU
from rbtool.collectors.collector import BaseCollector, require_known_options
from rbtool.collectors.episodes import StepTally
from rbtool.collectors.policies import Weights, copy_policy, copy_weights, device_of
from rbtool.collectors.randomness import RandomStreams
from rbtool.collectors.rollout import EnvDescription
from rbtool.collectors.workers.pool import WorkerHost, WorkerJob, WorkerPool
from rbtool.collectors.workers.process import CAN_SHARE_MEMORY, ProcessHost
from rbtool.collectors.workers.schedules import (
    BatchDemand,
    FirstComeBatches,
    JointBatches,
    WorkSchedule,
)
from rbtool.collectors.workers.worker import Begin
from rbtool.data.spaces import Space, describe_space, leaf_spaces
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.recipes import EnvSource, with_kwargs
from rbtool.errors import InputError
from rbtool.options import Count, CountOrZero, Positive, checked

_SECONDS_TO_SALVAGE = 2.0


class MultiCollector(BaseCollector):
    """Workers stage steps, and this process commits them, so a killed worker tears nothing.

    A subclass sets `_schedule` before it calls this constructor. To run its workers elsewhere than
    in local processes, it overrides `_make_host`.

    Args:
        create_env_fn: A list with an id, environment or factory for each worker, or one for all.
        num_workers: How many workers run the one environment that is given.
        create_env_kwargs: Arguments for the ids or functions: one dict, or one for each worker.
        update_at_each_batch: Push the policy's weights before each batch.
        max_restarts: How many failed workers to replace, in all, before giving up. None allows
            as many as there are workers.
        worker_timeout: The seconds without a step after which a worker counts as hung.
        options: `frames_per_batch` and the rest that all collectors take.
    """

    _schedule: WorkSchedule
    _workers_write = False
    """Whether the host's workers write to the buffer themselves, and send only their counts."""

    @checked
    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        num_workers: Count | None = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        update_at_each_batch: bool = False,
        max_restarts: CountOrZero | None = 0,
        worker_timeout: Positive | None = 60.0,
        **options: Any,
    ) -> None:
        require_known_options(type(self), options)
        super().__init__(policy, **options)
        sources = _per_worker(create_env_fn, create_env_kwargs, num_workers)
        self.num_workers = len(sources)
        self._update_at_each_batch = update_at_each_batch
        self._delivery.stacks_parts = self._schedule.stacks_parts
        self._weights = {} if self._plan.policy is None else copy_weights(policy, policy, CPU)
        if self._plan.policy_device == CPU and device_of(policy) not in (None, CPU):
            # Send a copy on the CPU, so that the workers need not start CUDA.
            assert isinstance(policy, nn.Module)
            self._plan = replace(self._plan, policy=copy_policy(policy).to(CPU))
        self._pool = WorkerPool(
            self._plan,
            sources,
            self._reserve_ids,
            make_host=lambda: self._make_host(options.get("use_buffers")),
            timeout=worker_timeout,
            max_restarts=self.num_workers if max_restarts is None else max_restarts,
        )
        self._finalizer = weakref.finalize(self, self._pool.close, _SECONDS_TO_SALVAGE)
        try:
            envs = self._pool.describe_envs()
            self._widths = np.array([env.width for env in envs])
            self._schedule.attach(self._pool, self._widths)
            joins_workers = self.replay_buffer is not None or not self._schedule.runs_ahead
            if joins_workers and not self._plan.shapes_may_vary:
                _require_joinable(envs)
            self._open(envs, self.num_workers)
        except BaseException:
            self._finalizer()
            raise

    @property
    def restarts(self) -> int:
        """How many workers have been replaced."""
        return self._pool.restarts

    def __len__(self) -> int:
        if self._schedule.cuts_short and self.replay_buffer is None:
            raise TypeError("Pre-empted batches are short, so their number is not known.")
        return super().__len__()

    def _make_host(self, use_buffers: bool | None) -> WorkerHost:
        if use_buffers and not CAN_SHARE_MEMORY:
            raise InputError("use_buffers needs Linux or macOS. Leave it out.")
        return ProcessHost(CAN_SHARE_MEMORY if use_buffers is None else use_buffers)

    def _begin(self, first_frame: int) -> None:
        self._drop_jobs(range(self.num_workers))
        count, edges = self._plan.num_envs, [0, *np.cumsum(self._widths).tolist()]
        for worker, seat in enumerate(self._pool.seats):
            members = range(worker * count, (worker + 1) * count)
            places = range(edges[worker], edges[worker + 1])
            streams = RandomStreams(self._seed, members, places, edges[-1], first_frame)
            begin = Begin(streams, self.frames, self._schedule.share(worker), seat.transform_state)
            self._pool.begin(worker, begin)
        self._schedule.restart(self.frames)

    def _gather(self, frames: int) -> None:
        if self._schedule.runs_ahead or not self._schedule.jobs:  # New orders are due.
            if self._update_at_each_batch:
                self.update_policy_weights_()
            self._pool.clock = self.frames
        # Steps that wait in this process do not count as a lead, but those in the buffer do.
        lead = self._lead if self._workers_write else None
        demand = BatchDemand(
            now=frames,
            per_batch=self.frames_per_batch,
            delivered=self.frames,
            left=self._frames_left(),
            random_left=self._plan.init_random_frames - self.frames,
            room_ahead=math.inf if lead is None else lead.most_frames() - self.frames,
            resets=self.reset_at_each_iter,
        )
        self._schedule.gather(demand)

    def _take(self, frames: int, is_partial: bool) -> list[Steps]:
        jobs = self._schedule.salvage(_SECONDS_TO_SALVAGE) if is_partial else self._schedule.take()
        parts = [self._pool.steps_of(job) for job in jobs]
        self._count_written(jobs)
        return parts

    def _drop_jobs(self, workers: Collection[int]) -> None:
        """Drop the steps that were made ahead, which belong to episodes that are being left."""
        self._count_written(self._schedule.drop(workers))

    def _count_written(self, jobs: Sequence[WorkerJob]) -> None:
        if self._workers_write and self.replay_buffer is not None:
            for job in jobs:
                written, job.written = job.written, StepTally()
                self._count(written)
            forget_spaces(self.replay_buffer.metadata, self._pool.altered)

    def _altered(self) -> set[Key]:
        return self._pool.altered

    def _reset(self, mask: Array) -> None:
        workers = np.flatnonzero(mask).tolist()
        self._drop_jobs(workers)
        for worker in workers:
            self._pool.reset(worker)
        self._schedule.restart()

    def _reset_for_batch(self) -> None:
        if not self._schedule.runs_ahead:  # Orders that are placed ahead carry their own reset.
            super()._reset_for_batch()

    def _push(self, source: Any) -> None:
        update = copy_weights(source, self.policy, CPU)
        self._pool.push(update)
        self._weights = update

    def _prepare_for_background(self) -> None:
        if self._update_at_each_batch:
            raise InputError(
                "With start(), update_at_each_batch would push weights in the middle of an "
                "optimiser step. Leave it out, and call update_policy_weights_() between steps."
            )

    def _acting_weights(self) -> Weights:
        return copy_weights(self._weights, self.policy)

    def _transform_states(self) -> list[dict[str, Any]]:
        first = self._plan.transform.state_dict()
        return [dict(seat.transform_state or first) for seat in self._pool.seats]

    def _load_transform_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._drop_jobs(range(self.num_workers))  # They would add to the state's counts.
        for seat, state in zip(self._pool.seats, states, strict=False):
            seat.transform_state = state or None

    def _interrupt(self) -> None:
        self._pool.interrupt()

    def _close(self, timeout: float) -> None:
        self._finalizer.detach()
        self._pool.close(timeout)
        self._count_written(self._schedule.jobs)


class MultiSyncCollector(MultiCollector):
    """Each batch is the joint work of all workers, who rest while it is being used.

    Args:
        cat_results: "stack" gives [workers, time], padded and with `collector.mask`. 0 or -1 gives
            one worker's steps after another's.
        preemptive_threshold: Once this share of the workers is done, the rest are cut short.
    """

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        cat_results: Literal["stack", 0, -1] | None = "stack",
        preemptive_threshold: float | None = None,
        **options: Any,
    ) -> None:
        self._schedule = JointBatches(cat_results, preemptive_threshold)
        super().__init__(create_env_fn, policy, **options)


class MultiAsyncCollector(MultiCollector):
    """Each batch is one worker's, first come, first served. Workers go on while it is used."""

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        self._schedule = FirstComeBatches()
        super().__init__(create_env_fn, policy, **options)


def _per_worker(sources: Any, kwargs: Any, num_workers: int | None) -> list[EnvSource]:
    """Return one source for each worker, with its arguments bound."""
    if not isinstance(sources, list | tuple):
        if num_workers is None:
            raise InputError("Give a list with an environment for each worker, or num_workers.")
        sources = [sources] * num_workers
    if not sources or num_workers not in (None, len(sources)):
        raise InputError(
            f"create_env_fn lists {len(sources)} environments, and there must be one for each of "
            f"{num_workers or 'at least 1'} workers."
        )
    each = kwargs if isinstance(kwargs, list | tuple) else [kwargs] * len(sources)
    if len(each) != len(sources):
        raise InputError(f"create_env_kwargs lists {len(each)} for {len(sources)} workers.")
    return [with_kwargs(source, own) for source, own in zip(sources, each, strict=True)]


def _require_joinable(envs: Sequence[EnvDescription]) -> None:
    """Refuse workers whose steps could not go into one batch or buffer."""

    def layout(space: Space) -> object:
        return {key: (leaf.shape, leaf.dtype) for key, leaf in leaf_spaces(space).items()}

    for number, env in enumerate(envs):
        for name in SPACE_NAMES.values():
            ours, first = getattr(env, name), getattr(envs[0], name)
            if layout(ours) != layout(first):
                raise InputError(
                    f"Worker {number}'s {name} is {describe_space(ours)}, and worker 0's is "
                    f"{describe_space(first)}. Make their keys, shapes and dtypes alike."
                )
