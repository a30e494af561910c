"""`evaluate`: scoring trained policies in an environment, and judging them on logged data.

The command comes first. Then come its two halves, the rollouts and the judging. Several runs are
compared in `evaluation.comparison`.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.analysis.markup import require_page_file, write_page
from rbtool.config.earlier_runs import run_config, saved_data
from rbtool.config.environments import (
    allow_imports,
    published_scores,
    under_id,
    with_variables_read,
)
from rbtool.config.preprocessing import scoring_env, warn_of_lost_transforms
from rbtool.data.action_parts import describe_labels
from rbtool.data.dataset import Dataset
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.spaces import Space, describe_space, leaf_spaces, unstacked
from rbtool.data.statistics import spread
from rbtool.data.steps import Key
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.given_envs import as_env_id
from rbtool.envs.gymnasium_envs import Env
from rbtool.envs.recipes import unvetted_part
from rbtool.errors import InputError
from rbtool.evaluation.comparison import Comparison
from rbtool.evaluation.judge.alignment import with_names
from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.estimator import Deadline, Method, OnProgress
from rbtool.evaluation.judge.hidden_causes import trace_of_cause
from rbtool.evaluation.judge.judge import Candidate, Judge
from rbtool.evaluation.judge.steps import JudgedSteps, Starts
from rbtool.evaluation.judge.verdict import ranks
from rbtool.evaluation.rollouts import run_episodes
from rbtool.evaluation.statistics import normalized
from rbtool.evaluation.video import check_video_path, record_episode
from rbtool.jobs.sweep import as_scored, runs_in
from rbtool.logs.categories import with_labels
from rbtool.logs.schema import Schema, load_schema
from rbtool.models.policy import Policy
from rbtool.models.policy_file import Which
from rbtool.models.run_facts import recorded_env
from rbtool.options import (
    Count,
    CountOrZero,
    Flag,
    PathArgument,
    Range,
    as_list,
    check,
    entry_point,
)
from rbtool.progress import Progress
from rbtool.sources import is_path, open_source
from rbtool.training.data import TrainingData, is_computed_from_steps, spoils_next_reward
from rbtool.training.run import Run
from rbtool.training.task import find_spaces, has_masks
from rbtool.wording import argument, listed

logger = logging.getLogger(__name__)

RunPath: TypeAlias = str | os.PathLike[str]
Part: TypeAlias = Literal["all", "holdout"]
Policies: TypeAlias = Mapping[Run, Policy]
Report: TypeAlias = dict[str, Any]

DEFAULT_EPISODES = 20
DEFAULT_GAMMA = 0.99
_HIGHEST_GAMMA = 0.9999


@entry_point
def evaluate(
    *runs: RunPath | Sequence[RunPath],
    episodes: int | None = None,
    env: str | Env | Callable[..., Env] | None = None,
    checkpoint: Which | None = None,
    video: PathArgument | None = None,
    trust: Flag = False,
    data: Any = None,
    schema: Any = None,
    allow_pickle: Flag = False,
    part: Part | None = None,
    starts: Starts | None = None,
    method: Method | None = None,
    gamma: float | None = None,
    seed: int | None = None,
    html: PathArgument | None = None,
    figures: PathArgument | None = None,
) -> dict[str, Any]:
    """Return what `rbtool evaluate --json` prints. docs/commands.md has the options.

    Args:
        runs: Folders of runs or of sweeps, or policy files.
        env: An id, an environment, which is left open, or a function that makes one.
        data: A path or data in memory, or a list of those, to judge the policies on.
        html: A file for a page with the verdicts on that data, and their evidence.
        figures: A folder for the learning curves, and for the tables that compare the runs.
    """
    env = None if env is None else as_env_id(env)
    rollouts = _RolloutFlags(
        episodes=check(argument("episodes"), episodes, Count | None),
        env=env,
        video=None if video is None else Path(video).expanduser(),
    )
    judging = _JudgingFlags(
        data=data,
        schema=schema,
        allow_pickle=allow_pickle,
        part=part,
        starts=starts,
        method=method,
        gamma=check(argument("gamma"), gamma, Annotated[float, Range(0, _HIGHEST_GAMMA)] | None),
        seed=check(argument("seed"), seed, CountOrZero | None),
        html=None if html is None else Path(html).expanduser(),
    )
    folder = None if figures is None else Path(figures).expanduser()
    paths, is_single = _find_runs(runs)
    if rollouts.video is not None:
        check_video_path(rollouts.video)
        if len(paths) > 1:
            raise InputError(f"{argument('video')} records one run. Name only that one.")
    policies = {run: run.policy(checkpoint, trust=trust) for run in map(Run, paths)}
    runs_episodes, judges = _choose_work(policies, rollouts, judging, is_single)
    if judging.html is not None:
        require_page_file(judging.html)
    if folder is not None:
        _require_figures_folder(folder, policies, judging, trust)
    metrics = {run: run.metrics() for run in policies if folder and run.has_config}
    for run, policy in policies.items():
        warn_of_lost_transforms(policy, run.path)

    reports = {run: _describe(run, policy) for run, policy in policies.items()}
    recipes = {}
    if runs_episodes:
        recipes = {run: _choose_env(run, policy, env, trust) for run, policy in policies.items()}
        for run, policy in policies.items():
            reports[run] |= _score(run, policy, recipes[run], rollouts)
        _fill_in_success_rates(list(reports.values()))
    if judges:
        judge, reward, findings = _judge_on_data(policies, judging, trust, ranked=not is_single)
        for run, found in findings.items():
            reports[run] |= found
        if judging.html is not None:
            _write_verdicts(judging.html, judge, reward, policies, reports)
    each = list(reports.values())
    if is_single and folder is None:
        return each[0]
    comparison = _compare(policies, reports, recipes, metrics)
    compared = {"runs": each, **comparison.to_json()}
    if folder is not None:
        from rbtool.evaluation.figures import write_figures  # Matplotlib is slow to import.

        write_figures(folder, comparison, compared)
    return each[0] if is_single else compared


@dataclass(frozen=True)
class _RolloutFlags:
    episodes: int | None
    env: str | None
    video: Path | None


@dataclass(frozen=True)
class _JudgingFlags:
    data: Any
    schema: Any
    allow_pickle: bool
    part: Part | None
    starts: Starts | None
    method: Method | None
    gamma: float | None
    seed: int | None
    html: Path | None


def _first_given(flags: _RolloutFlags | _JudgingFlags) -> str | None:
    given = (name for name, one in vars(flags).items() if one is not None and one is not False)
    return next(map(argument, given), None)


def _find_runs(arguments: Sequence[Any]) -> tuple[list[Path], bool]:
    """Return the runs, with a sweep's jobs in its place, and whether just one run was named."""
    named = [path for one in arguments for path in as_list(one)]
    for path in named:
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"evaluate takes the paths of runs or of policy files, and got "
                f"{type(path).__name__}. Write a policy to a file with rbtool.save_policy, and "
                "pass an environment as env=."
            )
    given = [Path(path).expanduser() for path in named]
    paths = list(dict.fromkeys(job for path in given for job in runs_in(path)))
    if not paths:
        raise InputError("There is no run to evaluate. Name a run's folder.")
    return paths, len(paths) == 1 and paths == given


