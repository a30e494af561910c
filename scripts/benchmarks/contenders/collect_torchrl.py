"""TorchRL's collector, each of whose batches is written to its buffer."""

import sys

from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, SerialEnv

from scripts.benchmarks.contenders import collect_work as work

env_id, count, width, frames = work.WORK[sys.argv[1]]


def make_env():
    return GymEnv(env_id, categorical_action_encoding=True)


def start():
    policy = None
    if width:
        network = work.make_policy(env_id, width)
        policy = TensorDictModule(lambda seen: network(seen.float()), ["observation"], ["action"])
    env = make_env() if count == 1 else SerialEnv(count, make_env)
    buffer = ReplayBuffer(storage=LazyTensorStorage(work.BUFFER_ROWS))
    for batch in Collector(env, policy, frames_per_batch=frames, total_frames=-1):
        yield buffer.extend(batch.reshape(-1))


work.report(start, frames, warm_up=1)
