"""Training an agent: offline, online, or fine-tuning."""

import copy
import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rbtool.agents.base import Agent
from rbtool.config.build import OnlineSchedule, build_experience, online_schedule, seeded_torch
from rbtool.config.earlier_runs import first_release_schema
from rbtool.config.environments import env_node
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import (
    Blueprint,
    as_config_value,
    is_safe_to_record,
    parameters_of,
    with_class_defaults,
)
from rbtool.data.dataset import Dataset
from rbtool.data.locks import FolderLock
from rbtool.data.metadata import EnvRecipe, Metadata, key_at
from rbtool.envs.compatibility import describe_mismatch
from rbtool.errors import InputError
from rbtool.jobs.given_buffers import (
    GivenParts,
    require_same_discount,
    sets_sampler,
    with_buffer_options,
)
from rbtool.jobs.outputs import output_folder, require_unused, save_config
from rbtool.jobs.preprocessing import preprocessing
from rbtool.jobs.train_agent import AgentPlan
from rbtool.jobs.train_buffers import BufferPlan
from rbtool.jobs.train_data import TrainingData, names_in_use, open_data, require_outside
from rbtool.jobs.train_env import TrainingEnv
from rbtool.logs.schema import load_schema
from rbtool.models.policy import Policy
from rbtool.progress import Progress
from rbtool.sources import schema_content, source_name
from rbtool.training.batches import Batches
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.holdout import holdout_scores
from rbtool.training.keeping import Keeper
from rbtool.training.loggers import CsvLogger, Logger
from rbtool.training.loop import Trainer
from rbtool.training.run_folder import (
    RunFolder,
    destination,
    holds_run,
    is_unstarted,
    stopped_replacement,
)
from rbtool.version import __version__

logger = logging.getLogger(__name__)

DEFAULT_STEPS = 10_000
DEFAULT_EVAL_EPISODES = 10
_SHOWN = {"td_loss": "TD loss", "q": "Q", "eval_return": "return"}


@dataclass(frozen=True)
class TrainResult:
    """It also serves as the path of the run."""

    out: Path
    policy: Policy
    """The final one."""
    agent: str
    env: str | None
    device: str
    precision: str | None
    data: str | None
    data_return: float | None
    held_out_steps: int | None
    updates: int
    frames: int | None
    """Collected, where the run collects."""
    updates_per_second: float | None
    metrics: dict[str, float]
    """The last logged value of each metric."""
    final_return: float | None
    """The mean over `eval_episodes`, if the final policy was evaluated."""
    eval_episodes: int
    best_return: float | None
    best_update: int | None
    interrupted: bool

    def __fspath__(self) -> str:
        return str(self.out)


def run_train(config: TrainConfig, in_memory: Sequence[Any] = ()) -> TrainResult:
    """Train as the config says. Data that is `in_memory` takes the place of the config's."""
    if not config.resuming:
        config = with_buffer_options(config, in_memory)
    with ExitStack() as stack:
        return _Job(config, stack).run(in_memory, config.resolved.given)


