"""Refusing jobs in which a policy would see other values than those that it learns from.

A policy holds its own standardisation, and a recipe holds an environment's wrappers. Neither holds
a collector's transforms, or the statistics that a wrapper has gathered.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from rbtool.agents.policy import Policy
from rbtool.collectors.single import Collector
from rbtool.config.building import build_nested
from rbtool.config.parts import build_transforms, seeded_torch
from rbtool.config.schemas import CollectConfig, TrainConfig
from rbtool.data.dataset import Dataset
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.steps import ACTION, NEXT_OBSERVATION, OBSERVATION
from rbtool.envs.recipes import Env, make_env
from rbtool.envs.wrappers import named_normalizer, running_wrapper, with_true_rewards
from rbtool.errors import InputError
from rbtool.training.batches import is_unchanged
from rbtool.training.checkpoint import Checkpoint
from rbtool.transforms.compose import Compose, as_transform

_TRIAL_FRAMES = 200
_RAW = "raw_observation"
_CHANGING_KEYS = (("env", "transforms"), ("buffer", "write_transforms"), ("collector", "postproc"))
_NO_NEED = "rbtool standardises observations and scales rewards itself"


def preprocessing(datasets: Sequence[Dataset], earlier: Checkpoint | None) -> str | None:
    """What changed the observations or actions that a run learns from, if anything did."""
    causes = [_data_preprocessing(dataset.metadata) for dataset in datasets]
    return next(filter(None, causes), _policy_preprocessing(earlier.facts if earlier else {}))


def require_raw_sources(datasets: Sequence[Dataset], earlier: Checkpoint | None) -> None:
    """Refuse data, or an earlier agent, that does not fit the environment's own steps."""
    sources = [(str(one.path), _data_preprocessing(one.metadata), one.metadata) for one in datasets]
    if earlier is not None:
        cause = _policy_preprocessing(earlier.facts)
        sources.append((str(earlier.path.parent), cause, earlier.problem))
    for name, cause, metadata in sources:
        if cause:
            raise InputError(
                f"{name} was made through {cause}, so its observations or actions are not the "
                f"environment's own. Make it again without that: {_NO_NEED}. For a policy that "
                "takes the changed values and is not evaluated, pass env=none."
            )
        if named_normalizer(metadata.env, "rewards"):
            raise InputError(
                f"{name} was made through NormalizeReward, so its rewards are not the "
                f"environment's own. Make it again without that: {_NO_NEED}. To learn from those "
                "rewards offline, pass env=none."
            )


def require_no_running_statistics(env: Env) -> None:
    if found := running_wrapper(env):
        name, scaled = found
        harm = "a policy would act otherwise" if scaled == "observations" else "returns would drift"
        raise InputError(
            f"The wrapper {name} changes {scaled} by what it has seen in earlier episodes. That is "
            f"not saved, so {harm} whenever the environment is made again. Remove it from "
            f"env.wrappers, or from the environment's own code: {_NO_NEED}."
        )


def require_raw_steps(config: TrainConfig, recipe: EnvRecipe) -> None:
    """Refuse an online run whose postproc changes what the policy learns from."""
    if (node := config.collector.get("postproc")) is None:
        return
    with seeded_torch(0):
        steps = _trial_steps(config, recipe, None)
        raw = steps.select(OBSERVATION, NEXT_OBSERVATION, ACTION).clone()
        stored = as_transform(build_nested(node, "collector.postproc"))(steps)
    # Where it drops or adds steps, the rest cannot be paired with their originals.
    if getattr(stored, "batch_size", None) == raw.batch_size and not _holds(stored, raw):
        raise InputError(
            "collector.postproc changes observations or actions, and the saved policy would act "
            f"without that change. Remove it: {_NO_NEED}. A fixed change can go in env.wrappers, "
            "which also hold in evaluation."
        )


