"""A training run's environment: which one it is, and a policy's scores in it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

from rbtool.config.environments import choose_env, collected_scores, reference_scores
from rbtool.config.schemas import TrainConfig
from rbtool.data.dataset import Dataset
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.gymnasium_envs import Env
from rbtool.envs.recipes import as_resumed, make_env, versioned
from rbtool.errors import InputError
from rbtool.evaluation.rollouts import TRAINING_SEEDS_START, episode_returns, stack_frames
from rbtool.evaluation.statistics import normalized
from rbtool.jobs.preprocessing import require_no_running_statistics, require_raw_sources
from rbtool.models.policy import Policy
from rbtool.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class TrainingEnv:
    recipe: EnvRecipe
    env: Env
    reference: list[float] | None
    """The returns that count as 0 and 100."""

    @classmethod
    def open(
        cls,
        config: TrainConfig,
        datasets: Sequence[Dataset],
        earlier: Checkpoint | None,
        resuming: bool,
        stack: ExitStack,
    ) -> Self | None:
        """The config's, else the earlier run's, else the data's."""
        wanted = config.env
        if wanted.id is not None and not resuming:
            require_raw_sources(datasets, earlier)
        recorded: EnvRecipe | None
        if earlier is not None and earlier.problem.env is not None:
            owner, recorded = "the earlier run", earlier.problem.env
            known = earlier.facts["reference_scores"]
        else:
            owner, recorded = "the data", _recorded_env(datasets, must_agree=wanted.id == "auto")
            known = next(filter(None, (collected_scores(one.metadata) for one in datasets)), None)
        # A resumed run's config is its user's own, and already complete.
        recipe = choose_env(config, None if resuming else recorded, owner)
        if recipe is None:
            _require_none_needed(config)
            return None
        recipe = as_resumed(recipe) if resuming else recipe
        env = stack.enter_context(make_env(recipe))
        if not resuming:
            require_no_running_statistics(env)
        for dataset in datasets:
            dataset.use_action_space(env.action_space)
        recipe = versioned(recipe, env)
        is_recorded = recorded is not None and recipe.is_same_task(recorded)
        reference = reference_scores(wanted, recipe, known if is_recorded else None)
        return cls(recipe, env, reference)

    def scorer(self, episodes: int, frames: int | None) -> Callable[[Policy], dict[str, float]]:
        """Gives a policy's scores as metrics, from the same seeds each time."""
        seeds = range(TRAINING_SEEDS_START, TRAINING_SEEDS_START + episodes)
        stacked = stack_frames(self.env, frames)

        def score(policy: Policy) -> dict[str, float]:
            returns = episode_returns(policy, stacked, seeds)
            scores = {"eval_return": returns.mean(), "eval_return_std": returns.std()}
            if self.reference:
                scores["eval_normalized_return"] = normalized(returns, self.reference).mean()
            return {name: float(value) for name, value in scores.items()}

        return score


def _require_none_needed(config: TrainConfig) -> None:
    if config.mode != "offline":
        key = f"mode={config.mode}"
    elif config.train.eval_every and not config.train.holdout:
        key = "train.eval_every"
    elif config.env.ref_max_score is not None:
        key = "env.ref_max_score"
    else:
        return
    raise InputError(f"{key} needs an environment, and there is none. Pass env.id=ID.")


def _recorded_env(datasets: Sequence[Dataset], must_agree: bool) -> EnvRecipe | None:
    recipes = [one.metadata.env for one in datasets if one.metadata.env]
    for other in recipes[1:]:
        if not replace(other, vector=recipes[0].vector).is_same_task(recipes[0]):
            if must_agree:
                raise InputError(
                    f"The datasets come from {recipes[0]} and from {other}. Pass the env to "
                    "evaluate in, or env=none."
                )
            return None
    return recipes[0] if recipes else None
