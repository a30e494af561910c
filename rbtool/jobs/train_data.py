"""The data of a training run: opened, summarised and checked."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rbtool.analysis.inspection import summarize
from rbtool.analysis.selection import By, hold_out, usual_split
from rbtool.analysis.summary import Summary, is_discrete, pooled
from rbtool.config.schemas import TrainConfig
from rbtool.data.dataset import Dataset, Fingerprint, Problem
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.files import require_apart
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    MISSING,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Steps,
    count_rows,
)
from rbtool.envs.compatibility import describe_mismatch
from rbtool.errors import InputError
from rbtool.formats.memory import InMemory
from rbtool.sources import open_source
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.usable import require_usable

logger = logging.getLogger(__name__)

# Release 0.1.0 read these formats' end flags or actions wrongly, but not their rewards.
_MISREAD_BY_FIRST_RELEASE = ("imitation", "lerobot", "rllib", "sb3", "torchrl")


@dataclass(frozen=True)
class TrainingData:
    datasets: Sequence[Dataset]
    summaries: Sequence[Summary]
    summary: Summary
    """Of them all."""
    fingerprints: list[str]
    trained: Sequence[Summary]
    """Of `datasets`, where those are only a part of the data."""
    held_out: Sequence[Dataset] = ()
    holdout: dict[str, Any] | None = None
    """Its `fraction`, and `by` what it was split."""

    @classmethod
    def read(
        cls, datasets: Sequence[Dataset], needs_rewards: bool, purpose: str = "training"
    ) -> Self:
        summaries, fingerprints = zip(*map(_examine, datasets), strict=True)
        summary = pooled(summaries)
        for one in summaries:
            require_usable(one, needs_rewards, purpose)
            if describe_mismatch(one.metadata, summary.metadata):
                raise InputError(f"{summary.source} record different spaces. Use data of one task.")
            if (differing := one.metadata.other_names_than(summary.metadata)) is not None:
                raise InputError(
                    f"{summary.source} differ in their {differing}. Give them one schema that "
                    "lists those."
                )
            if ACTION_MASK in one.fields and ACTION_MASK not in summary.fields:
                raise InputError(
                    f"Of {summary.source}, only some have action masks. Add or drop them."
                )
        return cls(datasets, summaries, summary, list(fingerprints), summaries)

    def without_spoiled_rewards(self, formula: str | None) -> Self:
        """Leave out of value updates the steps whose reward was computed from a stray cell."""
        datasets, summaries = list(self.datasets), list(self.summaries)
        for number, (dataset, summary) in enumerate(zip(datasets, summaries, strict=True)):
            has_strays = any(problem.kind == "stray_values" for problem in summary.problems)
            if has_strays and is_computed_from_steps(formula, summary.metadata):
                datasets[number] = _with_chunks(dataset, _unspoiled(dataset, summary))
                again = summarize(datasets[number], thorough=False)
                summaries[number] = replace(again, problems=summary.problems)
        return replace(
            self,
            datasets=datasets,
            summaries=summaries,
            summary=pooled(summaries),
            trained=summaries,
        )

    def split(self, fraction: float, by: By | None) -> Self:
        by = by or usual_split(self.summary)
        pairs = zip(self.datasets, self.summaries, strict=True)
        training, held_out = zip(
            *(hold_out(_parsed_once(one), summary, fraction, by) for one, summary in pairs),
            strict=True,
        )
        return replace(
            self,
            datasets=training,
            trained=[summarize(one, thorough=False) for one in training],
            held_out=held_out,
            holdout={"fraction": fraction, "by": by},
        )

    def holdout_was_seen(self, earlier: Mapping[str, Any]) -> bool:
        """Whether an agent, whose run has these facts, has learned from the held-out steps."""
        is_shared = not set(earlier["fingerprints"]).isdisjoint(self.fingerprints)
        was_held = earlier.get("holdout") == self.holdout and not earlier.get("holdout_was_seen")
        return bool(self.holdout) and is_shared and not was_held

    def report_problems(self) -> None:
        """Unseen actions are reported later, once the action space is settled."""
        for summary in self.summaries:
            for problem in summary.problems:
                if problem.severity == "warning" and not _is_of_unseen_choices(problem, summary):
                    logger.warning(f"{summary.source}: {problem.message}")

    def return_range(self) -> float | None:
        episodes = pooled(self.trained).episodes
        returns = episodes.returns[episodes.finished & np.isfinite(episodes.returns)]
        return float(np.ptp(returns)) if len(returns) else None

    def require_unchanged(self, checkpoint: Checkpoint) -> None:
        facts, source = checkpoint.facts, self.summary.source
        if facts["fingerprints"] == self.fingerprints:
            return
        was_misread = any(one.format in _MISREAD_BY_FIRST_RELEASE for one in self.datasets)
        has_same_returns = facts["data_return"] == self.summary.episodes.finished_returns()
        if checkpoint.version == 1 and was_misread and has_same_returns:
            logger.warning(
                f"{source} has the run's episodes and returns, but its steps differ from those "
                "that rbtool 0.1.0 read. The run goes on with the steps as they are read now."
            )
            return
        raise InputError(
            f"{source} is not the data that the run was trained on, or the release that began the "
            "run read it differently. Restore it, or start a new run from its agent, with "
            "init_from=RUN in place of --resume."
        )


def _examine(dataset: Dataset) -> tuple[Summary, str]:
    fingerprint = Fingerprint()
    summary = summarize(
        dataset,
        checksums=True,
        thorough=False,
        on_chunk=lambda chunk: fingerprint.update(chunk.steps),
    )
    return summary, str(fingerprint)


def _parsed_once(dataset: Dataset) -> Dataset:
    """Splitting takes several passes."""
    if isinstance(dataset, SavedBuffer):
        return dataset
    return _with_chunks(dataset, dataset.chunks())


def _with_chunks(dataset: Dataset, steps: Iterable[Steps]) -> Dataset:
    chunks = list(steps)
    kept = InMemory(lambda: iter(chunks), dataset.metadata)
    kept.path, kept.format = dataset.path, dataset.format
    return kept


def is_computed_from_steps(formula: str | None, metadata: Metadata) -> bool:
    """Return whether a schema's reward is a formula that names an observation or an action."""
    names = [
        *(metadata.observation_names or ["observation"]),
        *(metadata.action_names or ["action"]),
    ]
    pattern = rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)"
    return bool(re.search(pattern, formula or "", re.IGNORECASE))


