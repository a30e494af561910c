"""What a training config says about collecting."""

import copy
import logging

from gymnasium import spaces

from rbtool.agents.protocol import Agent
from rbtool.config.collecting import CollectorPlan
from rbtool.config.defaults import training_collector
from rbtool.config.schemas import TrainConfig
from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import Space
from rbtool.errors import InputError
from rbtool.options import Count, CountOrZero, check
from rbtool.training.buffer import AnyTrainingBuffer
from rbtool.training.online import Experience, Pace, acting_policy, default_noise

logger = logging.getLogger(__name__)

DEFAULT_FRAMES = 50_000
DEFAULT_WARM_UP = 1_000


def require_no_collecting(config: TrainConfig) -> None:
    usual = training_collector()
    for key, value in config.collector.items():
        if key not in usual or usual[key] != value:
            name = "collector" if key == "_target_" else f"collector.{key}"
            raise InputError(
                f"Offline training collects nothing. Remove {name}, or pass mode=online."
            )


class OnlinePlan:
    def __init__(self, config: TrainConfig, actions: Space) -> None:
        self._config, node, loop = config, dict(config.collector), config.train
        if node.get("total_episodes") is not None:
            raise InputError(
                "Training is paced by frames. Use collector.total_frames, not total_episodes."
            )
        if node.get("init_random_frames") is None:
            node["init_random_frames"] = DEFAULT_WARM_UP if config.from_scratch else 0
        warm_up, frames = node["init_random_frames"], node.get("total_frames")
        warm_up = check("collector.init_random_frames", warm_up, CountOrZero)
        # Q-learning overfits its few rows at one update a frame. DQN makes one in four.
        ratio = 0.25 if isinstance(actions, spaces.Discrete) else 1.0
        self.pace = Pace(warm_up, loop.updates_per_frame or ratio, loop.push_every or 1)
        if frames is None:
            frames = DEFAULT_FRAMES if loop.steps is None else self.pace.frames_for(loop.steps)
        frames = check("collector.total_frames", frames, Count)
        allowed = self.pace.updates_after(frames)
        if allowed < 1:
            raise InputError(
                f"{frames:,} frames leave no update after {warm_up:,} random ones. Raise "
                "collector.total_frames, or lower collector.init_random_frames."
            )
        self.steps = min(allowed, loop.steps or allowed)
        if self.steps < (loop.steps or 0):
            logger.warning(
                f"collector.total_frames={frames} ends the run after {allowed:,} updates, short of "
                "train.steps."
            )
        self._collector = CollectorPlan(config, node | {"total_frames": frames})

    def start(self, recipe: EnvRecipe, agent: Agent, buffer: AnyTrainingBuffer) -> Experience:
        config, node = self._config, self._config.collector
        has_own = node.get("exploration") or node.get("exploration_type", "random") != "random"
        noise = None if has_own else default_noise(agent, config.from_scratch)
        policy = copy.deepcopy(acting_policy(agent))
        collector = self._collector.build(recipe, policy, buffer, config.seed, noise)
        return Experience(collector, buffer, agent, self.pace, config.from_scratch)
