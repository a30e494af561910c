"""Building a training run's parts from its config: the environment, the agent and the collector.

The buffers are built in `training_buffers`.
"""

import copy
import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from gymnasium import spaces
from torch import nn

from rbtool.agents.base import Agent
from rbtool.agents.dqn import DQN
from rbtool.agents.sac import SAC
from rbtool.buffers.tensors import resolve_device
from rbtool.config.build import build_collector, check_collector
from rbtool.config.environments import choose_env, collected_scores, reference_scores
from rbtool.config.given_buffers import GivenParts
from rbtool.config.groups import option_of
from rbtool.config.preprocessing import require_no_running_statistics, require_raw_sources
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import (
    Blueprint,
    Node,
    as_config_value,
    is_safe_to_record,
    parameters_of,
    with_class_defaults,
)
from rbtool.data.dataset import Dataset
from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import Space
from rbtool.data.steps import ACTION_MASK
from rbtool.envs.recipes import as_resumed, make_env, versioned
from rbtool.errors import InputError, nearest
from rbtool.logs.schema import load_schema
from rbtool.models.policy import Policy
from rbtool.models.policy_file import require_savable
from rbtool.models.signature import Task
from rbtool.options import Count, CountOrZero, check
from rbtool.training.buffers import NEEDS, AnyTrainingBuffer, needs_of
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.data import TrainingData
from rbtool.training.module_agent import ModuleAgent, encoders_of, unwrapped
from rbtool.training.online import Pace, PacedCollector, acting_policy, default_noise
from rbtool.training.task import find_task, usual_observations, with_frame_stack
from rbtool.training.validation import TrainingEnv

logger = logging.getLogger(__name__)

DEFAULT_OFFLINE_UPDATES = 10_000
DEFAULT_ONLINE_FRAMES = 50_000
DEFAULT_WARM_UP_FRAMES = 1_000


def open_training_env(
    config: TrainConfig, datasets: Sequence[Dataset], earlier: Checkpoint | None, stack: ExitStack
) -> TrainingEnv | None:
    """Make the config's environment, or else the earlier run's, or else the data's."""
    wanted, resuming = config.env, config.resuming
    if wanted.id is not None and not resuming:
        require_raw_sources(datasets, earlier)
    recorded: EnvRecipe | None
    if earlier is not None and earlier.problem.env is not None:
        owner, recorded = "the earlier run", earlier.problem.env
        scores = earlier.facts["reference_scores"]
    else:
        owner, recorded = "the data", _env_of_data(datasets, must_agree=wanted.id == "auto")
        scores = next(filter(None, (collected_scores(one.metadata) for one in datasets)), None)
    # A resumed run's config is its user's own, and already complete.
    recipe = choose_env(config, None if resuming else recorded, owner)
    if recipe is None:
        _require_no_env_needed(config)
        return None
    recipe = as_resumed(recipe) if resuming else recipe
    env = stack.enter_context(make_env(recipe))
    if not resuming:
        require_no_running_statistics(env)
    for dataset in datasets:
        dataset.use_action_space(env.action_space)
    recipe = versioned(recipe, env)
    known = list(scores) if scores and recorded and recipe.is_same_task(recorded) else None
    return TrainingEnv(recipe, env, reference_scores(wanted, recipe, known))


def _env_of_data(datasets: Sequence[Dataset], must_agree: bool) -> EnvRecipe | None:
    """Return the environment that the datasets record, if they all record the same."""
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


def _require_no_env_needed(config: TrainConfig) -> None:
    if config.mode != "offline":
        key = f"mode={config.mode}"
    elif config.train.eval_every and not config.train.holdout:
        key = "train.eval_every"
    elif config.env.ref_max_score is not None:
        key = "env.ref_max_score"
    else:
        return
    raise InputError(f"{key} needs an environment, and there is none. Pass env.id=ID.")


