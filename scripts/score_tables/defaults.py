"""The suite `defaults`: how each offline agent's final policy does with no tuning."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import gymnasium
import numpy as np

import rbtool
from scripts.benchmarks.report import table
from scripts.score_tables.runs import Runs
from scripts.score_tables.systems import Actor
from scripts.score_tables.tasks import TASKS

AGENTS = ("cql", "calql", "iql", "awac", "edac", "td3_bc", "rebrac", "bc", "model_based")
HEADER = ["Data", "Its figure", "Agent", "Seeds from 100", "Mean", "Lowest"]
# The defaults were developed on lower seeds.
FIRST_SEED = 100
EPISODES = 200


class Problem(NamedTuple):
    name: str
    log: Callable[[int], Path]
    """Gives the data for a seed."""
    figure: Callable[[rbtool.Policy], float]
    """Measures a policy on the true system."""
    from_return: Callable[[float], float] = float
    """Converts the data's return to such a figure."""


def defaults(runs: Runs, datasets: Path, agents: Collection[str]) -> str:
    trials = (trial for trial in _trials(runs, datasets) if trial[1].split()[0] in agents)
    return table(HEADER, [_row(runs, *trial) for trial in trials])


def _trials(runs: Runs, datasets: Path) -> Iterator[tuple[Problem, str, int]]:
    """Yield each problem with an agent's keys and a number of seeds."""

    def random_steps(seed: int) -> Path:
        return runs.rbtool(f"collect env=cartpole collector.total_frames=50000 seed={seed}")

    def published(name: str, env_id: str) -> Problem:
        file = datasets / "d3rlpy" / f"{name.lower()}_v1.1.0.h5"
        return Problem(f"d3rlpy's {name}", lambda _: file, partial(mean_return, env_id))

    cartpole, pendulum = published("CartPole", "CartPole-v1"), published("Pendulum", "Pendulum-v1")
    yield Problem("The quickstart's", random_steps, cartpole.figure), "cql train.steps=6000", 5
    yield from ((cartpole, agent, 1) for agent in ("cql", "iql", "awac", "bc"))
    yield pendulum, "cql agent.hidden_sizes=[64,64] train.steps=3000", 3
    yield from ((pendulum, agent, 3) for agent in AGENTS)

    dmsd, hopper = (TASKS[name](runs, datasets, FIRST_SEED) for name in ("dmsd", "hopper_medium"))
    masses = Problem(
        "DMSD, normalised",
        lambda _: dmsd.log,
        lambda policy: dmsd.score(dmsd.true_return(policy).mean),
        dmsd.score,
    )
    yield from ((masses, agent, 3) for agent in AGENTS)
    hops = Problem("Hopper medium", lambda _: hopper.log, lambda one: hopper.true_return(one).mean)
    yield from ((hops, agent, 3) for agent in AGENTS)


def _row(runs: Runs, problem: Problem, agent: str, seeds: int) -> list[str]:
    logged, figures = [], []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        line = f"agent={agent} seed={seed}"
        kept = runs.kept(f"defaults: {problem.name} {line}", _measure, problem, line, seed)
        data, figure = map(float, kept.split())
        logged.append(data)
        figures.append(figure)
    return [
        problem.name,
        f"{mean(logged):,.1f}",
        f"`{agent}`",
        " / ".join(f"{one:,.1f}" for one in figures),
        f"{mean(figures):,.1f}",
        f"{min(figures):,.1f}",
    ]


def _measure(problem: Problem, line: str, seed: int) -> str:
    """Train with no environment, and return the data's figure and the final policy's."""
    with tempfile.TemporaryDirectory() as out:
        run = rbtool.train(*line.split(), "env=none", data=problem.log(seed), out=out)
    assert run.data_return is not None
    return f"{problem.from_return(run.data_return)} {problem.figure(run.policy)}"


def mean_return(env_id: str, actor: Actor) -> float:
    envs = gymnasium.make_vec(env_id, EPISODES, vectorization_mode="sync")
    observations, _ = envs.reset(seed=1_000_000)  # Far from the seeds with which data is collected.
    returns, is_running = np.zeros(EPISODES), np.ones(EPISODES, bool)
    act = actor.start() if isinstance(actor, rbtool.Policy) else actor
    while is_running.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())