def require_fit_to_collect(config: CollectConfig, recipe: EnvRecipe, env: Env, policy: Any) -> None:
    """A trained policy must get the kind of observations that it learned from."""
    require_no_running_statistics(env)
    if not isinstance(policy, Policy):
        return
    cause = _policy_preprocessing(policy.metadata)
    changed = _transforms_change_steps(config, recipe)
    if changed and not cause:
        raise InputError(
            "env.transforms changes observations or actions, and the policy was trained on the "
            "environment's own. Remove that transform, or move it to buffer.write_transforms to "
            "change only what is stored."
        )
    if cause and not changed:
        raise InputError(
            f"The policy learned from steps that {cause} had changed, and would get the "
            "environment's own. Pass the same change in env.transforms, or train again without it."
        )


def scoring_env(policy: Policy, recipe: EnvRecipe, run: object) -> Env:
    """The environment in which a policy acts as it did in training, and earns true rewards."""
    if cause := _policy_preprocessing(policy.metadata):
        raise InputError(
            f"{run} learned from steps that {cause} had changed, so it cannot act on an "
            f"environment's own. Train again without that: {_NO_NEED}."
        )
    env = make_env(with_true_rewards(recipe))
    try:
        require_no_running_statistics(env)
    except InputError:
        env.close()
        raise
    return env


def require_exportable(policy: Policy, run: object) -> None:
    if _normalized_env(policy.metadata):
        raise InputError(
            f"{run} was trained through NormalizeObservation, whose statistics were not saved, so "
            f"no export can act as it did. Train again without that wrapper: {_NO_NEED}."
        )


def _policy_preprocessing(facts: Mapping[str, Any]) -> str | None:
    return "NormalizeObservation" if _normalized_env(facts) else facts.get("preprocessing")


def _normalized_env(facts: Mapping[str, Any]) -> bool:
    recipe = EnvRecipe.from_json(facts["env"]) if facts.get("env") else None
    return named_normalizer(recipe, "observations") is not None


def _data_preprocessing(metadata: Metadata) -> str | None:
    """A collector leaves out the space of what a transform changed, and may add a mark."""
    if named_normalizer(metadata.env, "observations"):
        return "NormalizeObservation"
    lacks_space = metadata.observation_space is None or metadata.action_space is None
    is_marked = any(entry.get("altered") for entry in metadata.provenance)
    keys = [
        ".".join(key)
        for key in _CHANGING_KEYS
        if any(_setting(entry, ("config", *key)) for entry in metadata.provenance)
    ]
    if is_marked or (keys and lacks_space):
        return " or ".join(keys) or "a collector's transform"
    return None


def _setting(node: Any, path: Sequence[str]) -> Any:
    for name in path:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node


def _trial_steps(config: TrainConfig | CollectConfig, recipe: EnvRecipe, transform: Any) -> Any:
    """A short batch of random steps, made as the job's collector would make them."""
    with Collector(
        recipe,
        frames_per_batch=_TRIAL_FRAMES,
        transform=transform,
        info_keys=config.collector.get("info_keys"),
        env_device=config.device.env,
        seed=0,
    ) as collector:
        return collector.next()


def _transforms_change_steps(config: CollectConfig, recipe: EnvRecipe) -> bool:
    if not config.env.transforms:
        return False
    with seeded_torch(0):
        transforms = Compose(build_transforms(config.env.transforms, "env.transforms"))
        steps = _trial_steps(config, recipe, Compose(_keep_raw, transforms))
        taken = transforms.inv(steps.select(ACTION).clone())
    raw = steps.select(ACTION)
    raw[OBSERVATION], raw[NEXT_OBSERVATION] = steps[_RAW], steps["next", _RAW]
    return not (_holds(steps, raw) and _holds(taken, raw.select(ACTION)))


def _keep_raw(step: TensorDictBase) -> None:
    step[_RAW] = step[OBSERVATION].clone()


def _holds(steps: Any, raw: TensorDictBase) -> bool:
    """Whether the steps have each of the raw fields, unchanged."""
    pairs = ((values, steps.get(key, None)) for key, values in raw.items(True, True))
    return all(isinstance(found, Tensor) and is_unchanged(own, found) for own, found in pairs)
