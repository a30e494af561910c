"""Judging trained policies on logged data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from gymnasium import spaces

from rbtool.analysis.checks.determinism import DeterminedActions
from rbtool.analysis.episodes import walk
from rbtool.config.earlier_runs import saved_config, saved_data
from rbtool.data.dataset import Dataset
from rbtool.data.files import CONFIG_FILE
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import describe_space, unstacked
from rbtool.errors import InputError, require_count, require_number
from rbtool.evaluation.judge.judge import Method, judge
from rbtool.evaluation.judge.logged import Log, Starts
from rbtool.jobs.train_data import TrainingData, is_computed_from_steps
from rbtool.logs.alignment import with_names
from rbtool.logs.schema import Schema, load_schema
from rbtool.models.policy import Policy
from rbtool.progress import Progress
from rbtool.sources import is_path, open_source
from rbtool.training.task import find_spaces, has_masks
from rbtool.wording import listed

logger = logging.getLogger(__name__)

DEFAULT_GAMMA = 0.99


@dataclass(frozen=True)
class DataOptions:
    """None is the default of each."""

    data: Any = None
    schema: Any = None
    allow_pickle: bool = False
    part: Literal["all", "holdout"] | None = None
    starts: Starts | None = None
    method: Method | None = None
    gamma: float | None = None
    seed: int | None = None
    trust: bool = False

    def __post_init__(self) -> None:
        if self.part not in (None, "all", "holdout"):
            raise InputError(f"--part must be all or holdout, not {self.part!r}.")
        if self.starts not in (None, "episodes", "all"):
            raise InputError(f"--starts must be episodes or all, not {self.starts!r}.")
        if self.method not in (None, "model", "fqe"):
            raise InputError(f"--method must be model or fqe, not {self.method!r}.")
        if self.gamma is not None:
            require_number("--gamma", self.gamma, 0, 0.9999)
        require_count("--seed", self.seed or 0, minimum=0)

    def given(self) -> list[str]:
        named = (
            name for name, value in vars(self).items() if value is not None and value is not False
        )
        return ["--" + name.replace("_", "-") for name in named if name != "trust"]


def estimate(
    runs: Sequence[Path], policies: Sequence[Policy], options: DataOptions
) -> list[dict[str, Any]]:
    """For each run: the `data`, the `part` used, whether it was `trained_on`, the `estimate`."""
    opened, schema = _open(runs, policies, options)
    data = TrainingData.read(opened, needs_rewards=True, purpose="judging")
    for run, policy in zip(runs, policies, strict=True):
        _require_fit(run, policy, data)
    _require_comparable(runs, policies)
    data.report_problems()
    datasets, part = _choose_part(data, policies, options.part)
    was_seen = [_was_trained_on(policy, data, part) for policy in policies]
    if any(was_seen):
        logger.info(
            "Judging on steps that were trained on can flatter a policy that has fitted their "
            "noise. Other data avoids that, as does a run that has always had train.holdout=0.2."
        )
    gamma = _common_gamma(policies) if options.gamma is None else options.gamma

    seed = options.seed or 0
    is_computed = is_computed_from_steps(schema.reward, data.summary.metadata)
    log = Log(datasets, policies[0], options.starts, gamma, seed, computes_reward=is_computed)
    named = dict(zip(map(str, runs), policies, strict=True))
    with Progress("Judging", 1, "") as progress:
        estimates = judge(
            log,
            named,
            options.method,
            seed,
            lambda what, done, total: progress.update(done, what, total),
            known_effects=schema.effects or {},
            data_doubts=_unobserved_causes(data),
        )
    return [
        {"data": data.summary.source, "part": part, "trained_on": seen, "estimate": one}
        for seen, one in zip(was_seen, estimates, strict=True)
    ]


def _unobserved_causes(data: TrainingData) -> dict[str, str]:
    """Run the check of `inspect-buffer` on all the data, of which a held-out part shows less."""
    for dataset, summary in zip(data.datasets, data.summaries, strict=True):
        check = DeterminedActions(dataset)
        for chunk in walk(dataset):
            check.update(chunk)
        if problem := check.unobserved_cause(summary):
            source = f"{summary.source}: " * (len(data.datasets) > 1)
            return {problem.kind: source + problem.message}
    return {}


def _open(
    runs: Sequence[Path], policies: Sequence[Policy], options: DataOptions
) -> tuple[list[Dataset], Schema]:
    """Return the data and its schema. Without one, a log is read as the runs read theirs."""
    folders = [run if run.is_dir() else run.parent for run in runs]
    configs = [saved_config(one) if (one / CONFIG_FILE).is_file() else {} for one in folders]
    sources = _listed(options.data)
    own = saved_data(folders[0], options.trust, needed=not sources)
    if not sources:
        if len({str(policy.metadata.get("fingerprints")) for policy in policies}) > 1:
            raise InputError("The runs were trained on different data. Name one with --data PATH.")
        if not own:
            raise InputError(f"{runs[0]} names no data. Give some with --data PATH.")
    schemas = [config["schema"] for config in configs if isinstance(config.get("schema"), dict)]
    schema = schemas[0] if schemas else None
    if options.schema is None and any(other != schema for other in schemas):
        raise InputError(
            "The runs read their data by different schemas. Name the one to judge them all by, "
            "with --schema FILE."
        )
    names = Metadata.of_names(policies[0].metadata)
    datasets = []
    for source in sources or own:
        is_own = is_path(source) and _place(source) in map(_place, own)
        chosen = schema if is_own and options.schema is None else options.schema
        dataset = open_source(
            source, chosen, allow_pickle=options.allow_pickle, table_schema=schema
        )
        if policies[0].metadata.get("env"):  # Otherwise its bounds may be only a guess.
            dataset.use_action_space(policies[0].action_space)
        known, logged = names.observation_names or [], dataset.metadata.observation_names or []
        if known and set(known) < set(logged):
            logger.warning(
                f"The policy does not observe {listed([n for n in logged if n not in known])}, so "
                "judging does not either. If the logged controller did, the estimate may be wrong."
            )
        datasets.append(with_names(dataset, names))
    in_use = schema if options.schema is None else options.schema
    return datasets, Schema() if in_use is None else load_schema(in_use)


def _listed(sources: Any) -> list[Any]:
    return (
        list(sources) if isinstance(sources, list | tuple) else [] if sources is None else [sources]
    )


def _place(path: Any) -> Path:
    return Path(path).expanduser().resolve()


def _require_fit(run: Path, policy: Policy, data: TrainingData) -> None:
    summary, owner = data.summary, f"the policy of {run}"
    if not len(summary.episodes.lengths):
        raise InputError(
            f"The rows of {summary.source} form no episodes. Give them episode ids or end flags."
        )
    own, seen = Metadata.of_names(policy.metadata), policy.observation_space
    own.observation_space = unstacked(seen) if policy.frame_stack else seen
    own.action_space = policy.action_space
    if differing := own.other_names_than(summary.metadata):
        logged, known = (
            one.names()[differing.replace(" ", "_")] for one in (summary.metadata, own)
        )
        raise InputError(
            f"{summary.source} has the {differing} {listed(logged or [], 20)}, and {owner} has "
            f"{listed(known or [], 20)}. Give a --schema that lists the policy's."
        )
    find_spaces(replace(summary, metadata=own), None, owner)
    if policy.takes_mask and not has_masks(summary, policy.action_space, needs_successors=True):
        raise InputError(f"{summary.source} has no action masks, which {owner} needs. Add them.")


def _require_comparable(runs: Sequence[Path], policies: Sequence[Policy]) -> None:
    """Bounds may differ, since continuous actions are judged in the log's own range."""
    first = policies[0].action_space
    for run, policy in zip(runs, policies, strict=True):
        pair = first, policy.action_space
        if pair[0] != pair[1] and any(isinstance(space, spaces.Discrete) for space in pair):
            raise InputError(
                f"{runs[0]} acts in {describe_space(pair[0])}, and {run} in "
                f"{describe_space(pair[1])}. Judge them one at a time."
            )


