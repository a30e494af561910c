"""Finding a sweep's runs, and grouping them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rbtool.agents.policy import Policy
from rbtool.agents.policy_file import POLICY_FILES
from rbtool.config.earlier_runs import lineage, saved_config
from rbtool.config.grouping import group_by_config
from rbtool.data.files import CONFIG_FILE, SWEEP_FILE
from rbtool.errors import InputError
from rbtool.evaluation.scores import mean_interval

logger = logging.getLogger(__name__)


def runs_in(path: Path) -> list[Path]:
    """A sweep's runs, or else the path itself."""
    if not path.is_dir() or (path / CONFIG_FILE).exists():
        return [path]
    jobs = sorted(
        (job for job in path.iterdir() if job.name.isdecimal()), key=lambda job: int(job.name)
    )
    if (path / SWEEP_FILE).is_file():
        latest = (path / SWEEP_FILE).read_text().split()
        jobs = _kept(jobs, [job for job in jobs if job.name in latest], "is from an earlier sweep")
    trained = [job for job in jobs if (job / POLICY_FILES["final"]).is_file()]
    return _kept(jobs, trained, "has no policy") if trained else [path]


def _kept(jobs: list[Path], kept: list[Path], reason: str) -> list[Path]:
    for job in jobs:
        if job not in kept:
            logger.warning(f"{job} {reason}, so it is left out.")
    return kept


def group_runs(
    paths: Sequence[Path], policies: Sequence[Policy], reports: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Runs that differ only by seed, with their mean score."""
    configs, seeds = [], []
    for path, policy, report in zip(paths, policies, reports, strict=True):
        folder = path if path.is_dir() else path.parent
        is_run = (folder / CONFIG_FILE).is_file()
        config: dict[str, Any] = lineage(folder) if is_run else {"run": str(path)}
        if is_run and not saved_config(folder).get("data"):  # In memory, or none.
            config["data"] = (
                " ".join(one[:8] for one in policy.metadata.get("fingerprints", ())) or None
            )
        stopped_at = None if report["finished"] else report["updates"]
        configs.append(config | {"checkpoint": report["checkpoint"], "stopped_at": stopped_at})
        seeds.append(saved_config(folder).get("seed") if is_run else None)

    groups = []
    for settings, members in group_by_config(configs):
        if len({seeds[position] for position in members}) < len(members):
            runs = ", ".join(str(paths[position]) for position in members)
            logger.warning(f"Some of {runs} have the same seed, so their interval is too narrow.")
        own = [reports[position] for position in members]
        group = {"settings": settings, "runs": [report["run"] for report in own]}
        groups.append(group | _scores(own))
    return groups


def _scores(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    values = [report["estimate"]["value"] for report in reports if "estimate" in report]
    if "return" not in reports[0]:
        return {"measure": "estimate", **mean_interval(values)}
    for report in reports:
        if not report["return"]:
            raise InputError(
                f"A return of {report['run']} is NaN or infinite. Check the environment."
            )
    scores = {"measure": "return", **mean_interval([one["return"]["mean"] for one in reports])}
    if all("normalized_return" in report for report in reports):
        scores["normalized"] = mean_interval([one["normalized_return"]["mean"] for one in reports])
    return scores | ({"estimate": mean_interval(values)} if values else {})
