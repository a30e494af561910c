"""A simulated hot-water supply, for docs/tutorial-log.md.

python scripts/plant.py log FOLDER       writes two weeks of a historian's exports
python scripts/plant.py truth FILE.onnx  runs an exported policy beside the logged controller
"""

import argparse
import csv
import json
from collections import deque
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

START, MINUTES = datetime(2026, 3, 1), 14 * 24 * 60
GAMMA, TARGET, LIMIT, DEAD_TIME, MAX_CHANGE = 0.99, 75.0, 80.0, 6, 20.0
TARIFFS, BOOSTER = ("cheap", "dear"), ("idle", "run")


class Plant:
    """Several copies of the plant, which take a step each minute.

    A steam valve heats a tank, whose water takes some minutes to reach the sensor. An electric
    booster stands just before the sensor, and so acts at once.
    """

    def __init__(self, copies: int, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._minute = np.linspace(0, 24 * 60, copies, endpoint=False)
        self.temp, self.flow = np.full(copies, 70.0), np.full(copies, 10.0)
        self._pipe = deque([self.temp] * (DEAD_TIME + 1), DEAD_TIME + 1)

    @property
    def is_dear(self) -> Values:
        return (abs(self._minute / 60 % 24 - 14) < 6).astype(float)

    def step(self, valve: Values, booster: Values) -> Values:
        """Apply the actions, and return the reward."""
        noise, tank = self._random.normal(size=(3, len(valve))), self._pipe[-1]
        self._pipe.append(tank + 0.1 * valve - 0.01 * self.flow * (tank - 20) + 0.1 * noise[0])
        self.temp = (self._pipe[0] + 2 * booster + 0.3 * noise[1]).round(1)
        self.flow = (self.flow + 0.02 * (10 - self.flow) + 0.25 * noise[2]).clip(6, 14).round(1)
        cost = 0.02 * valve + booster * (0.5 + self.is_dear)
        self._minute += 1
        return -abs(self.temp - TARGET) - cost


class OldController:
    """A sluggish, jittery PI loop on the valve, and a booster that runs in spells."""

    def __init__(self, copies: int, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._integral = self._valve = np.full(copies, 50.0)
        self._booster = np.zeros(copies)

    def __call__(self, plant: Plant) -> tuple[Values, Values]:
        error, random = TARGET - plant.temp, self._random
        self._integral = (self._integral + 0.02 * error).clip(0, 100)
        wanted = self._integral + 0.5 * error + random.normal(0, 8, len(error))
        self._valve = wanted.clip(self._valve - MAX_CHANGE, self._valve + MAX_CHANGE)
        self._valve = self._valve.clip(0, 100).round()
        chance = np.where(self._booster, 0.8, np.where(error > 0, 0.15, 0.05))
        self._booster = (random.random(len(error)) < chance).astype(float)
        return self._valve, self._booster


def write_logs(folder: Path) -> None:
    """Write a file for each day, with a row for each change of each tag."""
    plant, control, random = Plant(1, seed=0), OldController(1, seed=1), np.random.default_rng(2)
    manual = {start + n for start in random.choice(MINUTES, 4) for n in range(90)}
    outages = {start + n for start in random.choice(MINUTES, 10) for n in range(5)}
    rows, last = [], {}
    for minute in range(MINUTES):
        valve, booster = control(plant)
        if minute in manual:
            valve = np.full(1, 45.0 + 10 * (minute // 5 % 2))
        tags = {
            "temp": (0, "Bad") if minute in outages else (plant.temp[0], "Good"),
            "flow": (plant.flow[0], "Good"),
            "tariff": (TARIFFS[int(plant.is_dear[0])], "Good"),
            "valve": (valve[0], "Good"),
            "booster": (BOOSTER[int(booster[0])], "Good"),
            "mode": ("manual" if minute in manual else "auto", "Good"),
        }
        time = START + timedelta(minutes=minute)
        rows += [(time, tag, *now) for tag, now in tags.items() if now != last.get(tag)]
        last = tags
        plant.step(valve, booster)
    folder.mkdir(parents=True, exist_ok=True)
    for day, own in groupby(rows, lambda row: row[0].date()):
        with (folder / f"{day}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("timestamp", "tag", "value", "quality"), *own])
    print(f"Wrote {len(rows):,} rows to {folder}")


def true_figures(file: Path | None, copies: int = 500) -> tuple[float, float]:
    """Return the value of an export, or of the old controller, and how often it breaks the limit.

    The export first watches the old controller for 300 steps, and then acts for 700.
    """
    plant, control = Plant(copies, seed=3), OldController(copies, seed=4)
    if file:
        import onnxruntime

        session = onnxruntime.InferenceSession(file)
        metadata = {
            k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()
        }
        memory = np.zeros([copies, *metadata["inputs"]["memory"]["shape"]], np.float32)
        slot = metadata["memory_layout"]["action"]
    rewards, breaks = [], []
    for step in range(-300, 700):
        valve, booster = control(plant)
        if file:
            observation = np.column_stack([plant.temp, plant.flow, plant.is_dear]).astype("float32")
            *action, memory = session.run(
                ["action.valve", "action.booster", "next_memory"],
                {"observation": observation, "memory": memory},
            )
            if step >= 0:
                valve, booster = (part.ravel() for part in action)
            memory[:, slot["start"] : slot["stop"]] = np.column_stack([valve, booster])
        reward = plant.step(valve, booster)
        if step >= 0:
            rewards.append(GAMMA**step * reward.mean())
            breaks.append((plant.temp > LIMIT).mean())
    return sum(rewards), float(np.mean(breaks))


def print_truth(file: Path) -> None:
    (own, own_breaks), (logged, logged_breaks) = true_figures(file), true_figures(None)
    print(f"Policy {own:.1f}, logged controller {logged:.1f}, improvement {own - logged:.1f}")
    print(f"Over {LIMIT:g} degrees: policy {own_breaks:.1%}, logged controller {logged_breaks:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=["log", "truth"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    (write_logs if arguments.job == "log" else print_truth)(arguments.path)
