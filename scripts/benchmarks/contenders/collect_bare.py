"""Gymnasium loops that store nothing. Random actions are drawn before the clock starts."""

import sys

import gymnasium
import numpy as np
import torch

from scripts.benchmarks.contenders import collect_work as work

env_id, count, width, frames = work.WORK[sys.argv[1]]


def random_loop():
    env = gymnasium.make(env_id)
    actions = [env.action_space.sample() for _ in range(frames)]
    actions = actions if env.action_space.shape else list(map(int, actions))
    env.reset(seed=0)
    while True:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        yield


def native_loop():
    env = gymnasium.make_vec(env_id, count, "vector_entry_point")
    actions = [env.action_space.sample() for _ in range(frames // count)]
    env.reset(seed=0)
    while True:
        for action in actions:
            env.step(action)
        yield


@torch.no_grad()
def policy_loop():
    envs, policy = [gymnasium.make(env_id) for _ in range(count)], work.make_policy(env_id, width)
    seen = np.stack([env.reset(seed=n)[0] for n, env in enumerate(envs)], dtype=np.float32)
    while True:
        for _ in range(frames // count):
            actions = policy(torch.from_numpy(seen)).numpy()
            for n, env in enumerate(envs):
                seen[n], _, terminated, truncated, _ = env.step(actions[n])
                if terminated or truncated:
                    seen[n] = env.reset()[0]
        yield


work.report(policy_loop if width else random_loop if count == 1 else native_loop, frames)
