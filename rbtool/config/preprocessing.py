"""Refusing jobs in which a policy would see other values than those that it learns from.

A policy holds its own standardisation, and a recipe holds an environment's wrappers. Neither holds
a collector's transforms, or the statistics that a wrapper has gathered.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from rbtool import transforms
from rbtool.buffers.altered import is_altered
from rbtool.collectors.collector import BaseCollector, transform_alters_steps
from rbtool.config.earlier_runs import saved_config
from rbtool.data.dataset import Dataset
from rbtool.data.metadata import EnvRecipe, Metadata, leaves
from rbtool.envs.compatibility import named_normalizer, running_wrapper, with_true_rewards
from rbtool.envs.gymnasium_envs import Env
from rbtool.envs.recipes import make_env
from rbtool.errors import InputError
from rbtool.models.policy import Policy
from rbtool.models.policy_file import POLICY_FILES
from rbtool.models.run_facts import recorded_env
from rbtool.training.checkpoint import Checkpoint
from rbtool.wording import listed

logger = logging.getLogger(__name__)

_FRAMES_TO_WAIT = 200
_KEEPING_VALUES = ("DoubleToFloat", "FiniteTensorDictCheck", "PinMemoryTransform")
_CHANGING_KEYS = (("env", "transforms"), ("buffer", "write_transforms"), ("collector", "postproc"))
_NO_NEED = "rbtool standardises observations and scales rewards itself"


def preprocessing(datasets: Sequence[Dataset], earlier: Checkpoint | None) -> str | None:
    """Name what changed the observations or actions that a run learns from, if anything did."""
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
    """Refuse a wrapper that scales by earlier episodes, since its statistics are not saved."""
    if found := running_wrapper(env):
        name, scaled = found
        harm = "a policy would act otherwise" if scaled == "observations" else "returns would drift"
        raise InputError(
            f"The wrapper {name} changes {scaled} by what it has seen in earlier episodes. That is "
            f"not saved, so {harm} whenever the environment is made again. Remove it from "
            f"env.wrappers, or from the environment's own code: {_NO_NEED}."
        )


def require_fitting_steps(policy: Any, collector: BaseCollector, has_transforms: bool) -> None:
    """Refuse to go on collecting if a trained policy gets other steps than it learned from.

    Call this before the first batch and after each one, since it goes by the steps so far.
    """
    if not isinstance(policy, Policy):
        return
    cause, changed = _policy_preprocessing(policy.metadata), transform_alters_steps(collector)
    if changed and not cause:
        raise InputError(
            "env.transforms changes observations or actions, and the policy was trained on the "
            "environment's own. Remove that transform, or move it to buffer.write_transforms to "
            "change only what is stored."
        )
    # A transform such as a clamp may leave the first steps as they are.
    has_waited = collector.frames >= _FRAMES_TO_WAIT or collector.frames == collector.total_frames
    if cause and not changed and (has_waited or not has_transforms):
        raise InputError(
            f"The policy learned from steps that {cause} had changed, and would get the "
            "environment's own. Pass the same change in env.transforms, or train again without it."
        )


def scoring_env(policy: Policy, recipe: EnvRecipe, run: object) -> Env:
    """Make the environment in which a policy acts as it did in training, for true rewards."""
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


def warn_of_lost_transforms(policy: Policy, run: Path) -> None:
    if names := [name for name, _ in _lost_transforms(policy, run)]:
        logger.warning(
            f"{run} was trained with {listed(names)} in buffer.transforms, and its policy acts "
            "without that. If observations or actions were changed, it acts otherwise than it "
            f"learned to. Train again without the change: {_NO_NEED}."
        )


def _lost_transforms(policy: Policy, run: Path) -> Iterator[tuple[str, bool]]:
    """Name each of a run's buffer.transforms that may have changed observations or actions.

    Release 0.1.0 trained with any. The flag is False for the user's own code, which is not run.
    """
    folder = run.parent if run.name in POLICY_FILES.values() else run
    try:
        nodes = _setting(saved_config(folder), ("buffer", "transforms"))
    except InputError:  # A policy needs no config.
        return
    for place, target in leaves(nodes):
        if place[-1:] != ("_target_",):
            continue
        name, node = str(target).rpartition(".")[2], reduce(getitem, place[:-1], nodes)
        if not (target == f"rbtool.transforms.{name}" and name in transforms.__all__):
            if "preprocessing" not in policy.metadata:  # Later releases try such a class out.
                yield str(target), False
        elif name not in _KEEPING_VALUES:
            kind = getattr(transforms, name)
            defaults = [getattr(kind, one, None) for one in ("default_keys", "fallback_key")]
            keys = node.get("out_keys") or node.get("in_keys") or defaults
            parts = {part for _, key in leaves(keys) for part in str(key).split(".")}
            if parts & {"observation", "action"}:
                yield name, True


def require_exportable(policy: Policy, run: Path) -> None:
    """Refuse to export a policy that learned through a change which its file does not hold."""
    if names := [name for name, is_certain in _lost_transforms(policy, run) if is_certain]:
        raise InputError(
            f"{run} was trained with {listed(names)} in buffer.transforms, which its policy lacks, "
            f"so no export can act as it learned to. Train again without that: {_NO_NEED}."
        )
    warn_of_lost_transforms(policy, run)
    if _normalized_env(policy.metadata):
        raise InputError(
            f"{run} was trained through NormalizeObservation, whose statistics were not saved, so "
            f"no export can act as it did. Train again without that wrapper: {_NO_NEED}."
        )


def _policy_preprocessing(facts: Mapping[str, Any]) -> str | None:
    return "NormalizeObservation" if _normalized_env(facts) else facts.get("preprocessing")


def _normalized_env(facts: Mapping[str, Any]) -> bool:
    return named_normalizer(recorded_env(facts), "observations") is not None


def _data_preprocessing(metadata: Metadata) -> str | None:
    """Name the wrapper or setting that changed a dataset's observations or actions, if any did."""
    if named_normalizer(metadata.env, "observations"):
        return "NormalizeObservation"
    # Release 0.1.0 recorded such a change only by leaving out the space.
    lacks_space = metadata.observation_space is None or metadata.action_space is None
    keys = [
        ".".join(key)
        for key in _CHANGING_KEYS
        if any(_setting(entry, ("config", *key)) for entry in metadata.provenance)
    ]
    if is_altered(metadata) or (keys and lacks_space):
        return " or ".join(keys) or "a collector's transform or a buffer's write_transform"
    return None


def _setting(node: Any, path: Sequence[str]) -> Any:
    for name in path:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node
