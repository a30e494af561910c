"""The data that a run learns from: summarised, checked, and split into trained and held-out steps.

`prepare_data` gives a `TrainingData`, which any number of agents can then be trained on. After that
class come the checks that data must pass, and the handling of rewards that a stray cell spoiled.
"""

import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np

from rbtool.analysis.episodes import walk
from rbtool.analysis.inspection import summarize
from rbtool.analysis.selection import By, hold_out, usual_split
from rbtool.analysis.summary import Summary, is_discrete, pooled
from rbtool.data.dataset import Dataset, Fingerprint
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    INPUTS,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    PLANNED_ACTION,
    PROPENSITY,
    REWARD,
    TERMINATED,
    UNOBSERVED,
    Steps,
    dotted,
    is_under,
)
from rbtool.envs.compatibility import describe_mismatch
from rbtool.errors import InputError
from rbtool.formats.memory import InMemory
from rbtool.logs.formula import reads_previous
from rbtool.models.run_facts import Holdout, RunFacts
from rbtool.training.checkpoint import Checkpoint
from rbtool.wording import argument

logger = logging.getLogger(__name__)

# Release 0.1.0 read these formats' end flags or actions wrongly, but not their rewards.
_MISREAD_BY_FIRST_RELEASE = ("imitation", "lerobot", "rllib", "sb3", "torchrl")
_ONLY_JUDGED = INPUTS, PLANNED_ACTION, PROPENSITY, UNOBSERVED


def prepare_data(
    datasets: Sequence[Dataset],
    *,
    needs_rewards: bool = True,
    reward_formula: str | None = None,
    holdout: float = 0.0,
    holdout_by: By | None = None,
) -> "TrainingData":
    """Read the datasets once, refuse them if they are unfit to learn from, and split them.

    Args:
        reward_formula: The `reward` of the schema by which they are read, if there is one.
        holdout: The share of each dataset to keep out of training.
    """
    data = TrainingData.read(datasets, needs_rewards)
    if needs_rewards and reward_formula:
        data = data.without_spoiled_rewards(reward_formula)
    return data.split(holdout, holdout_by) if holdout else data


