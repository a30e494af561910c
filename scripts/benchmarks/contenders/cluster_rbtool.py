"""Two async workers on HalfCheetah: local, on Ray, or on Ray and writing to a remote buffer."""

import json
import sys
import time
from contextlib import ExitStack
from importlib import import_module

import torch

from rbtool import (
    LazyTensorStorage,
    MultiAsyncCollector,
    RayCollector,
    RemoteReplayBuffer,
    ReplayBuffer,
)
from scripts.benchmarks.contenders import collect_work as work

WORKERS, SECONDS = 2, 6.0
env_id, _, _, frames = work.WORK["cheetah"]
route = sys.argv[1]
KINDS = {"workers.child": "worker", "ray::RolloutWorker": "worker", "ray::Shard": "shard"}
import_module("ray")  # It brings psutil.
psutil = import_module("psutil")


def cpu_seconds():
    """Of this process with Ray's threads in it, and of its workers and shards."""
    spent = {"driver": time.process_time(), "worker": 0.0, "shard": 0.0}
    for child in psutil.Process().children(recursive=True):
        command = " ".join(child.cmdline())
        if kind := next((kind for mark, kind in KINDS.items() if mark in command), None):
            spent[kind] += sum(child.cpu_times()[:2])
    return spent


torch.set_num_threads(1)
with ExitStack() as stack:
    started, storage = time.perf_counter(), LazyTensorStorage(work.BUFFER_ROWS)
    if route == "remote":
        buffer = stack.enter_context(RemoteReplayBuffer(storage=storage))
    else:
        buffer = ReplayBuffer(storage=storage)
    kind = MultiAsyncCollector if route == "local" else RayCollector
    collector = stack.enter_context(
        kind([env_id] * WORKERS, frames_per_batch=frames, replay_buffer=buffer, seed=0)
    )
    collector.next()
    figures = {"start-up": time.perf_counter() - started}
    for _ in range(20):
        collector.next()

    before = cpu_seconds()
    before["driver"], batches, started = time.process_time(), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        collector.next()
        batches += 1
    figures["rate"] = batches * frames / elapsed
    figures |= {f"{k} ms": 1000 * (v - before[k]) / batches for k, v in cpu_seconds().items()}
    if route != "remote":
        figures["bytes"] = storage.row_bytes()
print(json.dumps(figures))
