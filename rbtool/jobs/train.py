"""`rbtool train`: training an agent offline, online, or by fine-tuning.

`run_train` is the outline, and its steps follow it in the same order. `agent=auto` takes the public
ones too, for the whole run and for each of its candidates.
"""

import copy
import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rbtool.agents.base import Agent
from rbtool.config.digests import digest_of
from rbtool.config.earlier_runs import first_release_schema
from rbtool.config.environments import env_node
from rbtool.config.given_buffers import (
    GivenParts,
    given_parts,
    require_same_discount,
    with_buffer_options,
)
from rbtool.config.overrides import replace_text
from rbtool.config.preprocessing import preprocessing
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import Blueprint, Node, Ready
from rbtool.config.training import (
    AgentPlan,
    Schedule,
    build_paced_collector,
    open_training_env,
    plan_schedule,
)
from rbtool.config.training_buffers import BufferPlan, with_buffer_defaults
from rbtool.data.dataset import Dataset
from rbtool.data.files import require_apart
from rbtool.data.given import Given, is_stand_in
from rbtool.data.locks import FolderLock
from rbtool.data.metadata import EnvRecipe, Metadata, key_at, leaves
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.given_envs import copy_of, is_instance
from rbtool.errors import InputError
from rbtool.formats.memory import InMemory
from rbtool.jobs.outputs import output_folder, require_unused, save_config
from rbtool.logs.categories import with_labels, with_shared_labels
from rbtool.logs.schema import load_schema
from rbtool.models.policy import Policy
from rbtool.models.run_facts import RunFacts
from rbtool.models.signature import Task
from rbtool.models.state import all_seeded
from rbtool.sources import open_source, schema_content, source_name
from rbtool.training.budget import Budget
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.data import TrainingData, prepare_data
from rbtool.training.goals import measure_goals
from rbtool.training.loggers import CsvLogger, Logger
from rbtool.training.loop import Trainer, fit
from rbtool.training.run import Run, RunWriter
from rbtool.training.scaling import measure_history
from rbtool.training.task import data_facts
from rbtool.training.validation import TrainingEnv, holdout_scores
from rbtool.version import __version__
from rbtool.wording import argument, as_typed, resuming

logger = logging.getLogger(__name__)

DEFAULT_EVAL_EPISODES = 10
DEFAULT_EVALUATIONS = 5


@dataclass(frozen=True)
class TrainResult:
    """What `rbtool train` prints. It also serves as the path of the run."""

    out: Path
    policy: Policy
    """The final policy, on the CPU."""
    agent: str
    env: str | None
    device: str
    precision: str | None
    data: str | None
    data_return: float | None
    held_out_steps: int | None
    updates: int
    frames: int | None
    """How many steps the run has collected, if it collects."""
    updates_per_second: float | None
    metrics: dict[str, float]
    """The last logged value of each metric."""
    final_return: float | None
    """The mean over `eval_episodes`, if the final policy was evaluated."""
    eval_episodes: int
    best_return: float | None
    best_update: int | None
    interrupted: bool
    selection: dict[str, Any] | None = None
    """How `agent=auto` chose, as in the run's selection.json."""

    def __fspath__(self) -> str:
        return str(self.out)


def run_train(
    config: TrainConfig, in_memory: Sequence[Any] = (), started: float | None = None
) -> TrainResult:
    """Train one agent as the config says.

    Args:
        in_memory: Data that takes the place of the config's.
        started: The `time.monotonic` from which `train.budget` counts, if that is before now.
    """
    config = with_buffer_options(config, in_memory)
    budget = Budget(config.train.budget, started or time.monotonic())
    with all_seeded(config.seed), ExitStack() as stack:
        plan = check_classes(config)
        config, inputs = prepare_inputs(config, in_memory, plan, stack)
        task = plan.task(inputs.data, inputs.env, inputs.earlier)
        facts = source_facts(config, inputs, task)
        config, trainer, run = start_training(config, plan, task, inputs, facts, stack)
        trainer.deadline = budget.work_ends
        fit(trainer, run, config.train.checkpoint_every, evaluate_first=bool(config.init_from))
        _report_budget(budget, trainer, inputs)
        return _result(config, trainer, run, inputs.data)


