"""Choosing among the candidates of `agent=auto`, by what the judge says of them.

`standing` is the rule. `Selection` applies it, and is the record that a run keeps of its choice.
"""

import json
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.files import replace_file
from rbtool.errors import InputError
from rbtool.evaluation.judge.limit_findings import BROKEN_LIMIT
from rbtool.evaluation.judge.verdict import Answer, Verdict
from rbtool.options import check
from rbtool.wording import number

CLONE = "clone"
"""The name of the candidate that copies the log, and is kept unless another is favoured."""

_FORMAT, _VERSION = "rbtool-selection", 1
_CLONE_IS_NO_GAIN = (
    "Keep the logged controller if you can: the clone may do worse, above all if that saw "
    "something that the log leaves out."
)
_HIDDEN_CAUSE = "something outside the log seems to have driven the logged actions"
_STATE_EFFECTS = (
    "If you know which way each action works, say so in the schema's `effects`. Where the log "
    "bears that out, a candidate can win in spite of a hidden cause."
)
_BIASED_BY = {
    "contradicted_plan": "the log contradicts its planned actions",
    "contradicted_effects": "the log contradicts the schema's effects",
    "contradicted_inputs": "the log contradicts the schema's inputs",
    "mixed_systems": "the log seems to mix different systems",
    "poor_model": "the judge's simulator does not reproduce the log",
    "needs_memory": "the system has a memory that the judge cannot read",
    "unseen_states": "it leaves the logged states",
}
"""The doubts under which an estimate may be biased. The others only make it less sure."""
_MOST_EXTREME = 0.05
_HOPELESS_SHARE = 0.7
_FQE_MARGIN = 2
"""By fitted Q evaluation, the low end of a gain must exceed so many times the fine."""
_NO_TIME = "there was no time for it"


class Standing(NamedTuple):
    bound: float
    """An improvement on the log that is likely to be reached. The highest bound wins."""
    objection: str | None = None
    """Why the policy is not favoured, whatever its bound."""
    fine: float = 0.0
    """What was taken off the bound for overreaching."""


def standing(verdict: Verdict, overreach_fine: float) -> Standing:
    """Say how a verdict counts in the choice.

    Args:
        overreach_fine: A step at the log's very end, on a side where the reward rises, is taken to
            cost so many deviations of the reward. The logged controller may have kept to a limit
            there, and breaking one can cost far more than any logged step.
    """
    improvement, steps = verdict.improvement, verdict.steps
    fine = overreach_fine * steps.reward.std().item() * steps.horizon * verdict.estimate.overreach
    # The interval's own end would prefer a sure gain of nothing to a large one that is likely.
    bound = (improvement.value + improvement.low) / 2 - fine
    return Standing(bound, _objection(verdict, fine), fine)


def _objection(verdict: Verdict, fine: float) -> str | None:
    for doubt in verdict.doubts:
        # Such a cause ruins a policy by reversing what an action seems to do.
        if doubt.kind == "unobserved_cause" and not verdict.grounds.has_known_effects:
            return _HIDDEN_CAUSE
        if doubt.kind in _BIASED_BY:
            return _BIASED_BY[doubt.kind]
    for limit in verdict.limits:
        if limit.objection:
            return limit.objection
    # A simulator can tell what a known action does in another state. No method can tell more.
    extreme = verdict.estimate.extreme_share
    is_unsupported = any(doubt.kind == "unsupported_actions" for doubt in verdict.doubts)
    if is_unsupported and (extreme is None or extreme > _MOST_EXTREME):
        return "it takes actions that the log never tried"
    if not verdict.improvement.value > verdict.rounding:
        return "its estimate is not above the log's"
    if not verdict.improvement.value > fine:
        return "its gain comes from pressing on the log's limits"
    return None


@dataclass
class CandidateRecord:
    """How one candidate has fared. docs/formats.md describes each entry."""

    name: str
    agent: str
    planned_updates: int
    history: int | None = None
    updates: int = 0
    status: Literal["in the running", "kept", "lost", "dropped", "left out", "failed"] = (
        "in the running"
    )
    reason: str | None = None
    improvement: dict[str, float] | None = None
    bound: float | None = None
    fine: float = 0.0
    objection: str | None = None
    warning_kinds: list[str] = field(default_factory=list)
    method: str | None = None

    def take(self, updates: int, found: Standing, estimate: dict[str, Any]) -> None:
        """Record the judge's findings on the policy that it had after so many updates."""
        self.updates, self.method = updates, estimate["method"]
        self.warning_kinds = estimate["warning_kinds"]
        if all(map(math.isfinite, [found.bound, *estimate["improvement"].values()])):
            self.improvement = estimate["improvement"]
            self.bound, self.objection, self.fine = found
        else:
            self.improvement, self.bound, self.objection = None, None, "its estimate is not finite"

    @property
    def rank(self) -> tuple[bool, float]:
        """A key that sorts the best first."""
        return bool(self.objection), math.inf if self.bound is None else -self.bound

    def why_not_favoured(self, clone_bound: float | None) -> str | None:
        """Return the reason why it cannot win, if there is one."""
        if self.objection or self.bound is None or self.improvement is None:
            return self.objection or _NO_TIME
        # Such critics flatter whatever was trained on their steps, and do not see far beyond those.
        if self.method == "fqe" and self.improvement["low"] <= _FQE_MARGIN * self.fine:
            return "its gain is too small for fitted Q evaluation to vouch for"
        return None if self.bound > (clone_bound or 0) else "its bound does not beat the clone's"

    def is_far_behind(self, leader: Self) -> bool:
        """Return whether it gains at best a small share of what the leader is sure to."""
        if leader.objection or leader.bound is None or self.improvement is None:
            return False
        return max(self.improvement["high"], 0) < _HOPELESS_SHARE * leader.bound