def _choose_work(
    policies: Policies, rollouts: _RolloutFlags, judging: _JudgingFlags, is_single: bool
) -> tuple[bool, bool]:
    """Return whether to run episodes, and whether to judge on data."""
    rollout_flag = _first_given(rollouts)
    lacks_env = not all(policy.metadata.get("env") for policy in policies.values())
    # Several runs without an environment can still be ranked, on the data that they name.
    ranks_on_own_data = lacks_env and not is_single and not rollout_flag
    if judging.data is None and judging.part is None and not ranks_on_own_data:
        if flag := _first_given(judging):
            raise InputError(
                f"{flag} is for judging on data. Pass {argument('data', 'PATH')}, or remove it."
            )
        return True, False
    if rollout_flag and lacks_env and rollouts.env is None:
        raise InputError(
            f"{rollout_flag} needs an environment. Pass {argument('env', 'ID')}, or remove it."
        )
    return bool(rollout_flag), True


def _describe(run: Run, policy: Policy) -> Report:
    return {
        "run": str(run),
        "checkpoint": policy.metadata.get("checkpoint", "final"),
        "updates": policy.metadata.get("updates"),
        "finished": policy.metadata.get("finished", True),
    }


def _require_figures_folder(
    folder: Path, policies: Policies, judging: _JudgingFlags, trust: bool
) -> None:
    """Keep the figures out of the runs, and out of data, where a table would be read as a log."""
    from rbtool.evaluation.figures import require_figures_folder  # Matplotlib is slow to import.

    inputs: list[Any] = [*policies, judging.html]
    inputs += [] if judging.data is None else as_list(judging.data)
    inputs += [path for run in policies for path in saved_data(run, trust, needed=False)]
    paths = dict.fromkeys(Path(one).expanduser() for one in inputs if is_path(one))
    require_figures_folder(folder, list(paths))


