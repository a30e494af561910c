"""Scoring trained policies, in an environment or on data."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rbtool.agents.policy_file import POLICY_FILES, Which, load_policy
from rbtool.config.earlier_runs import lineage, saved_config
from rbtool.config.environments import allow_imports, published_scores
from rbtool.data.files import CONFIG_FILE, SWEEP_FILE
from rbtool.data.metadata import EnvRecipe
from rbtool.data.statistics import spread
from rbtool.envs.matching import describe_mismatch
from rbtool.envs.recipes import make_env, unvetted_part
from rbtool.errors import InputError, require_count
from rbtool.evaluation.judging.judge import Method
from rbtool.evaluation.judging.logged import Starts
from rbtool.evaluation.rollouts import episode_returns, stack_frames
from rbtool.evaluation.scores import group_by_config, mean_interval, normalized
from rbtool.evaluation.video import check_video_path, record_episode
from rbtool.jobs.estimating import DataOptions, estimate
from rbtool.jobs.progress import Progress

logger = logging.getLogger(__name__)

Run: TypeAlias = str | os.PathLike[str]
DEFAULT_EPISODES = 20


def evaluate(
    *runs: Run | Sequence[Run],
    episodes: int | None = None,
    env: str | None = None,
    checkpoint: Which | None = None,
    video: str | os.PathLike[str] | None = None,
    trust: bool = False,
    data: Any = None,
    schema: Any = None,
    allow_pickle: bool = False,
    part: Literal["all", "holdout"] | None = None,
    starts: Starts | None = None,
    method: Method | None = None,
    gamma: float | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """What `rbtool evaluate --json` prints. docs/commands.md has the options.

    Args:
        runs: Folders of runs or of sweeps, or policy files.
        data: A path or data in memory, or a list of those, to judge the policies on.
    """
    on_data = DataOptions(data, schema, allow_pickle, part, starts, method, gamma, seed)
    if episodes is not None:
        require_count("--episodes", episodes)
    if not all(isinstance(one, str | os.PathLike | list | tuple) for one in runs):
        raise InputError("evaluate takes the paths of runs or of policy files. Pass those.")
    listed = ([one] if isinstance(one, str | os.PathLike) else one for one in runs)
    given = [Path(run).expanduser() for one in listed for run in one]
    paths = list(dict.fromkeys(job for path in given for job in _jobs_in(path)))
    if not paths:
        raise InputError("There is no run to evaluate. Name a run's folder.")
    file = None if video is None else Path(video).expanduser()
    if file is not None:
        check_video_path(file)
        if len(paths) > 1:
            raise InputError("--video records one run. Name only that one.")
    policies = [load_policy(path, checkpoint) for path in paths]
    is_single = len(paths) == 1 and paths == given
    asks_rollouts = (episodes, env, video, trust) != (None, None, None, False)
    lacks_env = not all(policy.metadata.get("env") for policy in policies)
    judges = (
        data is not None or part is not None or (lacks_env and not (is_single or asks_rollouts))
    )
    for option in () if judges else on_data.given():
        raise InputError(f"{option} is for judging on data. Pass --data PATH, or remove it.")

    reports = [_describe(*run) for run in zip(paths, policies, strict=True)]
    if asks_rollouts or not judges:
        recipes = [
            _choose_env(path, policy.metadata.get("env"), env, trust)
            for path, policy in zip(paths, policies, strict=True)
        ]
        for report, path, policy, recipe in zip(reports, paths, policies, recipes, strict=True):
            report |= _score(path, policy, recipe, episodes or DEFAULT_EPISODES, file)
    if judges:
        for report, found in zip(reports, estimate(paths, policies, on_data), strict=True):
            report |= found
    if is_single:
        return reports[0]
    if judges:
        for rank, report in enumerate(sorted(reports, key=lambda r: -r["estimate"]["value"]), 1):
            report["rank"] = rank
    return {"runs": reports, "groups": _groups(paths, policies, reports)}


def _describe(run: Path, policy: Any) -> dict[str, Any]:
    return {
        "run": str(run),
        "checkpoint": policy.metadata.get("checkpoint", "final"),
        "updates": policy.metadata.get("updates"),
        "finished": policy.metadata.get("finished", True),
    }


def _jobs_in(path: Path) -> list[Path]:
    """A sweep's runs, or else the path itself."""
    if not path.is_dir() or (path / CONFIG_FILE).exists():
        return [path]
    jobs = sorted(
        (job for job in path.iterdir() if job.name.isdecimal()), key=lambda job: int(job.name)
    )
    for job in jobs if (path / SWEEP_FILE).is_file() else ():
        if job.name not in (path / SWEEP_FILE).read_text().split():
            logger.warning(f"{job} is from an earlier sweep, so it is left out.")
            jobs = [one for one in jobs if one != job]
    trained = [job for job in jobs if (job / POLICY_FILES["final"]).is_file()]
    for job in jobs if trained else ():
        if job not in trained:
            logger.warning(f"{job} has no policy, so it is left out.")
    return trained or [path]


def _score(
    run: Path, policy: Any, recipe: EnvRecipe, episodes: int, video: Path | None
) -> dict[str, Any]:
    with stack_frames(make_env(recipe), policy.frame_stack) as environment:
        if mismatch := describe_mismatch(policy, environment):
            raise InputError(
                f"The policy in {run} does not fit {recipe.id}: {mismatch}. "
                "Pass an --env that it fits."
            )
        if video is not None:
            record_episode(policy, recipe, video)
        with Progress("Evaluating", episodes, "episodes") as progress:
            returns = episode_returns(policy, environment, range(episodes), progress.update)
    metadata = policy.metadata
    is_own_env = recipe.to_json() == metadata.get("env")
    reference = metadata.get("reference_scores") if is_own_env else published_scores(recipe)
    return {
        "env": recipe.to_json(),
        "episodes": episodes,
        "return": spread(returns),
        **({"normalized_return": spread(normalized(returns, reference))} if reference else {}),
        "data_return": metadata.get("data_return"),
    }


def _groups(
    paths: Sequence[Path], policies: Sequence[Any], reports: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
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
        if "estimate" in own[0]:
            groups.append(group | mean_interval([one["estimate"]["value"] for one in own]))
            continue
        if not all(report["return"] for report in own):
            raise InputError(
                f"A return of {group['runs']} is NaN or infinite. Check the environment."
            )
        scores = mean_interval([report["return"]["mean"] for report in own])
        if all("normalized_return" in report for report in own):
            scores["normalized"] = mean_interval([one["normalized_return"]["mean"] for one in own])
        groups.append(group | scores)
    return groups


def _choose_env(run: Path, entry: Any, env_id: str | None, trust: bool) -> EnvRecipe:
    recorded = EnvRecipe.from_json(entry) if entry else None
    if env_id is not None and (recorded is None or recorded.id != env_id):
        return allow_imports(EnvRecipe(env_id))
    if recorded is None:
        raise InputError(
            f"{run} was trained without an environment. Name one with --env ID, or judge it on a "
            "log with --data PATH."
        )
    if not trust and (part := unvetted_part(recorded, id_is_given=env_id is not None)):
        raise InputError(
            f"{run} was trained with {part}, and code that a file names is never imported "
            "unasked. If you trust it, pass --trust."
        )
    return allow_imports(recorded)