class _Job:
    """Whatever it opens goes on the stack, and so is closed on every way out."""

    def __init__(self, config: TrainConfig, stack: ExitStack) -> None:
        self.config, self.resuming, self.stack = config, config.resuming, stack
        stack.enter_context(seeded_torch(config.seed))
        self.agent_plan = AgentPlan(config)
        self.buffer_plan = BufferPlan(config, self.agent_plan.needs)
        self.logger_plan = Blueprint("logger", config.logger)
        self.online: OnlineSchedule | None = None
        self.steps = config.train.steps or DEFAULT_STEPS
        self.eval_episodes = config.train.eval_episodes or DEFAULT_EVAL_EPISODES

    def run(self, in_memory: Sequence[Any], given: Collection[str]) -> TrainResult:
        out, checkpoint, datasets = self._open(in_memory)
        config, stack, plan = self.config, self.stack, self.agent_plan
        earlier = checkpoint or (Checkpoint.load(config.init_from) if config.init_from else None)
        world = TrainingEnv.open(config, datasets, earlier, self.resuming, stack)
        recipe, env = (world.recipe, world.env) if world else (None, None)
        if config.mode != "offline" and env is not None:
            self.online = online_schedule(config, env.action_space)
            self.steps = self.online.updates
        data = TrainingData.read(datasets, "reward" in plan.needs) if datasets else None
        if data and config.schema and "reward" in plan.needs:
            data = data.without_spoiled_rewards(load_schema(config.schema).reward)
        if data and checkpoint:
            data.require_unchanged(checkpoint)
            self._require_same_spaces(data, checkpoint)
        if data and config.train.holdout:
            data = data.split(config.train.holdout, config.train.holdout_by)
        if checkpoint and checkpoint.facts["holdout"] != (data and data.holdout):
            raise InputError("A resumed run cannot change what it holds out. Start a new run.")

        agent, task = plan.build(data, env, earlier)
        gamma = self._discount(agent)
        if checkpoint:
            self._require_same_variables(checkpoint, gamma)
        if earlier is not None:
            earlier.restore(agent, keep_random=checkpoint is None)
        done = checkpoint.state["loop"]["step"] if checkpoint else 0
        self._check_what_is_left(agent, done)
        if not (self.resuming or "buffer.n_step" in given):
            require_same_discount(in_memory, gamma)
        parts = self._given_parts(in_memory or datasets, given, checkpoint)
        buffers = self.buffer_plan.build(
            data, parts, task.action_space, gamma, self.resuming, stack
        )
        if data and not self.resuming:
            data.report_problems()
        resolved = config.resolved.with_keys(self._resolved(agent, recipe)).to_save(out)
        trainer = Trainer(agent, Batches(buffers, plan.device), self.steps, config.train.log_every)
        if self.online and recipe:
            buffers[-1].metadata.provenance.append({"rbtool": __version__, "config": resolved})
            trainer.experience = build_experience(config, self.online, recipe, agent, buffers[-1])
            stack.enter_context(trainer.experience.collector)

        was_seen = bool(data and earlier and data.holdout_was_seen(earlier.facts))
        if was_seen and not self.resuming:
            logger.warning(
                "The earlier run trained on the held-out steps, so they are no fair test."
            )
        facts = {
            "agent": plan.name,
            "mode": config.mode,
            "device": str(plan.device),
            "precision": getattr(agent, "precision", None),
            "env": recipe and recipe.to_json(),
            "reference_scores": world and world.reference,
            "frame_stack": config.buffer.frame_stack,
            "takes_mask": task.takes_mask,
            "data_return": data and data.summary.episodes.finished_returns(),
            "gamma": gamma,
            "holdout": data and data.holdout,
            "holdout_was_seen": was_seen,
            **names_in_use(data, earlier),
            "fingerprints": data.fingerprints if data else [],
            "preprocessing": preprocessing(datasets, earlier),
            "buffer_parts": [one.names() for one in parts],
        }
        agent.policy.metadata.update(facts)
        folder = RunFolder(out, facts, config.out if self.resuming else None)
        keeper = Keeper(
            trainer,
            folder,
            Metadata(task.observation_space, task.action_space, recipe),
            buffers[: len(datasets)],
            config.train.checkpoint_every,
            lambda: save_config(folder.working, "train", resolved),
        )
        if self.resuming:
            keeper.resume(checkpoint)
        self._plan_evaluations(trainer, world, data)
        stack.callback(keeper.end)
        self._start_logger(trainer, folder)
        return self._train(keeper, data)

    def _open(self, in_memory: Sequence[Any]) -> tuple[Path, Checkpoint | None, list[Dataset]]:
        """Open the run's folder, its checkpoint if it resumes, and its data."""
        config = self.config
        if not self.resuming:
            datasets = open_data(config, in_memory, resuming=False)
            return self._claim_out(datasets), None, datasets
        out, checkpoint = self._claim_out([]), self._checkpoint()
        if checkpoint and checkpoint.version == 1:
            own = schema_content(config.schema) if config.schema else {}
            load_schema(own)  # A faulty schema is refused before keys are added to it.
            sources, fingerprints = in_memory or config.data_paths, checkpoint.facts["fingerprints"]
            if (schema := first_release_schema(sources, own, fingerprints)) and schema != own:
                logger.info(f"To read its logs as rbtool 0.1.0 did, the run's schema is {schema}.")
                self.config = config.with_keys({"schema": schema})
        return out, checkpoint, open_data(self.config, in_memory, resuming=True)

    def _claim_out(self, datasets: Sequence[Dataset]) -> Path:
        config = self.config
        out = self.stack.enter_context(output_folder(config.out, "train", self.agent_plan.name))
        out = destination(out) if self.resuming else out
        self.stack.enter_context(FolderLock(out))
        is_run = holds_run(out)
        if not self.resuming:
            fix = f"overwrite=true, or go on with --resume {out}"
            require_unused(out, is_own=is_run, may_replace=config.overwrite, what="run", fix=fix)
            require_outside(datasets, out)
        elif out == config.out and (stopped := stopped_replacement(out)):
            logger.warning(
                f"A run that was to replace this one stopped in {stopped}. To go on with that "
                "one, resume that folder."
            )
        return out

    def _checkpoint(self) -> Checkpoint | None:
        """A run that was killed before its first checkpoint starts over."""
        run = self.config.out
        return Checkpoint.load(run) if run and self.resuming and not is_unstarted(run) else None

    def _discount(self, agent: Agent) -> float | None:
        """Return the gamma that the agent really uses, which a subclass may have set itself."""
        gamma = getattr(agent, "settings", {}).get("gamma")
        return gamma if isinstance(gamma, int | float) else self.agent_plan.gamma

    def _given_parts(
        self, sources: Sequence[Any], given: Collection[str], checkpoint: Checkpoint | None
    ) -> list[GivenParts]:
        """Choose each source's sampler and transforms. A resumed run must get the same again."""
        if checkpoint is None:
            return [GivenParts.of(source, not sets_sampler(given)) for source in sources]
        recorded = checkpoint.facts.get("buffer_parts")
        if recorded is None:  # Release 0.1.0 used only a buffer's rows.
            return [GivenParts() for _ in sources]
        if not (isinstance(recorded, list) and len(recorded) == len(sources)):
            recorded = [GivenParts().names()] * len(sources)
        parts = []
        for source, names in zip(sources, recorded, strict=True):
            parts.append(
                GivenParts.of(source, isinstance(names, dict) and bool(names.get("sampler")))
            )
            if parts[-1].names() != names:
                raise InputError(
                    f"The run's buffer had {names}, and this data has {parts[-1].names()}. Pass a "
                    "buffer with the same parts, or start a new run with init_from=RUN."
                )
        return parts

    def _require_same_spaces(self, data: TrainingData, checkpoint: Checkpoint) -> None:
        """Refuse a schema's new bounds, which leave the steps and their fingerprint as they are."""
        if not self.config.schema or self.config.init_from:  # An earlier agent keeps its spaces.
            return
        if mismatch := describe_mismatch(data.summary.metadata, checkpoint.problem):
            raise InputError(
                f"With this schema, the data does not fit the run: {mismatch}. Keep the run's "
                "bounds, or start a new run."
            )

    def _require_same_variables(self, checkpoint: Checkpoint, gamma: float | None) -> None:
        """Refuse an environment variable whose value now contradicts the checkpoint's facts."""
        sources, frame_stack = self.config.resolved.variables, self.config.buffer.frame_stack
        for place, value in {
            ("agent", "gamma"): gamma,
            ("buffer", "frame_stack"): frame_stack,
        }.items():
            if place in sources and value != (trained := checkpoint.facts.get(place[-1])):
                raise InputError(
                    f"The run was trained with {key_at(place)}={trained}, and "
                    f"{sources[place].reference} now gives {value}. Set the variable as it was."
                )

    def _agent_in_force(self, agent: Agent) -> dict[str, Any]:
        """Return the agent's config, with the values that the agent chose for itself filled in.

        Options that a subclass forwards to its base are recorded only as the user gave them. The
        subclass may set them itself, and does so again when the run resumes.
        """
        node = with_class_defaults("agent", self.config.agent)
        parameters, _ = parameters_of(type(agent))
        for name, setting in getattr(agent, "settings", {}).items():
            if name not in parameters or parameters[name].is_forwarded:
                continue
            is_left_open = name in node and node[name] is None
            if parameters[name].is_built_in or (is_left_open and is_safe_to_record(setting)):
                node[name] = as_config_value(setting)
        return node

    def _resolved(self, agent: Agent, recipe: EnvRecipe | None) -> dict[str, Any]:
        """The config with what was left to the data or the agent filled in."""
        config = self.config
        paths = [source_name(path) for path in config.data_paths]
        return {
            "data": paths if isinstance(config.data, list) else next(iter(paths), None),
            "schema": config.schema and schema_content(config.schema),
            "init_from": config.init_from and str(config.init_from.absolute()),
            "env": env_node(config, recipe),
            "buffer.n_step": self.buffer_plan.n_step,
            "train.updates_per_frame": self.online and self.online.pace.updates_per_frame,
            "agent": self._agent_in_force(agent),
        }

    def _check_what_is_left(self, agent: Agent, done: int) -> None:
        keys = "train.steps or collector.total_frames" if self.online else "train.steps"
        if done > self.steps:
            raise InputError(f"The run has already made {done:,} updates. Raise {keys}.")
        if done == self.steps:
            logger.info(f"The run has made all its {done:,} updates. For more, raise {keys}.")
        getattr(agent, "check_plan", lambda updates: None)(self.steps - done)

    def _plan_evaluations(
        self, trainer: Trainer, world: TrainingEnv | None, data: TrainingData | None
    ) -> None:
        config, every = self.config, self.config.train.eval_every
        if world and every != 0:
            trainer.evaluate = world.scorer(self.eval_episodes, config.buffer.frame_stack)
        if not world and config.train.eval_episodes is not None:
            logger.warning(
                "With no environment, nothing is evaluated: train.eval_episodes is unused."
            )
        if data and data.held_out:
            trainer.validate = partial(holdout_scores, batch=self.buffer_plan.held_out_batch(data))
        if trainer.evaluate or trainer.validate:
            trainer.eval_every = self.steps if every == 0 else every or -(-self.steps // 5)

    def _start_logger(self, trainer: Trainer, folder: RunFolder) -> None:
        """The keeper writes the table of metrics, whichever logger is chosen."""
        if self.logger_plan.target is CsvLogger:
            return
        try:
            own = self.logger_plan.build(folder=folder.working, start=trainer.logged_at + 1)
            self.stack.callback(getattr(own, "close", lambda: None))
            if not isinstance(own, Logger):
                raise InputError(
                    f"{type(own).__name__} is not a logger. Give it log(step, metrics)."
                )
        except BaseException:
            folder.discard()
            raise
        trainer.loggers = [own]

    def _train(self, keeper: Keeper, data: TrainingData | None) -> TrainResult:
        trainer, facts, first_step = keeper.trainer, keeper.folder.facts, keeper.trainer.step

        def show() -> None:
            latest = trainer.latest
            status = (
                f"{label} {latest[name]:.4g}" for name, label in _SHOWN.items() if name in latest
            )
            progress.update(trainer.step, "  ".join(status))

        with Progress("Training", self.steps, "updates", done=first_step) as progress:
            # The policy that a run starts from is the one to beat.
            evaluate_first = bool(self.config.init_from and trainer.evaluate)
            interrupted = keeper.run(show, evaluate_first)
        made, best = trainer.step - first_step, keeper.best or (None, None)
        return TrainResult(
            out=keeper.folder.working if interrupted else keeper.folder.out,
            policy=copy.deepcopy(trainer.agent.policy).cpu().requires_grad_(False),
            agent=facts["agent"],
            env=str(keeper.problem.env) if keeper.problem.env else None,
            device=facts["device"],
            precision=facts["precision"],
            data=data.summary.source if data else None,
            data_return=facts["data_return"] and facts["data_return"]["mean"],
            held_out_steps=data.summary.steps - sum(one.steps for one in data.trained)
            if data and data.holdout
            else None,
            updates=trainer.step,
            frames=trainer.experience.collector.frames if trainer.experience else None,
            updates_per_second=made / trainer.update_seconds if made else None,
            metrics=trainer.latest,
            final_return=trainer.latest["eval_return"]
            if trainer.evaluated_at == trainer.step
            else None,
            eval_episodes=self.eval_episodes,
            best_return=best[0],
            best_update=best[1],
            interrupted=interrupted,
        )
