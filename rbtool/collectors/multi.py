"""The collectors that run their environments in worker processes."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import nn

from rbtool.buffers.trees import CPU
from rbtool.collectors import weights
from rbtool.collectors.base import BaseCollector
from rbtool.collectors.chance import Streams
from rbtool.collectors.options import check_names
from rbtool.collectors.source import require_joinable
from rbtool.collectors.workers.messages import Begin
from rbtool.collectors.workers.pool import Job, Pool
from rbtool.collectors.workers.process import CAN_SHARE_MEMORY, MOST_OPEN_ORDERS
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.making import EnvSource, with_kwargs
from rbtool.errors import InputError, require_count, require_number, require_positive

_SECONDS_TO_SALVAGE = 2.0


class MultiCollector(BaseCollector):
    """Workers stage steps, and this process commits them, so a killed worker tears nothing.

    Args:
        create_env_fn: A list with an id, environment or factory for each worker, or one for all.
        num_workers: How many workers run the one environment that is given.
        create_env_kwargs: Arguments for the ids or functions: one dict, or one for each worker.
        update_at_each_batch: Push the policy's weights before each batch.
        max_restarts: How many failed workers to replace, in all, before giving up.
        worker_timeout: The seconds without a step after which a worker counts as hung.
        options: `frames_per_batch` and the rest that all collectors take.
    """

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        num_workers: int | None = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        update_at_each_batch: bool = False,
        max_restarts: int = 0,
        worker_timeout: float | None = 60.0,
        **options: Any,
    ) -> None:
        check_names(type(self), options)
        super().__init__(policy, **options)
        require_count("max_restarts", max_restarts, minimum=0)
        if worker_timeout is not None:
            require_positive("worker_timeout", worker_timeout)
        use_buffers = options.get("use_buffers")
        if use_buffers and not CAN_SHARE_MEMORY:
            raise InputError("use_buffers needs Linux or macOS. Leave it out.")
        sources = _per_worker(create_env_fn, create_env_kwargs, num_workers)
        self.num_workers = self._resettable = len(sources)
        self._update_at_each_batch = update_at_each_batch
        self._jobs: list[Job] = []
        self._weights = weights.snapshot(policy, policy, CPU) if self._acts else {}
        if self._plan.policy_device == CPU and weights.device_of(policy) not in (None, CPU):
            assert isinstance(policy, nn.Module)  # So that workers need not start CUDA.
            self._plan = replace(self._plan, policy=weights.copied(policy).to(CPU))
        self._pool = Pool(
            self._plan,
            sources,
            self._reserve,
            share_memory=CAN_SHARE_MEMORY if use_buffers is None else use_buffers,
            timeout=worker_timeout,
            max_restarts=max_restarts,
        )
        self._finalizer = weakref.finalize(self, self._pool.close, _SECONDS_TO_SALVAGE)
        try:
            found = self._pool.sources()
            self._widths = np.array([source.width for source in found])
            if self._joins_workers() and not self._plan.shapes_may_vary:
                require_joinable(found)
            self._started(found)
        except BaseException:
            self._finalizer()
            raise

    @property
    def restarts(self) -> int:
        """How many workers have been replaced."""
        return self._pool.restarts

    def _joins_workers(self) -> bool:
        return self.replay_buffer is not None

    def _share(self, worker: int) -> float:
        return 1.0

    def _begin(self, first_frame: int) -> None:
        self._drop_jobs(range(self.num_workers))
        count, edges = self._plan.num_envs, [0, *np.cumsum(self._widths).tolist()]
        for worker, seat in enumerate(self._pool.seats):
            members = range(worker * count, (worker + 1) * count)
            places = range(edges[worker], edges[worker + 1])
            streams = Streams(self._seed, members, places, edges[-1], first_frame)
            begin = Begin(streams, self.frames, self._share(worker), seat.transform_state)
            self._pool.begin(worker, begin)

    def _wait(self, is_enough: Callable[[], bool]) -> None:
        self._pool.wait(lambda: self._closed or is_enough())

    def _before_orders(self) -> None:
        if self._update_at_each_batch:
            self.update_policy_weights_()
        for seat in self._pool.seats:  # Where a replacement's schedules start.
            seat.begin = seat.begin and replace(seat.begin, clock=self.frames)

    def _salvage(self, frames: int) -> list[Steps]:
        self._pool.wind_down(_SECONDS_TO_SALVAGE)
        # A worker that is still busy keeps its job, in case collecting goes on.
        still_open = [job for seat in self._pool.seats for job in seat.jobs]
        jobs, self._jobs = self._jobs, [job for job in self._jobs if job in still_open]
        return [self._pool.steps_of(job) for job in jobs]

    def _drop_jobs(self, workers: Sequence[int]) -> None:
        """Steps that were made ahead belong to the episodes that are being left."""
        self._pool.cut(workers)
        self._wait(lambda: not any(self._pool.seats[worker].jobs for worker in workers))
        self._jobs = [job for job in self._jobs if job.worker not in workers]

    def _altered(self) -> set[Key]:
        return self._pool.altered

    def _reset(self, mask: Array) -> None:
        workers = np.flatnonzero(mask).tolist()
        self._drop_jobs(workers)
        for worker in workers:
            self._pool.reset(worker)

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
        if len(states) != self.num_workers and any(states):
            raise InputError(
                f"The state has the transforms of {len(states)} workers, not {self.num_workers}."
            )
        for seat, state in zip(self._pool.seats, states, strict=False):
            seat.transform_state = state or None

    def _interrupt(self) -> None:
        """Every wait looks at `_closed` many times a second."""

    def _close(self, timeout: float) -> None:
        self._finalizer.detach()
        self._pool.close(timeout)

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
        if cat_results not in ("stack", 0, -1, None) or cat_results is False:
            raise InputError(f"cat_results must be 'stack', 0 or -1, not {cat_results!r}.")
        if preemptive_threshold is not None:
            require_number("preemptive_threshold", preemptive_threshold, 0, 1)
        self._threshold = 1.0 if preemptive_threshold is None else preemptive_threshold
        super().__init__(create_env_fn, policy, **options)
        self._delivery.stacks_parts = cat_results in ("stack", None)

    def __len__(self) -> int:
        if self._threshold < 1 and self.replay_buffer is None:
            raise TypeError("Pre-empted batches are short, so their number is not known.")
        return super().__len__()

    def _joins_workers(self) -> bool:
        return True

    def _share(self, worker: int) -> float:
        return self._widths[worker] / self._widths.sum()

    def _begin(self, first_frame: int) -> None:
        super()._begin(first_frame)
        self._dealt, self._frames_expected = 0, self.frames
        self._out_of_step: set[int] = set()
        """The workers that cannot tell the count of frames from their own steps."""

    def _reset(self, mask: Array) -> None:
        super()._reset(mask)
        self._dealt, self._out_of_step = 0, set(range(self.num_workers))

    def _gather(self, frames: int) -> None:
        if not self._jobs:  # Or an interrupt has left a batch half made.
            self._order(frames)
        jobs = [job for job in self._jobs if job.frames]
        enough = max(1, math.ceil(round(self._threshold * len(jobs), 6)))
        self._wait(lambda: sum(job.finished_at is not None for job in jobs) >= enough)
        self._pool.cut(range(self.num_workers))
        self._wait(lambda: all(job.finished_at is not None for job in jobs))

    def _take(self, frames: int) -> list[Steps]:
        jobs, self._jobs = self._jobs, []
        return [self._pool.steps_of(job) for job in jobs]

    def _order(self, frames: int) -> None:
        self._before_orders()
        random_left = self._plan.init_random_frames - self.frames
        if self._threshold < 1 and random_left > 0:  # No worker knows how many the others make.
            frames = min(frames, random_left)
        if self.frames != self._frames_expected:
            self._out_of_step = set(range(self.num_workers))
        counts = self._deal(self._dealt + frames) - self._deal(self._dealt)
        self._dealt, self._frames_expected = self._dealt + frames, self.frames + frames
        for worker, count in enumerate(counts.tolist()):
            clock = self.frames if worker in self._out_of_step else None
            self._jobs.append(self._pool.submit(Job(worker, count, clock)))
        self._out_of_step -= set(np.flatnonzero(counts).tolist())

    def _deal(self, frames: int) -> Array:
        """Each worker's part of the first frames, dealt to all environments in turn."""
        rounds, rest = divmod(frames, int(self._widths.sum()))
        before = np.cumsum(self._widths) - self._widths
        return rounds * self._widths + np.clip(rest - before, 0, self._widths)