@dataclass(frozen=True)
class TrainingData:
    """Datasets of one task, with their summaries."""

    datasets: Sequence[Dataset]
    """The steps to train on. After `split`, these lack the held-out ones."""
    summaries: Sequence[Summary]
    """A summary of each whole dataset, with any held-out steps."""
    trained_summaries: Sequence[Summary]
    """A summary of each of `datasets`."""
    fingerprints: list[str]
    held_out: Sequence[Dataset] = ()
    holdout: Holdout | None = None
    whole: Sequence[Dataset] = ()
    """After `split`, the datasets from which both parts are taken."""

    @classmethod
    def read(
        cls,
        datasets: Sequence[Dataset],
        needs_rewards: bool,
        purpose: str = "training",
        known: Collection[str] = (),
    ) -> Self:
        """Summarise and check the datasets.

        Args:
            purpose: What a refusal says that they were for.
            known: Fingerprints that the data keeps, although it has gained fields for the judge.
        """
        summaries, fingerprints = zip(*(_examine(one, known) for one in datasets), strict=True)
        data = cls(datasets, summaries, summaries, list(fingerprints))
        combined = data.summary
        for summary in summaries:
            _require_usable(summary, needs_rewards, purpose)
            _require_same_task(summary, combined)
        return data

    @cached_property
    def summary(self) -> Summary:
        """The summary of all the whole datasets together."""
        return pooled(self.summaries)

    @cached_property
    def trained_summary(self) -> Summary:
        """The summary of all the steps that are trained on, by which an agent is scaled."""
        return pooled(self.trained_summaries)

    @property
    def held_out_steps(self) -> int | None:
        return self.summary.steps - self.trained_summary.steps if self.holdout else None

    @property
    def is_collected(self) -> bool:
        """Whether rbtool collected all of it, so that nothing hidden drove its actions."""
        return all(one.is_collected and one.metadata.provenance for one in self.summaries)

    @property
    def return_range(self) -> float | None:
        """The best return minus the worst, among the finished episodes that are trained on."""
        episodes = self.trained_summary.episodes
        returns = episodes.returns[episodes.finished & np.isfinite(episodes.returns)]
        return float(np.ptp(returns)) if len(returns) else None

    def without_spoiled_rewards(self, formula: str) -> Self:
        """Leave out of value updates the steps whose reward was computed from a stray cell."""
        datasets, summaries = list(self.datasets), list(self.summaries)
        for number, (dataset, summary) in enumerate(zip(datasets, summaries, strict=True)):
            has_strays = any(problem.kind == "stray_values" for problem in summary.problems)
            if has_strays and is_computed_from_steps(formula, summary):
                datasets[number] = _in_memory(dataset, _unspoiled(dataset, summary, formula))
                again = summarize(datasets[number], thorough=False)
                summaries[number] = replace(again, problems=summary.problems)
        return replace(self, datasets=datasets, summaries=summaries, trained_summaries=summaries)

    def split(self, fraction: float, by: By | None) -> Self:
        """Hold out a share of each dataset. If `by` is None, the data decides how."""
        by = by or usual_split(self.summary)
        parts, whole = [], []
        for dataset, summary in zip(self.datasets, self.summaries, strict=True):
            if not isinstance(dataset, SavedBuffer):  # Splitting takes several passes.
                dataset = _in_memory(dataset, dataset.chunks())
            whole.append(dataset)
            parts.append(hold_out(dataset, summary, fraction, by))
        trained, held_out = zip(*parts, strict=True)
        return replace(
            self,
            datasets=trained,
            trained_summaries=[summarize(dataset, thorough=False) for dataset in trained],
            held_out=held_out,
            holdout={"fraction": fraction, "by": by},
            whole=whole,
        )

    def report_problems(self) -> None:
        """Log the checks' warnings."""
        for summary in self.summaries:
            for problem in summary.problems:
                # Unseen discrete actions are reported once the action space is settled.
                is_reported_later = (problem.kind, problem.field) == (
                    "unseen_actions",
                    "action",
                ) and (is_discrete(summary) or ACTION not in summary.fields)
                if problem.severity == "warning" and not is_reported_later:
                    logger.warning(f"{summary.source}: {problem.message}")

    def holdout_was_seen(self, earlier: RunFacts) -> bool:
        """Return whether the agent of a run with these facts learned from the held-out steps."""
        is_shared = not set(earlier["fingerprints"]).isdisjoint(self.fingerprints)
        was_held = earlier["holdout"] == self.holdout and not earlier.get("holdout_was_seen")
        return bool(self.holdout) and is_shared and not was_held

    def require_unchanged(self, resumed: Checkpoint) -> None:
        """Refuse to resume a run on other steps than it was trained on."""
        facts, source = resumed.facts, self.summary.source
        if facts["fingerprints"] == self.fingerprints:
            return
        was_misread = any(one.format in _MISREAD_BY_FIRST_RELEASE for one in self.datasets)
        has_same_returns = facts["data_return"] == self.summary.episodes.finished_returns()
        if resumed.version == 1 and was_misread and has_same_returns:
            logger.warning(
                f"{source} has the run's episodes and returns, but its steps differ from those "
                "that rbtool 0.1.0 read. The run goes on with the steps as they are read now."
            )
            return
        raise InputError(
            f"{source} is not the data that the run was trained on, or the release that began the "
            "run read it differently. Restore it, or start a new run from its agent, with "
            f"init_from=RUN in place of {argument('resume')}."
        )


def _examine(dataset: Dataset, known: Collection[str]) -> tuple[Summary, str]:
    """Return a dataset's summary and its fingerprint, from one pass over its rows."""
    fingerprint = Fingerprint()
    summary = summarize(
        dataset,
        checksums=True,
        thorough=False,
        on_chunk=lambda chunk: fingerprint.update(chunk.steps),
    )
    counts = range(len(_ONLY_JUDGED) + 1)
    choices = (roots for count in counts for roots in combinations(_ONLY_JUDGED, count))
    matches = (one for one in map(fingerprint.without, choices) if one in known)
    return summary, next(matches, str(fingerprint))


def _in_memory(dataset: Dataset, steps: Iterable[Steps]) -> Dataset:
    """Return a dataset with the same name and metadata, which keeps these chunks in memory."""
    chunks = list(steps)
    kept = InMemory(lambda: iter(chunks), dataset.metadata)
    kept.path, kept.format = dataset.path, dataset.format
    return kept