def start_training(
    config: TrainConfig,
    plan: AgentPlan,
    task: Task,
    inputs: "RunInputs",
    facts: RunFacts,
    stack: ExitStack,
) -> tuple[TrainConfig, Trainer, RunWriter]:
    """Build an agent with all that feeds and logs it, and take over the folder of its run."""
    given = given_parts(config, inputs.sources, inputs.resumed)
    plan.require_usable_batches(given)
    agent = _build_agent(config, plan, task, inputs)
    require_same_discount(config, inputs.sources, plan.gamma(agent))
    config, buffers = _plan_buffers(config, plan, agent, task, given, inputs.env)
    to_save = config_to_save(config, plan.node_in_force(agent), inputs)
    trainer = _build_trainer(config, agent, buffers, inputs, to_save, stack)
    facts = _agent_facts(config, plan.name, agent, task, buffers) | facts
    agent.policy.metadata.update(facts)

    # Nothing has been written until here, so a refusal leaves the folder as it was.
    run = open_writer(config, task, facts, inputs, to_save)
    if config.resuming:
        trainer.resume(inputs.resumed, run.working.replay)
        run.resume(inputs.resumed)
    stack.callback(run.close)
    trainer.loggers = build_loggers(config, to_save, run, trainer.logged_at + 1, stack)
    return config, trainer, run


def check_classes(config: TrainConfig) -> AgentPlan:
    """Refuse bad keys before any data is read, and return the agent's plan."""
    plan = AgentPlan(config)
    BufferPlan(config, plan.needs).check()
    Blueprint("logger", config.logger)
    return plan


# Opening the run, and preparing its data and its environment


@dataclass(frozen=True)
class RunInputs:
    """All that a run is given, once it has been opened and checked."""

    out: Run
    """The locked folder in which the run will end up."""
    resumed: Checkpoint | None
    """The run's own checkpoint, if it goes on from one."""
    earlier: Checkpoint | None
    """The checkpoint that the agent starts from, which is `resumed` or that of `init_from`."""
    sources: Sequence[Any]
    """The data as the caller passed it in memory, or else the opened datasets."""
    data: TrainingData | None
    env: TrainingEnv | None
    recipe: EnvRecipe | None
    """The environment to record, even for a candidate that is given none."""
    schedule: Schedule


def prepare_inputs(
    config: TrainConfig, in_memory: Sequence[Any], plan: AgentPlan, stack: ExitStack
) -> tuple[TrainConfig, RunInputs]:
    """Open the run, its environment and its data. A resumed run's config may gain a schema."""
    if config.resuming:
        out, resumed = _reopen_run(config, stack)
        config = _with_first_release_schema(config, in_memory, resumed)
        datasets = _open_datasets(config, in_memory)
    else:
        datasets = _open_datasets(config, in_memory)
        out, resumed = _open_new_run(config, plan.name, datasets, stack), None
    earlier = resumed or (Run(config.init_from).checkpoint() if config.init_from else None)
    datasets = _with_one_set_of_codes(datasets, earlier)

    # The environment comes before the data, since a reader may need its action space.
    env = open_training_env(config, datasets, earlier, stack)
    schedule = plan_schedule(config, env, plan.default_updates)
    data = _prepare_data(config, datasets, "reward" in plan.needs) if datasets else None
    if resumed:
        _require_same_data(config, data, resumed)
    sources, recipe = in_memory or datasets, None
    if env:  # Only `env` keeps an object that was given, so that the rest can go to workers.
        recipe = replace(env.recipe, id=str(env.recipe.id))
        config = config.with_keys({"env.id": config.env.id})
    return config, RunInputs(out, resumed, earlier, sources, data, env, recipe, schedule)


