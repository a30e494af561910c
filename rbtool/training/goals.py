"""Scaling the goals of a policy that learns from data with hindsight."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from rbtool.agents.base import Agent
from rbtool.buffers.hindsight import GOAL
from rbtool.buffers.tensors import to_host
from rbtool.data.spaces import leaf_spaces
from rbtool.data.statistics import FieldStatistics
from rbtool.data.strays import usual_cells
from rbtool.models.encoder import is_image
from rbtool.training.buffers import AnyTrainingBuffer
from rbtool.training.module_agent import encoders_of

_BATCHES = 32


def measure_goals(agent: Agent, buffers: Sequence[AnyTrainingBuffer]) -> None:
    """Standardise `desired_goal` by its sampled values, and leave the buffers as they were.

    The data's own goals may be nearly all the same, and those of hindsight would then be far out.
    """
    policy, key, samples = agent.policy, GOAL[1:], []
    relabelling = [buffer for buffer in buffers if buffer.hindsight is not None and len(buffer)]
    space = leaf_spaces(policy.observation_space).get(key)
    if not relabelling or not isinstance(space, spaces.Box) or is_image(space):
        return
    for buffer in relabelling:
        state, size = buffer.sampling_state(), buffer.batch_size or 1
        samples += [to_host(buffer.draw(size).batch.get(GOAL)) for _ in range(_BATCHES)]
        buffer.load_sampling_state(state)
    # The goals of a history are all alike, and its encoder scales them as one.
    goals = np.concatenate(samples).reshape(-1, *policy.encoder.shapes[key])
    field = FieldStatistics(goals.dtype, goals.shape[1:])
    field.update(goals)
    usual = usual_cells(field, goals)
    for encoder in encoders_of(agent):
        encoder.rescale(encoder.leaf_scalings() | {key: (usual.mean, usual.std)})
        encoder.limit({key: usual})
