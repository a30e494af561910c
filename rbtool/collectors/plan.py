"""All that is needed to start a rollout, here or in another process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict.nn import InteractionType

from rbtool.buffers.tensors import CPU
from rbtool.collectors.actor import Actor
from rbtool.collectors.exploration import Exploration
from rbtool.collectors.history import History
from rbtool.collectors.infos import InfoKeys, InfoReader
from rbtool.collectors.policies import takes_mask
from rbtool.collectors.transformed import Transformed
from rbtool.data.spaces import Space
from rbtool.envs.base import Environments
from rbtool.envs.making import EnvSource, make_simulator
from rbtool.envs.vector_envs import VectorEnvs
from rbtool.errors import InputError
from rbtool.transforms.compose import Compose
from rbtool.transforms.episodes import StepCounter


@dataclass(frozen=True)
class Plan:
    """The fields are the collectors' arguments of the same names."""

    policy: Callable[..., Any] | None
    """None where the actions are random."""
    random_space: Space | None
    """What a `RandomPolicy` draws from, if one was given."""
    num_envs: int
    transform: Compose
    info_keys: InfoKeys
    init_random_frames: int
    max_frames_per_traj: int | None
    exploration_type: InteractionType
    exploration: Exploration | None
    policy_device: torch.device | None
    env_device: torch.device
    shapes_may_vary: bool

    def simulator(self, source: EnvSource) -> Environments:
        wants_mask = takes_mask(self.policy)
        reader = InfoReader(self.info_keys, wants_mask) if self.info_keys or wants_mask else None
        chain = list(self.transform)
        if frames := getattr(self.policy, "frame_stack", None):
            chain.append(History(frames))
        simulator = make_simulator(
            source,
            self.num_envs,
            step_limit=self.max_frames_per_traj,
            info_names=reader.names if reader else (),
            boxes_vary=self.shapes_may_vary and not chain,  # A transform needs a tensor.
            device=self.env_device,
        )
        try:
            if self.max_frames_per_traj is not None and isinstance(simulator, VectorEnvs):
                simulator.require_early_resets()
                chain.insert(0, StepCounter(self.max_frames_per_traj, step_count_key="_frames"))
            self._check_actions(simulator)
            self._check_device(simulator)
        except InputError:
            simulator.close()
            raise
        if not (chain or reader):
            return simulator
        return Transformed(simulator, Compose(chain), reader, self.env_device)

    def actor(self, simulator: Environments) -> Actor | None:
        if self.policy is None:
            return None
        return Actor(self.policy, simulator, self.policy_device, not self.transform.has_inverse)

    def _check_device(self, simulator: Environments) -> None:
        own = getattr(simulator, "device", CPU)
        if self.env_device not in (CPU, own) and not len(self.transform):
            where = "the CPU" if own == CPU else own
            raise InputError(
                f"env_device is {self.env_device}, but the environment runs on {where} and there "
                f"is no transform to run there. Use {where}."
            )

    def _check_actions(self, simulator: Environments) -> None:
        if self.exploration is not None:
            self.exploration.check(simulator.action_space)
        if self.random_space is not None:
            drawn, taken = self.random_space, simulator.action_space
            if (type(drawn), drawn.shape) != (type(taken), taken.shape):
                raise InputError(
                    f"The RandomPolicy draws from {drawn}, and one environment takes {taken}. "
                    "Leave the policy out."
                )