def _open_new_run(
    config: TrainConfig, agent_name: str, datasets: Sequence[Dataset], stack: ExitStack
) -> Run:
    """Lock the folder for a new run, and refuse one whose content may not be replaced."""
    folder = stack.enter_context(output_folder(config.out, "train", agent_name))
    stack.enter_context(FolderLock(folder))
    run = Run(folder)
    overwriting = as_typed("overwrite=true", "overwrite=True")
    fix = f"{overwriting}, or go on with {argument('resume', folder)}"
    require_unused(folder, is_own=run.exists(), may_replace=config.overwrite, what="run", fix=fix)
    # A run may lie in a folder of logs, whose reader passes over it, but it may hold no data.
    paths = [dataset.path for dataset in datasets if not isinstance(dataset, InMemory)]
    around = folder.resolve().parents
    require_apart(folder, [path for path in paths if path.resolve() not in around])
    return run


def _reopen_run(config: TrainConfig, stack: ExitStack) -> tuple[Run, Checkpoint | None]:
    """Lock the folder in which a resumed run will end up, and read the run's checkpoint."""
    assert config.out is not None
    run = Run(config.out)
    out = run.destination
    stack.enter_context(FolderLock(out.path))
    out.exists()  # This refuses a run of a newer release.
    if out == run and run.replacement.has_config:
        logger.warning(
            f"A run that was to replace this one stopped in {run.replacement}. To go on with that "
            "one, resume that folder."
        )
    if config.is_auto:  # Any candidate's checkpoint shows what the run was given.
        return out, next((one.checkpoint() for one in run.candidates if one.has_checkpoint), None)
    # A run that was killed before its first checkpoint starts over.
    return out, run.checkpoint() if run.has_learned else None


def _with_first_release_schema(
    config: TrainConfig, in_memory: Sequence[Any], resumed: Checkpoint | None
) -> TrainConfig:
    """Give a run of release 0.1.0 the schema that reads its logs as that release did."""
    if resumed is None or resumed.version > 1:
        return config
    own = schema_content(config.schema) if config.schema else {}
    load_schema(own)  # A faulty schema is refused before keys are added to it.
    fingerprints = list(resumed.facts["fingerprints"])
    schema = first_release_schema(in_memory or config.data_paths, own, fingerprints)
    if not schema or schema == own:
        return config
    logger.info(f"To read its logs as rbtool 0.1.0 did, the run's schema is {schema}.")
    return config.with_keys({"schema": schema})


def _open_datasets(config: TrainConfig, in_memory: Sequence[Any]) -> list[Dataset]:
    sources, schema = in_memory or config.data_paths, config.schema
    if config.mode == "online":
        if schema or config.allow_pickle:
            raise InputError("mode=online reads no data. Remove schema and allow_pickle.")
        if sources:
            raise InputError(
                "mode=online reads no data. Remove data, or train on it first and then pass "
                "mode=finetune init_from=RUN."
            )
    elif not sources:
        if config.resuming or config.init_from:
            raise InputError("The earlier run's data was in memory. Pass it again as data.")
        raise InputError(
            "train needs data. Make some with `rbtool collect env=cartpole out=data/cartpole` "
            "and pass data=data/cartpole, or pass data=FILE for a dataset that you have. "
            "mode=online env=cartpole needs none."
        )
    return [open_source(source, schema, allow_pickle=config.allow_pickle) for source in sources]


def _with_one_set_of_codes(datasets: list[Dataset], earlier: Checkpoint | None) -> list[Dataset]:
    """Align the datasets' categories by word, with any earlier run or else with each other."""
    if earlier is None:
        return with_shared_labels(datasets)
    known = Metadata.of_names(earlier.facts)
    return [with_labels(one, known, f"the agent of {earlier.path.parent}") for one in datasets]


def _prepare_data(
    config: TrainConfig, datasets: Sequence[Dataset], needs_rewards: bool
) -> TrainingData:
    return prepare_data(
        datasets,
        needs_rewards=needs_rewards,
        reward_formula=load_schema(config.schema).reward if config.schema else None,
        holdout=config.train.holdout or 0.0,
        holdout_by=config.train.holdout_by,
    )


