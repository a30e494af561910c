"""What a sweep leaves behind: the record of its jobs, and its runs in groups of seeds."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from rbtool.agents.policy import Policy
from rbtool.agents.policy_file import POLICY_FILES
from rbtool.config.earlier_runs import saved_config
from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.files import CONFIG_FILE, JOBS_FILE, SWEEP_FILE, replace_file
from rbtool.data.metadata import leaves
from rbtool.data.values import Reference
from rbtool.errors import InputError
from rbtool.evaluation.scores import mean_interval
from rbtool.options import check

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "rbtool-sweep", 1
_MOST_ANCESTORS = 8


class _RecordedJob(TypedDict):
    """The keys of a job in a sweep's record that reading it relies on."""

    number: int
    status: str


def read_sweeps(folder: Path) -> list[list[dict[str, Any]]]:
    """Return the jobs of each sweep that has run in a folder, the latest sweep first."""
    path = folder / SWEEP_FILE
    if not path.exists():
        return []
    try:
        record = json.loads(path.read_bytes())
        if (record["format"], record["version"]) == (_FORMAT, _VERSION):
            sweeps = [record["jobs"], *record["earlier"]]
            check("jobs", sweeps, list[list[_RecordedJob]], exact=True)
            return sweeps
    except (OSError, *DECODING_ERRORS):
        pass
    raise InputError(
        f"{path} is not a record of a sweep that this rbtool wrote, and a sweep needs that name. "
        "Move it away, or use another folder."
    )


def record_sweep(folder: Path, jobs: Sequence[Mapping[str, Any]]) -> None:
    """Write a sweep's record, which keeps those of earlier sweeps, and the list of its jobs."""
    earlier, listed = read_sweeps(folder), _listed_jobs(folder)
    if listed and not earlier:  # Release 0.1.0 kept only the list, of the jobs that ran.
        earlier = [[{"number": number, "status": "done"} for number in listed]]
    record = {"format": _FORMAT, "version": _VERSION, "jobs": jobs, "earlier": earlier}
    replace_file(folder / SWEEP_FILE, json.dumps(record, indent=1).encode())
    if listed or not os.path.lexists(folder / JOBS_FILE):
        replace_file(folder / JOBS_FILE, "".join(f"{job['number']}\n" for job in jobs).encode())


def _listed_jobs(folder: Path) -> list[int]:
    """Return the numbers in the list of jobs, or none if a sweep did not write that file."""
    path, sweeps = folder / JOBS_FILE, read_sweeps(folder)
    lines = path.read_bytes().splitlines() if path.is_file() else []
    numbers = [int(line) for line in lines if line.isdigit()]
    if sweeps:
        is_own = any(numbers == [job["number"] for job in jobs] for jobs in sweeps)
    else:
        is_own = all((folder / str(number) / CONFIG_FILE).exists() for number in numbers)
    return numbers if is_own and len(numbers) == len(lines) else []


def runs_in(path: Path) -> list[Path]:
    """Return the runs in a sweep's folder, or the path itself if it is anything else."""
    if not path.is_dir() or (path / CONFIG_FILE).exists():
        return [path]
    jobs = [job for job in path.iterdir() if job.name.isdecimal()]
    jobs.sort(key=lambda job: int(job.name))
    if latest := _latest_saved_jobs(path):
        own = [job for job in jobs if int(job.name) in latest]
        _warn_of_left_out(jobs, own, "failed or is from an earlier sweep")
        jobs = own
    trained = [job for job in jobs if (job / POLICY_FILES["final"]).is_file()]
    if not trained:
        return [path]
    _warn_of_left_out(jobs, trained, "has no policy")
    return trained


def _latest_saved_jobs(folder: Path) -> list[int]:
    """Return the numbers of the jobs that saved something, in the latest sweep that had any."""
    sweeps = read_sweeps(folder)
    for jobs in sweeps:
        if ran := [job["number"] for job in jobs if job["status"] in ("done", "interrupted")]:
            return ran
    return [] if sweeps else _listed_jobs(folder)


