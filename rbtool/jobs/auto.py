"""`rbtool train agent=auto`: training several agents on a log, and keeping the best.

`run_auto` is the outline. The rounds are in `candidates`, and the rule in `training.selection`.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.config.auto import Auto, candidate_configs, with_auto_defaults, with_histories
from rbtool.config.build import one_torch_thread
from rbtool.config.given_buffers import given_parts, require_same_discount, with_buffer_options
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import Blueprint, Node
from rbtool.config.training import AgentPlan
from rbtool.errors import InputError
from rbtool.evaluation.judge.hidden_causes import trace_of_cause
from rbtool.evaluation.judge.steps import JudgedSteps, are_long
from rbtool.interrupts import uninterrupted
from rbtool.jobs import train
from rbtool.jobs.candidates import Contest, Workbench
from rbtool.jobs.evaluate import build_judge
from rbtool.jobs.train import RunInputs, TrainResult
from rbtool.models.policy import Policy
from rbtool.models.run_facts import RunFacts
from rbtool.models.signature import Task
from rbtool.models.state import all_seeded
from rbtool.training.budget import Budget
from rbtool.training.data import TrainingData
from rbtool.training.history import needed_history
from rbtool.training.loggers import Logger
from rbtool.training.run import Run, RunWriter
from rbtool.training.selection import CLONE, CandidateRecord, Selection
from rbtool.training.workers import JobPool, OutOfTime, usable_cores
from rbtool.wording import listed, resuming

logger = logging.getLogger(__name__)

_FACTS_OF_THE_WINNER = ("agent", "mode", "device", "precision", "buffer_parts", "history")


def run_auto(
    config: TrainConfig, in_memory: Sequence[Any] = (), started: float | None = None
) -> TrainResult:
    """Choose a policy as the config says. The arguments are those of `run_train`."""
    config, auto = with_auto_defaults(with_buffer_options(config, in_memory))
    budget = Budget(config.train.budget, started or time.monotonic())
    with all_seeded(config.seed), ExitStack() as stack:
        for candidate in candidate_configs(config, auto).values():
            train.check_classes(candidate)
        Blueprint("logger", config.logger)  # This refuses its bad keys before data is read.
        config, inputs = train.prepare_inputs(config, in_memory, AgentPlan(config), stack)
        task = AgentPlan(config).task(inputs.data, inputs.env, None)
        require_same_discount(config, inputs.sources, auto.gamma)
        given_parts(config, inputs.sources, inputs.resumed)  # Here it only refuses unusable ones.
        if auto.awaiting_history:
            histories = _find_histories(config, auto, task, inputs.data)
            config, auto = with_histories(config, auto, histories)
        bench = _prepare_bench(config, auto, task, inputs)
        to_save = train.config_to_save(config, config.agent, inputs)

        # Nothing has been written until here, so a refusal leaves the folder as it was.
        run = _start_writing(config, bench, inputs, to_save)
        stack.callback(run.close)
        loggers = train.build_loggers(config, to_save, run, 0, stack)
        bench.inputs = replace(bench.inputs, out=run.working)
        selection = _selection_so_far(run, bench.configs)
        with _recording_a_stop(run):
            policy = _choose(bench, selection, run, budget)
            scores = _score(config, inputs, policy, budget)
            metrics = _keep(bench.run_of(str(selection.winner)), policy, scores, run, loggers)
        budget.warn_if_exceeded()
        result = train.result_of(
            config, run, inputs.data, policy, policy.metadata["updates"], metrics
        )
        return replace(
            result, final_return=scores.get("eval_return"), selection=selection.to_json()
        )


def _find_histories(
    config: TrainConfig, auto: Auto, task: Task, data: TrainingData | None
) -> dict[str, int | None]:
    """Return the history of each candidate that awaits one. A frame stack takes their place."""
    histories: dict[str, int | None] = dict.fromkeys(auto.awaiting_history)
    if config.buffer.frame_stack or data is None:
        return histories
    viewer = _viewer(task, None)
    # The judges will say what is wrong with steps that they cannot take.
    with one_torch_thread(), suppress(InputError):
        steps = JudgedSteps(task.datasets, viewer.signature, gamma=auto.gamma, seed=task.seed)
        history = needed_history(steps, viewer, task.schema)
        histories = dict.fromkeys(histories, history)
        # Past actions hint at such a cause. A clone would learn to read them, and follow its own.
        if histories.get(CLONE) and _suspects_hidden_cause(data, viewer, task, auto.gamma):
            histories[CLONE] = None
    if names := [name for name, length in histories.items() if length]:
        logger.info(
            "The system's next step depends on its past, as with dead time or a noisy sensor. So "
            f"these candidates will remember {history} steps: {listed(names)}."
        )
    return histories


def _suspects_hidden_cause(data: TrainingData, viewer: Policy, task: Task, gamma: float) -> bool:
    """Return whether something that the log leaves out seems to have driven its actions."""
    if data.is_collected:
        return False
    judge = build_judge(
        data,
        data.datasets,
        [viewer],
        schema=task.schema,
        trace=trace_of_cause(data.datasets, data.trained_summaries),
        gamma=gamma,
        seed=task.seed,
        is_choosing=True,
    )
    return judge.suspects_hidden_cause


def _viewer(task: Task, history: int | None) -> Policy:
    """Return an untrained policy, which shows a judge what such candidates take and give."""
    return Policy.for_task(task, [1], history).cpu().requires_grad_(False)


def _prepare_bench(config: TrainConfig, auto: Auto, task: Task, inputs: RunInputs) -> Workbench:
    """Work out once what all candidates share, and refuse data that none could learn from."""
    data, candidates = inputs.data, candidate_configs(config, auto)
    assert data is not None
    facts = train.source_facts(config, inputs, task)
    # The value of a first state says little of a long episode, such as whether it ends in a fall.
    is_long = are_long(data.summary.steps, len(data.summary.episodes.lengths), auto.gamma)
    facts["starts"] = "all" if is_long else None
    viewers = [AgentPlan(candidates[CLONE]).build(task, data).policy.cpu()]
    histories = {AgentPlan(one).history or 0 for one in candidates.values()}
    others = sorted(histories - {viewers[0].history or 0})
    viewers += [_viewer(task, history or None) for history in others]
    for viewer in viewers:
        viewer.metadata.update(facts)
    if not config.resuming:
        data.report_problems()
    if auto.effort != 1:
        logger.info(f"agent.effort={auto.effort:.3g} multiplies each candidate's updates.")
    # Of the sources, a worker needs only a buffer's own sampler and transforms.
    buffers = [one if isinstance(one, ReplayBuffer) else None for one in inputs.sources]
    shared = replace(inputs, resumed=None, earlier=None, sources=buffers, env=None)
    is_trusted = config.trust or not config.resuming
    return Workbench(auto, candidates, shared, task, facts, viewers, is_trusted)


def _start_writing(
    config: TrainConfig, bench: Workbench, inputs: RunInputs, to_save: Node
) -> RunWriter:
    facts = bench.facts | {
        "agent": "Auto",
        "gamma": bench.auto.gamma,
        "frame_stack": config.buffer.frame_stack,
        "max_change": bench.task.max_change,
        "takes_mask": bench.task.takes_mask,
    }
    run = train.open_writer(config, bench.task, facts, inputs, to_save)
    run.start(0, first_row=0)
    return run


def _selection_so_far(run: RunWriter, candidates: Mapping[str, TrainConfig]) -> Selection:
    """Return what a resumed run has decided. What it decided for lack of time is open again."""
    earlier = Selection.load(run.working.selection_file, candidates)
    if earlier is not None and not earlier.was_short_of_time:
        return earlier
    records = []
    for name, config in candidates.items():
        plan = AgentPlan(config)
        records.append(CandidateRecord(name, plan.name, config.train.steps or 0, plan.history))
    return Selection(records)


def _choose(bench: Workbench, selection: Selection, run: RunWriter, budget: Budget) -> Policy:
    """Hold the contest, unless it is decided already, and return the winner's policy."""
    if selection.winner is not None:
        logger.info("The run has made its choice, and had all the time that it needed.")
        return bench.policy_of(selection.winner)

    def save() -> None:
        with run.saving():
            selection.save(run.working.selection_file)

    save()
    with JobPool(bench, min(usable_cores(), len(bench.configs) + 2)) as pool:
        policy = Contest(bench, pool, selection, budget, save).decide()
    save()
    return policy