def _require_same_data(config: TrainConfig, data: TrainingData | None, resumed: Checkpoint) -> None:
    """Refuse to resume with other steps, other bounds or another hold-out."""
    if data is not None:
        data.require_unchanged(resumed)
    # A schema's new bounds leave the fingerprint as it is. An earlier agent keeps its own spaces.
    may_have_new_bounds = config.schema and not config.init_from
    if data is not None and may_have_new_bounds:
        mismatch = describe_mismatch(data.summary.metadata, resumed.problem)
        if mismatch:
            raise InputError(
                f"With this schema, the data does not fit the run: {mismatch}. Keep the run's "
                "bounds, or start a new run."
            )
    if resumed.facts["holdout"] != (data.holdout if data else None):
        raise InputError("A resumed run cannot change what it holds out. Start a new run.")


# Building the agent, and what feeds and scores it


def _build_agent(config: TrainConfig, plan: AgentPlan, task: Task, inputs: RunInputs) -> Agent:
    """Build the agent, and give it the state of any checkpoint that it starts from."""
    resumed, earlier = inputs.resumed, inputs.earlier
    agent = plan.build(task, inputs.data)
    if resumed:
        _require_same_variables(config, plan.gamma(agent), resumed)
    if earlier:
        earlier.restore(agent, as_new_run=not resumed)
    _check_updates_left(agent, inputs.schedule, done=resumed.step if resumed else 0)
    return agent


def _require_same_variables(config: TrainConfig, gamma: float | None, resumed: Checkpoint) -> None:
    """Refuse an environment variable whose value now contradicts the checkpoint's facts."""
    in_force = {("agent", "gamma"): gamma, ("buffer", "frame_stack"): config.buffer.frame_stack}
    for (section, name), value in in_force.items():
        variable, trained = config.resolved.variables.get((section, name)), resumed.facts.get(name)
        if variable and value != trained:
            raise InputError(
                f"The run was trained with {section}.{name}={trained}, and {variable.reference} "
                f"now gives {value}. Set the variable as it was."
            )


def _check_updates_left(agent: Agent, schedule: Schedule, done: int) -> None:
    keys = "train.steps or collector.total_frames" if schedule.collector else "train.steps"
    if done > schedule.updates:
        raise InputError(f"The run has already made {done:,} updates. Raise {keys}.")
    if done == schedule.updates:
        logger.info(f"The run has made all its {done:,} updates. For more, raise {keys}.")
    if hasattr(agent, "check_plan"):
        agent.check_plan(schedule.updates - done)


def _plan_buffers(
    config: TrainConfig,
    plan: AgentPlan,
    agent: Agent,
    task: Task,
    given: list[GivenParts],
    env: TrainingEnv | None,
) -> tuple[TrainConfig, BufferPlan]:
    """Plan the buffers that suit the agent. The config may gain an `n_step` or a sampler."""
    gamma = plan.gamma(agent)
    config = with_buffer_defaults(config, task.action_space, gamma)
    history = agent.policy.history
    return config, BufferPlan(config, plan.needs, gamma, given, history, env.env if env else None)


def config_to_save(config: TrainConfig, agent: Node, inputs: RunInputs) -> dict[str, Any]:
    """Return the config with what was left to the data or to the agent filled in."""
    pace = inputs.schedule.pace
    paths = [source_name(path) for path in config.data_paths]
    filled_in = {
        "data": paths if isinstance(config.data, list) else next(iter(paths), None),
        "schema": config.schema and schema_content(config.schema),
        "init_from": config.init_from and str(config.init_from.absolute()),
        "env": env_node(config, inputs.recipe),
        "train.updates_per_frame": pace and pace.updates_per_frame,
        "agent": agent,
    }
    return config.resolved.with_keys(filled_in).to_save(inputs.out.path)