def _compare(
    policies: Policies,
    reports: Mapping[Run, Report],
    recipes: Mapping[Run, EnvRecipe],
    metrics: Mapping[Run, list[dict[str, str]]],
) -> Comparison:
    scored = []
    for run, policy in policies.items():
        # A run's logged returns are those of its own environment, and fit no other task.
        has_curve = run in metrics and run in recipes and _is_own_env(policy, recipes[run])
        scored.append(as_scored(run, policy, reports[run], metrics[run] if has_curve else []))
    return Comparison(scored)


# Running a policy in an environment


def _choose_env(run: Run, policy: Policy, env_id: str | None, trust: bool) -> EnvRecipe:
    """Return the environment that was asked for, with the run's own settings if they apply."""
    recipe = recorded_env(policy.metadata)
    if env_id is not None:
        recipe = recipe and under_id(recipe, env_id, trust=trust)
        if recipe is None:
            return allow_imports(EnvRecipe(env_id))
    if recipe is None:
        raise InputError(
            f"{run} was trained without an environment. Name one with {argument('env', 'ID')}, or "
            f"judge it on a log with {argument('data', 'PATH')}."
        )
    recipe.require_given(str(run))
    if trust:
        return allow_imports(with_variables_read(recipe))
    recipe.require_variables_read(str(run))
    if part := unvetted_part(recipe, id_is_given=env_id is not None):
        raise InputError(
            f"{run} was trained with {part}, and code that a file names is never imported "
            f"unasked. If you trust it, pass {argument('trust', True)}."
        )
    return allow_imports(recipe)


def _score(run: Run, policy: Policy, recipe: EnvRecipe, flags: _RolloutFlags) -> Report:
    episodes = flags.episodes or DEFAULT_EPISODES
    with scoring_env(policy, recipe, run) as env:
        if mismatch := describe_mismatch(policy, env):
            raise InputError(
                f"The policy in {run} does not fit {recipe.id}: {mismatch}. "
                f"Pass an {argument('env')} that it fits."
            )
        if flags.video is not None:
            record_episode(policy, recipe, flags.video)
        with Progress("Evaluating", episodes, "episodes") as progress:
            returns, successes = run_episodes(policy, env, range(episodes), progress.update)
    is_own_env = _is_own_env(policy, recipe)
    reference = policy.metadata.get("reference_scores") if is_own_env else published_scores(recipe)
    if lost := np.count_nonzero(~np.isfinite(returns)):
        logger.warning(f"{lost} of the returns of {run} are NaN or infinite, and are left out.")
    report = {
        "env": recipe.to_json(),
        "episodes": episodes,
        "return": spread(returns),
        "returns": [float(one) if np.isfinite(one) else None for one in returns],
    }
    if reference:
        report["normalized_return"] = spread(normalized(returns, reference))
        report["reference_scores"] = list(reference)
    if successes is not None:
        report["success_rate"] = float(successes.mean())
    return report | {"data_return": policy.metadata.get("data_return")}


def _is_own_env(policy: Policy, recipe: EnvRecipe) -> bool:
    recorded = recorded_env(policy.metadata)
    return recorded is not None and recipe.is_same_task(recorded)


def _fill_in_success_rates(reports: Sequence[Report]) -> None:
    """Give 0 to a run that never succeeded, where an environment mentions only its successes."""
    telling = [report["env"] for report in reports if "success_rate" in report]
    for report in reports:
        if report["env"] in telling:
            report.setdefault("success_rate", 0.0)


# Judging policies on data