def _score(
    config: TrainConfig, inputs: RunInputs, policy: Policy, budget: Budget
) -> dict[str, float]:
    """Score the chosen policy in the run's environment, if it has one and there is time."""

    def look_at_clock(episodes_done: int) -> None:
        if episodes_done < episodes and time.monotonic() > budget.scoring_ends:
            raise OutOfTime

    episodes = config.train.eval_episodes or train.DEFAULT_EVAL_EPISODES
    if inputs.env is None and config.train.eval_episodes is not None:
        logger.warning("With no environment, nothing is evaluated: train.eval_episodes is unused.")
    if inputs.env is None or config.train.eval_every == 0:
        return {}
    try:
        return inputs.env.scorer(episodes, look_at_clock)(policy)
    except OutOfTime:
        logger.info(f"{budget} left no time to score the policy. `rbtool evaluate` does that.")
    except Exception as error:  # The policy is worth more than its score.
        logger.warning(f"The environment failed with {error!r}, so the policy has no score.")
    return {}


def _keep(
    winner: Run,
    policy: Policy,
    scores: Mapping[str, float],
    run: RunWriter,
    loggers: Sequence[Logger],
) -> dict[str, float]:
    """Make the winner's policy and metrics the run's own, and return the last of those metrics."""
    updates = policy.metadata["updates"]
    run.facts |= cast(RunFacts, {fact: policy.metadata[fact] for fact in _FACTS_OF_THE_WINNER})
    policy.metadata.update(run.facts)
    rows = {
        int(row["step"]): {name: float(row[name]) for name in row if row[name] and name != "step"}
        for row in winner.metrics()
        if int(row["step"]) <= updates
    }
    rows[updates] = rows.get(updates, {}) | dict(scores)
    with uninterrupted():
        run.resume(None)  # This forgets the score of any earlier choice.
        for step, metrics in rows.items():
            run.log(step, metrics, policy)
        run.save("finished", updates, policy, None)
    for own in loggers:
        for step, metrics in rows.items():
            own.log(step, metrics)
    return {name: value for metrics in rows.values() for name, value in metrics.items()}


@contextmanager
def _recording_a_stop(run: RunWriter) -> Iterator[None]:
    """Record an interrupt or a failure. The candidates have saved themselves."""
    try:
        yield
    except KeyboardInterrupt:
        if run.status == "running":
            run.mark_interrupted()
            logger.info(f"No policy is chosen yet. To go on: {resuming(run.working)}")
        raise
    except Exception as error:
        if run.status == "running":
            with suppress(OSError):  # The first error is the one to tell.
                run.mark_failed(0)
                if isinstance(error, InputError):
                    run.discard()
        raise
