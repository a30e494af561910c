"""As much of Ray as a remote buffer uses, in this process, with faults that a test can set."""

import itertools
import pickle
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from rbtool.distributed import cluster


class RayError(Exception):
    pass


class RayTaskError(RayError):
    def __init__(self, cause):
        self.cause = cause


class RayActorError(RayError):
    pass


class ActorDiedError(RayActorError):
    pass


class NeverRaisedError(RayError):
    pass


def sent(value):
    """A copy whose arrays are read-only, as those from the object store are."""
    buffers = []
    content = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(content, buffers=[bytes(buffer.raw()) for buffer in buffers])


_instances, _numbers = {}, itertools.count()


class Actor:
    """A handle, which can be pickled."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return Actor, (self.number,)

    def __getattr__(self, name):
        return SimpleNamespace(remote=partial(PretendRay.current.call, self, name))


class PretendRay:
    """`after[method]` runs once, between that request's work and its reply, and may raise."""

    current = None
    exceptions = SimpleNamespace(
        RayError=RayError,
        RayTaskError=RayTaskError,
        RayActorError=RayActorError,
        ActorDiedError=ActorDiedError,
        GetTimeoutError=NeverRaisedError,
        ObjectLostError=NeverRaisedError,
        OutOfMemoryError=NeverRaisedError,
    )

    def __init__(self):
        self.actors, self.actor_options, self.addresses, self.after = [], [], [], {}
        self._lock = threading.RLock()

    def connect(self, address=None):
        self.addresses.append(address)
        return self

    def is_initialized(self):
        return True

    def nodes(self):
        return []

    def remote(self, cls):
        def start(options, *arguments):
            self.actors.append(Actor(next(_numbers)))
            self.actor_options.append(options)
            _instances[self.actors[-1].number] = cls(*sent(arguments))
            return self.actors[-1]

        return SimpleNamespace(options=lambda **own: SimpleNamespace(remote=partial(start, own)))

    def call(self, actor, name, *arguments):
        with self._lock:
            if actor.number not in _instances:
                return ActorDiedError()
            try:
                reply = sent(getattr(_instances[actor.number], name)(*sent(arguments)))
            except Exception as error:
                return RayTaskError(error)
            try:
                self.after.pop(arguments[2] if arguments else None, lambda actor: None)(actor)
            except RayError as error:
                return error
            return SimpleNamespace(reply=reply)

    def get(self, pending, timeout=None):
        if isinstance(pending, list):
            return [self.get(one) for one in pending]
        if isinstance(pending, RayError):
            raise pending
        return pending.reply

    def kill(self, actor):
        _instances.pop(actor.number, None)

    def die_unheard(self, actor):
        """For `after`."""
        self.kill(actor)
        raise ActorDiedError

    def drop_reply(self, actor):
        """For `after`."""
        raise RayActorError

    @property
    def living(self):
        return [actor for actor in self.actors if actor.number in _instances]


@pytest.fixture
def pretend_ray(monkeypatch):
    ray = PretendRay()
    monkeypatch.setattr(PretendRay, "current", ray)
    monkeypatch.setattr(cluster, "connect", ray.connect)
    monkeypatch.setattr(cluster, "is_own_instance", lambda ray: False)
    monkeypatch.setattr("rbtool.distributed.actors._SECONDS_BETWEEN_TRIES", 0)
    yield ray
    _instances.clear()
