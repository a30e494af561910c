"""Training an agent on a dataset."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rbtool.agents.policy import Policy
from rbtool.agents.policy_file import FINAL_POLICY_FILE, save_policy
from rbtool.agents.protocol import Agent
from rbtool.agents.task import Task
from rbtool.analysis.summary import Summary, summarize
from rbtool.buffers.leaves import resolve_device
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.config.building import Blueprint
from rbtool.config.environments import choose_env, env_node
from rbtool.config.parts import build_buffer, build_transforms, seeded_torch
from rbtool.config.schemas import LoopConfig, TrainConfig, typed
from rbtool.data.folder_lock import FolderLock
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.recipes import Env, make_env, versioned
from rbtool.errors import InputError
from rbtool.evaluation.rollouts import TRAINING_SEEDS_START, episode_returns, stack_frames
from rbtool.formats.detection import open_dataset
from rbtool.interrupts import uninterrupted
from rbtool.jobs.datasets import fill_buffer
from rbtool.jobs.outputs import output_folder, reproducible, require_unused, save_config
from rbtool.jobs.progress import Progress
from rbtool.training.batches import Batches
from rbtool.training.loop import EvaluationError, Trainer
from rbtool.training.metrics import CsvLogger
from rbtool.training.run_folder import METRICS_FILE, RunFolder, holds_run
from rbtool.training.task import find_spaces, observation_stats, require_trainable, with_frame_stack

logger = logging.getLogger(__name__)

_SHOWN = {"td_loss": "TD loss", "q": "Q", "eval_return": "return"}


@dataclass(frozen=True)
class TrainResult:
    out: Path
    agent: str
    data: Summary
    env: EnvRecipe | None
    device: str
    steps: int
    update_seconds: float
    metrics: dict[str, float]
    """The last logged value of each metric."""
    eval_episodes: int
    interrupted: bool


def run_train(raw_config: Mapping[str, Any]) -> TrainResult:
    config = typed(TrainConfig, raw_config)
    if config.data is None:
        raise InputError(
            "train needs data. Make some with `rbtool collect env=cartpole out=data/cartpole` and "
            "pass data=data/cartpole, or pass data=FILE for a dataset that you have."
        )
    agent_plan = Blueprint("agent", config.agent, supplied=["task"])
    agent_name = config.agent["_target_"].rpartition(".")[2]
    device = resolve_device(config.device.policy)
    buffer = _build_buffer(config, agent_plan)
    dataset = open_dataset(config.data)
    recipe, frames = _choose_env(config, dataset.metadata.env), config.buffer.frame_stack

    with (
        make_env(recipe) if recipe else nullcontext() as env,
        output_folder(config.out, "train", agent_name) as out,
        FolderLock(out),
        seeded_torch(config.seed),
    ):
        require_unused(
            out,
            is_own=holds_run(out),
            may_replace=config.overwrite,
            what="run",
            fix="overwrite=true",
        )
        recipe = versioned(recipe, env) if recipe and env else None
        summary = summarize(dataset, checksums=True)
        require_trainable(summary)
        observations, actions = find_spaces(summary, env)
        stats = observation_stats(summary, observations)
        task = Task(observations, actions, stats, device, config.train.precision, config.seed)
        agent = agent_plan.build(with_frame_stack(task, frames))
        if not (isinstance(agent, Agent) and isinstance(agent.policy, Policy)):
            raise InputError(
                f"{agent_name} is not an agent. Give it `update`, and an rbtool.Policy as `policy`."
            )
        fill_buffer(buffer, dataset)
        batches = Batches(buffer, device)

        facts = {
            "agent": agent_name,
            "device": str(device),
            "precision": getattr(agent, "precision", None),
            "env": recipe and recipe.to_json(),
            "frame_stack": frames,
            "data_return": summary.episodes.finished_returns(),
        }
        folder = RunFolder(out, facts)
        resolved = _resolved(raw_config, config, agent, recipe)
        save_config(folder.working, "train", reproducible(resolved, out))
        trainer = _trainer(agent, batches, env and stack_frames(env, frames), config.train, folder)
        interrupted = _run(trainer, config.train.steps, folder, facts)

    return TrainResult(
        out=out,
        agent=agent_name,
        data=summary,
        env=recipe,
        device=", ".join(str(facts[name]) for name in ("device", "precision") if facts[name]),
        steps=trainer.step,
        update_seconds=trainer.update_seconds,
        metrics=trainer.latest,
        eval_episodes=config.train.eval_episodes,
        interrupted=interrupted,
    )


def _build_buffer(config: TrainConfig, agent_plan: Blueprint) -> ReplayBuffer:
    options = config.buffer
    gamma = agent_plan.arguments.get("gamma") if options.n_step else None
    if options.n_step and gamma is None:
        raise InputError("buffer.n_step discounts by agent.gamma, which is not set. Set it.")
    return build_buffer(
        config,
        batch_size=config.train.batch_size,
        transform=build_transforms(options.transforms, "buffer.transforms"),
        prefetch=options.prefetch,
        n_step=options.n_step,
        gamma=gamma,
        frame_stack=options.frame_stack,
    )


def _choose_env(config: TrainConfig, recorded: EnvRecipe | None) -> EnvRecipe | None:
    recipe = choose_env(config.env, recorded, "the data")
    if recipe is None and config.train.eval_every:
        raise InputError(
            "train.eval_every needs an environment, and there is none. Pass env.id=ID."
        )
    return recipe


def _resolved(
    raw: Mapping[str, Any], config: TrainConfig, agent: Agent, recipe: EnvRecipe | None
) -> dict[str, Any]:
    """The config with what was left to the data or the agent filled in."""
    settings = config.agent | getattr(agent, "settings", {})
    return {
        **raw,
        "data": config.data and str(config.data.absolute()),
        "env": env_node(raw["env"], recipe),
        "agent": {name: settings[name] for name in config.agent},
    }


def _trainer(
    agent: Agent, batches: Batches, env: Env | None, loop: LoopConfig, folder: RunFolder
) -> Trainer:
    trainer = Trainer(agent, batches, CsvLogger(folder.working / METRICS_FILE), loop.log_every)
    if env is not None and loop.eval_every != 0:
        seeds = range(TRAINING_SEEDS_START, TRAINING_SEEDS_START + loop.eval_episodes)
        trainer.evaluate = partial(episode_returns, env=env, seeds=seeds)
        trainer.eval_every = loop.eval_every or -(-loop.steps // 5)
    return trainer


def _run(trainer: Trainer, steps: int, folder: RunFolder, facts: dict[str, Any]) -> bool:
    """Train under a progress bar, and keep the policy unless it is unsound. True if interrupted."""

    def show(step: int, metrics: Mapping[str, float]) -> None:
        status = (
            f"{label} {metrics[name]:.4g}" for name, label in _SHOWN.items() if name in metrics
        )
        progress.update(step, "  ".join(status))

    def keep(status: Any) -> None:
        with uninterrupted():
            metadata = facts | {"updates": trainer.step, "finished": status == "finished"}
            save_policy(trainer.agent.policy, folder.working / FINAL_POLICY_FILE, metadata)
            folder.record(status, trainer.step)
            folder.promote()

    try:
        with Progress("Training", steps, "updates") as progress:
            trainer.run(steps, show)
    except KeyboardInterrupt:
        keep("interrupted")
        return True
    except EvaluationError:
        keep("failed")
        raise
    except Exception:
        if trainer.step:
            folder.record("failed", trainer.step)
        else:
            folder.discard()
        raise
    keep("finished")
    return False
