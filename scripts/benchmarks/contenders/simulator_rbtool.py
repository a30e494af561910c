"""rbtool's collector on Brax, into a buffer, as `rbtool collect env=brax` builds it."""

import sys

from rbtool import Collector, LazyTensorStorage, ReplayBuffer
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.recipes import make_env
from scripts.benchmarks.contenders.collect_work import BUFFER_ROWS, report
from scripts.benchmarks.contenders.simulator_work import STEPS_PER_BATCH, WORK, make_policy

task, backend, count, width = WORK[sys.argv[1]]
frames = count * STEPS_PER_BATCH


def start():
    recipe = EnvRecipe(task, {"backend": backend}, vector="brax")
    env = make_env(recipe)
    (inputs,), (outputs,) = env.observation_space.shape, env.action_space.shape
    return Collector(
        recipe,
        make_policy(inputs, width, outputs) if width else None,
        num_envs=count,
        frames_per_batch=frames,
        replay_buffer=ReplayBuffer(storage=LazyTensorStorage(BUFFER_ROWS)),
        seed=0,
    )


report(start, frames)