@dataclass
class Selection:
    """The candidates, the choice among them, and the closing verdict."""

    candidates: list[CandidateRecord]
    finalists: list[str] | None = None
    winner: str | None = None
    reason: str | None = None
    verdict: Answer = "cannot tell"
    verdict_of: str | None = None
    """The candidate that the closing verdict is about, which is not the winner if it was worse."""
    estimate: dict[str, Any] | None = None
    was_short_of_time: bool = False

    def __getitem__(self, name: str) -> CandidateRecord:
        return next(one for one in self.candidates if one.name == name)

    @property
    def rivals(self) -> list[CandidateRecord]:
        """The candidates that are still in the running, besides the clone."""
        return [c for c in self.candidates if c.status == "in the running" and c.name != CLONE]

    def drop_all_but(self, count: int) -> None:
        """End the first round, after which only the best few go on, unless they are far behind."""
        ranked = sorted(self.rivals, key=lambda one: one.rank)
        for place, one in enumerate(ranked):
            if place < count and not one.is_far_behind(ranked[0]):
                continue
            one.status = "dropped"
            one.reason = _NO_TIME if one.bound is None else "others were ahead"
            one.reason = one.objection or one.reason
        self.finalists = [one.name for one in self.rivals]

    def choose(self, judged: Collection[str]) -> None:
        """Pick the favoured candidate with the highest bound, or else the clone.

        One that was dropped still counts as it then was, since those ahead may have fallen back.
        """
        clone = self[CLONE]
        bar = clone.bound
        if BROKEN_LIMIT in clone.warning_kinds:  # Others need not match what it earns in that way.
            bar, clone.reason = None, clone.objection
        for one in self.rivals:
            one.reason = one.why_not_favoured(bar) if one.name in judged else _NO_TIME
        favoured = [one for one in self.rivals if one.reason is None]
        dropped = (one for one in self.candidates if one.status == "dropped")
        favoured += [one for one in dropped if one.why_not_favoured(bar) is None]
        if not favoured:
            self.keep(CLONE, self._why_none_is_favoured())
            return
        best = min(favoured, key=lambda one: one.rank)
        self.keep(
            best.name,
            f"Of the favoured candidates, its improvement has the highest bound: "
            f"{number(best.bound)}, against the clone's {number(clone.bound)}.",
        )

    def _why_none_is_favoured(self) -> str:
        others = [one for one in self.candidates if one.name != CLONE]
        if others and all(one.reason == _NO_TIME for one in others):
            return "There was no time to judge another candidate."
        reason = "The evidence favours no candidate over the log."
        is_barred = any(one.objection == _HIDDEN_CAUSE for one in others)
        return f"{reason} {_STATE_EFFECTS}" if is_barred else reason

    def close(self, estimate: dict[str, Any]) -> None:
        """Take the closing verdict on the winner, and go back to the clone if it looks worse.

        That holds even where a warning keeps the verdict itself from being "worse", and where the
        winner clearly breaks a limit more often than the log.
        """
        chosen = self.verdict_of = self.winner
        self.verdict, self.estimate = estimate["verdict"], estimate
        if chosen is None or chosen == CLONE:
            return
        if BROKEN_LIMIT in estimate["warning_kinds"]:
            self[chosen].reason = "it was chosen, but the held-out steps show it to break a limit"
            self.keep(
                CLONE, f"The choice was {chosen}, but it breaks a limit on the held-out steps."
            )
        elif estimate["improvement"]["high"] < 0:
            self[chosen].reason = "it was chosen, but the held-out steps show it to be worse"
            self.keep(CLONE, f"The choice was {chosen}, but it is worse on the held-out steps.")

    def keep(self, name: str, reason: str) -> None:
        self.winner = name
        self.reason = f"{reason} {_CLONE_IS_NO_GAIN}" if name == CLONE else reason
        for one in self.candidates:
            if one.name == name:
                one.status, one.reason = "kept", None
            elif one.status in ("in the running", "kept"):
                one.status = "lost"
                one.reason = one.reason or (
                    "it was not judged" if one.bound is None else "its bound is lower"
                )

    def to_json(self) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION, **asdict(self)}

    def save(self, path: Path) -> None:
        replace_file(path, json.dumps(self.to_json(), indent=1).encode())

    @classmethod
    def load(cls, path: Path, names: Collection[str]) -> Self | None:
        """Return the record of a choice among these candidates, or None if there is no file."""
        if not path.is_file():
            return None
        try:
            record = json.loads(path.read_bytes())
            found: Self = check("", record, cls)
            is_known = (record["format"], record["version"]) == (_FORMAT, _VERSION)
            is_of_these = [one.name for one in found.candidates] == list(names)
            if is_known and is_of_these and found.winner in (None, *names):
                return found
        except DECODING_ERRORS:
            pass
        raise InputError(f"{path} is no record of this run's candidates. Delete it to choose anew.")
