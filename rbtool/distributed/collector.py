"""The collector whose workers are Ray actors, on this machine or on a cluster.

`RayCollector` is a `MultiCollector` with another host. `RayHost` starts the actors, and a
`RayWorker` carries the messages of each. With a remote buffer, every worker also gets a
`DirectWriter`, so that its steps never pass through this process.
"""

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import cloudpickle

from rbtool.collectors.delivery import join_parts, require_fixed_shapes
from rbtool.collectors.episodes import IdExchange, StepTally
from rbtool.collectors.multi import MultiCollector
from rbtool.collectors.policies import device_of
from rbtool.collectors.workers.pool import OnMessage, WorkerHost
from rbtool.collectors.workers.schedules import FirstComeBatches, JointBatches
from rbtool.collectors.workers.worker import NewWeights, Order, Reply, Stop, WorkerFailure
from rbtool.data.steps import EPISODE_ID
from rbtool.distributed import cluster
from rbtool.distributed.actors import SECONDS_TO_ANSWER
from rbtool.distributed.worker import CONCURRENT_CALLS, RolloutWorker, Surroundings, unpack
from rbtool.distributed.writer import WriteHandle
from rbtool.envs.recipes import EnvSource
from rbtool.errors import InputError, nearest
from rbtool.interrupts import uninterrupted

_ALLOWED_OPTIONS = (
    *cluster.AMOUNTS,
    *("resources", "accelerator_type", "label_selector", "scheduling_strategy", "runtime_env"),
)
# Task events would tell the cluster's head of every call.
_FIXED_OPTIONS = {"max_concurrency": CONCURRENT_CALLS, "enable_task_events": False}
_SECONDS_BETWEEN_REPORTS = 0.5
"""This is longer than a local worker's, since the collector must answer each report."""
_SECONDS_FOR_A_STACK = 2.0
_SECONDS_TO_NOTICE_A_LOST_SHARD = SECONDS_TO_ANSWER + 30
_IDS_AT_ONCE = 61
"""An episode's id picks its shard, so with a prime the workers start on different shards."""


class RayCollector(MultiCollector):
    """Runs its workers as Ray actors, which write straight to a `RemoteReplayBuffer`.

    Args:
        address: The cluster's head, as "host:port" or "auto". With None, Ray is used as it is
            already connected, or else a local instance starts that contacts no other host.
        sync: Give the batches of a `MultiSyncCollector`, rather than of a `MultiAsyncCollector`.
        remote_configs: Ray's actor options, such as `num_cpus`: one dict, or one for each worker.
        num_collectors: TorchRL's name for `num_workers`.
        max_restarts: How many lost or failed workers to replace. None is as many as there are.
        options: Those of the collectors with local workers.
    """

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        address: str | None = None,
        sync: bool = False,
        remote_configs: cluster.RemoteConfigs = None,
        num_collectors: int | None = None,
        cat_results: Literal["stack", 0, -1] | None = None,
        preemptive_threshold: float | None = None,
        max_restarts: int | None = None,
        worker_timeout: float | None = 60.0,
        **options: Any,
    ) -> None:
        for_sync = {"cat_results": cat_results, "preemptive_threshold": preemptive_threshold}
        for name, value in for_sync.items():
            if value is not None and not sync:
                raise InputError(
                    f"{name} is for a batch of all workers. Set sync, or leave it out."
                )
        if num_collectors is not None:
            if options.get("num_workers") not in (None, num_collectors):
                raise InputError("num_collectors is another name for num_workers. Keep one.")
            options["num_workers"] = num_collectors
        self._schedule = (
            JointBatches(cat_results, preemptive_threshold) if sync else FirstComeBatches()
        )
        self._address, self._remote_configs = address, remote_configs
        self._worker_timeout = worker_timeout
        options |= {"max_restarts": max_restarts, "worker_timeout": worker_timeout}
        super().__init__(create_env_fn, policy, **options)

    def _make_host(self, use_buffers: bool | None) -> WorkerHost:
        if use_buffers:
            raise InputError(
                "use_buffers is shared memory, which Ray's workers lack. Leave it out."
            )
        buffer: Any = self.replay_buffer
        # A postproc, a limit on episodes and a write transform each need all steps in one process.
        self._workers_write = (
            hasattr(buffer, "write_handle")
            and self._delivery.postproc is None
            and self.total_episodes is None
            and not buffer.transform.has_inverse
        )
        new_handle = buffer.write_handle if self._workers_write else None
        return RayHost(self._address, self._actor_options(), self._worker_timeout, new_handle)

    def _actor_options(self) -> list[dict[str, Any]]:
        given = cluster.actor_options(self._remote_configs, self.num_workers, "workers")
        for name in itertools.chain(*given):
            if name not in _ALLOWED_OPTIONS:
                advice = nearest(name, _ALLOWED_OPTIONS)
                raise InputError(f"remote_configs cannot set '{name}'. {advice}")
        defaults: dict[str, Any] = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        plan = self._plan
        acting = plan.policy is not None and (plan.policy_device or device_of(plan.policy))
        if any(device and device.type == "cuda" for device in (acting, plan.env_device)):
            # All share one GPU, as local workers do. Ray counts in ten-thousandths.
            defaults["num_gpus"] = math.floor(10_000 / self.num_workers) / 10_000
        return [defaults | options | _FIXED_OPTIONS for options in given]


