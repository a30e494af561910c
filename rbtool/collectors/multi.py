"""The collectors that run their environments in worker processes."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import nn

from rbtool.buffers.altered import forget_spaces
from rbtool.buffers.tally import Tally
from rbtool.buffers.tensors import CPU
from rbtool.collectors import weights
from rbtool.collectors.base import BaseCollector
from rbtool.collectors.options import check_names
from rbtool.collectors.source import require_joinable
from rbtool.collectors.streams import Streams
from rbtool.collectors.workers.hosting import Host
from rbtool.collectors.workers.messages import Begin
from rbtool.collectors.workers.pool import Job, Pool
from rbtool.collectors.workers.process import CAN_SHARE_MEMORY, ProcessHost
from rbtool.collectors.workers.schedules import Demand, FirstCome, Schedule, Together
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.making import EnvSource, with_kwargs
from rbtool.errors import InputError, require_count, require_positive

_SECONDS_TO_SALVAGE = 2.0


class MultiCollector(BaseCollector):
    """Workers stage steps, and this process commits them, so a killed worker tears nothing.

    A subclass sets `_schedule` first.

    Args:
        create_env_fn: A list with an id, environment or factory for each worker, or one for all.
        num_workers: How many workers run the one environment that is given.
        create_env_kwargs: Arguments for the ids or functions: one dict, or one for each worker.
        update_at_each_batch: Push the policy's weights before each batch.
        max_restarts: How many failed workers to replace, in all, before giving up. None is as
            many as there are workers.
        worker_timeout: The seconds without a step after which a worker counts as hung.
        options: `frames_per_batch` and the rest that all collectors take.
    """

    _schedule: Schedule
    _workers_write = False
    """Whether steps go to the buffer without passing through this process."""

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        num_workers: int | None = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        update_at_each_batch: bool = False,
        max_restarts: int | None = 0,
        worker_timeout: float | None = 60.0,
        **options: Any,
    ) -> None:
        check_names(type(self), options)
        super().__init__(policy, **options)
        if max_restarts is not None:
            require_count("max_restarts", max_restarts, minimum=0)
        if worker_timeout is not None:
            require_positive("worker_timeout", worker_timeout)
        sources = _per_worker(create_env_fn, create_env_kwargs, num_workers)
        self.num_workers = self._reset_choices = len(sources)
        self._update_at_each_batch = update_at_each_batch
        self._delivery.stacks_parts = self._schedule.stacks_parts
        self._weights = weights.snapshot(policy, policy, CPU) if self._acts else {}
        if self._plan.policy_device == CPU and weights.device_of(policy) not in (None, CPU):
            assert isinstance(policy, nn.Module)  # So that workers need not start CUDA.
            self._plan = replace(self._plan, policy=weights.copied(policy).to(CPU))
        self._pool = Pool(
            self._plan,
            sources,
            self._reserve,
            make_host=lambda: self._make_host(options.get("use_buffers")),
            timeout=worker_timeout,
            max_restarts=self.num_workers if max_restarts is None else max_restarts,
        )
        self._finalizer = weakref.finalize(self, self._pool.close, _SECONDS_TO_SALVAGE)
        try:
            found = self._pool.sources()
            self._widths = np.array([source.width for source in found])
            self._schedule.attach(self._pool, self._widths)
            joins_workers = self.replay_buffer is not None or not self._schedule.runs_ahead
            if joins_workers and not self._plan.shapes_may_vary:
                require_joinable(found)
            self._started(found)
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

    def _make_host(self, use_buffers: bool | None) -> Host:
        if use_buffers and not CAN_SHARE_MEMORY:
            raise InputError("use_buffers needs Linux or macOS. Leave it out.")
        return ProcessHost(CAN_SHARE_MEMORY if use_buffers is None else use_buffers)

    def _begin(self, first_frame: int) -> None:
        self._drop_jobs(range(self.num_workers))
        count, edges = self._plan.num_envs, [0, *np.cumsum(self._widths).tolist()]
        for worker, seat in enumerate(self._pool.seats):
            members = range(worker * count, (worker + 1) * count)
            places = range(edges[worker], edges[worker + 1])
            streams = Streams(self._seed, members, places, edges[-1], first_frame)
            begin = Begin(streams, self.frames, self._schedule.share(worker), seat.transform_state)
            self._pool.begin(worker, begin)
        self._schedule.restart(self.frames)

    def _gather(self, frames: int) -> None:
        demand = Demand(
            now=frames,
            per_batch=self.frames_per_batch,
            delivered=self.frames,
            left=self._frames_left(),
            random_left=self._plan.init_random_frames - self.frames,
            room_ahead=self._most_frames() - self.frames if self._workers_write else math.inf,
            resets=self.reset_at_each_iter,
        )
        self._schedule.gather(demand, self._before_orders, self._wait)

    def _take(self, frames: int) -> list[Steps]:
        return self._steps_of(self._schedule.take())

    def _steps_of(self, jobs: Sequence[Job]) -> list[Steps]:
        parts = [self._pool.steps_of(job) for job in jobs]
        self._count_written(jobs)
        return parts

    def _count_written(self, jobs: Sequence[Job]) -> None:
        if self._workers_write and self.replay_buffer is not None:
            for job in jobs:
                written, job.written = job.written, Tally()
                self.frames += written.steps
                self.episodes += written.episodes
            forget_spaces(self.replay_buffer.metadata, self._pool.altered)

    def _wait(self, is_enough: Callable[[], bool]) -> None:
        self._pool.wait(lambda: self._closed or is_enough())

    def _before_orders(self) -> None:
        if self._update_at_each_batch:
            self.update_policy_weights_()
        self._pool.clock = self.frames

    def _salvage(self, frames: int) -> list[Steps]:
        self._pool.wind_down(_SECONDS_TO_SALVAGE)
        # A worker that is still busy keeps its job, in case collecting goes on.
        still_open = {job for seat in self._pool.seats for job in seat.jobs}
        jobs = self._schedule.jobs
        self._schedule.jobs = [job for job in jobs if job in still_open]
        return self._steps_of(jobs)

    def _drop_jobs(self, workers: Sequence[int]) -> None:
        """Steps that were made ahead belong to the episodes that are being left."""
        self._pool.cut(workers)
        self._wait(lambda: not any(self._pool.seats[worker].jobs for worker in workers))
        jobs = self._schedule.jobs
        self._schedule.jobs = [job for job in jobs if job.worker not in workers]
        self._count_written([job for job in jobs if job.worker in workers])

    def _altered(self) -> set[Key]:
        return self._pool.altered

    def _reset(self, mask: Array) -> None:
        workers = np.flatnonzero(mask).tolist()
        self._drop_jobs(workers)
        for worker in workers:
            self._pool.reset(worker)
        self._schedule.restart()

    def _reset_for_batch(self) -> None:
        if not self._schedule.runs_ahead:  # Or each order carries its own reset.
            super()._reset_for_batch()

    def _push(self, source: Any) -> None:
        update = weights.snapshot(source, self.policy, CPU)
        self._pool.push(update)
        self._weights = update

    def _leave_policy_to_learner(self) -> None:
        if self._update_at_each_batch:
            raise InputError(
                "With start(), update_at_each_batch would push weights in the middle of an "
                "optimiser step. Leave it out, and call update_policy_weights_() between steps."
            )

    def _acting_weights(self) -> weights.Weights:
        return weights.snapshot(self._weights, self.policy)

    def _transform_states(self) -> list[dict[str, Any]]:
        first = self._plan.transform.state_dict()
        return [dict(seat.transform_state or first) for seat in self._pool.seats]

    def _load_transform_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._drop_jobs(range(self.num_workers))  # Or they would add to the state's counts.
        for seat, state in zip(self._pool.seats, states, strict=False):
            seat.transform_state = state or None

    def _interrupt(self) -> None:
        """Every wait looks at `_closed` many times a second."""

    def _close(self, timeout: float) -> None:
        self._finalizer.detach()
        self._pool.close(timeout)
        self._count_written(self._schedule.jobs)

    def _close_while_busy(self) -> None:
        self._close(0)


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
        self._schedule = Together(cat_results, preemptive_threshold)
        super().__init__(create_env_fn, policy, **options)


class MultiAsyncCollector(MultiCollector):
    """Each batch is one worker's, first come, first served. Workers go on while it is used."""

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        self._schedule = FirstCome()
        super().__init__(create_env_fn, policy, **options)


def _per_worker(sources: Any, kwargs: Any, num_workers: int | None) -> list[EnvSource]:
    if num_workers is not None:
        require_count("num_workers", num_workers)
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
