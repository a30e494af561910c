"""The driver's milliseconds a batch for keeping track of many workers, who here do nothing."""

import json
import time

import numpy as np
from gymnasium import spaces

from rbtool import MultiAsyncCollector
from rbtool.collectors.episodes import StepTally
from rbtool.collectors.rollout import EnvDescription
from rbtool.collectors.workers.worker import Order, Reply

BATCHES = 1000


class IdleWorker:
    def __init__(self, on_message):
        self.last_heard, self._on_message = time.monotonic(), on_message
        on_message(self, EnvDescription(spaces.Discrete(2), spaces.Discrete(2), 1, None))

    def send(self, message):
        if isinstance(message, Order):
            self._on_message(self, Reply({}, np.zeros(0), set(), is_last=True))

    def has_ended(self):
        return False

    def ask_to_stop(self):
        pass

    def end(self, seconds):
        pass

    def stop_writing(self):
        return StepTally()


class IdleHost:
    def launch(self, number, on_message):
        return IdleWorker(on_message)

    def close(self):
        pass


class IdleCollector(MultiAsyncCollector):
    def _make_host(self, use_buffers):
        return IdleHost()


figures = {}
for workers in (2, 100, 1000):
    with IdleCollector(["CartPole-v1"] * workers, frames_per_batch=1000) as collector:
        collector.next()
        started = time.process_time()
        for _ in range(BATCHES):
            collector.next()
        figures[str(workers)] = 1000 * (time.process_time() - started) / BATCHES
print(json.dumps(figures))
