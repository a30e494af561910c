"""Building a collector and its policy from a config."""

from collections.abc import Mapping
from typing import Any

from rbtool.agents.policy import Policy
from rbtool.agents.policy_file import load_policy
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.collectors.exploration import Exploration, noise_for
from rbtool.config.building import Blueprint
from rbtool.config.parts import build_transforms
from rbtool.config.schemas import JobConfig
from rbtool.data.metadata import EnvRecipe
from rbtool.distributed.buffer import RemoteReplayBuffer
from rbtool.envs.compatibility import describe_mismatch, with_true_rewards
from rbtool.envs.gymnasium_envs import Env
from rbtool.errors import InputError, require_count, require_number
from rbtool.evaluation.rollouts import stack_frames

DEFAULT_FRAMES = 10_000


class CollectorPlan:
    """Checked when it is made, and built once the job has an environment and a policy."""

    def __init__(self, config: JobConfig, node: Mapping[str, Any]) -> None:
        self.node, self._config = dict(node), config
        if node.get("total_frames") is None and node.get("total_episodes") is None:
            self.node["total_frames"] = DEFAULT_FRAMES
        self._blueprint = Blueprint("collector", self.node)
        if node["_target_"].startswith("rbtool.") and "frames_per_batch" not in node:
            raise InputError(
                "collector.frames_per_batch is required. Add +collector.frames_per_batch=VALUE."
            )
        for name in ("total_frames", "total_episodes"):
            if (count := self._blueprint.arguments.get(name)) is not None:
                require_count(f"collector.{name}", count)
        self._transforms = build_transforms(config.env.transforms, "env.transforms")

    def build(
        self,
        recipe: EnvRecipe,
        policy: Any,
        buffer: ReplayBuffer | RemoteReplayBuffer,
        seed: int,
        exploration: Exploration | None = None,
    ) -> Any:
        if exploration is not None and self.node.get("exploration") is not None:
            raise InputError("policy.noise and collector.exploration both add noise. Keep one.")
        return self._blueprint.build(
            recipe,
            policy,
            num_envs=self._config.env.num_envs,
            replay_buffer=buffer,
            transform=self._transforms,
            policy_device=self._config.device.policy,
            env_device=self._config.device.env,
            seed=seed,
            **({} if exploration is None else {"exploration": exploration}),
        )


class PolicyPlan:
    def __init__(self, node: Mapping[str, Any]) -> None:
        self._trained: Policy | None = None
        self._noise = 0.0
        if node.get("_target_") == "rbtool.load_policy":
            self._noise = node.get("noise", 0.0)
            require_number("policy.noise", self._noise, low=0)
            node = {name: value for name, value in node.items() if name != "noise"}
        self._blueprint = Blueprint("policy", node)
        if self._blueprint.target is load_policy:
            self._trained = self._blueprint.build()

    def recorded_env(self) -> EnvRecipe | None:
        entry = self._trained and self._trained.metadata.get("env")
        return with_true_rewards(EnvRecipe.from_json(entry)) if entry else None

    def build(self, env: Env, recipe: EnvRecipe) -> tuple[Any, Exploration | None]:
        """The policy, and the noise to add to it."""
        if self._trained is None:
            spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
            return self._blueprint.build(**spaces), None
        if mismatch := describe_mismatch(
            self._trained, stack_frames(env, self._trained.frame_stack)
        ):
            raise InputError(
                f"The policy does not fit {recipe.id}: {mismatch}. Pass its env, or env=auto."
            )
        try:
            return self._trained, noise_for(env.action_space, self._noise) if self._noise else None
        except InputError as error:
            raise InputError(
                f"policy.noise is a probability for these actions, so {self._noise} is too high."
            ) from error
