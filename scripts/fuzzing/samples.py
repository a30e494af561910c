"""The steps that the samples hold, and the small training runs that some are taken from."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from gymnasium import spaces

import rbtool
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.steps import Steps
from rbtool.errors import DivergenceError, InputError

EPISODE_LENGTH = 6
_SMALL = ("agent.hidden_sizes=[4]", "train.batch_size=4", "train.eval_episodes=1", "train.steps=2")
_RUNS = {
    "offline": ("agent=cql", "sampler=prioritized", "train.holdout=0.25"),
    "online": (
        *("mode=online", "agent=sac", "env=pendulum", "+env.kwargs.max_episode_steps=5"),
        *("collector.init_random_frames=8", "collector.frames_per_batch=2"),
        "sampler=without_replacement",
    ),
}
MODES = tuple(_RUNS)


def make_steps(start: int, stop: int, width: int = 4) -> Steps:
    """Return steps that are shaped like CartPole's, unless `width` says otherwise."""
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


@cache
def trained_run(folder: Path, mode: str) -> Path:
    data = None
    if mode == "offline":
        buffer = rbtool.ReplayBuffer(storage=rbtool.LazyTensorStorage())
        buffer.extend(steps_to_tensordict(make_steps(0, 48)))
        buffer.metadata = make_metadata()
        buffer.dumps(data := folder / "training-data")
    return train(mode, data=data, out=folder / mode)


def train(mode: str, **options: Any) -> Path:
    """Train for a few updates in one of the `MODES`, and return the run's folder."""
    with going_on():
        rbtool.train(*_SMALL, *_RUNS[mode], **options, device="cpu")
    return options["out"]


@contextmanager
def going_on() -> Iterator[None]:
    """Let a run train, and tell its refusals and its divergence from faults.

    The picture of the curves is not saved, since that takes longer than all the rest.
    """
    with mock.patch("matplotlib.figure.Figure.savefig"):
        try:
            yield
        except rbtool.JobError as error:
            if isinstance(error.__cause__, InputError):  # A refusal, after the run had begun.
                raise error.__cause__ from None
            # Weights may be valid, and so large that training diverges.
            if not isinstance(error.__context__, DivergenceError):
                raise