class AgentPlan:
    """The config's agent, whose keys are checked at once and which is built once there is data."""

    def __init__(self, config: TrainConfig) -> None:
        self._config, self._blueprint = config, Blueprint("agent", config.agent)
        self.name: str = config.agent["_target_"].rpartition(".")[2]
        self.device = resolve_device(config.device.policy)
        self.needs = needs_of(self._blueprint.target)
        for need in set(self.needs) - set(NEEDS):
            raise InputError(f"{self.name}.needs cannot hold '{need}'. {nearest(str(need), NEEDS)}")
        if "reward" not in self.needs and config.mode != "offline":
            raise InputError(
                f"{self.name} reads no rewards, so its own steps would teach it nothing. Use "
                "mode=offline, or another agent."
            )
        if "log" in self.needs and config.mode != "offline":
            raise InputError(
                f"{self.name} learns from a log alone. Use mode=offline, or another agent."
            )
        option = self._blueprint.parameters.get("history")
        is_length = option and option.is_built_in and not config.is_auto
        self.history = config.agent.get("history") if is_length else None
        """The config's `agent.history`, unless `Auto` or a user's class has its own use for it."""
        self._require_one_history(self.history)
        self.default_updates: int = getattr(
            self._blueprint.target, "default_updates", DEFAULT_OFFLINE_UPDATES
        )

    def task(
        self, data: TrainingData | None, env: TrainingEnv | None, earlier: Checkpoint | None
    ) -> Task:
        """Work out the agent's task, before any frame stack."""
        config = self._config
        task = find_task(
            data,
            env.env if env else None,
            earlier,
            device=self.device,
            precision=config.train.precision,
            seed=config.seed,
            needs_rewards="reward" in self.needs,
            collects_masks=ACTION_MASK[0] in (config.collector.get("info_keys") or ()),
            from_scratch=config.from_scratch,
            schema=load_schema(config.schema) if config.schema else None,
        )
        acts = config.train.eval_every != 0 or config.mode != "offline"
        if task.takes_mask and env and acts and ACTION_MASK[0] not in env.env.reset(seed=0)[1]:
            raise InputError(
                "The policy needs action masks, and the environment's info has no 'action_mask'. "
                "Add a wrapper that gives one, or pass env=none."
            )
        can_keep_limits = config.is_auto or getattr(self._blueprint.target, "keeps_limits", False)
        if task.schema.limits and not can_keep_limits:
            logger.warning(
                f"{self.name} cannot keep the schema's limits, so its policy may break them. Use "
                "agent=model_based or agent=auto, or judge it on the log to check that."
            )
        return task

    def build(self, task: Task, data: TrainingData | None) -> Agent:
        """Build an untrained agent, and refuse it if its policy could not be saved."""
        frames = self._config.buffer.frame_stack
        stacked = with_frame_stack(task, frames)
        agent = self._blueprint.build(stacked)
        if not (hasattr(agent, "update") and isinstance(getattr(agent, "policy", None), nn.Module)):
            raise InputError(
                f"{self.name} is not an agent. Give it `update`, and a torch.nn.Module as `policy`."
            )
        if set(needs_of(agent)) - set(self.needs):
            raise InputError(
                f"{type(agent).__name__} shows its `needs` only once it is made, when its batches "
                "have already been planned. Set them on the class, and pass that class as agent."
            )
        if not isinstance(agent.policy, Policy):
            agent = ModuleAgent(agent, stacked, trains=True)
        self._require_one_history(agent.policy.history)
        if agent.policy.max_change != (task.max_change and list(task.max_change)):
            raise InputError(
                f"The policy of {self.name} would not keep to the schema's max_change. Make it "
                "with Policy.for_task(task)."
            )
        if task.categories and not agent.policy.categories:
            raise InputError(
                f"The policy of {self.name} would read a category as a quantity. Make it with "
                "Policy.for_task(task)."
            )
        agent.policy.metadata["frame_stack"] = frames
        usual = usual_observations(data, task.observation_space)
        for encoder in encoders_of(agent):
            encoder.limit(usual)
        require_savable(agent.policy)
        if type(agent) in (SAC, DQN) and self._config.mode == "offline":
            logger.warning(
                f"{self.name} overrates actions that the data lacks. Offline, agent=cql is safer."
            )
        return agent

    def require_usable_batches(self, parts: Sequence[GivenParts]) -> None:
        """Refuse whatever shapes batches, for an agent that does not learn from those."""
        if "log" not in self.needs:
            return
        config = self._config
        given = {
            "sampler": option_of("sampler", config.sampler["_target_"]) != "random",
            "writer": option_of("writer", config.writer["_target_"]) != "round_robin",
            "buffer.n_step": config.buffer.n_step,
            "buffer.transforms": config.buffer.transforms,
            "train.data_weights": config.train.data_weights,
            "buffer with a sampler of its own": any(one.uses_sampler for one in parts),
            "buffer with transforms": any(one.transforms for one in parts),
        }
        for key in filter(given.get, given):
            raise InputError(f"{self.name} learns from the whole log, so it takes no {key}.")

    def gamma(self, agent: Agent) -> float | None:
        """Return the discount that the agent really uses, which a subclass may have set itself."""
        declared = inspect.signature(self._blueprint.target).parameters.get("gamma")
        configured = self._blueprint.arguments.get("gamma", declared and declared.default)
        # A user's agent may mean something else by the name, which is then no number.
        candidates = getattr(agent, "settings", {}).get("gamma"), configured
        return next((one for one in candidates if isinstance(one, int | float)), None)

    def node_in_force(self, agent: Agent) -> Node:
        """Return the agent's config, with the values that the agent chose for itself filled in.

        Options that a subclass forwards to its base are recorded only as the user gave them. The
        subclass may set them itself, and does so again when the run resumes.
        """
        node = with_class_defaults("agent", self._config.agent)
        parameters, _ = parameters_of(type(unwrapped(agent)))
        for name, setting in getattr(agent, "settings", {}).items():
            if name not in parameters or parameters[name].is_forwarded:
                continue
            is_left_open = name in node and node[name] is None
            if parameters[name].is_built_in or (is_left_open and is_safe_to_record(setting)):
                node[name] = as_config_value(setting)
        return node

    def _require_one_history(self, history: int | None) -> None:
        if history and self._config.buffer.frame_stack:
            raise InputError(
                "agent.history and buffer.frame_stack both give the policy its last observations. "
                "Keep one."
            )


