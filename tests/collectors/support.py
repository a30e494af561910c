import os
import pickle
import sys
import threading
import time
from functools import partial

import cloudpickle
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch import nn

from rbtool import (
    Collector,
    LazyTensorStorage,
    MultiAsyncCollector,
    MultiSyncCollector,
    ReplayBuffer,
)
from rbtool.collectors.episodes import StepTally
from rbtool.collectors.workers.worker import NewWeights, Stop, WorkerLoop
from tests.helpers import Counter


def collect(env, frames, policy=None, batch=7, seed=0, kind=Collector, **options):
    with kind(
        env, policy, frames_per_batch=batch, total_frames=frames, seed=seed, **options
    ) as collector:
        return torch.cat(list(collector))


def episodes(steps):
    ids = steps["collector", "traj_ids"]
    return [steps[ids == episode] for episode in ids.unique()]


def vector(mode, env=Counter, **options):
    return lambda: SyncVectorEnv([partial(env, **options)] * 2, autoreset_mode=mode)


def tensor_buffer(**options):
    return ReplayBuffer(storage=LazyTensorStorage(), **options)


def assert_counts_up(steps):
    """Each episode of the counter starts at 0, and holds only true steps."""
    for episode in episodes(steps):
        seen = episode["observation"].flatten().tolist()
        assert seen == [0, 1, 2][: len(seen)]
        assert episode["next", "observation"].flatten().tolist() == [n + 1 for n in seen]
        assert episode["next", "terminated"].flatten().tolist() == [n == 2 for n in seen]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class ThreadWorker:
    """The real worker loop in a thread, which starts at once where a process takes seconds."""

    def __init__(self, on_message):
        self.last_heard, self._on_message = time.monotonic(), on_message
        self._loop = WorkerLoop(self._hear, seconds_between_reports=0.1)
        self._thread = threading.Thread(target=self._loop.run, daemon=True)
        self._thread.start()

    def _hear(self, message):
        self.last_heard = time.monotonic()
        if message is not None:
            self._on_message(self, pickle.loads(cloudpickle.dumps(message)))

    def send(self, message):
        self._loop.accept(pickle.loads(message) if isinstance(message, bytes) else message)

    def has_ended(self):
        return not self._thread.is_alive()

    def ask_to_stop(self):
        self.send(Stop())

    def end(self, seconds):
        self._thread.join(max(seconds, 0))

    def stop_writing(self):
        return StepTally()


class ThreadHost:
    def __init__(self):
        self._workers = []

    def launch(self, number, on_message):
        self._workers.append(ThreadWorker(on_message))
        return self._workers[-1]

    def push(self, pickled_weights):
        for worker in self._workers:
            worker.send(NewWeights(pickled_weights))

    def close(self):
        pass


class SyncInThreads(MultiSyncCollector):
    """For tests of schedules and orders, to which it is no matter where a worker runs."""

    def _make_host(self, use_buffers):
        return ThreadHost()


class AsyncInThreads(MultiAsyncCollector):
    def _make_host(self, use_buffers):
        return ThreadHost()


class Constant(nn.Module):
    def __init__(self, action=0):
        super().__init__()
        self.action = nn.Parameter(torch.tensor(float(action)))

    def forward(self, observation):
        return self.action.long().expand(observation.shape[:-1])


class FailsOnce:
    """A postproc that raises on its second batch."""

    calls = 0

    def __call__(self, batch):
        self.calls += 1
        if self.calls == 2:
            raise ValueError("just this once")


class Chatty(Counter):
    """Reuses one info dict, as some environments do."""

    def __init__(self, **options):
        super().__init__(**options)
        self.info = {}

    def reset(self, **arguments):
        self.info.clear()
        self.info.update(note="start", share=1, threads=torch.get_num_threads(), pid=os.getpid())
        return super().reset(**arguments)[0], self.info

    def step(self, action):
        *outcome, _ = super().step(action)
        count = int(self.count[0])
        self.info.update(note=f"step {count}", share=count / 4, cost=np.full(2, count))
        if outcome[2]:
            self.info["won"] = True
        return *outcome, self.info


class Growing(gymnasium.Env):
    """Observes one more row at each step."""

    action_space = spaces.Discrete(2)

    def __init__(self, declared=True):
        row = spaces.Box(0, 9, (2,))
        self.observation_space = spaces.Sequence(row, stack=True) if declared else row

    def reset(self, *, seed=None, options=None):
        self.rows = 1
        return np.ones((1, 2), np.float32), {}

    def step(self, action):
        self.rows += 1
        return np.full((self.rows, 2), self.rows, np.float32), 1.0, self.rows == 4, False, {}


class Troubled(Counter):
    def __init__(self, trouble=None, at=50, pause=0.0):
        super().__init__()
        self.trouble, self.at, self.pause = trouble, at, pause

    def step(self, action):
        time.sleep(self.pause)
        if self.steps_taken == self.at and self.trouble:
            getattr(self, self.trouble)()
        return super().step(action)

    def raises(self):
        raise RuntimeError("the motor is on fire")

    def quits(self):
        sys.exit(3)

    def exits(self):
        time.sleep(1)  # Steps of the last moments before a hard exit are lost.
        os._exit(3)

    def hangs(self):
        time.sleep(600)