def _build_trainer(
    config: TrainConfig,
    agent: Agent,
    buffers: BufferPlan,
    inputs: RunInputs,
    to_save: dict[str, Any],
    stack: ExitStack,
) -> Trainer:
    """Fill the buffers, and give the agent its batches, its evaluations and any collector."""
    data, env, schedule = inputs.data, inputs.env, inputs.schedule
    batches = buffers.batches(data, stack)
    if data and not inputs.earlier:  # An earlier agent's weights go with its own scaling.
        measure_goals(agent, batches.buffers)
        measure_history(agent.policy, batches.buffers)
    trainer = Trainer(agent, batches, schedule.updates, config.train.log_every)
    _plan_evaluations(config, trainer, buffers, inputs)
    if data and not config.resuming:
        data.report_problems()
    if env and schedule.collector:
        replay = batches.buffers[-1]
        replay.metadata.provenance.append({"rbtool": __version__, "config": to_save})
        trainer.online = build_paced_collector(config, schedule, env.recipe, agent, replay)
        stack.enter_context(trainer.online.collector)
    return trainer


def _plan_evaluations(
    config: TrainConfig, trainer: Trainer, buffers: BufferPlan, inputs: RunInputs
) -> None:
    data, env = inputs.data, inputs.env
    every, episodes = config.train.eval_every, config.train.eval_episodes
    if env and every != 0:
        if inputs.schedule.collector and is_instance(env.recipe):  # The collector steps that one.
            env = replace(env, env=copy_of(env.env, "Unless train.eval_every=0, evaluating"))
        trainer.evaluate = env.scorer(episodes or DEFAULT_EVAL_EPISODES)
    if not env and episodes is not None:
        logger.warning("With no environment, nothing is evaluated: train.eval_episodes is unused.")
    if data and data.held_out:
        batch = buffers.held_out_batch(data)
        trainer.validate = partial(holdout_scores, batch=batch, held_out=data.held_out)
    if trainer.evaluate or trainer.validate:
        if every is None:
            every = math.ceil(trainer.steps / DEFAULT_EVALUATIONS)
        trainer.eval_every = every or trainer.steps  # Held-out steps are scored at least once.


# Writing the run


def _agent_facts(
    config: TrainConfig, name: str, agent: Agent, task: Task, buffers: BufferPlan
) -> RunFacts:
    """Return the facts about how the agent trains, and what its policy must be given."""
    return {
        "agent": name,
        "mode": config.mode,
        "device": "cpu" if agent.policy.encoder.mean.is_cpu else str(task.device),
        "precision": getattr(agent, "precision", None),
        "gamma": buffers.gamma,
        "frame_stack": config.buffer.frame_stack,
        "history": agent.policy.history,
        "max_change": agent.policy.max_change,
        "takes_mask": task.takes_mask,
        "buffer_parts": [parts.names() for parts in buffers.given],
    }


def source_facts(config: TrainConfig, inputs: RunInputs, task: Task) -> RunFacts:
    """Return the facts about the environment, the data and the objects that a run is given."""
    data, env, earlier = inputs.data, inputs.env, inputs.earlier
    was_seen = bool(data and earlier and data.holdout_was_seen(earlier.facts))
    if was_seen and not config.resuming:
        logger.warning("The earlier run trained on the held-out steps, so they are no fair test.")
    return data_facts(data, earlier, task.observation_space) | {
        "env": env.recipe.to_json() if env else None,
        "reference_scores": env.reference_scores if env else None,
        "holdout_was_seen": was_seen,
        "preprocessing": preprocessing(data.datasets if data else (), earlier),
        "digests": _digests(config, inputs),
    }


