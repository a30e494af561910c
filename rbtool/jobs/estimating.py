"""Judging trained policies on logged data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from rbtool.agents.policy import Policy
from rbtool.config.earlier_runs import saved_config
from rbtool.data.dataset import Dataset
from rbtool.data.files import CONFIG_FILE
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import unstacked
from rbtool.errors import InputError, require_count, require_number
from rbtool.evaluation.judging.judge import Method, judge
from rbtool.evaluation.judging.logged import Log, Starts
from rbtool.formats.renaming import with_names
from rbtool.jobs.progress import Progress
from rbtool.jobs.sources import is_path, open_source
from rbtool.jobs.train_data import TrainingData
from rbtool.training.task import find_spaces, has_masks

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
        return ["--" + name.replace("_", "-") for name in named]


def estimate(
    runs: Sequence[Path], policies: Sequence[Policy], options: DataOptions
) -> list[dict[str, Any]]:
    """For each run: the `data`, the `part` of it that was used, and the `estimate`."""
    data = TrainingData.read(_open(runs, policies, options), needs_rewards=True)
    for run, policy in zip(runs, policies, strict=True):
        _require_fit(run, policy, data)
    data.report_problems()
    datasets, part = _choose_part(data, runs, policies, options.part)
    gamma = _common_gamma(policies) if options.gamma is None else options.gamma

    seed = options.seed or 0
    log, named = (
        Log(datasets, options.starts, gamma, seed),
        dict(zip(map(str, runs), policies, strict=True)),
    )
    with Progress("Judging", 1, "") as progress:
        estimates = judge(
            log,
            named,
            options.method,
            seed,
            lambda what, done, total: progress.update(done, what, total),
        )
    return [{"data": data.summary.source, "part": part, "estimate": one} for one in estimates]


def _open(runs: Sequence[Path], policies: Sequence[Policy], options: DataOptions) -> list[Dataset]:
    """Without a schema of its own, a log is read as the first run read its own."""
    folder = runs[0] if runs[0].is_dir() else runs[0].parent
    config = saved_config(folder) if (folder / CONFIG_FILE).is_file() else {}
    own, sources = _listed(config.get("data")), _listed(options.data)
    if not sources:
        if len({str(policy.metadata.get("fingerprints")) for policy in policies}) > 1:
            raise InputError("The runs were trained on different data. Name one with --data PATH.")
        if not own:
            raise InputError(f"{runs[0]} names no data. Give some with --data PATH.")
    schema = config.get("schema") if isinstance(config.get("schema"), dict) else None
    names = Metadata.of_names(policies[0].metadata)
    datasets = []
    for source in sources or own:
        is_own = is_path(source) and _place(source) in map(_place, own)
        chosen = schema if is_own and options.schema is None else options.schema
        dataset = open_source(
            source, chosen, allow_pickle=options.allow_pickle, table_schema=schema
        )
        datasets.append(with_names(dataset, names))
    return datasets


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
        raise InputError(
            f"{summary.source} has other {differing} than {owner}. Give a --schema that lists "
            "the policy's."
        )
    find_spaces(replace(summary, metadata=own), None, owner)
    if policy.takes_mask and not has_masks(summary, policy.action_space, needs_successors=True):
        raise InputError(f"{summary.source} has no action masks, which {owner} needs. Add them.")


def _choose_part(
    data: TrainingData, runs: Sequence[Path], policies: Sequence[Policy], asked: str | None
) -> tuple[Sequence[Dataset], str]:
    facts = [policy.metadata for policy in policies]
    is_theirs = all(one.get("fingerprints") == data.fingerprints for one in facts)
    holdout = facts[0].get("holdout")
    is_shared = is_theirs and holdout and all(one.get("holdout") == holdout for one in facts)
    if asked == "holdout" and not is_shared:
        raise InputError(
            "--part holdout needs the data that the runs were trained on, all with the same "
            "train.holdout. Remove it."
        )
    if holdout and is_shared and (asked or ("holdout" if len(runs) > 1 else "all")) == "holdout":
        return data.split(holdout["fraction"], holdout["by"]).held_out, "holdout"
    if is_theirs and len(runs) > 1 and asked is None:
        logger.info(
            "The runs are ranked on their own training data, which can favour one that has fitted "
            "its noise. Train them all with train.holdout=0.2 to avoid that."
        )
    return data.datasets, "all"


def _common_gamma(policies: Sequence[Policy]) -> float:
    gammas = {policy.metadata.get("gamma") for policy in policies} - {None}
    gamma = next(iter(gammas)) if len(gammas) == 1 else None
    if isinstance(gamma, int | float) and 0 <= gamma <= 0.9999:
        return gamma
    if gammas:
        logger.info(f"The runs share no gamma below 1, so {DEFAULT_GAMMA} is used. See --gamma.")
    return DEFAULT_GAMMA
