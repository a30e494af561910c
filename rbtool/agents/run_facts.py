"""The facts about a run that its policies and its checkpoint hold, as far as rbtool reads them."""

from collections.abc import Mapping
from typing import Any

from rbtool.data.damage import COUNT, FINITE, Each, IfPresent, Rule, expect, one_of, whole
from rbtool.data.metadata import NAMES, REFERENCE_SCORES, EnvRecipe

_FRACTION = Rule("a number between 0 and 1", lambda value: type(value) is float and 0 < value < 1)
_SPREAD = dict.fromkeys(("mean", "std", "min", "max"), (FINITE, None))
_FACTS: dict[str, Any] = {
    "agent": str,
    "env": (Each(object), None),
    "reference_scores": (REFERENCE_SCORES, None),
    "frame_stack": (whole(1), None),
    "takes_mask": bool,
    "data_return": (_SPREAD, None),
    "holdout": ({"fraction": _FRACTION, "by": one_of("episode", "time")}, None),
    "fingerprints": [str],
    "preprocessing": IfPresent((str, None)),
    **dict.fromkeys(NAMES, ([str], None)),
}
_OF_A_POLICY = {
    "checkpoint": str,
    "updates": COUNT,
    "finished": bool,
    "eval_return": FINITE,
    "gamma": (FINITE, None),
}


def expect_checkpoint_facts(facts: Any) -> None:
    expect(facts, _FACTS, "facts")


def expect_policy_metadata(metadata: Mapping[str, Any]) -> None:
    """A policy that was saved from Python may have any of them, or none."""
    patterns = {
        name: own if isinstance(own, IfPresent) else IfPresent(own)
        for name, own in (_FACTS | _OF_A_POLICY).items()
    }
    expect(metadata, patterns, "metadata")
    if metadata.get("env") is not None:
        EnvRecipe.from_json(metadata["env"])
    if metadata.get("checkpoint") == "best":
        expect(metadata, {"eval_return": FINITE, "updates": COUNT}, "metadata")
