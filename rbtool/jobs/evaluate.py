"""Scoring trained policies, in an environment or on data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rbtool.config.environments import (
    allow_imports,
    published_scores,
    under_id,
    with_variables_read,
)
from rbtool.data.metadata import EnvRecipe
from rbtool.data.statistics import spread
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.recipes import unvetted_part
from rbtool.errors import InputError, require_count
from rbtool.evaluation.judge.judge import Method
from rbtool.evaluation.judge.logged import Starts
from rbtool.evaluation.rollouts import episode_returns, stack_frames
from rbtool.evaluation.scores import normalized
from rbtool.evaluation.video import check_video_path, record_episode
from rbtool.jobs.estimating import DataOptions, estimate
from rbtool.jobs.preprocessing import scoring_env, warn_of_lost_transforms
from rbtool.jobs.sweep import group_runs, runs_in
from rbtool.models.policy import Policy
from rbtool.models.policy_file import Which, load_policy
from rbtool.progress import Progress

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
    on_data = DataOptions(data, schema, allow_pickle, part, starts, method, gamma, seed, trust)
    if episodes is not None:
        require_count("--episodes", episodes)
    if not all(isinstance(one, str | os.PathLike | list | tuple) for one in runs):
        raise InputError("evaluate takes the paths of runs or of policy files. Pass those.")
    listed = ([one] if isinstance(one, str | os.PathLike) else one for one in runs)
    given = [Path(run).expanduser() for one in listed for run in one]
    paths = list(dict.fromkeys(job for path in given for job in runs_in(path)))
    if not paths:
        raise InputError("There is no run to evaluate. Name a run's folder.")
    file = None if video is None else Path(video).expanduser()
    if file is not None:
        check_video_path(file)
        if len(paths) > 1:
            raise InputError("--video records one run. Name only that one.")
    policies = [load_policy(path, checkpoint) for path in paths]
    is_single = len(paths) == 1 and paths == given
    lacks_env = not all(policy.metadata.get("env") for policy in policies)
    for_rollouts = {"--episodes": episodes, "--env": env, "--video": video}
    asks_rollouts = next((flag for flag, value in for_rollouts.items() if value), None)
    judges = (
        data is not None or part is not None or (lacks_env and not (is_single or asks_rollouts))
    )
    if not judges and (unused := on_data.given()):
        raise InputError(f"{unused[0]} is for judging on data. Pass --data PATH, or remove it.")
    if judges and asks_rollouts and lacks_env and env is None:
        raise InputError(f"{asks_rollouts} needs an environment. Pass --env ID, or remove it.")

    for path, policy in zip(paths, policies, strict=True):
        warn_of_lost_transforms(policy, path)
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
        for rank, report in enumerate(sorted(reports, key=_doubt_then_value), 1):
            report["rank"] = rank
    return {"runs": reports, "groups": group_runs(paths, policies, reports)}


def _doubt_then_value(report: dict[str, Any]) -> tuple[bool, float]:
    """An estimate with a warning may be far too high, so it must not come first."""
    return bool(report["estimate"]["warnings"]), -report["estimate"]["value"]


def _describe(run: Path, policy: Policy) -> dict[str, Any]:
    return {
        "run": str(run),
        "checkpoint": policy.metadata.get("checkpoint", "final"),
        "updates": policy.metadata.get("updates"),
        "finished": policy.metadata.get("finished", True),
    }


def _score(
    run: Path, policy: Policy, recipe: EnvRecipe, episodes: int, video: Path | None
) -> dict[str, Any]:
    with stack_frames(scoring_env(policy, recipe, run), policy.frame_stack) as environment:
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
    is_own_env = metadata.get("env") and recipe.is_same_task(EnvRecipe.from_json(metadata["env"]))
    reference = metadata.get("reference_scores") if is_own_env else published_scores(recipe)
    return {
        "env": recipe.to_json(),
        "episodes": episodes,
        "return": spread(returns),
        **({"normalized_return": spread(normalized(returns, reference))} if reference else {}),
        "data_return": metadata.get("data_return"),
    }


def _choose_env(run: Path, entry: Any, env_id: str | None, trust: bool) -> EnvRecipe:
    recorded = EnvRecipe.from_json(entry) if entry else None
    if env_id is not None:
        recorded = recorded and under_id(recorded, env_id, trust=trust)
        if recorded is None:
            return allow_imports(EnvRecipe(env_id))
    if recorded is None:
        raise InputError(
            f"{run} was trained without an environment. Name one with --env ID, or judge it on a "
            "log with --data PATH."
        )
    if trust:
        return allow_imports(with_variables_read(recorded))
    recorded.require_variables_read(str(run))
    if part := unvetted_part(recorded, id_is_given=env_id is not None):
        raise InputError(
            f"{run} was trained with {part}, and code that a file names is never imported "
            "unasked. If you trust it, pass --trust."
        )
    return allow_imports(recorded)