def _require_usable(summary: Summary, needs_rewards: bool, purpose: str) -> None:
    """Refuse data that lacks a field that is needed, or that has an error in one."""
    source, used = summary.source, [OBSERVATION, ACTION]
    if needs_rewards:
        used += [NEXT_OBSERVATION, REWARD, TERMINATED]
    unused = {
        dotted(key) for key in summary.fields if not any(is_under(key, root) for root in used)
    }
    for problem in summary.problems:
        if problem.severity == "error" and problem.field not in unused:
            raise InputError(f"{source} cannot be used for {purpose}: {problem.message}")
    empty = f"{source} holds no transitions for {purpose}. Collect some first."
    if not summary.steps:
        raise InputError(empty)
    for root in used:
        fields = summary.fields_under(root)
        if not fields:
            suits_bc = purpose == "training" and root not in (OBSERVATION, ACTION)
            fix = "Add it, or use agent=bc" if suits_bc else "Add it"
            raise InputError(f"{source} has no '{dotted(root)}', which {purpose} needs. {fix}.")
        if root in (REWARD, TERMINATED) and any(math.prod(f.shape) != 1 for f in fields.values()):
            raise InputError(
                f"'{dotted(root)}' in {source} has several values in a row, and {purpose} needs "
                "one step per row. Write steps to the buffer, not whole trajectories."
            )
    if needs_rewards and not summary.transitions:  # An absent field is the likelier cause.
        raise InputError(empty)
    spans = summary.fields.get(("steps_to_next_obs",))
    if needs_rewards and spans is not None and spans.numeric and spans.high.max() > 1:
        raise InputError(
            f"The rows of {source} span several steps, as TorchRL's MultiStep writes them, and "
            f"{purpose} needs single steps. Give the folder that TorchRL's `dumps` writes, from "
            "which they are restored."
        )


def _require_same_task(summary: Summary, combined: Summary) -> None:
    """Refuse a dataset whose spaces, names or masks differ from those of the others."""
    if describe_mismatch(summary.metadata, combined.metadata):
        raise InputError(f"{combined.source} record different spaces. Use data of one task.")
    if differing := summary.metadata.other_names_than(combined.metadata):
        raise InputError(
            f"{combined.source} differ in their {differing}. Give them one schema that lists those."
        )
    if ACTION_MASK in summary.fields and ACTION_MASK not in combined.fields:
        raise InputError(f"Of {combined.source}, only some have action masks. Add or drop them.")


def is_computed_from_steps(formula: str | None, summary: Summary) -> bool:
    """Return whether a schema's reward is a formula that names an observation or an action."""
    metadata = summary.metadata
    names = [
        *(key[0] for key in summary.fields_under(ACTION) if key),
        *(metadata.observation_names or ["observation"]),
        *(metadata.action_names or ["action"]),
    ]
    pattern = rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)"
    return bool(re.search(pattern, formula or "", re.IGNORECASE))


def spoils_next_reward(formula: str | None, summary: Summary) -> bool:
    """Return whether a schema's reward reads the step before, whose stray cells then spoil it."""
    names = [*(summary.metadata.observation_names or ()), *(summary.metadata.action_names or ())]
    return is_computed_from_steps(formula, summary) and reads_previous(str(formula), names)


def _unspoiled(dataset: Dataset, summary: Summary, formula: str | None) -> Iterator[Steps]:
    """Yield the steps, where one with a stray cell has a usual reward and counts as unknown."""
    usual = {
        key: summary.usual_cells(key)
        for key, field in summary.fields.items()
        if field.numeric and key[:1] in (OBSERVATION, ACTION)
    }
    usual |= {("next", *key): cells for key, cells in usual.items() if key[:1] == OBSERVATION}
    usual_reward = np.median(summary.sample.steps[REWARD])
    spoils_next, after_strays = spoils_next_reward(formula, summary), np.zeros(0, np.int64)
    for chunk in walk(dataset):
        steps, links = chunk.steps, chunk.links
        found = {key: cells.are_stray(steps[key]).any(axis=1) for key, cells in usual.items()}
        strays = list(found.values())
        if links and spoils_next:
            places = links.episodes * (summary.steps + 1) + links.positions
            is_stray = np.any([rows for key, rows in found.items() if key[0] != "next"], axis=0)
            after_strays = np.append(after_strays, places[is_stray] + 1)
            strays.append(np.isin(places, after_strays))
        # A real disaster can throw the last observation far out, and its cost must count.
        is_spoiled = np.any(strays, axis=0)[:, None] & (steps[TERMINATED] == 0)
        yield steps | {
            REWARD: np.where(is_spoiled, usual_reward, steps[REWARD]),
            MISSING: is_spoiled | (steps.get(MISSING, False) != 0),
        }
