"""Building a job's parts from its config: the buffer's, the policy and the collector.

The parts that only `train` has are in `training` and `training_buffers`. One that has nothing
special to it needs no function: `Blueprint("logger", config.logger).build(...)` makes it.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.tensors import resolve_device
from rbtool.collectors.exploration import Exploration, noise_for
from rbtool.config.schemas import CollectConfig, JobConfig
from rbtool.config.targets import Blueprint, Node, Ready, build_nested, locate
from rbtool.data.metadata import EnvRecipe
from rbtool.distributed.buffer import RemoteReplayBuffer
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.gymnasium_envs import Env
from rbtool.errors import InputError
from rbtool.models.policy import Policy
from rbtool.models.policy_file import load_policy
from rbtool.options import Count, PositiveOrZero, check

DEFAULT_COLLECT_FRAMES = 10_000


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Have torch compute on one thread, so that results do not depend on the number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def build_parts(config: JobConfig) -> dict[str, Any]:
    """Build a new storage, writer and sampler, as keyword arguments for a replay buffer."""
    storage = Blueprint("storage", config.storage)
    device = resolve_device(config.device.storage)
    if device != torch.device("cpu") and not storage.takes("device"):
        raise InputError(f"{config.storage['_target_']} takes no device. Use device.storage=cpu.")
    return {
        "storage": storage.build(device=device),
        "writer": Blueprint("writer", config.writer).build(),
        "sampler": Blueprint("sampler", config.sampler).build(),
    }


def shard_options(config: JobConfig) -> dict[str, Any] | None:
    """Return the further arguments of a remote buffer, or None if the buffer is local."""
    if config.buffer.num_shards is None:
        return None
    return {
        "num_shards": config.buffer.num_shards,
        "address": config.buffer.address or config.collector.get("address"),
        "remote_configs": config.buffer.remote_configs,
    }


def build_transforms(nodes: list[Node], key: str) -> list[Any]:
    """Build the list of transforms that stands at `key` in the config."""
    for number, node in enumerate(nodes):
        if "_target_" not in node:
            raise InputError(f"{key}.{number} has no _target_. Name the transform's class with it.")
    return build_nested(nodes, key)


def load_trained_policy(config: CollectConfig) -> Policy | None:
    """Check the config's `policy`, and return it if it is a trained one, given or in a file."""
    blueprint, _ = _policy_and_noise(config)
    if isinstance(blueprint.target, Ready) and isinstance(blueprint.target.value, Policy):
        return blueprint.target.value
    return blueprint.build() if blueprint.target is load_policy else None


def build_policy(
    config: CollectConfig, trained: Policy | None, env: Env, recipe: EnvRecipe
) -> tuple[Any, Exploration | None]:
    """Return the policy to collect with, and the noise to add to its actions.

    Args:
        trained: What `load_trained_policy` returned.
    """
    blueprint, noise = _policy_and_noise(config)
    observations, actions = env.observation_space, env.action_space
    policy = trained or blueprint.build(observation_space=observations, action_space=actions)
    if trained and (mismatch := describe_mismatch(trained, env)):
        raise InputError(
            f"The policy does not fit {recipe.id}: {mismatch}. Pass its env, or env=auto."
        )
    try:
        return policy, noise_for(actions, noise) if noise else None
    except InputError as error:
        raise InputError(
            f"policy.noise is a probability for these actions, so {noise} is too high."
        ) from error


def _policy_and_noise(config: CollectConfig) -> tuple[Blueprint, float]:
    """Split `policy.noise` from the node, since it is for the collector and not the policy."""
    node, noise = dict(config.policy), 0.0
    target = locate(node.get("_target_"), "policy")
    if target is load_policy or isinstance(target, Ready):
        noise = check("policy.noise", node.pop("noise", 0.0), PositiveOrZero)
    return Blueprint("policy", node), noise


def check_collector(node: Node) -> Blueprint:
    """Check a config's `collector`, and give it a number of frames if it has no other end."""
    if node.get("total_frames") is None and node.get("total_episodes") is None:
        node = node | {"total_frames": DEFAULT_COLLECT_FRAMES}
    for name in ("total_frames", "total_episodes"):
        check(f"collector.{name}", node.get(name), Count | None)
    blueprint = Blueprint("collector", node)
    if node["_target_"].startswith("rbtool.") and "frames_per_batch" not in node:
        raise InputError(
            "collector.frames_per_batch is required. Add +collector.frames_per_batch=VALUE."
        )
    return blueprint


def build_collector(
    config: JobConfig,
    blueprint: Blueprint,
    recipe: EnvRecipe,
    policy: Any,
    buffer: ReplayBuffer | RemoteReplayBuffer,
    *,
    seed: int,
    noise: Exploration | None = None,
    transforms: Sequence[Any] = (),
) -> Any:
    """Build a collector that writes to `buffer`, from the blueprint of `check_collector`."""
    if noise is not None and blueprint.node.get("exploration") is not None:
        raise InputError("policy.noise and collector.exploration both add noise. Keep one.")
    collector = blueprint.build(
        recipe,
        policy,
        num_envs=config.env.num_envs,
        replay_buffer=buffer,
        transform=list(transforms),
        policy_device=config.device.policy,
        env_device=config.device.env,
        seed=seed,
        **({} if noise is None else {"exploration": noise}),
    )
    if not isinstance(collector, AbstractContextManager):
        raise InputError(f"{type(collector).__name__} is not a collector. Extend rbtool.Collector.")
    return collector
