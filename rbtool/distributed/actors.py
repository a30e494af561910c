"""A remote buffer's shards as Ray actors: starting them, calling them, and noticing a loss."""

import itertools
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self, TypeAlias, TypeVar

from rbtool.distributed import cluster
from rbtool.distributed.shard import Shard, ShardRecipe
from rbtool.errors import InputError, JobError

Result = TypeVar("Result")
Arguments: TypeAlias = Mapping[int, tuple[Any, ...]]
"""The arguments of a call, for each shard that is to get it."""

SECONDS_TO_ANSWER = 300.0
_SECONDS_TO_START = 120.0
_SECONDS_AT_ONCE = 10.0
_SECONDS_BETWEEN_TRIES = 0.2
# A shard mostly waits, and must not keep a collector from the CPUs.
_DEFAULT_OPTIONS = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
# A restarted shard would be empty, and a concurrent one could tear a write.
_FORBIDDEN_OPTIONS = ("max_restarts", "max_task_retries", "max_concurrency", "get_if_exists")
_LOST = object()


class _ShardLostError(Exception):
    """Interrupts a transfer that needs every shard that it began with."""


class ShardActors:
    """Calls each `Shard`'s methods. A copy calls the same actors, and notices losses itself."""

    def __init__(self, actors: list[Any], lost: frozenset[int], warns: bool) -> None:
        self._actors, self.lost, self._warns = actors, lost, warns
        self._name, self._calls = uuid.uuid4().hex, itertools.count()
        self._noting_loss = threading.Lock()
        self._ray: Any = None
        self._is_owner = self._is_closed = False

    @classmethod
    def start(
        cls, recipe: ShardRecipe, address: str | None, configs: cluster.RemoteConfigs
    ) -> Self:
        options = cluster.actor_options(configs, recipe.num_shards, "shards")
        for name in itertools.chain(*options):
            if name in _FORBIDDEN_OPTIONS:
                raise InputError(f"remote_configs cannot set a shard's {name}. Remove it.")
        shards = cls([], frozenset(), warns=True)
        shards._ray, shards._is_owner = cluster.connect(address), True
        try:
            shards._start_actors(recipe, options)
        except BaseException:
            shards.close()
            raise
        return shards

    def __len__(self) -> int:
        return len(self._actors)

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        return ShardActors, (self._actors, self.lost, self._warns)

    def silent_copy(self) -> "ShardActors":
        """Return a copy that does not warn of lost shards."""
        self._require_open()
        return ShardActors(self._actors, self.lost, warns=False)

    def survivors(self) -> list[int]:
        self._require_open()
        if len(self.lost) == len(self):
            raise JobError(
                "Every shard of the replay buffer is lost, or the process that made it has closed "
                "it. Load its last save into a new one."
            )
        return [shard for shard in range(len(self)) if shard not in self.lost]

    def ask(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Call some shards at once, and return the replies of those that are not lost."""
        self._ray = self._ray or cluster.connect()
        call = (self._name, threading.get_ident()), next(self._calls), method
        requests = {
            shard: (*call, arguments[shard]) for shard in self.survivors() if shard in arguments
        }
        pending = {shard: self._send(shard, request) for shard, request in requests.items()}
        replies = {shard: self._reply(shard, requests[shard], pending[shard]) for shard in requests}
        if lost := [shard for shard, reply in replies.items() if reply is _LOST]:
            self._lose(lost)
        return {shard: reply for shard, reply in replies.items() if reply is not _LOST}

    def ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self.ask(method, dict.fromkeys(range(len(self)), arguments))

    def ask_first(self, method: str, *arguments: Any) -> Any:
        """Call the first surviving shard, which decides whatever all must agree on."""
        while True:
            for reply in self.ask(method, {self.survivors()[0]: arguments}).values():
                return reply

    def ask_or_restart(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Do as `ask` does within a transfer, and restart the transfer if a reply is missing."""
        replies = self.ask(method, arguments)
        if len(replies) < len(arguments):
            raise _ShardLostError
        return replies

    def run_transfer(self, work: Callable[[str], Result]) -> Result:
        """Run a save or a load, and give it a name under which the shards keep its state."""
        while True:
            name = uuid.uuid4().hex
            try:
                with suppress(_ShardLostError):
                    return work(name)
            finally:
                with suppress(JobError):
                    self.ask_all("forget", name)

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if self._is_owner and not was_closed and self._ray.is_initialized():
            for actor in self._actors:
                self._ray.kill(actor)

    def _start_actors(self, recipe: ShardRecipe, options: list[dict[str, Any]]) -> None:
        ray, errors = self._ray, self._ray.exceptions
        cluster.require_room(ray, options, "shards")
        actor_class = ray.remote(Shard)
        for number, given in enumerate(options):
            own = _DEFAULT_OPTIONS | (given or _next_node(ray, number))
            self._actors.append(cluster.start_actor(actor_class, own, recipe, number))
        try:
            ray.get([actor.status.remote() for actor in self._actors], timeout=_SECONDS_TO_START)
        except errors.GetTimeoutError:
            raise InputError(
                f"The buffer's shards did not start in {_SECONDS_TO_START:g} s. Check that the "
                "cluster has the resources that remote_configs asks for."
            ) from None
        except errors.RayError as error:
            raise JobError(
                f"A shard failed to start: {str(error).strip().splitlines()[-1].rstrip('.')}. "
                "Check that every node has the same rbtool."
            ) from error

    def _send(self, shard: int, request: tuple[Any, ...]) -> Any:
        return self._actors[shard].serve.remote(*request)

    def _reply(self, shard: int, request: tuple[Any, ...], pending: Any) -> Any:
        """Wait for a shard's reply, and return it or `_LOST`."""
        errors, seconds_left = self._ray.exceptions, SECONDS_TO_ANSWER
        while seconds_left > 0:
            began = time.monotonic()
            try:
                return self._ray.get(pending, timeout=min(seconds_left, _SECONDS_AT_ONCE))
            except errors.RayTaskError as error:
                raise error.cause from None
            except errors.ActorDiedError:
                break
            except errors.GetTimeoutError:
                pass
            except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError):
                # It may be alive, and may have done the work. Moving on could double a write.
                time.sleep(_SECONDS_BETWEEN_TRIES)
                pending = self._send(shard, request)
            # A longer wait was a pause of this process, which must not cost a sound shard.
            seconds_left -= min(time.monotonic() - began, _SECONDS_AT_ONCE)
        return _LOST

    def _lose(self, shards: list[int]) -> None:
        self._require_open()
        for shard in shards:  # If it only hangs, every other caller must lose it too.
            self._ray.kill(self._actors[shard])
        with self._noting_loss:
            newly_lost, self.lost = sorted(set(shards) - self.lost), self.lost.union(shards)
        left = len(self.survivors())
        for shard in newly_lost if self._warns else ():
            warnings.warn(
                f"Shard {shard} of the replay buffer was lost, with its rows. The buffer goes on "
                f"with {left} of its {len(self)} shards.",
                stacklevel=2,
            )

    def _require_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("The remote buffer has been closed.")


def _next_node(ray: Any, number: int) -> dict[str, Any]:
    """Place shards on the nodes in turn. Ray spreads actors loosely if they reserve nothing."""
    # A head without CPUs is meant to run no work.
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if len(nodes) < 2:
        return {}
    chosen = sorted(node["NodeID"] for node in nodes)[number % len(nodes)]
    affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(chosen, soft=True)
    return {"scheduling_strategy": affinity}
