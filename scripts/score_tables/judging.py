"""Estimates from d3rlpy's files beside the truth, for policies from bad to good."""

import json
import shlex
from pathlib import Path

import gymnasium
import numpy as np

from scripts.benchmarks.report import table
from scripts.score_tables.runs import Runs

GAMMA, STEPS, EPISODES = 0.99, 1000, 400
METHODS = {"": [], ", `fqe`": ["--method", "fqe"]}
# Small networks of several agents, stopped after so many updates.
POLICIES = {
    "CartPole-v1": {"cql": (1, 30, 100, 1000), "bc": (5, 30, 500), "dqn": (100, 400, 1000, 2000)},
    "Pendulum-v1": {
        "bc": (1, 100, 300, 2000),
        "td3_bc": (400, 2500, 8000),
        "iql": (300, 1500),
        "sac": (300, 1000, 2500),
    },
}


def judging(runs: Runs, datasets: Path) -> str:
    columns, details = {}, []
    for env, agents in POLICIES.items():
        file = datasets / "d3rlpy" / f"{env.lower().removesuffix('-v1')}_v1.1.0.h5"
        line = f"train --data {shlex.quote(str(file))} env.id={env} train.eval_every=0"
        trained = {
            f"{agent} {updates}": runs.rbtool(
                f"{line} agent={agent} agent.hidden_sizes=[64,64] train.steps={updates}"
            )
            for agent, lengths in agents.items()
            for updates in lengths
        }
        truths = [float(runs.kept(f"truth {run}", _truth, run, env)) for run in trained.values()]
        logged = float(runs.kept(f"logged {file}", _logged_value, file))
        for method, options in METHODS.items():
            printed = runs.output("evaluate", *trained.values(), "--data", file, "--json", *options)
            estimates = [run["estimate"] for run in json.loads(printed)["runs"]]
            columns[f"{env}{method}"] = _figures(np.array(truths), estimates, logged)
            for name, truth, one in zip(trained, truths, estimates, strict=True):
                interval = f"{one['value']:.0f} ({one['low']:.0f} to {one['high']:.0f})"
                verdict = ", ".join([one["verdict"], *one["warning_kinds"]])
                details.append([env, one["method"], name, f"{truth:.0f}", interval, verdict])
    names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in names]
    header = ["Task", "Method", "Agent and updates", "Truth", "Estimate", "Verdict"]
    return f"{table(['', *columns], rows)}\n\n{table(header, details)}"


def _figures(truths: np.ndarray, estimates: list[dict], logged: float) -> dict[str, str]:
    values, lows, highs = (
        np.array([one[k] for one in estimates]) for k in ("value", "low", "high")
    )
    span, is_plain = np.ptp(truths), np.array([not one["warnings"] for one in estimates])
    holds = ((lows <= truths) & (truths <= highs))[is_plain]
    is_better = np.array([one["verdict"] == "better" for one in estimates])
    ranks = [column.argsort().argsort() for column in (values, truths)]
    return {
        "Policies, and the range of their true values": (
            f"{len(truths)}, {truths.min():.0f} to {truths.max():.0f}"
        ),
        "Rank correlation": f"{np.corrcoef(*ranks)[0, 1]:.2f}",
        "Median error": f"{np.median(np.abs(values - truths)) / span:.1%}",
        "Regret of the top-ranked policy": f"{(truths.max() - truths[values.argmax()]) / span:.1%}",
        "Estimates with a warning": f"{(~is_plain).sum()}",
        "Other intervals that hold the truth": f"{holds.sum()} of {len(holds)}",
        "Their median width": f"{np.median((highs - lows)[is_plain]) / span:.0%}",
        "Called better, but worse by over 5%": (
            f"{(is_better & (truths < logged - 0.05 * span)).sum()} of {is_better.sum()}"
        ),
        "The data's value: estimate, and logged": (
            f"{estimates[0]['data_value']['value']:.0f}, {logged:.0f}"
        ),
    }


def _truth(run: Path, env: str) -> float:
    import rbtool

    act, returns = rbtool.load_policy(run).start(), np.zeros(EPISODES)
    envs = gymnasium.make_vec(env, EPISODES, max_episode_steps=STEPS)
    observations, is_running = envs.reset(seed=1_000_000)[0], np.ones(EPISODES, bool)
    for step in range(STEPS):
        observations, rewards, terminated, *_ = envs.step(act(observations))
        returns += GAMMA**step * rewards * is_running
        is_running &= ~terminated
    return returns.mean()


def _logged_value(file: Path) -> float:
    """The episodes' own discounted returns. One that was cut off goes on at its last reward."""
    import rbtool

    steps = rbtool.load_dataset(file)[:]["next"]
    rewards, ends, cut = (steps[name].numpy().ravel() for name in ("reward", "done", "truncated"))
    returns = []
    for rows in np.split(np.arange(len(ends)), np.flatnonzero(ends)[:-1] + 1):
        tail = cut[rows[-1]] * rewards[rows[-1]] * GAMMA ** len(rows) / (1 - GAMMA)
        returns.append(GAMMA ** np.arange(len(rows)) @ rewards[rows] + tail)
    return np.mean(returns)
