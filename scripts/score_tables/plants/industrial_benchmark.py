"""Siemens' Industrial Benchmark, from the package `industrial-benchmark-python`.

An action moves three steerings. Their costs are noisy, come late, and depend on a hidden state.
The logged controller pushes each steering toward 25, and acts at random in a fifth of the steps.
A score is the mean reward of a step.
"""

from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

from scripts.score_tables.plants.case import LOGGING, SCORING, TUNING, Actor, Case, Outcome, tuned

LOGGED_RUNS, RUNS, STEPS = 100, 40, 1000
SETPOINT = 70
MOVES = ("velocity_move", "gain_move", "shift_move")
FULL_MOVES = np.array([1, 10, 5.75])
"""How far an action of 1 moves each steering."""


class IndustrialBenchmark(Case):
    columns = ("setpoint", "velocity", "gain", "shift", "fatigue", "consumption")

    def write_log(self, folder: Path) -> Path:
        rows = self._rows(None, LOGGING, LOGGED_RUNS, STEPS)
        index = pd.MultiIndex.from_product(map(range, rows.shape[:2]), names=["run", "step"])
        table = pd.DataFrame(np.vstack(rows), index, [*self.columns, *MOVES])
        table.to_csv(folder / "log.csv", float_format="%.3f")
        return folder / "log.csv"

    def schema(self) -> dict[str, Any]:
        return {
            "episode": "run",
            "step": "step",
            "ends": "truncated",
            "observation": list(self.columns),
            "inputs": ["setpoint"],
            "action": {name: {"low": -1, "high": 1} for name in MOVES},
            "reward": "-3 * next.fatigue - next.consumption",
        }

    def run(self, actor: Actor | None) -> Outcome:
        return Outcome(_scores(self._rows(actor, SCORING, RUNS, STEPS)))

    def _rows(self, actor: Actor | None, purpose: int, runs: int, steps: int) -> np.ndarray:
        """Return the observations and actions as [runs, steps + 1, columns]."""
        from industrial_benchmark_python.IDS import IDS

        world, habits = self.rng(purpose).spawn(2)
        actor, rows = actor or _logged_controller(habits), []
        with patch.object(np, "float", float, create=True):  # NumPy has dropped this name.
            plants = [IDS(SETPOINT, inital_seed=seed) for seed in world.integers(2**32, size=runs)]
            for seeds in world.integers(2**32, size=(steps + 1, runs)):
                observations = np.array([plant.visibleState()[:6] for plant in plants])
                actions = actor(observations).astype(float)
                rows.append(np.hstack([observations, actions]))
                for plant, action, seed in zip(plants, actions, seeds, strict=True):
                    # How many numbers a step draws depends on its state, so each has its own seed.
                    np.random.seed(seed)
                    plant.step(action)
        return np.stack(rows, axis=1)

    @cached_property
    def reference_settings(self) -> dict[str, float]:
        def score(**steerings: float) -> float:
            return _scores(self._rows(holding(**steerings), TUNING, runs=2, steps=STEPS)).mean()

        return tuned(score, {"velocity": 40, "gain": 40, "shift": 50})

    def reference_actor(self) -> Actor:
        """Hold the best fixed steerings. The benchmark's optimum keeps moving, and is better."""
        return holding(**self.reference_settings)


def holding(velocity: float, gain: float, shift: float) -> Actor:
    """Return a controller that moves the steerings to these values, and leaves them there."""
    return lambda observed: (([velocity, gain, shift] - observed[:, 1:4]) / FULL_MOVES).clip(-1, 1)


def _logged_controller(rng: np.random.Generator) -> Actor:
    def act(observations: np.ndarray) -> np.ndarray:
        usual = (25 - observations[:, 1:4]).clip(-1, 1)
        is_random = rng.random((len(usual), 1)) < 0.2
        return np.where(is_random, rng.uniform(-1, 1, usual.shape), usual)

    return act


def _scores(rows: np.ndarray) -> np.ndarray:
    fatigue, consumption = rows[:, 1:, 4], rows[:, 1:, 5]
    return -(3 * fatigue + consumption).mean(axis=1)
