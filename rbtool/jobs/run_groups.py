"""A sweep's record of its jobs, finding its runs, and grouping them."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from rbtool.agents.policy import Policy
from rbtool.agents.policy_file import POLICY_FILES
from rbtool.config.earlier_runs import lineage, saved_config
from rbtool.config.grouping import group_by_config
from rbtool.data.damage import DECODING_ERRORS, expect
from rbtool.data.files import CONFIG_FILE, JOBS_FILE, SWEEP_FILE, replace_file
from rbtool.errors import InputError
from rbtool.evaluation.scores import mean_interval

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "rbtool-sweep", 1


class _SavedJob(TypedDict):
    number: int
    status: str


class _SavedSweeps(TypedDict):
    jobs: list[_SavedJob]
    earlier: list[list[_SavedJob]]


def read_sweeps(folder: Path) -> list[list[dict[str, Any]]]:
    """The jobs of each sweep that has run in a folder, the latest first."""
    path = folder / SWEEP_FILE
    if not path.exists():
        return []
    try:
        record = json.loads(path.read_bytes())
        if (record["format"], record["version"]) == (_FORMAT, _VERSION):
            expect(record, _SavedSweeps, "")
            return [record["jobs"], *record["earlier"]]
    except (OSError, *DECODING_ERRORS):
        pass
    raise InputError(
        f"{path} is not a record of a sweep that this rbtool wrote, and a sweep needs that name. "
        "Move it away, or use another folder."
    )


def record_sweep(folder: Path, jobs: Sequence[Mapping[str, Any]]) -> None:
    """Write a sweep's record, with those of earlier ones, and the list of its jobs."""
    earlier, listed = read_sweeps(folder), _listed_jobs(folder)
    if listed and not earlier:  # The list is all that release 0.1.0 kept, of the jobs that ran.
        earlier = [[{"number": number, "status": "done"} for number in listed]]
    record = {"format": _FORMAT, "version": _VERSION, "jobs": jobs, "earlier": earlier}
    replace_file(folder / SWEEP_FILE, json.dumps(record, indent=1).encode())
    if listed or not os.path.lexists(folder / JOBS_FILE):
        replace_file(folder / JOBS_FILE, "".join(f"{job['number']}\n" for job in jobs).encode())


def _listed_jobs(folder: Path) -> list[int]:
    """The numbers in the list of jobs. Empty if there is none, or if that file is the user's."""
    path, sweeps = folder / JOBS_FILE, read_sweeps(folder)
    lines = path.read_bytes().splitlines() if path.is_file() else []
    numbers = [int(line) for line in lines if line.isdigit()]
    if sweeps:
        is_own = any(numbers == [job["number"] for job in jobs] for jobs in sweeps)
    else:
        is_own = all((folder / str(number) / CONFIG_FILE).exists() for number in numbers)
    return numbers if is_own and len(numbers) == len(lines) else []


def _latest_runs(folder: Path) -> list[int]:
    """The jobs that saved something, in the latest sweep that had any."""
    sweeps = read_sweeps(folder)
    for jobs in sweeps:
        if ran := [job["number"] for job in jobs if job["status"] in ("done", "interrupted")]:
            return ran
    return [] if sweeps else _listed_jobs(folder)


def runs_in(path: Path) -> list[Path]:
    """A sweep's runs, or else the path itself."""
    if not path.is_dir() or (path / CONFIG_FILE).exists():
        return [path]
    jobs = sorted(
        (job for job in path.iterdir() if job.name.isdecimal()), key=lambda job: int(job.name)
    )
    if latest := _latest_runs(path):
        own = [job for job in jobs if int(job.name) in latest]
        jobs = _kept(jobs, own, "failed or is from an earlier sweep")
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
