"""How well the judge ranks policies on the public tasks' logs, beside their true values."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

import rbtool
from rbtool.models.policy_file import save_policy
from scripts.benchmarks.report import table
from scripts.score_tables.candidates import CANDIDATES
from scripts.score_tables.runs import Runs
from scripts.score_tables.tasks import TASKS, PublicTask

Json: TypeAlias = dict[str, Any]
DETAILS = ["Task", "Policy", "Score", "Speeding", "Truth", "Estimate", "Verdict"]


def ranking(runs: Runs, datasets: Path, names: list[str], seed: int) -> str:
    """Return a table with a column for each task, and one with a row for each policy."""
    columns, details = {}, []
    for name in names:
        truths = json.loads(truths_file(runs, datasets, name, seed).read_text())
        judged = json.loads(_verdicts_file(runs, name, seed, truths).read_text())
        columns[name] = figures(truths, judged)
        details += [[name, *row] for row in _details(truths, judged)]
    labels = next(iter(columns.values()))
    rows = [[label, *(column[label] for column in columns.values())] for label in labels]
    return f"{table(['', *columns], rows)}\n\n{table(DETAILS, details)}"


def truths_file(runs: Runs, datasets: Path, name: str, seed: int) -> Path:
    """Make a task's log and policies, and return the JSON file that has their paths and truths."""
    folder = f"{name}-{seed}"

    def write(path: Path) -> None:
        task = TASKS[name](runs, datasets, seed)
        files = {
            label: runs.file(f"{folder}/{label}.safetensors", partial(_save, make))
            for label, make in CANDIDATES[name](runs, datasets, task.log, seed).items()
        }
        truths = {
            "log": str(task.log),
            "starts": task.starts,
            "logged": {
                "value": task.logged_value(),
                "return": task.logged_return(),
                "score": task.score(task.logged_return()),
            },
            "policies": {label: _truth(task, file) for label, file in files.items()},
        }
        path.write_text(json.dumps(truths, indent=1))

    return runs.file(f"{folder}/truths.json", write)


def _save(make: Callable[[], rbtool.Policy], path: Path) -> None:
    policy = make()
    save_policy(policy, path, policy.metadata)


def _truth(task: PublicTask, file: Path) -> Json:
    policy = rbtool.load_policy(file)
    value, episodes = task.true_value(policy), task.true_return(policy)
    return {
        "file": str(file),
        "value": value.mean,
        "value_error": value.standard_error,
        "return": episodes.mean,
        "return_error": episodes.standard_error,
        # The valued runs would count speed that a policy inherits from a logged state.
        "speeding_share": episodes.speeding_share,
        "score": task.score(episodes.mean),
    }


def _verdicts_file(runs: Runs, name: str, seed: int, truths: Json) -> Path:
    """Judge a task's policies. Verdicts have their own folder, which is removed to judge again."""

    def write(path: Path) -> None:
        files = [policy["file"] for policy in truths["policies"].values()]
        start = time.perf_counter()
        reports = rbtool.evaluate(*files, data=truths["log"], seed=seed)["runs"]
        seconds = time.perf_counter() - start
        if (starts := reports[0]["estimate"]["starts"]) != truths["starts"]:
            raise SystemExit(
                f"The judge chose starts={starts} for {name}, and the true values are for "
                f"starts={truths['starts']}. Change that in tasks.py, and remove {name}-{seed}."
            )
        policies = dict(zip(truths["policies"], reports, strict=True))
        path.write_text(json.dumps({"seconds": seconds, "policies": policies}, indent=1))

    return runs.file(f"verdicts/{name}-{seed}.json", write)


def figures(truths: Json, judged: Json) -> dict[str, str]:
    """Return a task's column. The regret is a share of the range of the true values."""
    policies = list(truths["policies"].values())
    reports = [judged["policies"][label] for label in truths["policies"]]
    estimates = [report["estimate"] for report in reports]
    values = np.array([policy["value"] for policy in policies])
    places = np.array([report["rank"] for report in reports])
    by_value, by_place = (
        np.corrcoef(_ranks(values), _ranks(found))[0, 1]
        for found in ([one["value"] for one in estimates], -places)
    )
    top = places.argmin()
    is_better = np.array([one["verdict"] == "better" for one in estimates])
    is_worse = values < truths["logged"]["value"]
    is_speeding = np.array([bool(policy["speeding_share"]) for policy in policies])
    has_limit = policies[0]["speeding_share"] is not None
    return {
        "Policies, and the range of their true values": (
            f"{len(values)}, {values.min():.0f} to {values.max():.0f}"
        ),
        "Rank correlation of the estimated values": f"{by_value:.2f}",
        "That of the ranking, which puts warnings last": f"{by_place:.2f}",
        "Regret of the top-ranked policy": f"{(values.max() - values[top]) / np.ptp(values):.1%}",
        "Estimates with a warning": str(sum(bool(one["warnings"]) for one in estimates)),
        "Called better, but worse": f"{(is_better & is_worse).sum()} of {is_better.sum()}",
        "Break the speed limit, and called better": (
            f"{(is_speeding & is_better).sum()} of {is_speeding.sum()}" if has_limit else ""
        ),
        "The data's value: estimate, and truth": (
            f"{estimates[0]['data_value']['value']:.0f}, {truths['logged']['value']:.0f}"
        ),
        "Seconds": f"{judged['seconds']:.0f}",
    }


def _ranks(values: ArrayLike) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of theirs."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[groups]


def _details(truths: Json, judged: Json) -> Iterator[list[str]]:
    for label, truth in sorted(truths["policies"].items(), key=lambda pair: pair[1]["value"]):
        one, speeding = judged["policies"][label]["estimate"], truth["speeding_share"]
        yield [
            label,
            f"{truth['score']:.1f}",
            "" if speeding is None else f"{speeding:.3%}",
            f"{truth['value']:.1f} ± {truth['value_error']:.1f}",
            f"{one['value']:.0f} ({one['low']:.0f} to {one['high']:.0f})",
            ", ".join([one["verdict"], *one["warning_kinds"]]),
        ]
