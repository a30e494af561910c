"""The suites that score runs in their environments, on episodes with the seeds 0 to 19."""

import csv
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import mean

from scripts.benchmarks.report import table
from scripts.score_tables.defaults import FIRST_SEED
from scripts.score_tables.runs import Runs

Rows = Iterator[list[str]]
SEEDS = (0, 1, 2)
HEADER = ["Run", "Updates", "Data's return", "Seeds 0, 1, 2", "Mean"]
OFFLINE_HEADER = [*HEADER[:3], "Seeds from 100", "Mean", "d3rlpy, the same seeds", "Its mean"]
FILES = {
    "cartpole": ("CartPole-v1", {"cql": 6000, "iql": 3000, "sac": 3000, "bc": 6000}),
    "pendulum": (
        "Pendulum-v1",
        {"cql": 5000, "calql": 3000, "iql": 10000, "awac": 3000, "edac": 3000}
        | {"td3_bc": 10000, "rebrac": 10000, "bc": 5000},
    ),
}
NOT_IN_D3RLPY = {("cartpole", "iql"), ("pendulum", "edac")}


def online(runs: Runs, datasets: Path) -> Rows:
    for env, agent, frames in (
        ("cartpole", "cql", 50_000),
        ("pendulum", "cql", 10_000),
        ("pendulum", "sac", 10_000),
    ):
        line = f"train mode=online env={env} agent={agent} collector.total_frames={frames}"
        trained = [runs.rbtool(f"{line} train.eval_every=0 seed={seed}") for seed in SEEDS]
        yield _row(runs, f"Online `{agent}`, {env}, {frames:,} frames", trained)


def offline(runs: Runs, datasets: Path, agents: Collection[str]) -> str:
    """Return the table of these agents beside d3rlpy's, on that library's own files."""
    rows, seeds = [], [FIRST_SEED + seed for seed in SEEDS]
    for env, (env_id, updates) in FILES.items():
        for agent in filter(agents.__contains__, updates):
            trained = [_offline_run(runs, datasets, env, agent, seed) for seed in seeds]
            task, peer = (agent, _file(datasets, env), env_id, updates[agent]), ["It has none", ""]
            if (env, agent) not in NOT_IN_D3RLPY:
                peer = _each_and_mean([runs.d3rlpy(*task, seed) for seed in seeds])
            rows.append(_row(runs, f"`{agent}`, {env}", trained) + peer)
    return table(OFFLINE_HEADER, rows)


def finetune(runs: Runs, datasets: Path) -> Rows:
    start = _offline_run(runs, datasets, "pendulum", "calql", seed=0)
    line = f"train mode=finetune init_from={shlex.quote(str(start))} collector.total_frames=3000"
    run = runs.rbtool(f"{line} train.eval_every=250")
    with (run / "metrics.csv").open() as file:
        first, *later = [float(r["eval_return"]) for r in csv.DictReader(file) if r["eval_return"]]
    label = (
        f"Fine-tuning that `calql`; evaluations start at {first:.1f}, the lowest after that "
        f"{min(later):.1f}"
    )
    yield _row(runs, label, [run])


def hopper(runs: Runs, datasets: Path) -> Rows:
    teacher = runs.rbtool(
        "train mode=online env=hopper agent=sac collector.total_frames=50000 train.eval_every=0"
    )
    yield _row(runs, "Online `sac`, hopper, 50,000 frames", [teacher])
    acting = f"policy=checkpoint policy.path={shlex.quote(str(teacher))} policy.noise=0.2"
    data = runs.rbtool(f"collect env=hopper {acting} collector.total_frames=100000")
    for agent, updates in (
        ("cql preset=narrow_data", 20_000),
        ("rebrac preset=narrow_data", 20_000),
        ("bc", 10_000),
    ):
        options = f"agent={agent} train.steps={updates} train.eval_every=0"
        run = runs.rbtool(f"train --data {shlex.quote(str(data))} {options}")
        yield _row(runs, f"Offline `{agent}`, that hopper's data", [run])


def _file(datasets: Path, env: str) -> Path:
    return datasets / "d3rlpy" / f"{env}_v1.1.0.h5"


def _offline_run(runs: Runs, datasets: Path, env: str, agent: str, seed: int) -> Path:
    options = f"agent={agent} train.steps={FILES[env][1][agent]} train.eval_every=0 seed={seed}"
    return runs.rbtool(f"train --data {shlex.quote(str(_file(datasets, env)))} env={env} {options}")


def _row(runs: Runs, label: str, trained: list[Path]) -> list[str]:
    reports = [runs.evaluate(run) for run in trained]
    returns, data = [report["return"]["mean"] for report in reports], reports[0]["data_return"]
    return [
        label,
        f"{reports[0]['updates']:,}",
        f"{data['mean']:.1f}" if data else "",
        *_each_and_mean(returns),
    ]


def _each_and_mean(returns: list[float]) -> list[str]:
    return [", ".join(f"{one:.1f}" for one in returns), f"{mean(returns):.1f}"]
