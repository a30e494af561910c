"""`agent=auto` on a system's log: its policy's true value, beside the controller's and chance's."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from gymnasium import spaces

import rbtool
from scripts.benchmarks.report import table
from scripts.proving_ground.system import Actor, Recording, System
from scripts.proving_ground.trial import write_log

HARM = 0.05
"""A policy is harmful if it loses this share of the controller's distance from a random policy."""
HEADER = ["Family", "Seed", "Random", "Logged", "Policy", "Gain", "Kept", "Verdict", "Seconds"]


def run_auto_trial(recording: Recording, folder: Path, keys: Sequence[str] = ()) -> dict[str, Any]:
    """Train on defaults, apart from the overrides in `keys`, and find the true values."""
    system = recording.system
    log, schema = write_log(recording, folder)
    start = time.perf_counter()
    run = rbtool.train(
        "agent=auto", keys, data=log, schema=schema, out=folder / "run", overwrite=True
    )
    seconds = time.perf_counter() - start
    starts = "all" if system.is_dated else "episodes"
    return {
        "seconds": seconds,
        "random": recording.true_value(_random_actor(system), starts),
        "logged": recording.true_value(None, starts),
        "policy": recording.true_value(run.policy, starts),
        "selection": run.selection,
    }


def _random_actor(system: System) -> Actor:
    rng, space = np.random.default_rng(0), system.action_space
    if isinstance(space, spaces.Discrete):
        return lambda observations: space.start + rng.integers(space.n, size=len(observations))
    return lambda observations: rng.uniform(space.low, space.high, len(observations))


def gain(trial: Mapping[str, Any]) -> float:
    """Return the improvement, as a share of the controller's distance from a random policy."""
    return (trial["policy"] - trial["logged"]) / abs(trial["logged"] - trial["random"])


def auto_table(trials: Mapping[str, Sequence[Mapping[str, Any]]], seeds: Sequence[int]) -> str:
    """Return a row for each log, and a line that counts the harmful policies."""
    rows = [
        [
            family,
            str(seed),
            *(f"{trial[whose]:.4g}" for whose in ("random", "logged", "policy")),
            f"{gain(trial):+.0%}",
            trial["selection"]["winner"],
            trial["selection"]["verdict"],
            f"{trial['seconds']:.0f}",
        ]
        for family, own in trials.items()
        for seed, trial in zip(seeds, own, strict=True)
    ]
    gains = [gain(trial) for own in trials.values() for trial in own]
    return (
        f"{table(HEADER, rows)}\n\nWorse than the logged controller by over {HARM:.0%} of its "
        f"distance from a random policy: {sum(one < -HARM for one in gains)} of {len(gains)}. "
        f"The median gain is {median(gains):+.0%}."
    )