def _judge_on_data(
    policies: Policies, flags: _JudgingFlags, trust: bool, *, ranked: bool
) -> tuple[Judge, str | None, dict[Run, Report]]:
    """Return the judge, the schema's formula for the reward, and what was found for each run."""
    datasets, schema = _open_data(policies, flags, trust)
    known = {one for policy in policies.values() for one in policy.metadata.get("fingerprints", ())}
    data = TrainingData.read(datasets, needs_rewards=True, purpose="judging", known=known)
    for run, policy in policies.items():
        _require_fit(run, policy, data)
    _require_comparable(policies)
    data.report_problems()

    judged, part = _choose_part(data, policies, flags.part)
    trained_on = {run: _was_trained_on(policy, data, part) for run, policy in policies.items()}
    if any(trained_on.values()):
        logger.info(
            "Judging on steps that were trained on can flatter a policy that has fitted their "
            "noise. Other data avoids that, as does a run that has always had train.holdout=0.2."
        )
    gamma = _common_gamma(policies) if flags.gamma is None else flags.gamma
    with Progress("Judging", 1, "") as progress:
        judge = build_judge(
            data,
            judged,
            list(policies.values()),
            schema=schema,
            trace=trace_of_cause(data.datasets, data.summaries),
            gamma=gamma,
            seed=flags.seed or 0,
            starts=flags.starts or _common_starts(policies),
            method=flags.method,
            on_progress=lambda what, done, total: progress.update(done, what, total),
        )
        verdicts = judge.verdicts(
            [Candidate(policy, str(run), bool(trained_on[run])) for run, policy in policies.items()]
        )
    findings = {
        run: {
            "data": data.summary.source,
            "part": part,
            "trained_on": trained_on[run],
            "estimate": verdict.to_json(),
            **({"rank": rank} if ranked else {}),
        }
        for run, verdict, rank in zip(policies, verdicts, ranks(verdicts), strict=True)
    }
    return judge, schema.reward, findings


def build_judge(
    data: TrainingData,
    judged: Sequence[Dataset],
    policies: Sequence[Policy],
    *,
    schema: Schema,
    trace: Doubt | None,
    gamma: float,
    seed: int,
    starts: Starts | None = None,
    method: Method | None = None,
    is_choosing: bool = False,
    on_progress: OnProgress = lambda what, done, total: None,
    deadline: Deadline | None = None,
) -> Judge:
    """Fit a judge of such policies to `judged`, which is all of the data or a part of it."""
    steps = JudgedSteps(
        judged,
        policies[0].signature,
        gamma=gamma,
        starts=starts,
        seed=seed,
        computes_reward=is_computed_from_steps(schema.reward, data.summary),
        reads_previous=spoils_next_reward(schema.reward, data.summary),
    )
    return Judge(
        steps,
        policies,
        schema=schema,
        method=method,
        trace=trace,
        is_collected=data.is_collected,
        is_choosing=is_choosing,
        on_progress=on_progress,
        deadline=deadline,
    )


def _write_verdicts(
    path: Path, judge: Judge, reward: str | None, policies: Policies, reports: Mapping[Run, Report]
) -> None:
    from rbtool.evaluation.page.outline import verdict_page  # Matplotlib is slow to import.

    judged = [(policy, reports[run]) for run, policy in policies.items()]
    write_page(path, verdict_page(judge, judged, reward))


def _first(policies: Policies) -> Policy:
    return next(iter(policies.values()))


def _open_data(
    policies: Policies, flags: _JudgingFlags, trust: bool
) -> tuple[list[Dataset], Schema]:
    """Return the data and its schema. Without `--schema`, a log is read as the runs read theirs."""
    run = next(iter(policies))
    sources = [] if flags.data is None else as_list(flags.data)
    own_sources = saved_data(run, trust, needed=not sources)
    if not sources:
        if len({str(policy.metadata.get("fingerprints")) for policy in policies.values()}) > 1:
            raise InputError(
                f"The runs were trained on different data. Name one with "
                f"{argument('data', 'PATH')}."
            )
        if not own_sources:
            raise InputError(f"{run} names no data. Give some with {argument('data', 'PATH')}.")
    own_schema = _schema_of_runs(policies, must_agree=flags.schema is None)
    schema = own_schema if flags.schema is None else flags.schema

    datasets = []
    for source in sources or own_sources:
        # Other data gets the runs' schema only if it is a table, which cannot be read without one.
        is_own = is_path(source) and _resolved(source) in map(_resolved, own_sources)
        dataset = open_source(
            source,
            schema if is_own else flags.schema,
            allow_pickle=flags.allow_pickle,
            table_schema=own_schema,
        )
        datasets.append(_as_seen_by(_first(policies), dataset))
    return datasets, Schema() if schema is None else load_schema(schema)


