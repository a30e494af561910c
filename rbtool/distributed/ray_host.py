"""Workers as Ray actors, seen from the collector."""

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import cloudpickle

from rbtool.collectors.episodes import StepTally
from rbtool.collectors.workers.pool import OnMessage
from rbtool.collectors.workers.worker import Order, Stop, WorkerFailure
from rbtool.distributed import cluster, ray_actor
from rbtool.distributed.remote_configs import refused_by_ray, require_resources, total_demand
from rbtool.distributed.surroundings import Surroundings
from rbtool.distributed.writing import WriteHandle
from rbtool.interrupts import uninterrupted

_SECONDS_BETWEEN_REPORTS = 0.5
"""Longer than a local worker's, since each report is a call that the collector must answer."""
_SECONDS_FOR_A_STACK = 2.0
# Task events would tell the cluster's head of every call.
_OWN_OPTIONS = {"max_concurrency": ray_actor.THREADS, "enable_task_events": False}


class RayHost:
    """Weights go through the object store, with the first order that needs them.

    Args:
        configs: Ray's actor options, for each worker.
        write_handle: Gives a worker of that number its way into a remote buffer.
    """

    def __init__(
        self,
        address: str | None,
        configs: Sequence[Mapping[str, Any]],
        worker_timeout: float | None,
        write_handle: Callable[[int], WriteHandle] | None,
    ) -> None:
        self.ray = cluster.connect(address)
        self._configs, self._write_handle = configs, write_handle
        self._actor_class = self.ray.remote(ray_actor.RolloutWorker)
        is_one_machine = cluster.is_own_instance(self.ray)
        if is_one_machine:
            require_resources(configs, self.ray.cluster_resources(), "workers")
        self._surroundings = Surroundings.of_this_process(with_variables=is_one_machine)
        self._report_seconds = min(_SECONDS_BETWEEN_REPORTS, (worker_timeout or math.inf) / 4)
        self._unstored: bytes | None = None
        self._stored: Any = None
        self._lock = threading.Lock()
        self._answers: queue.SimpleQueue[tuple[RayWorker, Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="rbtool-ray", daemon=True).start()

    def launch(self, number: int, on_message: OnMessage) -> "RayWorker":
        config = self._configs[number]
        variables = list((config.get("runtime_env") or {}).get("env_vars", ()))
        self.require_connection()
        try:
            actor = self._actor_class.options(**_OWN_OPTIONS, **config).remote(
                self._surroundings, variables, self._report_seconds
            )
        except (TypeError, ValueError) as error:
            raise refused_by_ray(error) from error
        handle = self._write_handle(number) if self._write_handle else None
        return RayWorker(self, actor, config, handle, on_message)

    def push(self, pickled_weights: bytes) -> None:
        with self._lock:
            self._unstored = pickled_weights

    def weights(self) -> Any:
        """The latest ones' place in the object store. Those that no order needs never go there."""
        with self._lock:
            if self._unstored is not None:
                self._stored, self._unstored = self.ray.put(self._unstored), None
            return self._stored

    def expect(self, worker: "RayWorker", answer: Any) -> None:
        answer.future().add_done_callback(lambda future: self._answers.put((worker, future)))

    def require_connection(self) -> None:
        """Or a call would start a new instance."""
        if not self.ray.is_initialized():
            raise RuntimeError("Ray has been shut down.")

    def close(self) -> None:
        self._answers.put(None)
        self._stored = self._unstored = None

    def _listen(self) -> None:
        """One thread for all workers. Ray's own thread, which has the answers, must not wait."""
        while (answer := self._answers.get()) is not None:
            answer[0].take_in(answer[1])
            del answer  # It pins its place in the object store.


class RayWorker:
    """Ray carries calls only one way, so a call to `hear` is always open."""

    def __init__(
        self,
        host: RayHost,
        actor: Any,
        config: Mapping[str, Any],
        handle: WriteHandle | None,
        on_message: OnMessage,
    ) -> None:
        self.last_heard = time.monotonic()
        self._host, self._actor, self._config = host, actor, config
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
                news, self._weights = None if latest is self._weights else latest, latest
                number = next(self._numbers)
                self._actor.tell.remote(number, pickled, news, None if number else self._handle)
            except Exception as error:
                self._note_end(error)

    def take_in(self, answer: Future[Any]) -> None:
        try:
            heard = answer.result()
            self.last_heard, self._is_placed = time.monotonic(), True
            for message in map(ray_actor.unpack, heard):
                if isinstance(message, EOFError):
                    self._note_end(None)
                elif message is not None:  # That is only a sign of life.
                    self._on_message(self, message)
            if not self.has_ended():
                self._host.require_connection()
                self._host.expect(self, self._actor.hear.remote())
        except Exception as error:
            self._note_end(error)

    def has_ended(self) -> bool:
        return self._ended.is_set()

    def explain_end(self) -> WorkerFailure:
        cause = self._cause
        if cause is None:
            return WorkerFailure("stopped", "")
        if isinstance(cause, self._host.ray.exceptions.RayError):
            return WorkerFailure("was lost with its process or its node", str(cause))
        return WorkerFailure.of(cause)

    def explain_silence(self, seconds: float, is_started: bool) -> WorkerFailure:
        if not self._is_placed:
            return WorkerFailure(
                f"did not start in {seconds:g} s. The cluster may have no room for "
                f"{total_demand([self._config])} (remote_configs)",
                "",
            )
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
        with suppress(Exception):  # It has gone with its cluster.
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
