"""Seconds from a command to a policy that reaches a score, beside d3rlpy's fastest agent.

Each agent makes twice as many updates at each try, until its policy is good enough. Scoring is
never on the clock. The datasets' folder is read from RBTOOL_DATASETS.
"""

import json
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.benchmarks.measure import output_of, wall_time
from scripts.benchmarks.peers import python_for
from scripts.benchmarks.report import table

FIRST_SEED = 100
PEER_AGENTS = ("bc", "td3_bc", "iql", "cql")
PATIENCE = 3
"""d3rlpy gets so many times as long as rbtool took."""
MOST_SECONDS = 120
RBTOOL = [sys.executable, "-m", "rbtool"]


class Goal(NamedTuple):
    log: Path
    score: Callable[[Any], float]
    """Measures a function of a batch of observations on the true system."""
    wanted: float
    largest_action: float
    agents: dict[str, int]
    """rbtool's agents, each with the updates of its first try."""


class Finish(NamedTuple):
    seconds: float
    who: str


NEVER = Finish(math.inf, "none")


def run(rounds: int) -> str:
    if not (datasets := os.environ.get("RBTOOL_DATASETS")):
        return "Set RBTOOL_DATASETS to the folder that holds d3rlpy/ and neorl2/."
    rows = []
    for name, goal in _goals(Path(datasets)).items():
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "log.h5")
            output_of([*RBTOOL, "convert", goal.log, copy, "--to", "d3rlpy"])
            own, peer, patiences = [], [], []
            for seed in range(FIRST_SEED, FIRST_SEED + rounds):
                own.append(_rbtool(goal, seed, Path(scratch)))
                patiences.append(PATIENCE * min(own[-1].seconds, MOST_SECONDS))
                peer.append(_d3rlpy(goal, seed, copy, patiences[-1]))
        ours, theirs = statistics.median_low(own), statistics.median_low(peer)
        rows.append([name, *_cells(ours, theirs, statistics.median_low(patiences))])
    return table(["Seconds to", "rbtool", "By", "d3rlpy", "By", "Share of d3rlpy's"], rows)


def _cells(ours: Finish, theirs: Finish, patience: float) -> list[str]:
    own = f"over {MOST_SECONDS}" if ours == NEVER else f"{ours.seconds:.1f}"
    if theirs == NEVER:
        peer, share = f"over {patience:.0f}", f"under {ours.seconds / patience:.0%}"
    else:
        peer, share = f"{theirs.seconds:.1f}", f"{ours.seconds / theirs.seconds:.0%}"
    return [own, ours.who, peer, theirs.who, "not reached" if ours == NEVER else share]


def _goals(datasets: Path) -> dict[str, Goal]:
    from scripts.score_tables import defaults, tasks

    dmsd = tasks.dmsd(None, datasets, FIRST_SEED)
    return {
        "-160 on d3rlpy's Pendulum": Goal(
            datasets / "d3rlpy" / "pendulum_v1.1.0.h5",
            partial(defaults.mean_return, "Pendulum-v1"),
            wanted=-160,
            largest_action=2,
            agents={"td3_bc": 250, "bc": 250},
        ),
        "70 on DMSD": Goal(
            dmsd.log,
            lambda actor: dmsd.score(dmsd.true_return(actor).mean),
            wanted=70,
            largest_action=1,
            agents={"model_based": 2},
        ),
    }


def _rbtool(goal: Goal, seed: int, scratch: Path) -> Finish:
    """Time a whole command for each try, with its checks of the data and its saved run."""
    from rbtool import load_policy

    best = NEVER
    for agent, updates in goal.agents.items():
        seconds = 0.0
        while seconds < min(best.seconds, MOST_SECONDS):
            out = scratch / f"{agent}-{seed}-{updates}"
            keys = f"agent={agent}", f"train.steps={updates}", f"seed={seed}", "env=none"
            seconds = wall_time([*RBTOOL, "train", *keys, "--data", goal.log, "--out", out])()
            if _is_reached(goal, load_policy(out), tried := Finish(seconds, _who(agent, updates))):
                best = min(best, tried)
                break
            updates *= 2
    return best


def _d3rlpy(goal: Goal, seed: int, log: Path, patience: float) -> Finish:
    """Let each agent train once, and save a policy at each doubling. That costs it no time."""
    best = NEVER
    for agent in PEER_AGENTS:
        arguments = agent, log, goal.largest_action, seed, min(patience, best.seconds)
        module = "scripts.benchmarks.contenders.race_d3rlpy"
        lines = output_of([python_for("d3rlpy"), "-m", module, *map(str, arguments)])
        for updates, seconds, file in json.loads(lines.splitlines()[-1]):
            if _is_reached(goal, _scripted(file), tried := Finish(seconds, _who(agent, updates))):
                best = min(best, tried)
                break
    return best


def _scripted(file: str) -> Callable[[Any], Any]:
    import torch

    program = torch.jit.load(file)
    return lambda observations: program(torch.as_tensor(observations).float()).numpy(force=True)


def _is_reached(goal: Goal, actor: Any, tried: Finish) -> bool:
    score = goal.score(actor)
    print(f"{tried.who}: {score:.1f} after {tried.seconds:.1f} s", file=sys.stderr)
    return score >= goal.wanted


def _who(agent: str, updates: int) -> str:
    return f"`{agent}`, {updates:,} updates"