class Schedule(NamedTuple):
    """How many updates a run makes, and if it collects, how and at what pace."""

    updates: int
    pace: Pace | None = None
    collector: Blueprint | None = None


def plan_schedule(config: TrainConfig, env: TrainingEnv | None, default_updates: int) -> Schedule:
    if config.mode == "offline" or env is None:
        return Schedule(config.train.steps or default_updates)
    return _online_schedule(config, env.env.action_space)


def _online_schedule(config: TrainConfig, actions: Space) -> Schedule:
    """Work out a run's frames and updates from whichever of the two its config gives."""
    node, loop = dict(config.collector), config.train
    if node.get("total_episodes") is not None:
        raise InputError(
            "Training is paced by frames. Use collector.total_frames, not total_episodes."
        )
    if node.get("init_random_frames") is None:
        node["init_random_frames"] = DEFAULT_WARM_UP_FRAMES if config.from_scratch else 0
    warm_up = check("collector.init_random_frames", node["init_random_frames"], CountOrZero)
    # Q-learning overfits its few rows at one update a frame. DQN makes one in four.
    default_ratio = 0.25 if isinstance(actions, spaces.Discrete) else 1.0
    pace = Pace(warm_up, loop.updates_per_frame or default_ratio, loop.push_every or 1)

    frames = node.get("total_frames")
    if frames is None:
        frames = DEFAULT_ONLINE_FRAMES if loop.steps is None else pace.frames_for(loop.steps)
    frames = check("collector.total_frames", frames, Count)
    allowed = pace.updates_after(frames)
    if allowed < 1:
        raise InputError(
            f"{frames:,} frames leave no update after {warm_up:,} random ones. Raise "
            "collector.total_frames, or lower collector.init_random_frames."
        )
    if allowed < (loop.steps or 0):
        logger.warning(
            f"collector.total_frames={frames} ends the run after {allowed:,} updates, short of "
            "train.steps."
        )
    updates = min(allowed, loop.steps or allowed)
    return Schedule(updates, pace, check_collector(node | {"total_frames": frames}))


def build_paced_collector(
    config: TrainConfig,
    schedule: Schedule,
    recipe: EnvRecipe,
    agent: Agent,
    buffer: AnyTrainingBuffer,
) -> PacedCollector:
    """Build the collector that feeds a training run, acting with a copy of the agent's policy."""
    assert schedule.pace and schedule.collector
    node = config.collector
    explores = node.get("exploration") or node.get("exploration_type", "random") != "random"
    noise = None if explores else default_noise(agent, config.from_scratch)
    policy = copy.deepcopy(acting_policy(agent)).eval()
    collector = build_collector(
        config, schedule.collector, recipe, policy, buffer, seed=config.seed, noise=noise
    )
    return PacedCollector(collector, buffer, agent, schedule.pace, config.from_scratch)