def _digests(config: TrainConfig, inputs: RunInputs) -> dict[str, str] | None:
    """Return a digest of each object that the config does not describe, by its key."""
    if inputs.resumed:
        return inputs.resumed.facts.get("digests")
    values = config.resolved.values | {"env": {"id": inputs.env and inputs.env.recipe.id}}
    objects: dict[str, Any] = {
        key_at(place).removesuffix("._target_"): name.target
        for place, name in leaves(values)
        if is_stand_in(name) and isinstance(name, Given) and place[0] != "logger"
    }
    for number, parts in enumerate(given_parts(config, inputs.sources, None)):
        if parts.buffer is not None and (parts.uses_sampler or parts.transforms):
            sampler = parts.buffer.sampler if parts.uses_sampler else None
            objects[f"buffer_parts.{number}"] = sampler, parts.transforms
    digests = {
        key: digest_of(one, is_trained=key.startswith("agent")) for key, one in objects.items()
    }
    if inputs.earlier and (inherited := inputs.earlier.facts.get("digests")):
        digests["init_from"] = digest_of(inherited)
    return digests or None


def open_writer(
    config: TrainConfig, task: Task, facts: RunFacts, inputs: RunInputs, to_save: dict[str, Any]
) -> RunWriter:
    problem = Metadata(task.observation_space, task.action_space, inputs.recipe)
    write_config = partial(save_config, command="train", config=to_save)
    stopped = Run(config.out) if config.resuming and config.out else None
    return RunWriter(inputs.out, facts, problem, write_config, stopped)


def build_loggers(
    config: TrainConfig, to_save: Node, run: RunWriter, start: int, stack: ExitStack
) -> list[Logger]:
    """Return the config's logger, unless it is the table that every run writes itself."""
    blueprint = Blueprint("logger", config.logger)
    if blueprint.target is CsvLogger:
        return []
    try:
        own = blueprint.build(folder=run.working.path, start=start)
        if hasattr(own, "close") and not isinstance(blueprint.target, Ready):
            stack.callback(own.close)
        if not isinstance(own, Logger):
            raise InputError(f"{type(own).__name__} is not a logger. Give it log(step, metrics).")
        if hasattr(own, "log_config"):
            own.log_config(replace_text(to_save, str))
    except BaseException:
        run.discard()
        raise
    return [own]


def _report_budget(budget: Budget, trainer: Trainer, inputs: RunInputs) -> None:
    if trainer.steps < inputs.schedule.updates:
        logger.info(
            f"{budget} ended the run after {trainer.step:,} of {inputs.schedule.updates:,} "
            f"updates. {resuming(inputs.out)} goes on for as long again."
        )
    budget.warn_if_exceeded()


def _result(
    config: TrainConfig, trainer: Trainer, run: RunWriter, data: TrainingData | None
) -> TrainResult:
    is_evaluated = trainer.evaluated_at == trainer.step
    return replace(
        result_of(config, run, data, trainer.agent.policy, trainer.step, trainer.latest),
        frames=trainer.online.collector.frames if trainer.online else None,
        updates_per_second=trainer.updates_per_second,
        final_return=trainer.latest["eval_return"] if is_evaluated else None,
    )


def result_of(
    config: TrainConfig,
    run: RunWriter,
    data: TrainingData | None,
    policy: Policy,
    updates: int,
    metrics: dict[str, float],
) -> TrainResult:
    """Return the result of a saved run, without what only its trainer knows."""
    facts, interrupted = run.facts, run.status == "interrupted"
    return TrainResult(
        out=(run.working if interrupted else run.out).path,
        policy=copy.deepcopy(policy).cpu().requires_grad_(False),
        agent=facts["agent"],
        env=str(run.problem.env) if run.problem.env else None,
        device=facts["device"],
        precision=facts["precision"],
        data=data.summary.source if data else None,
        data_return=facts["data_return"]["mean"] if facts["data_return"] else None,
        held_out_steps=data.held_out_steps if data else None,
        updates=updates,
        frames=None,
        updates_per_second=None,
        metrics=metrics,
        final_return=None,
        eval_episodes=config.train.eval_episodes or DEFAULT_EVAL_EPISODES,
        best_return=run.best.mean_return if run.best else None,
        best_update=run.best.update if run.best else None,
        interrupted=interrupted,
    )
