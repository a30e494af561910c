"""The suite `auto`: what `agent=auto` makes of each log within its budget, by the true system."""

import json
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import rbtool
from rbtool.evaluation.rollouts import run_episodes
from rbtool.training.run import Run
from scripts.benchmarks.measure import wall_time
from scripts.benchmarks.report import table
from scripts.score_tables import tasks
from scripts.score_tables.runs import Runs

RANDOM_STEPS = 50_000
_SCORED_SEEDS = range(1_000_000, 1_000_050)  # These are far from those that collect the logs.
HEADER = ["Data", "Budget", "Data's score", "Seeds", "Mean", "Lowest", "Kept", "Verdict", "Seconds"]
CANDIDATES_HEADER = ["Data", "Seed", "Candidate", "Updates", "Bound", "Score", "Outcome"]


class ScoredLog(NamedTuple):
    path: Path
    own_score: float
    score: Callable[[rbtool.Policy], float]


class AutoTask(NamedTuple):
    label: str
    budget: str
    open_log: Callable[[Runs, Path, int], ScoredLog]
    """Takes the kept runs, the folder of datasets, and the seed of a log that is collected."""
    most_seeds: int | None = None


def _public(name: str, runs: Runs, datasets: Path, seed: int, *, normalised: bool) -> ScoredLog:
    task = tasks.TASKS[name](runs, datasets, seed)
    score = task.score if normalised else float
    return ScoredLog(
        task.log, score(task.logged_return()), lambda policy: score(task.true_return(policy).mean)
    )


def _random(env_id: str, runs: Runs, datasets: Path, seed: int) -> ScoredLog:
    def score(policy: rbtool.Policy) -> float:
        with gymnasium.make(env_id) as env:
            return float(run_episodes(policy, env, _SCORED_SEEDS).returns.mean())

    log = runs.rbtool(f"collect env.id={env_id} collector.total_frames={RANDOM_STEPS} seed={seed}")
    return ScoredLog(log, rbtool.inspect_buffer(log)["return"]["mean"], score)


def _cartpole_positions(runs: Runs, datasets: Path, seed: int) -> ScoredLog:
    """Return the log of random CartPole with only the cart's position and the pole's angle."""
    whole, shown = _random("CartPole-v1", runs, datasets, seed), [0, 2]

    def write(path: Path) -> None:
        steps = rbtool.load_dataset(whole.path)[:]
        np.savez(
            path,
            episode=steps["collector", "traj_ids"].numpy(),
            observation=steps["observation"][:, shown].numpy(),
            action=steps["action"].numpy(),
            next_observation=steps["next", "observation"][:, shown].numpy(),
            **{k: steps["next", k].numpy().ravel() for k in ("reward", "terminated", "truncated")},
        )

    def score(policy: rbtool.Policy) -> float:
        with gymnasium.make("CartPole-v1") as env:
            space = policy.observation_space
            positions = gymnasium.wrappers.TransformObservation(env, lambda one: one[shown], space)
            return float(run_episodes(policy, positions, _SCORED_SEEDS).returns.mean())

    return ScoredLog(runs.file(f"cartpole_positions-{seed}.npz", write), whole.own_score, score)


def _neorl(name: str, label: str, budget: str) -> AutoTask:
    return AutoTask(f"NeoRL-2 {label}, normalised", budget, partial(_public, name, normalised=True))


def _random_steps(env_id: str, budget: str) -> AutoTask:
    return AutoTask(f"{RANDOM_STEPS:,} random steps of {env_id}", budget, partial(_random, env_id))


def _medium(name: str, label: str) -> AutoTask:
    return AutoTask(f"{label}, medium data", "40min", partial(_public, name, normalised=False), 1)


TASKS = {
    "dmsd": _neorl("dmsd", "DMSD", "5min"),
    "safety_halfcheetah": _neorl("safety_halfcheetah", "SafetyHalfCheetah", "20min"),
    "cartpole": _random_steps("CartPole-v1", "3min"),
    "cartpole_positions": AutoTask(
        f"{RANDOM_STEPS:,} random steps of CartPole-v1, no velocities", "10min", _cartpole_positions
    ),
    "inverted_pendulum": _random_steps("InvertedPendulum-v5", "3min"),
    "pendulum": _random_steps("Pendulum-v1", "3min"),
    "acrobot": _random_steps("Acrobot-v1", "5min"),
    "hopper_medium": _medium("hopper_medium", "Hopper"),
    "halfcheetah_medium": _medium("halfcheetah_medium", "HalfCheetah"),
}


def auto(
    runs: Runs,
    datasets: Path,
    names: Sequence[str],
    seeds: Sequence[int],
    keys: Sequence[str],
    cores: int,
) -> str:
    """Return a table of the tasks, and one with the true score of every candidate.

    Args:
        keys: More overrides for `train`, which also keep their results apart.
    """
    rows, candidates = [], []
    for name in names:
        results = {}
        for seed in seeds[: TASKS[name].most_seeds]:
            trial = partial(_trial, runs, datasets, name, seed, keys, cores)
            results[seed] = json.loads(
                runs.kept(shlex.join(["auto", name, str(seed), *keys]), trial)
            )
            candidates += [[name, str(seed), *_cells(one)] for one in results[seed]["candidates"]]
        rows.append(_row(TASKS[name], results))
    return f"{table(HEADER, rows)}\n\n{table(CANDIDATES_HEADER, candidates)}"


def _trial(
    runs: Runs, datasets: Path, name: str, seed: int, keys: Sequence[str], cores: int
) -> str:
    task = TASKS[name]
    log, run = task.open_log(runs, datasets, seed), Run(runs.folder / "auto" / f"{name}-{seed}")
    command = [
        *("env", f"OMP_NUM_THREADS={cores}", sys.executable, "-m", "rbtool", "train", "agent=auto"),
        *(f"seed={seed}", f"train.budget={task.budget}", "train.eval_every=0", "overwrite=true"),
        *(*keys, "--data", log.path, "--out", run.path),
    ]
    seconds = wall_time(command)()
    selection = json.loads(run.selection_file.read_text())
    for one in selection["candidates"]:
        own = run.candidate(one["name"])
        one["score"] = log.score(own.policy()) if own.has_policy() else None
    scores = {"score": log.score(run.policy()), "data": log.own_score, "seconds": seconds}
    return json.dumps(selection | scores)


def _row(task: AutoTask, results: dict[int, dict[str, Any]]) -> list[str]:
    each = results.values()
    scores = [one["score"] for one in each]
    return [
        task.label,
        task.budget,
        f"{mean(one['data'] for one in each):,.1f}",
        ", ".join(map(str, results)),
        f"{mean(scores):,.1f}",
        f"{min(scores):,.1f}",
        _tally([one["winner"] for one in each]),
        _tally([_verdict(one) for one in each]),
        f"{max(one['seconds'] for one in each):,.0f}",
    ]


def _verdict(selection: dict[str, Any]) -> str:
    judged = selection["verdict_of"]
    return selection["verdict"] + ("" if judged in (None, selection["winner"]) else f" of {judged}")


def _tally(words: Sequence[str]) -> str:
    return ", ".join(word + f" ({n})" * (n > 1) for word, n in Counter(words).most_common())


def _cells(candidate: dict[str, Any]) -> list[str]:
    figures = ("" if candidate[k] is None else f"{candidate[k]:,.1f}" for k in ("bound", "score"))
    outcome = ": ".join(filter(None, (candidate["status"], candidate["reason"])))
    return [candidate["name"], f"{candidate['updates']:,}", *figures, outcome]
