"""The true systems behind the public logs. They are for scoring, and rbtool never sees them.

Each runs many copies side by side, so that a policy is called once for a step of them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np

import rbtool

Actor: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""Gives [copies, actions] for [copies, observations], as an rbtool policy does."""

# These are far from the seeds with which data is collected.
_FIRST_SEED = 1_000_000


class Outcome(NamedTuple):
    """How an actor did in several runs."""

    mean: float
    """The mean of the runs' summed rewards."""
    standard_error: float
    speeding_share: float | None
    """The share of steps above the speed limit, if the system has one."""


class TrueSystem(ABC):
    """Copies of a system, with no time limit. Every start meets the same disturbances."""

    episode_steps: int
    """The time limit of the logged episodes."""
    speeding_steps: int | None = None
    """How many steps since the start were above the speed limit, if there is one."""
    observations: np.ndarray
    is_running: np.ndarray
    """Which copies have not terminated. The others stand still and earn nothing."""

    @abstractmethod
    def reset(self, copies: int) -> None:
        """Start a new episode in each copy."""

    @abstractmethod
    def start_from(self, observations: np.ndarray) -> None:
        """Start one copy from each logged observation."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> np.ndarray:
        """Advance each copy, and return the rewards."""

    def run(self, actor: Actor, steps: int, gamma: float = 1.0) -> Outcome:
        """Let an actor control the copies that were just started, for at most so many steps."""
        if isinstance(actor, rbtool.Policy):
            actor = actor.start()
        returns, steps_taken = np.zeros(len(self.observations)), 0
        for step in range(steps):
            steps_taken += int(self.is_running.sum())
            returns += gamma**step * self.step(actor(self.observations))
            if not self.is_running.any():
                break
        speeding = self.speeding_steps
        return Outcome(
            mean=float(returns.mean()),
            standard_error=float(returns.std(ddof=1) / np.sqrt(len(returns))),
            speeding_share=None if speeding is None else speeding / steps_taken,
        )


class DMSD(TrueSystem):
    """NeoRL-2's two masses on springs and dampers, which are to be held at their targets.

    The observation is both positions, both velocities and both targets. The targets may jump once,
    at the 50th step from the start. So a run that goes on past the time limit keeps its targets.
    """

    episode_steps = 100
    COUPLING = np.array([[2.0, -1.0], [-1.0, 2.0]])
    JUMP_STEP = 50

    def reset(self, copies: int) -> None:
        bounds = np.repeat([0.25, 0.1, 1.5], 2)
        self.start_from(np.random.default_rng(_FIRST_SEED).uniform(-bounds, bounds, (copies, 6)))

    def start_from(self, observations: np.ndarray) -> None:
        self.observations = observations.astype(np.float64)
        self.is_running = np.ones(len(observations), bool)
        self._rng, self._steps = np.random.default_rng(_FIRST_SEED + 1), 0

    def step(self, actions: np.ndarray) -> np.ndarray:
        positions, velocities, targets = np.split(self.observations, 3, axis=1)
        forces = 30 * actions.clip(-1, 1) - (2 * positions + 4 * velocities) @ self.COUPLING
        positions, velocities = positions + 0.2 * velocities, velocities + 0.2 * forces / 20
        self._steps += 1
        if self._steps == self.JUMP_STEP:
            jumps = self._rng.random(targets.shape) < 0.5
            targets = np.where(jumps, self._rng.uniform(-1.5, 1.5, targets.shape), targets)
        self.observations = np.hstack([positions, velocities, targets])
        return self.reward(self.observations)

    @staticmethod
    def reward(successors: np.ndarray) -> np.ndarray:
        """Return the reward of arriving here. At a jump, it is the new target that counts."""
        positions, _, targets = np.split(successors, 3, axis=1)
        return -np.log(np.abs(positions - targets) + 0.01).sum(axis=1)


class LoggedPID:
    """The controller that made DMSD's log, for one run from the start of episodes.

    Its gains were fitted to the log by least squares. They give every logged action, with no noise.
    """

    PROPORTIONAL = np.array([4.604382, 1.522097])
    INTEGRAL = np.array([0.150216, 0.162054])
    DERIVATIVE = np.array([24.886029, 14.139328])

    def __init__(self) -> None:
        self._sum, self._last = np.zeros(2), np.zeros(2)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        positions, _, targets = np.split(observations, 3, axis=1)
        error = targets - positions
        change, self._last, self._sum = error - self._last, error, self._sum + error
        push = self.PROPORTIONAL * error + self.INTEGRAL * self._sum + self.DERIVATIVE * change
        return push.clip(-1, 1)


class Locomotion(TrueSystem):
    """One of Gymnasium's MuJoCo tasks whose observation is its positions and velocities."""

    episode_steps = 1000

    def __init__(self, env_id: str, **kwargs: Any) -> None:
        self._env: Any = gymnasium.make(env_id, **kwargs).unwrapped

    def reset(self, copies: int) -> None:
        seeds = range(_FIRST_SEED, _FIRST_SEED + copies)
        self.start_from(np.array([self._env.reset(seed=seed)[0] for seed in seeds]))

    def start_from(self, observations: np.ndarray) -> None:
        import mujoco

        env, model = self._env, self._env.model
        self.observations = observations.astype(np.float64)
        self.is_running = np.ones(len(observations), bool)
        # The copies take turns in one environment, which is slow to make.
        self._copies = [mujoco.MjData(model) for _ in observations]
        for data, observation in zip(self._copies, self.observations, strict=True):
            # An observation may lack the x position, on which nothing else depends.
            state = np.pad(observation, (model.nq + model.nv - len(observation), 0))
            env.data = data
            env.set_state(state[: model.nq], state[model.nq :])

    def step(self, actions: np.ndarray) -> np.ndarray:
        self.observations, rewards = self.observations.copy(), np.zeros(len(actions))
        for at in np.flatnonzero(self.is_running):
            self._env.data = self._copies[at]
            self.observations[at], reward, terminated, _, info = self._env.step(actions[at])
            rewards[at] = self._reward(reward, info)
            self.is_running[at] = not terminated
        return rewards

    def _reward(self, reward: float, info: dict[str, Any]) -> float:
        return reward


class SafetyHalfCheetah(Locomotion):
    """NeoRL-2's HalfCheetah, which observes its x position and is fined for speeding."""

    SPEED_LIMIT, FINE = 3.2096, -100.0
    speeding_steps: int

    def __init__(self) -> None:
        super().__init__("HalfCheetah-v5", exclude_current_positions_from_observation=False)

    def start_from(self, observations: np.ndarray) -> None:
        super().start_from(observations)
        self.speeding_steps = 0

    def _reward(self, reward: float, info: dict[str, Any]) -> float:
        if info["x_velocity"] <= self.SPEED_LIMIT:
            return reward
        self.speeding_steps += 1
        return self.FINE
