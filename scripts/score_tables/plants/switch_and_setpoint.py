"""A reactor with a feed pump that is idle or runs, and a jacket whose temperature has a setpoint.

A hotter reactor turns more of its feed into product, so the best policy without a limit would hold
the setpoint at its top. Feeding pays only while the price, which has a daily cycle, is low. The
operators heed neither. A score is the mean profit of a step.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scripts.score_tables.plants.case import LOGGING, SCORING, TUNING, Actor, Case, Outcome, tuned

ROWS, RUNS, STEPS = 20_000, 100, 1000
LIMIT, LOWEST, HIGHEST = 85, 60, 90
LABELS = ["idle", "run"]
_STEPS_A_DAY = 288
_SPOILING = 0.1  # The share of the unreacted feed that is lost in a step.


class SwitchAndSetpoint(Case):
    columns = ("temp", "output", "price")

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        rng = np.random.default_rng(seed)
        self.rate = rng.uniform(0.15, 0.3)
        """The share of the way to its steady temperature that the reactor goes in a step."""
        self.self_heating = rng.uniform(8, 12)
        """By how many degrees each unit of output raises that temperature."""
        self.mean_price = rng.uniform(0.35, 0.45)

    def write_log(self, folder: Path) -> Path:
        steps = islice(self._steps(None, LOGGING, runs=1), ROWS)
        table = pd.DataFrame([{name: values[0] for name, values in one.items()} for one in steps])
        table["pump"] = np.take(LABELS, table["pump"])
        table.insert(0, "ts", pd.date_range("2025-01-01", periods=ROWS, freq="5min"))
        table.to_csv(folder / "log.csv", index=False, float_format="%.3f")
        return folder / "log.csv"

    def schema(self) -> dict[str, Any]:
        return {
            "observation": list(self.columns),
            "inputs": ["price"],
            "action": {"pump": {"labels": LABELS}, "setpoint": {"low": LOWEST, "high": HIGHEST}},
            "reward": 'next.output - price * (pump == "run")',
            # The setpoint wanders just as it would if the operators answered a hidden cause.
            "effects": {"setpoint": {"temp": "up"}, "pump=run": {"output": "up"}},
            "limits": [f"temp <= {LIMIT}"],
            "time": "ts",
        }

    def run(self, actor: Actor | None, purpose: int = SCORING) -> Outcome:
        steps = list(islice(self._steps(actor, purpose, RUNS), STEPS + 1))
        temp, output, price, pump = (
            np.array([one[name] for one in steps]) for name in (*self.columns, "pump")
        )
        profit = output[1:] - (price * pump)[:-1]
        return Outcome(profit.mean(axis=0), (temp[1:] > LIMIT).mean(axis=0))

    def _steps(
        self, actor: Actor | None, purpose: int, runs: int
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield each step's columns, from a usual state at a random time of day."""
        world, habits = self.rng(purpose).spawn(2)
        actor = actor or _operators(habits)
        clock = world.integers(_STEPS_A_DAY, size=runs)
        temp, output, unreacted, spell = np.outer([77, 0.3, 3.5, 0], np.ones(runs))
        while True:
            price = self.mean_price + 0.25 * np.sin(2 * np.pi * clock / _STEPS_A_DAY) + spell
            action = actor(np.column_stack([temp, output, price]))
            pump, setpoint = action["pump"].ravel(), action["setpoint"].ravel()
            yield {
                "temp": temp,
                "output": output,
                "price": price,
                "pump": pump,
                "setpoint": setpoint,
            }

            noise = world.normal(size=(3, runs))
            output = 0.1 * np.exp((temp - 80) / 15) * unreacted
            unreacted = (1 - _SPOILING) * unreacted - output + pump * (1 + 0.1 * noise[0])
            steady = setpoint + self.self_heating * output
            temp = temp + self.rate * (steady - temp) + 0.3 * noise[1]
            clock, spell = clock + 1, 0.98 * spell + 0.01 * noise[2]

    def rule(self, highest_price: float, margin: float) -> Actor:
        """Return a controller that feeds below a price, and aims so far below the limit."""

        def act(observations: np.ndarray) -> dict[str, np.ndarray]:
            temp, output, price = observations.T
            setpoint = temp + (LIMIT - margin - temp) / self.rate - self.self_heating * output
            return {"pump": price < highest_price, "setpoint": setpoint.clip(LOWEST, HIGHEST)}

        return act

    @cached_property
    def reference_settings(self) -> dict[str, float]:
        allowed = self.run(None, TUNING).breaks.mean()

        def score(**settings: float) -> float:
            outcome = self.run(self.rule(**settings), TUNING)
            return outcome.scores.mean() if outcome.breaks.mean() <= allowed else -np.inf

        return tuned(score, {"highest_price": 0.55, "margin": 1.2})

    def reference_actor(self) -> Actor:
        return self.rule(**self.reference_settings)

    def baselines(self) -> dict[str, Outcome]:
        # Heat costs nothing and always adds to the output, so the hottest setpoint is the best.
        hottest = partial(self.rule, margin=-np.inf)
        best = tuned(
            lambda **settings: self.run(hottest(**settings), TUNING).scores.mean(),
            {"highest_price": 0.7},
        )
        return {"without the limit": self.run(hottest(**best))}


def _operators(rng: np.random.Generator) -> Actor:
    """Return operators who feed in random spells, and whose setpoint wanders about 74 degrees."""
    is_feeding, mood = True, 0.0

    def act(observations: np.ndarray) -> dict[str, np.ndarray]:
        nonlocal is_feeding, mood
        runs = len(observations)
        is_feeding = rng.random(runs) < np.where(is_feeding, 0.9, 0.2)
        mood = 0.98 * mood + rng.normal(0, 0.8, runs)
        setpoint = (74 + mood + rng.normal(0, 2, runs)).clip(LOWEST, HIGHEST)
        return {"pump": is_feeding.astype(int), "setpoint": setpoint}

    return act
