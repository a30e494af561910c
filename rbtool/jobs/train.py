"""Training an agent on a dataset."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rbtool.agents.policy_file import FINAL_POLICY_FILE, save_policy
from rbtool.agents.protocol import Agent
from rbtool.agents.task import Task
from rbtool.analysis.summary import Summary, summarize
from rbtool.buffers.leaves import resolve_device
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.config.building import Blueprint
from rbtool.config.parts import build_buffer, env_recipe, seeded_torch
from rbtool.config.schemas import LoopConfig, TrainConfig, typed
from rbtool.data.folder_lock import FolderLock
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.making import Env, is_registered, make_env
from rbtool.errors import InputError
from rbtool.evaluation.rollouts import TRAINING_SEEDS_START, episode_returns
from rbtool.formats.detection import open_dataset
from rbtool.interrupts import uninterrupted
from rbtool.jobs.datasets import fill_buffer
from rbtool.jobs.outputs import has_saved_config, output_folder, require_unused, save_config
from rbtool.jobs.progress import Progress
from rbtool.training.loop import Trainer
from rbtool.training.metrics import CsvLogger
from rbtool.training.task import find_spaces, observation_stats, require_trainable

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.csv"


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
    buffer = build_buffer(config, config.train.batch_size)
    dataset = open_dataset(config.data)
    recipe = _choose_env(config, dataset.metadata.env)

    with (
        make_env(recipe) if recipe else nullcontext() as env,
        output_folder(config.out, "train", agent_name) as out,
        FolderLock(out),
        seeded_torch(config.seed),
    ):
        is_run = has_saved_config(out, "train")
        require_unused(
            out, is_own=is_run, may_replace=config.overwrite, what="run", fix="overwrite=true"
        )
        summary = summarize(dataset, checksums=True)
        require_trainable(summary)
        observations, actions = find_spaces(summary, env)
        stats = observation_stats(summary, observations)
        task = Task(observations, actions, stats, device, config.train.precision, config.seed)
        agent = agent_plan.build(task)
        if not isinstance(agent, Agent):
            raise InputError(f"{agent_name} is not an agent. Give it `policy` and `update`.")
        fill_buffer(buffer, dataset)
        trainer = _trainer(agent, buffer, env, device, config.train, out)

        # The input is good, so only now does an earlier run make way.
        for name in (FINAL_POLICY_FILE, METRICS_FILE):
            (out / name).unlink(missing_ok=True)
        settings = {**config.agent, **getattr(agent, "settings", {})}
        resolved = {name: settings[name] for name in config.agent}
        save_config(out, "train", {**raw_config, "agent": resolved})
        interrupted = _run(trainer, config.train.steps)
        with uninterrupted():
            metadata = {
                "agent": agent_name,
                "updates": trainer.step,
                "env": recipe and recipe.to_json(),
                "data_return": summary.episodes.finished_returns(),
            }
            save_policy(agent.policy, out / FINAL_POLICY_FILE, metadata)

    return TrainResult(
        out=out,
        agent=agent_name,
        data=summary,
        env=recipe,
        device=f"{device}, {agent.precision}" if hasattr(agent, "precision") else str(device),
        steps=trainer.step,
        update_seconds=trainer.update_seconds,
        metrics=trainer.latest,
        eval_episodes=config.train.eval_episodes,
        interrupted=interrupted,
    )


def _choose_env(config: TrainConfig, recorded: EnvRecipe | None) -> EnvRecipe | None:
    wanted, recipe = config.env, None
    if wanted.id not in (None, "auto"):
        recipe = env_recipe(str(wanted.id), wanted.kwargs)
    elif wanted.id == "auto" and recorded and is_registered(recorded.id):
        recipe = EnvRecipe(recorded.id, recorded.kwargs | wanted.kwargs)
    elif config.train.eval_every or wanted.kwargs:
        key = "env.kwargs" if wanted.kwargs else "train.eval_every"
        raise InputError(f"{key} needs an environment, and there is none. Pass env.id=ID.")
    elif wanted.id == "auto" and recorded:
        logger.warning(
            f"The data comes from {recorded.id}, which Gymnasium does not know yet, so training "
            "will not evaluate. If you trust it, pass it as env.id."
        )
    return recipe


def _trainer(
    agent: Agent,
    buffer: ReplayBuffer,
    env: Env | None,
    device: torch.device,
    loop: LoopConfig,
    out: Path,
) -> Trainer:
    trainer = Trainer(
        agent, lambda: buffer.sample().to(device), CsvLogger(out / METRICS_FILE), loop.log_every
    )
    if env is not None and loop.eval_every != 0:
        seeds = range(TRAINING_SEEDS_START, TRAINING_SEEDS_START + loop.eval_episodes)
        trainer.evaluate = partial(episode_returns, env=env, seeds=seeds)
        trainer.eval_every = loop.eval_every or -(-loop.steps // 5)
    return trainer


def _run(trainer: Trainer, steps: int) -> bool:
    """Train under a progress bar. True if interrupted."""
    shown = {"td_loss": "TD loss", "q": "Q", "eval_return": "return"}

    def show(step: int, metrics: Mapping[str, float]) -> None:
        status = (
            f"{label} {metrics[name]:.4g}" for name, label in shown.items() if name in metrics
        )
        progress.update(step, "  ".join(status))

    try:
        with Progress("Training", steps, "updates") as progress:
            trainer.run(steps, show)
    except KeyboardInterrupt:
        return True
    return False
