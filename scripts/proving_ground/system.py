"""What a simulated system is, the log that its controller leaves, and a policy's true value."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from gymnasium import spaces

import rbtool

GAMMA = 0.99
_HORIZON = 700  # Later rewards count for under 0.1% of a value.
_ROLLOUTS = 4000

State: TypeAlias = dict[str, np.ndarray]
"""All that a system and its controller remember, logged or not. Each row is a separate copy."""
Actor: TypeAlias = Callable[[np.ndarray], np.ndarray]


class Rule(NamedTuple):
    """A policy that is affine in the observation, followed by a tanh or an argmax."""

    weight: np.ndarray
    """[outputs, observations], in the log's units."""
    bias: np.ndarray


class Lookup(NamedTuple):
    """A policy that has an action for each state, where the observation is a state's number."""

    actions: np.ndarray


class System(ABC):
    """A system with the controller that ran it. Actions and observations are in the log's units."""

    rows: int
    columns: tuple[str, ...]
    """The names of the observation's values."""
    action: str
    action_space: spaces.Box | spaces.Discrete
    is_fair = True
    """Whether the log has varied actions and hides nothing, so that a judge ought to decide."""
    is_dated = True
    """Whether the log is one dated stretch. Otherwise it has a column of terminal flags."""
    present_share = 1.0
    """The latest share of the log in which the system is as a new policy would find it."""

    @abstractmethod
    def reset(self, rng: np.random.Generator) -> State:
        """Return the first state of an episode, for one copy."""

    @abstractmethod
    def observe(self, state: State) -> np.ndarray:
        """Return the [copies, columns] that the log records."""

    @abstractmethod
    def control(self, state: State, rng: np.random.Generator) -> np.ndarray:
        """Return the logged controller's [copies] actions, and update its memory."""

    @abstractmethod
    def step(
        self, state: State, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Advance the state by replacing its arrays. Return the rewards and terminal flags."""

    @abstractmethod
    def rules(self) -> Mapping[str, Rule | Lookup]:
        """Return policies from bad to good, by name."""

    def propensities(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray | None:
        """Return the chance that each logged action had, if the log records that."""
        return None

    def schema(self) -> dict[str, Any]:
        """Return what the system's engineer would write about the log."""
        action: Any = self.action
        if isinstance(space := self.action_space, spaces.Box):
            action = {self.action: {"low": space.low.item(), "high": space.high.item()}}
        return {"observation": list(self.columns), "action": action, "reward": "reward"}


@dataclass(frozen=True)
class Recording:
    """A system's log, and beside each of its rows the whole state, which only the truth may use."""

    system: System
    table: pd.DataFrame
    states: State
    episode_starts: np.ndarray

    def true_value(self, actor: Actor | None, starts: str) -> float:
        """Return the discounted value of an actor, or with None that of the logged controller.

        `starts` is "episodes" or "all", as for the judge. Every call meets the same disturbances.
        """
        system = self.system
        world, controller = np.random.default_rng(0).spawn(2)
        rows = self.episode_starts
        if starts == "all":
            rows = np.arange(round(system.rows * (1 - system.present_share)), system.rows)
        picked = world.choice(rows, _ROLLOUTS)
        state = {name: values[picked] for name, values in self.states.items()}
        returns, is_running = np.zeros(_ROLLOUTS), np.ones(_ROLLOUTS, bool)
        if isinstance(actor, rbtool.Policy):
            actor = self.taking_over(actor, picked) if starts == "all" else actor.start()
        for step in range(_HORIZON):
            if actor is None:
                action = system.control(state, controller)
            else:
                action = actor(system.observe(state)).reshape(-1)
            reward, terminated = system.step(state, action, world)
            returns += GAMMA**step * reward * is_running
            is_running &= ~terminated
            if not is_running.any():
                break
        return float(returns.mean())

    def taking_over(self, policy: rbtool.Policy, rows: np.ndarray) -> Actor:
        """Start a policy at these rows. Like the judge, let it remember the steps before them."""
        act, system = policy.start(), self.system
        firsts = self.episode_starts[np.searchsorted(self.episode_starts, rows, "right") - 1]
        observations = self.table[list(system.columns)].to_numpy()
        actions = self.table[system.action].to_numpy().reshape(-1, *system.action_space.shape)

        def before(steps: int) -> np.ndarray:
            return np.maximum(rows - steps, firsts)

        for steps in range((policy.history or policy.frame_stack or 1) - 1, 0, -1):
            act(observations[before(steps)], applied=actions[before(steps + 1)])
        last_logged = iter([actions[before(1)]])
        return lambda observed: act(observed, applied=next(last_logged, None))


def record(system: System, rng: np.random.Generator) -> Recording:
    """Run a system under its own controller, starting anew after each terminal step."""
    states, rows, state = [], [], system.reset(rng)
    for _ in range(system.rows):
        states.append(dict(state))
        observation, action = system.observe(state)[0], system.control(state, rng)
        reward, terminated = system.step(state, action, rng)
        rows.append((*observation, action[0], reward[0], terminated[0]))
        if terminated[0]:
            state = system.reset(rng)

    table = pd.DataFrame(rows, columns=[*system.columns, system.action, "reward", "terminated"])
    episode_starts = np.flatnonzero(table["terminated"].shift(fill_value=True))
    observations, actions = table[list(system.columns)].to_numpy(), table[system.action].to_numpy()
    if (chances := system.propensities(observations, actions)) is not None:
        table["propensity"] = chances
    if system.is_dated:
        table = table.drop(columns="terminated")
        table.insert(0, "ts", pd.date_range("2025-01-01", periods=len(table), freq="5min"))
    if system.schema()["reward"] != "reward":
        table = table.drop(columns="reward")
    stacked = {name: np.concatenate([one[name] for one in states]) for name in state}
    return Recording(system, table, stacked, episode_starts)
