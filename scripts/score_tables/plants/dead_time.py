"""The proving ground's vessel with 5 to 10 steps of dead time, under a detuned PI controller.

Its setpoint jumps about every 100 steps, a load that is not logged drifts, and the sensor is noisy.
A score is the mean reward of a step, which is minus the reading's distance from the setpoint.
"""

from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from scripts.proving_ground.families import draw_plant
from scripts.proving_ground.plant import Plant
from scripts.proving_ground.system import Recording, record
from scripts.score_tables.plants.case import LOGGING, SCORING, TUNING, Actor, Case, Outcome, tuned

ROWS, RUNS, STEPS = 20_000, 200, 1000


class DeadTime(Case):
    columns = ("temp", "setpoint")

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        rng = np.random.default_rng(seed)
        delay, noise = int(rng.integers(5, 11)), rng.uniform(0.05, 0.1)
        plant = draw_plant(
            rng, rows=ROWS, dead_time=delay, sensor_noise=noise, load=0.3, has_setpoint=True, bias=0
        )
        # This is the gain of the SIMC rule, cut to between a half and a quarter.
        gain = 1 / (plant.rate * plant.gain * 2 * delay) / rng.uniform(2, 4)
        self.plant = replace(plant, proportional=gain, integral=gain * plant.rate)

    @cached_property
    def recording(self) -> Recording:
        return record(self.plant, self.rng(LOGGING))

    def write_log(self, folder: Path) -> Path:
        self.recording.table.to_csv(folder / "log.csv", index=False, float_format="%.6g")
        return folder / "log.csv"

    def schema(self) -> dict[str, Any]:
        return self.plant.schema() | {"inputs": ["setpoint"], "time": "ts"}

    def run(self, actor: Actor | None, purpose: int = SCORING) -> Outcome:
        """The actor takes over from the logged controller, at moments drawn from the log."""
        plant, (world, jitter) = self.plant, self.rng(purpose).spawn(2)
        picked, total = world.integers(plant.rows, size=RUNS), np.zeros(RUNS)
        state = {name: values[picked] for name, values in self.recording.states.items()}
        for _ in range(STEPS):
            heat = plant.control(state, jitter) if actor is None else actor(plant.observe(state))
            total += plant.step(state, heat.ravel(), world)[0]
        return Outcome(total / STEPS)

    @cached_property
    def reference_settings(self) -> dict[str, float]:
        def score(**settings: float) -> float:
            return self.run(SmithPredictor(self.plant, **settings), TUNING).scores.mean()

        return tuned(score, {"proportional": 2, "integral": 0.2, "smoothing": 1})

    def reference_actor(self) -> Actor:
        return SmithPredictor(self.plant, **self.reference_settings)

    def baselines(self) -> dict[str, Outcome]:
        steady = copy(self)
        steady.recording, steady.plant = self.recording, replace(self.plant, jitter=0)
        return {"log without jitter": steady.run(None)}


class SmithPredictor:
    """A PI controller on the temperature that an exact model expects after the dead time.

    Args:
        smoothing: The time constant, in steps, of a filter on the model's error.
    """

    def __init__(
        self, plant: Plant, proportional: float, integral: float, smoothing: float
    ) -> None:
        self._plant, self._gains, self._smoothing = plant, (proportional, integral), smoothing
        self._modelled = [0.0] * (plant.dead_time + 1)  # From now until the dead time is over.
        self._sum = self._mismatch = 0.0

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        plant, (proportional, integral) = self._plant, self._gains
        reading, setpoint = ((observations - plant.origin) / plant.unit).T
        now, ahead = self._modelled[0], self._modelled[-1]
        self._mismatch += (reading - now - self._mismatch) / (1 + self._smoothing)
        error = setpoint - ahead - self._mismatch
        wanted = proportional * error + self._sum + integral * error
        heat = wanted.clip(-1, 1)
        self._sum += integral * error * (heat == wanted)  # It does not wind up at a bound.
        self._modelled = [*self._modelled[1:], ahead + plant.rate * (plant.gain * heat - ahead)]
        return 50 + 50 * heat
