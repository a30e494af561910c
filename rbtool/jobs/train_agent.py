"""A training run's agent: the task that it is given, and any checkpoint that it starts from."""

import inspect
import logging
from dataclasses import replace

from gymnasium import spaces

from rbtool.agents.base import Agent
from rbtool.agents.dqn import DQN
from rbtool.agents.sac import SAC
from rbtool.analysis.summary import pooled
from rbtool.buffers.tensors import resolve_device
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import Blueprint
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space
from rbtool.data.steps import ACTION_MASK
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.gymnasium_envs import Env
from rbtool.errors import InputError, nearest
from rbtool.jobs.train_data import TrainingData
from rbtool.models.policy import Policy
from rbtool.models.policy_file import require_savable
from rbtool.models.signature import Task
from rbtool.training.buffer import NEEDS
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.task import (
    find_spaces,
    has_masks,
    observation_cells,
    observation_stats,
    with_frame_stack,
)

logger = logging.getLogger(__name__)


class AgentPlan:
    def __init__(self, config: TrainConfig) -> None:
        self._config, self._blueprint = config, Blueprint("agent", config.agent)
        target = self._blueprint.target
        self.name = config.agent["_target_"].rpartition(".")[2]
        self.device = resolve_device(config.device.policy)
        self.needs = tuple(getattr(target, "needs", ("reward",)))
        for need in set(self.needs) - set(NEEDS):
            raise InputError(f"{self.name}.needs cannot hold '{need}'. {nearest(str(need), NEEDS)}")
        if "reward" not in self.needs and config.mode != "offline":
            raise InputError(
                f"{self.name} reads no rewards, so its own steps would teach it nothing. Use "
                "mode=offline, or another agent."
            )
        own_gamma = inspect.signature(target).parameters.get("gamma")
        default = (
            own_gamma.default if own_gamma and own_gamma.default is not own_gamma.empty else None
        )
        gamma = self._blueprint.arguments.get("gamma", default)
        # A user's agent may mean something else by it, which a policy's metadata cannot hold.
        self.gamma: float | None = gamma if isinstance(gamma, int | float) else None

    def build(
        self,
        data: TrainingData | None,
        env: Env | None,
        earlier: Checkpoint | None,
    ) -> tuple[Agent, Task]:
        """The agent, and its task before any frame stack."""
        config = self._config
        observations, actions = _spaces(data, env, earlier)
        if data is None:
            stores_masks = ACTION_MASK[0] in (config.collector.get("info_keys") or ())
            takes_mask = stores_masks and isinstance(actions, spaces.Discrete)
        else:
            takes_mask = has_masks(data.summary, actions, "reward" in self.needs)
        if earlier is not None:
            if data is not None and takes_mask != earlier.facts["takes_mask"]:
                raise InputError(
                    f"Only one of {data.summary.source} and {earlier.path.parent} has action "
                    "masks. Use data of the same kind."
                )
            takes_mask = earlier.facts["takes_mask"]
        evaluates = env is not None and (config.train.eval_every != 0 or config.mode != "offline")
        if takes_mask and env and evaluates and ACTION_MASK[0] not in env.reset(seed=0)[1]:
            raise InputError(
                "The policy needs action masks, and the environment's info has no 'action_mask'. "
                "Add a wrapper that gives one, or pass env=none."
            )
        usual = observation_cells(pooled(data.trained), observations) if data else {}
        task = Task(
            observation_space=observations,
            action_space=actions,
            observation_stats=observation_stats(usual, observations),
            device=self.device,
            precision=config.train.precision,
            seed=config.seed,
            takes_mask=takes_mask,
            return_range=data.return_range() if data else None,
            from_scratch=config.from_scratch,
        )
        agent = self._blueprint.build(with_frame_stack(task, config.buffer.frame_stack))
        if not (isinstance(agent, Agent) and isinstance(agent.policy, Policy)):
            raise InputError(
                f"{self.name} is not an agent. Give it `update`, and an rbtool.Policy as `policy`."
            )
        agent.policy.metadata["frame_stack"] = config.buffer.frame_stack
        agent.policy.encoder.limit(usual)
        require_savable(agent.policy)
        if type(agent) in (SAC, DQN) and config.mode == "offline":
            logger.warning(
                f"{self.name} overrates actions that the data lacks. Offline, agent=cql is safer."
            )
        return agent, task


def _spaces(
    data: TrainingData | None, env: Env | None, earlier: Checkpoint | None
) -> tuple[Space, Space]:
    if earlier is None:
        if data is not None:
            return find_spaces(data.summary, env)
        assert env is not None
        return env.observation_space, env.action_space
    # Its weights mean something only with the bounds that they were trained in.
    own, run = earlier.problem, earlier.path.parent
    if env is not None and (mismatch := describe_mismatch(own, env)):
        raise InputError(
            f"{run} does not fit this environment: {mismatch}. Pass its env, or env=auto."
        )
    if data is not None:
        metadata = Metadata(own.observation_space, own.action_space)
        find_spaces(replace(data.summary, metadata=metadata), None, owner=f"the agent of {run}")
    assert own.observation_space is not None and own.action_space is not None
    return own.observation_space, own.action_space
