"""An environment whose every row can be checked alone, and shows what should come before it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    Array,
    Steps,
    dotted,
    outcome_fields,
)

ENV_ID = "FaultClock-v0"
EPISODE_STEPS = 7
FRAME_SHAPE = (64, 64, 1)  # The smallest that is stored once by default.
_MOST_STREAMS = 2**22  # With the time added, still exact in float32.
_PATTERN = np.arange(np.prod(FRAME_SHAPE)).astype(np.uint8)


class Clock(gymnasium.Env[Array, int]):
    """Observes how many steps it has taken, in all and in this episode, and which stream it is.

    A stream is the steps of one seeded environment, and is known by a number that the seed picks.
    """

    def __init__(self, pixels: bool = False) -> None:
        self.action_space = spaces.Discrete(2)
        self.observation_space = (
            spaces.Box(0, 255, FRAME_SHAPE, np.uint8) if pixels else spaces.Box(0, 2**24, (3,))
        )
        self._pixels, self._stream, self._time, self._age = pixels, 0, 0, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self._stream, self._time = int(self.np_random.integers(_MOST_STREAMS)), 0
        self._age = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict]:
        reward = float(self._age + action)
        self._time, self._age = self._time + 1, self._age + 1
        return self._observe(), reward, False, self._age == EPISODE_STEPS, {}

    def _observe(self) -> Array:
        state = np.array([self._time, self._age, self._stream + self._time], np.float32)
        return _drawn(state[None])[0] if self._pixels else state


gymnasium.register(ENV_ID, f"{__name__}:Clock")


def stream_steps(stream: int, start: int, stop: int, pixels: bool = False) -> Steps:
    """Return the steps that a collector would record, without running one."""
    times = np.arange(start, stop)
    actions = np.random.default_rng(stream).integers(2, size=stop)[start:]
    steps = _expected(np.full_like(times, stream), times, actions, pixels)
    return steps | {EPISODE_ID: times // EPISODE_STEPS}


def check_rows(steps: Steps) -> dict[int, range]:
    """Assert that each row is right and none is lost or repeated. Return each stream's times."""
    observations = steps[OBSERVATION]
    pixels = observations.ndim > 2
    if pixels:
        observations = observations.reshape(len(observations), -1)[:, :12].copy().view(np.float32)
    times = observations[:, 0].astype(np.int64)
    streams = observations[:, 2].astype(np.int64) - times
    for key, rows in _expected(streams, times, steps[ACTION].reshape(-1), pixels).items():
        assert np.array_equal(steps[key].reshape(rows.shape), rows), f"'{dotted(key)}' is wrong"

    episodes = streams * 2**24 + times // EPISODE_STEPS
    pairs = np.unique(np.stack([episodes, steps[EPISODE_ID]]), axis=1)
    assert pairs.shape[1] == len(set(pairs[0])) == len(set(pairs[1])), "episode ids are mixed up"

    spans = {}
    for stream in dict.fromkeys(streams.tolist()):
        own = times[streams == stream]
        assert (np.diff(own) == 1).all(), "rows are lost, repeated or out of order"
        spans[stream] = range(own[0], own[-1] + 1)
    return spans


def _expected(streams: Array, times: Array, actions: Array, pixels: bool) -> Steps:
    ages = times % EPISODE_STEPS
    states = np.stack([times, ages, streams + times], axis=1).astype(np.float32)
    ends = ages == EPISODE_STEPS - 1
    return {
        OBSERVATION: _drawn(states) if pixels else states,
        ACTION: actions,
        NEXT_OBSERVATION: _drawn(states + 1) if pixels else states + 1,
        **outcome_fields((ages + actions).astype(np.float32), np.zeros_like(ends), ends),
    }


def _drawn(states: Array) -> Array:
    """Return a frame for each state, which begins with that state's bytes."""
    frames = _PATTERN + states[:, 2:].astype(np.int64).astype(np.uint8)
    frames[:, :12] = states.view(np.uint8)
    return frames.reshape(-1, *FRAME_SHAPE)