def _schema_of_runs(policies: Policies, must_agree: bool) -> dict[str, Any] | None:
    configs = map(run_config, policies)
    schemas = [config["schema"] for config in configs if isinstance(config.get("schema"), dict)]
    if must_agree and any(other != schemas[0] for other in schemas):
        raise InputError(
            "The runs read their data by different schemas. Name the one to judge them all by, "
            f"with {argument('schema', 'FILE')}."
        )
    return schemas[0] if schemas else None


def _resolved(path: Any) -> Path:
    return Path(path).expanduser().resolve()


def _as_seen_by(policy: Policy, dataset: Dataset) -> Dataset:
    """Return the dataset with the policy's columns and codes, in the policy's order."""
    if policy.metadata.get("env"):  # Otherwise its bounds may be only a guess.
        dataset.use_action_space(policy.action_space)
    wanted = Metadata.of_names(policy.metadata)
    return with_labels(with_names(dataset, wanted), wanted, "the policy")


def _require_fit(run: Run, policy: Policy, data: TrainingData) -> None:
    summary, owner = data.summary, f"the policy of {run}"
    if not len(summary.episodes.lengths):
        raise InputError(
            f"The rows of {summary.source} form no episodes. Give them episode ids or end flags."
        )
    own, seen = Metadata.of_names(policy.metadata), policy.observation_space
    own.observation_space = unstacked(seen) if policy.frame_stack else seen
    own.action_space = policy.action_space
    if differing := own.other_names_than(summary.metadata):
        key = differing.replace(" ", "_")
        logged, known = (
            listed(describe_labels(one.names()[key]), 20) for one in (summary.metadata, own)
        )
        raise InputError(
            f"{summary.source} has the {differing} {logged}, and {owner} has {known}. Give a "
            f"{argument('schema')} that lists the policy's."
        )
    find_spaces(replace(summary, metadata=own), None, owner)
    if policy.takes_mask and not has_masks(summary, policy.action_space, needs_successors=True):
        raise InputError(f"{summary.source} has no action masks, which {owner} needs. Add them.")


def _require_comparable(policies: Policies) -> None:
    """Refuse unlike actions. Bounds may differ, as actions are judged in the log's own range."""
    (first_run, first), *others = ((run, one.action_space) for run, one in policies.items())
    for run, space in others:
        if _without_bounds(space) != _without_bounds(first):
            raise InputError(
                f"{first_run} acts in {describe_space(first)}, and {run} in "
                f"{describe_space(space)}. Judge them one at a time."
            )


def _without_bounds(space: Space) -> dict[Key, Space | None]:
    leaves = leaf_spaces(space)
    return {key: None if isinstance(leaf, spaces.Box) else leaf for key, leaf in leaves.items()}


def _choose_part(
    data: TrainingData, policies: Policies, asked: Part | None
) -> tuple[Sequence[Dataset], Part]:
    """Choose the steps that all the runs held out, if there are any, and otherwise all steps."""
    holdout = _first(policies).metadata.get("holdout")
    is_shared = all(
        policy.metadata.get("holdout") == holdout
        and set(policy.metadata.get("fingerprints", ())) >= set(data.fingerprints)
        for policy in policies.values()
    )
    if holdout and is_shared and asked != "all":
        return data.split(holdout["fraction"], holdout["by"]).held_out, "holdout"
    if asked == "holdout":
        raise InputError(
            f"{argument('part', 'holdout')} needs the data that the runs were trained on, all with "
            "the same train.holdout. Remove it."
        )
    return data.datasets, "all"


def _was_trained_on(policy: Policy, data: TrainingData, part: Part) -> bool | None:
    """Return None for other data than the policy's own, which may hold some of the same steps."""
    if part == "holdout":
        return bool(policy.metadata.get("holdout_was_seen"))
    return not set(policy.metadata.get("fingerprints", ())).isdisjoint(data.fingerprints) or None


def _common_starts(policies: Policies) -> Starts | None:
    """Return the states by whose values `agent=auto` chose, if it did so for all the runs."""
    return "all" if all(one.metadata.get("starts") == "all" for one in policies.values()) else None


def _common_gamma(policies: Policies) -> float:
    gammas = {policy.metadata.get("gamma") for policy in policies.values()} - {None}
    gamma = next(iter(gammas)) if len(gammas) == 1 else None
    if isinstance(gamma, int | float) and 0 <= gamma <= _HIGHEST_GAMMA:
        return gamma
    if gammas:
        logger.info(
            f"The runs share no gamma below 1, so {DEFAULT_GAMMA} is used. See {argument('gamma')}."
        )
    return DEFAULT_GAMMA
