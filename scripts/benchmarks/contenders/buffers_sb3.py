"""Stable-Baselines3's buffer. It keeps no episode ids, and adds only one step at a time."""

import json

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer

from rbtool.buffers import workload as work
from rbtool.data.steps import ACTION, DONE, NEXT_OBSERVATION, OBSERVATION, REWARD

torch.set_num_threads(1)
spaces = Box(-np.inf, np.inf, (work.OBSERVATION_SIZE,)), Box(-1, 1, (work.ACTION_SIZE,))
buffer, steps = ReplayBuffer(work.ROWS, *spaces, device="cpu"), work.make_steps(0, work.ROWS)
buffer.observations[:, 0], buffer.actions[:, 0] = steps[OBSERVATION], steps[ACTION]
buffer.next_observations[:, 0], buffer.rewards[:] = steps[NEXT_OBSERVATION], steps[REWARD]
buffer.dones[:] = buffer.timeouts[:] = steps[DONE]
buffer.full = True

step = [steps[key][:1] for key in (OBSERVATION, NEXT_OBSERVATION, ACTION)]
step += [steps[REWARD][0], steps[DONE][0], [{}]]
calls = {"uniform": lambda: buffer.sample(work.BATCH_SIZE), "add": lambda: buffer.add(*step)}
print(json.dumps(work.time_all(calls)))