class MultiAsyncCollector(MultiCollector):
    """Each batch is one worker's, first come, first served. Workers go on while it is used."""

    def _gather(self, frames: int) -> None:
        self._before_orders()
        self._order_ahead()
        self._wait(lambda: self._first_finished() is not None)

    def _take(self, frames: int) -> list[Steps]:
        job = self._first_finished()
        assert job is not None
        self._jobs.remove(job)
        return [self._pool.steps_of(job)]

    def _reset_for_batch(self) -> None:
        """Each order carries its own reset, since workers run ahead."""

    def _order_ahead(self) -> None:
        for depth in range(MOST_OPEN_ORDERS):
            for worker in range(self.num_workers):
                ordered = sum(job.frames for job in self._jobs)
                frames = int(min(self.frames_per_batch, self._frames_left() - ordered))
                if frames > 0 and sum(job.worker == worker for job in self._jobs) <= depth:
                    job = Job(worker, frames, self.frames + ordered, self.reset_at_each_iter)
                    self._jobs.append(self._pool.submit(job))

    def _first_finished(self) -> Job | None:
        """A worker's jobs go out in order, and the run's one short batch goes last."""
        oldest = {job.worker: job for job in reversed(self._jobs)}.values()
        whole = [job for job in oldest if job.frames == self.frames_per_batch]
        finished = [job for job in whole or oldest if job.finished_at is not None]
        return min(finished, key=lambda job: job.finished_at or 0, default=None)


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
