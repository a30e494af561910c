"""The facts about a run that its policies and its checkpoint hold, as far as rbtool reads them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from rbtool.data.damage import MalformedError, SavedCount, SavedCountOrZero, expect
from rbtool.data.metadata import Clock, EnvRecipe, ObservationLabels, ReferenceScores
from rbtool.options import Finite, Positive, Range, Wanted


class _SavedSpread(TypedDict):
    mean: Finite | None
    std: Finite | None
    min: Finite | None
    max: Finite | None


class Holdout(TypedDict):
    fraction: Annotated[float, Range(), Wanted("a number between 0 and 1", lambda one: 0 < one < 1)]
    by: Literal["episode", "time"]


class LoggedRange(TypedDict):
    """The lowest and the highest value that a log has in each cell of a leaf, without strays."""

    low: list[Finite]
    high: list[Finite]
    values: NotRequired[list[Annotated[int, Range(-(2**63), 2**64)]]]
    """Each value that the log has of a Discrete leaf."""


class _LaterFacts(TypedDict, total=False):
    """Release 0.1.0 did not record these."""

    preprocessing: str | None
    history: SavedCount | None
    max_change: Sequence[Positive | None] | None
    logged_ranges: dict[str, LoggedRange] | None
    sample_period: Positive | None
    observation_labels: ObservationLabels | None
    unseen_labels: ObservationLabels | None
    clock: Clock | None
    digests: dict[str, str] | None


class _SavedFacts(_LaterFacts, total=False):
    agent: str
    env: dict[str, Any] | None
    reference_scores: ReferenceScores | None
    frame_stack: SavedCount | None
    takes_mask: bool
    data_return: _SavedSpread | None
    holdout: Holdout | None
    fingerprints: Sequence[str]
    observation_names: Sequence[str] | None
    action_names: Sequence[str] | None
    action_labels: Sequence[str] | Mapping[str, Sequence[str]] | None


class RunFacts(_SavedFacts, total=False):
    """All that a run records about itself. docs/formats.md describes each fact."""

    mode: str
    device: str
    precision: str | None
    gamma: float | None
    holdout_was_seen: bool
    buffer_parts: list[dict[str, Any]]
    starts: Literal["all"] | None


class _SavedPolicyFacts(_SavedFacts, total=False):
    checkpoint: str
    updates: SavedCountOrZero
    finished: bool
    eval_return: Finite
    gamma: Finite | None


class _SavedBestFacts(TypedDict):
    eval_return: Finite
    updates: SavedCountOrZero


def recorded_env(facts: Mapping[str, Any]) -> EnvRecipe | None:
    """Return the environment that a run was trained with, if it had one."""
    return EnvRecipe.from_json(facts["env"]) if facts.get("env") else None


def expect_checkpoint_facts(facts: Any) -> None:
    """Check a checkpoint's facts, which must all be there."""
    expect(facts, _SavedFacts, "facts")
    for name in _SavedFacts.__annotations__:
        if name not in facts and name not in _LaterFacts.__annotations__:
            raise MalformedError(f"it lacks facts.{name}")


def expect_policy_metadata(metadata: Mapping[str, Any]) -> None:
    """Check a policy's facts. One that was saved from Python may have any of them, or none."""
    expect(metadata, _SavedPolicyFacts, "metadata")
    if metadata.get("env") is not None:
        EnvRecipe.from_json(metadata["env"])
    if metadata.get("checkpoint") == "best":
        expect(metadata, _SavedBestFacts, "metadata")