def _unspoiled(dataset: Dataset, summary: Summary) -> Iterator[Steps]:
    """Yield the steps, where one with a stray cell has a usual reward and counts as unknown."""
    usual = {
        key: summary.usual_cells(key)
        for key, field in summary.fields.items()
        if field.numeric and key[:1] in (OBSERVATION, ACTION)
    }
    usual |= {("next", *key): cells for key, cells in usual.items() if key[:1] == OBSERVATION}
    usual_reward = np.median(summary.sample.steps[REWARD])
    for steps in filter(count_rows, dataset.chunks()):
        strays = [cells.are_stray(steps[key]).any(axis=1) for key, cells in usual.items()]
        # A real disaster can throw the last observation far out, and its cost must count.
        is_spoiled = np.any(strays, axis=0)[:, None] & (steps[TERMINATED] == 0)
        yield steps | {
            REWARD: np.where(is_spoiled, usual_reward, steps[REWARD]),
            MISSING: is_spoiled | (steps.get(MISSING, False) != 0),
        }


def _is_of_unseen_choices(problem: Problem, summary: Summary) -> bool:
    return problem.kind == "unseen_actions" and is_discrete(summary)


def open_data(config: TrainConfig, in_memory: Sequence[Any], resuming: bool) -> list[Dataset]:
    sources, schema = in_memory or config.data_paths, config.schema
    if config.mode == "online":
        if schema or config.allow_pickle:
            raise InputError("mode=online reads no data. Remove schema and allow_pickle.")
        if sources:
            raise InputError(
                "mode=online reads no data. Remove data, or train on it first and then pass "
                "mode=finetune init_from=RUN."
            )
    elif not sources:
        if resuming or config.init_from:
            raise InputError("The earlier run's data was in memory. Pass it again as data.")
        raise InputError(
            "train needs data. Make some with `rbtool collect env=cartpole out=data/cartpole` "
            "and pass data=data/cartpole, or pass data=FILE for a dataset that you have. "
            "mode=online env=cartpole needs none."
        )
    return [open_source(source, schema, allow_pickle=config.allow_pickle) for source in sources]


def names_in_use(data: TrainingData | None, earlier: Checkpoint | None) -> dict[str, Any]:
    """Of columns and actions. An earlier agent's weights hold only for its own."""
    own = data.summary.metadata if data else Metadata()
    inherited = Metadata.of_names(earlier.facts if earlier else {})
    if data and earlier and (differing := own.other_names_than(inherited)):
        raise InputError(
            f"{data.summary.source} has other {differing} than {earlier.path.parent} was trained "
            "on. Give a schema that lists the earlier ones."
        )
    return {name: names or getattr(inherited, name) for name, names in own.names().items()}


def require_outside(datasets: Sequence[Dataset], out: Path) -> None:
    """A run may lie in a folder of logs, whose reader passes over it, but may hold no data."""
    paths = [dataset.path for dataset in datasets if not isinstance(dataset, InMemory)]
    require_apart(out, [path for path in paths if path.resolve() not in out.resolve().parents])
