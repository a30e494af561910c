"""rbtool's collectors, into a buffer. A second argument is a number of async workers."""

import sys

import gymnasium

from rbtool import Collector, LazyTensorStorage, MultiAsyncCollector, ReplayBuffer
from scripts.benchmarks.contenders import collect_work as work

env_id, count, width, frames = work.WORK[sys.argv[1]]
workers = int(sys.argv[2]) if sys.argv[2:] else 0


def start():
    buffer = ReplayBuffer(storage=LazyTensorStorage(work.BUFFER_ROWS))
    options = {"frames_per_batch": frames, "replay_buffer": buffer, "seed": 0}
    if sys.argv[1] == "native":
        return Collector(gymnasium.make_vec(env_id, count, "vector_entry_point"), **options)
    policy = work.make_policy(env_id, width) if width else None
    if workers:
        return MultiAsyncCollector([env_id] * workers, policy, num_envs=count, **options)
    return Collector(env_id, policy, num_envs=count, **options)


# The warm-up uses up the batches that workers made ahead.
work.report(start, frames, warm_up=2 + 2 * workers)