def _warn_of_left_out(jobs: list[Path], kept: list[Path], reason: str) -> None:
    for job in jobs:
        if job not in kept:
            logger.warning(f"{job} {reason}, so it is left out.")


def group_runs(
    paths: Sequence[Path], policies: Sequence[Policy], reports: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Group the runs that differ only by seed, and give each group its mean score.

    Args:
        reports: What `evaluate` has found for each of the runs.
    """
    configs, seeds = [], []
    for path, policy, report in zip(paths, policies, reports, strict=True):
        folder = path if path.is_dir() else path.parent
        config: dict[str, Any] = {"run": str(path)}
        saved = {}
        if (folder / CONFIG_FILE).is_file():
            config, saved = _shared_by_seeds(folder), saved_config(folder)
            if not saved.get("data"):  # Data in memory is known only by its fingerprints.
                fingerprints = policy.metadata.get("fingerprints", ())
                config["data"] = " ".join(one[:8] for one in fingerprints) or None
        stopped_at = None if report["finished"] else report["updates"]
        configs.append(config | {"checkpoint": report["checkpoint"], "stopped_at": stopped_at})
        seeds.append(saved.get("seed"))

    groups = []
    for settings, members in group_by_config(configs):
        if len({seeds[position] for position in members}) < len(members):
            runs = ", ".join(str(paths[position]) for position in members)
            logger.warning(f"Some of {runs} have the same seed, so their interval is too narrow.")
        own = [reports[position] for position in members]
        group = {"settings": settings, "runs": [report["run"] for report in own]}
        groups.append(group | _mean_scores(own))
    return groups


def _shared_by_seeds(run: Path, ancestors: int = _MOST_ANCESTORS) -> dict[str, Any]:
    """Return what runs must share to count as seeds of one config, with any `init_from` run's."""
    config = {key: one for key, one in saved_config(run).items() if key not in ("seed", "out")}
    settings = [config.get(section) for section in ("agent", "train", "buffer", "sampler")]
    if any(isinstance(value, Reference) for _, value in leaves(settings)):
        config["run"] = str(run)  # The variable may have had another value in each run.
    parent = Path(str(config.get("init_from")))
    if config.get("init_from") and ancestors and (parent / CONFIG_FILE).is_file():
        config["init_from"] = _shared_by_seeds(parent, ancestors - 1)
        data = config.get("data")
        paths = data if isinstance(data, list) else [data]
        config["data"] = [one for one in paths if one and not Path(str(one)).is_relative_to(parent)]
    return config


def group_by_config(configs: Sequence[Mapping[str, Any]]) -> list[tuple[dict[str, Any], list[int]]]:
    """Return each group of equal configs, as the keys that set it apart and its positions."""
    flat = [dict(_flattened(one)) for one in configs]
    groups: dict[str, list[int]] = {}
    for position, config in enumerate(flat):
        groups.setdefault(json.dumps(config, sort_keys=True, default=str), []).append(position)
    keys = dict.fromkeys(key for config in flat for key in config)
    varied = [key for key in keys if any(one.get(key) != flat[0].get(key) for one in flat)]
    varied_targets = [key for key in varied if key.endswith("._target_")]

    def sets_apart(own: Mapping[str, Any], key: str) -> bool:
        """Compare a class's option only within that class, since another has other options."""
        targets = [one for one in varied_targets if key.startswith(one.removesuffix("_target_"))]
        peers = [one for one in flat if all(one.get(name) == own.get(name) for name in targets)]
        return key in targets or any(one.get(key) != own.get(key) for one in peers)

    labelled = []
    for members in groups.values():
        own = flat[members[0]]
        labelled.append(({key: own.get(key) for key in varied if sets_apart(own, key)}, members))
    return labelled


def _flattened(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _mean_scores(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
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
