"""Scoring a trained policy in an environment."""

import os
from dataclasses import dataclass
from typing import Any

from rbtool.agents.policy_file import load_policy
from rbtool.config.environments import allow_imports
from rbtool.data.metadata import EnvRecipe
from rbtool.data.statistics import Spread, spread
from rbtool.data.steps import Array
from rbtool.envs.matching import describe_mismatch
from rbtool.envs.recipes import make_env, unvetted_part
from rbtool.errors import InputError, require_count
from rbtool.evaluation.rollouts import episode_returns, stack_frames
from rbtool.jobs.progress import Progress


@dataclass(frozen=True)
class Evaluation:
    run: str
    env: EnvRecipe
    returns: Array
    """Of the final policy's deterministic episodes, episode i reset with seed i."""
    updates: int | None
    finished: bool
    """False if training was interrupted or failed."""
    data_return: Spread | None
    """Of the data that the policy was trained on."""

    def to_json(self) -> dict[str, Any]:
        return {
            "run": self.run,
            "checkpoint": "final",
            "updates": self.updates,
            "finished": self.finished,
            "env": self.env.to_json(),
            "episodes": len(self.returns),
            "return": spread(self.returns),
            "data_return": self.data_return,
        }


def evaluate(
    run: str | os.PathLike[str], *, episodes: int = 20, env: str | None = None, trust: bool = False
) -> Evaluation:
    """`env` is a Gymnasium id; by default the one that the run was trained with.

    `trust` lets the run's file name code to import: an environment's module, or a wrapper.
    """
    require_count("--episodes", episodes)
    policy = load_policy(run)
    recipe = _choose_env(str(run), policy.metadata.get("env"), env, trust)
    with stack_frames(make_env(recipe), policy.frame_stack) as environment:
        if mismatch := describe_mismatch(policy, environment):
            raise InputError(
                f"The policy in {run} does not fit {recipe.id}: {mismatch}. "
                "Pass an --env that it fits."
            )
        with Progress("Evaluating", episodes, "episodes") as progress:
            returns = episode_returns(policy, environment, range(episodes), progress.update)
    metadata = policy.metadata
    return Evaluation(
        str(run),
        recipe,
        returns,
        metadata.get("updates"),
        metadata.get("finished", True),
        metadata.get("data_return"),
    )


def _choose_env(run: str, entry: Any, env_id: str | None, trust: bool) -> EnvRecipe:
    recorded = EnvRecipe.from_json(entry) if entry else None
    if env_id is not None and (recorded is None or recorded.id != env_id):
        return allow_imports(EnvRecipe(env_id))
    if recorded is None:
        raise InputError(f"{run} was trained without an environment. Name one with --env ID.")
    if not trust and (part := unvetted_part(recorded, id_is_given=env_id is not None)):
        raise InputError(
            f"{run} was trained with {part}, and code that a file names is never imported "
            "unasked. If you trust it, pass --trust."
        )
    return allow_imports(recorded)
