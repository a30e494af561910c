"""A simulated hot-water tank, for docs/tutorial-log.md.

python scripts/plant.py log FOLDER       writes a month of daily CSV files
python scripts/plant.py truth FILE.onnx  runs an exported policy beside the logged controller
"""

import argparse
import csv
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Controller = Callable[[Values, Values], Values]
"""From temperatures and flows to heater powers, from 0 to 100."""

START, STEP, DAYS = datetime(2026, 3, 1), timedelta(minutes=5), 30
GAMMA, TARGET, POWER_COST = 0.99, 75.0, 0.02


def logged_controller(random: np.random.Generator) -> Controller:
    """It is sluggish, blind to the flow, and jittery."""
    return lambda temp, flow: (42 + (TARGET - temp) + random.normal(0, 12, len(temp))).clip(0, 100)


def run(
    control: Controller, temp: Values, flow: Values, random: np.random.Generator
) -> Iterator[tuple[Values, Values, Values]]:
    """The temperatures, flows and powers of several tanks, step after step."""
    while True:
        power = control(temp, flow)
        yield temp, flow, power
        temp = temp + 0.1 * power - 0.01 * flow * (temp - 20) + random.normal(0, 0.2, len(temp))
        flow = (flow + 0.05 * (10 - flow) + random.normal(0, 0.5, len(flow))).clip(4, 16)


def write_logs(folder: Path) -> None:
    random, count = np.random.default_rng(0), timedelta(days=DAYS) // STEP
    steps = run(logged_controller(random), np.array([68.0]), np.array([10.0]), random)
    rows = [[START + n * STEP, *(f"{one[0]:.2f}" for one in next(steps))] for n in range(count)]
    for row in random.choice(count, 25):  # A sensor misses a reading.
        rows[row][random.integers(1, 3)] = ""
    for start in sorted(random.choice(count, 8), reverse=True):  # The logger is down.
        del rows[start : start + random.integers(6, 72)]
    folder.mkdir(parents=True, exist_ok=True)
    for day, own in groupby(rows, lambda row: row[0].date()):
        with (folder / f"{day}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["ts", "temp", "flow", "power"], *own])
    print(f"Wrote {len(rows):,} rows to {folder}")


def true_value(control: Controller) -> float:
    """Over 1,000 steps, from 2,000 states that the logged controller reaches."""
    random, tanks = np.random.default_rng(1), np.ones(2000)
    settling = run(logged_controller(random), 68 * tanks, 10 * tanks, random)
    temp, flow, _ = next(islice(settling, 200, None))
    temps, _, powers = map(
        np.array, zip(*islice(run(control, temp, flow, random), 1001), strict=True)
    )
    rewards = -np.abs(temps[1:] - TARGET) - POWER_COST * powers[:-1]
    return float(GAMMA ** np.arange(1000) @ rewards.mean(axis=1))


def print_truth(file: Path) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(file)

    def policy(temp: Values, flow: Values) -> Values:
        observation = np.stack([temp, flow], axis=1).astype(np.float32)
        return session.run(["action"], {"observation": observation})[0].ravel()

    own, logged = true_value(policy), true_value(logged_controller(np.random.default_rng(2)))
    print(f"Policy {own:.1f}, logged controller {logged:.1f}, improvement {own - logged:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=["log", "truth"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    (write_logs if arguments.job == "log" else print_truth)(arguments.path)
