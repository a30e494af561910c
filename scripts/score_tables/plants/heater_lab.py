"""TCLab's simulator, from the package `tclab`: two coupled heaters with quantised sensors.

Two cautious PI loops follow setpoints that change about every ten minutes. A historian records
each tag when it changes. A score is minus the mean of both readings' summed errors, in degrees.
"""

import io
import random
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scripts.score_tables.plants.case import LOGGING, SCORING, TUNING, Actor, Case, Outcome, tuned

PERIOD = 10  # seconds
ROWS, RUNS, STEPS = 17_280, 20, 720  # Two days are logged, and each run lasts two hours.
WARM_UP = 60
"""The steps for which the logged controller heats a cold lab, before an actor takes over."""
HEATERS = ("Q1", "Q2")
SETPOINT_RANGES = (35, 30), (55, 45)
"""The lowest and the highest of both. The heaters can hold any such pair."""
LOGGED_TUNING = {"gain": 1.5, "reset_time": 160}
"""The loops then settle about as fast as the lab does by itself."""
JITTER = 5  # percent


class HeaterLab(Case):
    columns = ("T1", "T2", "SP1", "SP2")

    def write_log(self, folder: Path) -> Path:
        rows = np.vstack(list(islice(self._steps(None, LOGGING, runs=1), ROWS)))
        times = pd.date_range("2025-01-06", periods=ROWS, freq=f"{PERIOD}s", name="timestamp")
        wide = pd.DataFrame(rows.round(2), times, pd.Index([*self.columns, *HEATERS], name="tag"))
        changes = wide.where(wide != wide.shift()).stack().dropna()
        changes.rename("value").to_csv(folder / "historian.csv")
        return folder / "historian.csv"

    def schema(self) -> dict[str, Any]:
        return {
            "long": {"name": "tag", "value": "value"},
            "time": {"column": "timestamp", "every": f"{PERIOD}s"},
            "observation": list(self.columns),
            "inputs": ["SP1", "SP2"],
            "action": {name: {"low": 0, "high": 100} for name in HEATERS},
            "reward": "-abs(next.T1 - SP1) - abs(next.T2 - SP2)",
        }

    def run(self, actor: Actor | None, purpose: int = SCORING, runs: int = RUNS) -> Outcome:
        rows = np.array(list(islice(self._steps(actor, purpose, runs), STEPS + 1)))
        errors = rows[1:, :, :2] - rows[:-1, :, 2:4]
        return Outcome(-abs(errors).sum(axis=2).mean(axis=0))

    def _steps(self, actor: Actor | None, purpose: int, runs: int) -> Iterator[np.ndarray]:
        """Yield each step's readings, setpoints and heaters, once the labs are warm."""
        from tclab import TCLabModel

        world, jitter = self.rng(purpose).spawn(2)
        random.seed(int(world.integers(2**32)))  # The package draws its sensors' noise from there.
        with redirect_stdout(io.StringIO()):
            labs = [TCLabModel(synced=False) for _ in range(runs)]
        for lab in labs:
            lab.update(0)  # Its clock would otherwise start at the age of the process.
        logged = pi_loops(**LOGGED_TUNING, jitter=jitter)
        setpoints = world.uniform(*SETPOINT_RANGES, (runs, 2)).round()
        for step in count():
            observations = np.hstack([[(lab.T1, lab.T2) for lab in labs], setpoints])
            heats = (actor if actor and step >= WARM_UP else logged)(observations)
            if step >= WARM_UP:
                yield np.hstack([observations, heats])
            for lab, heat in zip(labs, heats.tolist(), strict=True):
                lab.U1, lab.U2 = heat
                lab.update(PERIOD * (step + 1))
            fresh = world.uniform(*SETPOINT_RANGES, (runs, 2)).round()
            setpoints = np.where(world.random((runs, 2)) < PERIOD / 600, fresh, setpoints)

    @cached_property
    def reference_settings(self) -> dict[str, float]:
        def score(**settings: float) -> float:
            return self.run(pi_loops(**settings), TUNING, runs=3).scores.mean()

        return tuned(score, {"gain": 20, "reset_time": 100})

    def reference_actor(self) -> Actor:
        return pi_loops(**self.reference_settings)

    def baselines(self) -> dict[str, Outcome]:
        return {"log without jitter": self.run(pi_loops(**LOGGED_TUNING))}


def pi_loops(gain: float, reset_time: float, jitter: np.random.Generator | None = None) -> Actor:
    """Return a PI loop for each heater. The second has half the power, and so twice the gain."""
    integral = 40.0  # About what either heater needs on average.

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal integral
        push = gain * np.array([1, 2]) * (observations[:, 2:] - observations[:, :2])
        wanted = push + integral
        heats = wanted.clip(0, 100)
        integral = integral + push * PERIOD / reset_time * (heats == wanted)
        if jitter:
            heats = (heats + jitter.normal(0, JITTER, heats.shape)).clip(0, 100)
        return heats.round(1)

    return act
