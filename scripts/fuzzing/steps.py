"""The steps that the samples hold."""

import numpy as np
from gymnasium import spaces

from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.steps import Steps

EPISODE_LENGTH = 6


def make_steps(start: int, stop: int, width: int = 4) -> Steps:
    """Shaped like CartPole's, unless `width` says otherwise."""
    number = np.arange(start, stop)
    observations = np.sin(np.arange(start, stop + 1)[:, None] + np.arange(width)).astype("f4") / 4
    ends = ((number + 1) % EPISODE_LENGTH == 0)[:, None]
    return {
        ("observation",): observations[:-1],
        ("action",): number % 2,
        ("next", "observation"): observations[1:],
        ("next", "reward"): number[:, None].astype("f4") / 8,
        ("next", "terminated"): ends,
        ("next", "truncated"): np.zeros_like(ends),
        ("next", "done"): ends,
        ("collector", "traj_ids"): number // EPISODE_LENGTH,
    }


def make_metadata(width: int = 4) -> Metadata:
    limit = {"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": 5}
    return Metadata(
        spaces.Box(-1, 1, (width,)),
        spaces.Discrete(2),
        EnvRecipe("CartPole-v1", {"sutton_barto_reward": False}, [limit]),
        observation_names=[f"x{position}" for position in range(width)],
        action_labels=["left", "right"],
        reference_scores=[0.0, 5.0],
    )


def same_steps(first: Steps, second: Steps) -> bool:
    return first.keys() == second.keys() and all(
        first[key].dtype == second[key].dtype and first[key].tolist() == second[key].tolist()
        for key in first
    )