def _choose_part(
    data: TrainingData, policies: Sequence[Policy], asked: str | None
) -> tuple[Sequence[Dataset], str]:
    holdout = policies[0].metadata.get("holdout")
    is_shared = all(
        policy.metadata.get("holdout") == holdout
        and set(policy.metadata.get("fingerprints", ())) >= set(data.fingerprints)
        for policy in policies
    )
    if holdout and is_shared and asked != "all":
        return data.split(holdout["fraction"], holdout["by"]).held_out, "holdout"
    if asked == "holdout":
        raise InputError(
            "--part holdout needs the data that the runs were trained on, all with the same "
            "train.holdout. Remove it."
        )
    return data.datasets, "all"


def _was_trained_on(policy: Policy, data: TrainingData, part: str) -> bool | None:
    """None is unknown, since other data may hold some of the same steps."""
    if part == "holdout":
        return bool(policy.metadata.get("holdout_was_seen"))
    return not set(policy.metadata.get("fingerprints", ())).isdisjoint(data.fingerprints) or None


def _common_gamma(policies: Sequence[Policy]) -> float:
    gammas = {policy.metadata.get("gamma") for policy in policies} - {None}
    gamma = next(iter(gammas)) if len(gammas) == 1 else None
    if isinstance(gamma, int | float) and 0 <= gamma <= 0.9999:
        return gamma
    if gammas:
        logger.info(f"The runs share no gamma below 1, so {DEFAULT_GAMMA} is used. See --gamma.")
    return DEFAULT_GAMMA
