"""Small training runs to take samples from, and going on from them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import rbtool
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.errors import InputError
from rbtool.training.health import DivergenceError
from scripts.fuzzing.steps import make_metadata, make_steps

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


@cache
def trained_run(folder: Path, mode: str) -> Path:
    data = None
    if mode == "offline":
        buffer = rbtool.ReplayBuffer(storage=rbtool.LazyTensorStorage())
        buffer.extend(steps_to_tensordict(make_steps(0, 48)))
        buffer.metadata = make_metadata()
        buffer.dumps(data := folder / "training-data")
    with going_on():
        return rbtool.train(*_SMALL, *_RUNS[mode], data=data, out=folder / mode, device="cpu").out


@contextmanager
def going_on() -> Iterator[None]:
    """Without the picture of the curves, which takes longer than all the rest."""
    with mock.patch("matplotlib.figure.Figure.savefig"):
        try:
            yield
        except rbtool.JobError as error:
            if isinstance(error.__cause__, InputError):  # A refusal, after the run had begun.
                raise error.__cause__ from None
            # Weights may be valid, and so large that training diverges.
            if not isinstance(error.__context__, DivergenceError):
                raise