class RayHost:
    """Starts workers as actors, and keeps the latest weights in Ray's object store for them.

    Args:
        options: Ray's actor options for each worker.
        new_handle: Makes the write handle of the worker of that number, if workers write.
    """

    def __init__(
        self,
        address: str | None,
        options: Sequence[Mapping[str, Any]],
        worker_timeout: float | None,
        new_handle: Callable[[int], WriteHandle] | None,
    ) -> None:
        self.ray = cluster.connect(address)
        cluster.require_room(self.ray, options, "workers")
        self._options, self._new_handle = options, new_handle
        self._actor_class = self.ray.remote(RolloutWorker)
        # A cluster's nodes have environment variables of their own.
        self._surroundings = Surroundings.of_this_process(cluster.is_own_instance(self.ray))
        self._report_seconds = min(_SECONDS_BETWEEN_REPORTS, (worker_timeout or math.inf) / 4)
        self._unstored: NewWeights | None = None
        self._stored: Any = None
        self._lock = threading.Lock()
        self._answers: queue.SimpleQueue[tuple[RayWorker, Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="rbtool-ray", daemon=True).start()

    def launch(self, number: int, on_message: OnMessage) -> "RayWorker":
        options = self._options[number]
        own_variables = list(options.get("runtime_env", {}).get("env_vars", ()))
        self.require_connection()
        actor = cluster.start_actor(
            self._actor_class, options, self._surroundings, own_variables, self._report_seconds
        )
        handle = self._new_handle(number) if self._new_handle else None
        return RayWorker(self, actor, options, handle, on_message)

    def push(self, pickled_weights: bytes) -> None:
        with self._lock:
            self._unstored = NewWeights(pickled_weights)

    def weights(self) -> Any:
        """Return a reference to the latest weights. They are stored only once an order asks."""
        with self._lock:
            if self._unstored is not None:
                self._stored, self._unstored = self.ray.put(self._unstored), None
            return self._stored

    def expect(self, worker: "RayWorker", answer: Any) -> None:
        """Queue this answer for its worker, as soon as Ray delivers it."""
        answer.future().add_done_callback(lambda future: self._answers.put((worker, future)))

    def require_connection(self) -> None:
        """Refuse to go on after `ray.shutdown`, when a call would start a new instance."""
        if not self.ray.is_initialized():
            raise RuntimeError("Ray has been shut down.")

    def close(self) -> None:
        self._answers.put(None)
        self._stored = self._unstored = None

    def _listen(self) -> None:
        """Take in all workers' answers, so that Ray's own thread, which has them, never waits."""
        while (answer := self._answers.get()) is not None:
            answer[0].take_in(answer[1])
            del answer  # It pins its place in the object store.


class RayWorker:
    """The collector's hold on one actor. Calls go only one way, so a `hear` is always open."""

    def __init__(
        self,
        host: RayHost,
        actor: Any,
        options: Mapping[str, Any],
        handle: WriteHandle | None,
        on_message: OnMessage,
    ) -> None:
        self.last_heard = time.monotonic()
        self._host, self._actor, self._options = host, actor, options
        self._handle, self._on_message = handle, on_message
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._weights: Any = None
        self._written: StepTally | None = None
        self._is_placed = False
        self._ended = threading.Event()
        self._cause: BaseException | None = None
        host.expect(self, actor.hear.remote())

    def send(self, message: Any) -> None:
        pickled = message if isinstance(message, bytes) else cloudpickle.dumps(message)
        # A number that was drawn and never sent would hold up all later messages.
        with uninterrupted(), self._sending:
            if self.has_ended():
                return
            try:
                self._host.require_connection()
                latest = self._host.weights() if isinstance(message, Order) else self._weights
                new_weights = None if latest is self._weights else latest
                self._weights, number = latest, next(self._numbers)
                writer = DirectWriter(self._handle) if self._handle and not number else None
                self._actor.tell.remote(number, pickled, new_weights, writer)
            except Exception as error:
                self._note_end(error)

    def take_in(self, answer: Future[Any]) -> None:
        try:
            heard = answer.result()
            self.last_heard, self._is_placed = time.monotonic(), True
            for message in map(unpack, heard):
                if isinstance(message, EOFError):
                    self._note_end(None)
                elif message is not None:  # None is only a sign of life.
                    self._on_message(self, message)
            if not self.has_ended():
                self._host.require_connection()
                self._host.expect(self, self._actor.hear.remote())
        except Exception as error:
            self._note_end(error)

    def has_ended(self) -> bool:
        return self._ended.is_set()

    def explain_end(self) -> WorkerFailure:
        if self._cause is None:
            return WorkerFailure("stopped", "")
        if isinstance(self._cause, self._host.ray.exceptions.RayError):
            return WorkerFailure("was lost with its process or its node", str(self._cause))
        return WorkerFailure.of(self._cause)

    def explain_silence(self, seconds: float, is_started: bool) -> WorkerFailure:
        if not self._is_placed:
            demand = cluster.total_demand([self._options])
            reason = f"The cluster may have no room for {demand} (remote_configs)"
            return WorkerFailure(f"did not start in {seconds:g} s. {reason}", "")
        stack = ""
        with suppress(Exception):  # Native code may be holding the GIL.
            self._host.require_connection()
            stack = self._actor.stack.remote().future().result(_SECONDS_FOR_A_STACK)
        return WorkerFailure.hang(seconds, stack)

    def ask_to_stop(self) -> None:
        self.send(Stop())

    def end(self, seconds: float) -> None:
        self._ended.wait(max(0, seconds))
        self._note_end(None)
        with suppress(Exception):  # It may have gone with its cluster.
            self._host.require_connection()
            self._host.ray.kill(self._actor)

    def stop_writing(self) -> StepTally:
        if self._written is None and self._handle is not None and self._host.ray.is_initialized():
            self._written = self._handle.retire()
        return self._written or StepTally()

    def _note_end(self, cause: BaseException | None) -> None:
        if not self.has_ended():
            self._cause = cause
            self._ended.set()
            self._on_message(self, EOFError())


class DirectWriter:
    """Runs in a worker, and writes its steps to a remote buffer under the buffer's episode ids."""

    def __init__(self, handle: WriteHandle) -> None:
        self._handle, self._ids = handle, IdExchange(self._reserve)
        self._spare_ids = range(0)
        self._written = StepTally()
        self._writing_since: float | None = None

    def divert(self, message: Any) -> Any:
        """Write a message's steps, and return it with the count written so far in their place."""
        if not isinstance(message, Reply):
            return message
        if message.steps:
            self._writing_since = time.monotonic()
            try:
                steps = join_parts([message.steps])
                require_fixed_shapes(steps)
                ids = self._ids.exchange(steps[EPISODE_ID], message.open_episodes)
                self._handle.write({**steps, EPISODE_ID: ids})
            finally:
                self._writing_since = None
            self._written += StepTally.of(steps)
        return replace(message, steps={}, written=self._written)

    def is_waiting_for_buffer(self) -> bool:
        """Return whether a write is under way, which for a while is no sign of a hung worker."""
        since = self._writing_since
        return since is not None and time.monotonic() - since < _SECONDS_TO_NOTICE_A_LOST_SHARD

    def _reserve(self, count: int) -> int:
        if count > len(self._spare_ids):
            first = self._handle.reserve_episode_ids(count + _IDS_AT_ONCE - 1)
            self._spare_ids = range(first, first + count + _IDS_AT_ONCE - 1)
        first, self._spare_ids = self._spare_ids.start, self._spare_ids[count:]
        return first
