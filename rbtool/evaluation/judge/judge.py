"""The judge, which chooses a method for a log and then gives verdicts on policies."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rbtool.errors import InputError
from rbtool.evaluation.judge import doubts
from rbtool.evaluation.judge.doubly_robust import (
    DoublyRobustEstimator,
    memory_of_table,
    prefers_doubly_robust,
    why_not_doubly_robust,
)
from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.effects import Effects, require_known_names
from rbtool.evaluation.judge.estimator import Deadline, Estimator, Method, OnProgress
from rbtool.evaluation.judge.fitted_q import FittedQEstimator
from rbtool.evaluation.judge.grounds import Grounds
from rbtool.evaluation.judge.hidden_causes import doubt_about_actions, refutes_plan
from rbtool.evaluation.judge.limit_checks import LimitCheck
from rbtool.evaluation.judge.memory_checks import forgetful_method
from rbtool.evaluation.judge.model_based import ModelEstimator, why_no_model
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.judge.verdict import Verdict
from rbtool.logs.schema import Schema
from rbtool.models.identification import stated_inputs
from rbtool.models.policy import Policy
from rbtool.models.system import NO_MEMORY, Memory

logger = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """A policy to judge."""

    policy: Policy
    name: str
    """This is only for showing progress."""
    was_trained_on: bool = False
    """Whether it learned from the judged steps, and so may have fitted their noise."""


class Judge:
    """Judges policies on one log, all by one method and on the same resamples.

    Args:
        policies: Policies like those that will be judged. Only what they take and give matters.
        schema: Has what the user knows: the reward's formula, limits, inputs and effects.
        trace: What `hidden_causes.trace_of_cause` found in the data that the steps are from.
        is_collected: Whether rbtool collected the data, so that nothing hidden drove its actions.
        is_choosing: Whether the verdicts serve to pick among policies that differ little. A rough
            simulator cannot rank those, and then only checks their overreach and the limits.
        deadline: After it, fits are left as they are, and a verdict doubts any that are unsettled.
    """

    def __init__(
        self,
        steps: JudgedSteps,
        policies: Sequence[Policy],
        *,
        schema: Schema,
        method: Method | None,
        trace: Doubt | None,
        is_collected: bool,
        on_progress: OnProgress,
        is_choosing: bool = False,
        deadline: Deadline | None = None,
    ) -> None:
        require_known_names(schema.effects or {}, steps)
        self.steps, self.deadline = steps, deadline or Deadline()
        self.estimator, memory, set_aside = _choose(
            steps, policies, method, schema, bool(trace), is_choosing, on_progress, self.deadline
        )
        self._lookout = set_aside if is_choosing else None
        self.model = model = self.estimator if isinstance(self.estimator, ModelEstimator) else None
        """The estimator, if it is the one that has a simulator."""

        viewer = max(policies, key=lambda policy: policy.frame_stack or 1).without_memory()
        self.effects = Effects.learn(steps, viewer, memory)
        names = steps.measurement_names
        is_planned = bool(steps.planned_names) and not refutes_plan(trace)
        grounds = Grounds(
            method=self.estimator.method,
            is_randomised=is_collected or steps.has_propensities or is_planned,
            is_planned=is_planned,
            has_known_effects=self.effects.bear_out(schema.effects or {}),
        )
        self.grounds = _with_simulator(grounds, model, names) if model else grounds
        learned = model or self._lookout
        self._doubts_about_log = [
            # Propensities correct a lasting cause only in part, so its trace still counts.
            doubt_about_actions(steps, viewer, trace, learned, is_collected or is_planned),
            doubts.MIXED_SYSTEMS if learned and learned.simulator.episodes_differ() else None,
            doubts.few_episodes(steps),
            doubts.short_episodes(steps, self.effects),
            doubts.contradicted_effects(self.effects, schema.effects or {}),
            doubts.contradicted_inputs(
                self.effects, [names[n] for n in stated_inputs(schema, steps)]
            ),
        ]
        self._unsimulated_memory = NO_MEMORY if model else memory
        self._inputs = set_aside.structure.inputs if set_aside else ()
        self._logged_risk = steps.runs.risk()

        robust = self.estimator if isinstance(self.estimator, DoublyRobustEstimator) else None
        # Without a discount, a value needs no runs, but a limit still does.
        lacks_runs = robust and steps.is_one_step and steps.continues.any()
        if schema.limits and lacks_runs and not why_no_model(steps, policies):
            set_aside = ModelEstimator(steps, schema, bool(trace), on_progress, self.deadline)
        if schema.limits and not learned and set_aside and set_aside.reproduces_log():
            learned = set_aside
        self._limits = LimitCheck(
            schema.limits, steps, learned, _why_no_simulator(steps, policies, set_aside), robust
        )

    def prepare(self) -> None:
        """Do ahead of time the learning that the first verdict would begin with."""
        if self.model:
            self.model.prepare()

    def verdicts(self, candidates: Sequence[Candidate]) -> list[Verdict]:
        """Judge several policies. If one makes the simulator learn more, all get the better one."""
        return list(dict(self.each_verdict(candidates)).values())

    def each_verdict(self, candidates: Sequence[Candidate]) -> Iterator[tuple[int, Verdict]]:
        """Yield each candidate's position and verdict, and again where that has become stale."""
        stages = [-1] * len(candidates)
        while stale := [n for n, seen in enumerate(stages) if seen < self._stages()]:
            position = stages.index(-1) if -1 in stages else stale[0]
            yield position, self.verdict(candidates[position])
            stages[position] = self._stages()

    def verdict(self, candidate: Candidate) -> Verdict:
        estimate = self.estimator.estimate(*candidate)
        if self._lookout:
            overreach = self._lookout.overreach(candidate.policy, candidate.name)
            estimate = estimate._replace(overreach=overreach)
        limits = self._limits.findings(candidate.policy)
        checks = [
            doubts.unsupported_actions(estimate),
            doubts.unseen_states(estimate),
            doubts.not_converged(estimate),
            doubts.poor_model(estimate),
            *self._doubts_about_log,
            forgetful_method(self.steps, candidate.policy, self._unsimulated_memory, self._inputs),
            *(one.doubt for one in limits),
        ]
        return Verdict(
            steps=self.steps,
            estimate=estimate,
            doubts=[doubt for doubt in checks if doubt],
            effects=self.effects,
            grounds=self.grounds,
            logged_risk=self._logged_risk,
            limits=limits,
        )

    def _stages(self) -> int:
        return self.model.stages if self.model else 0


def _choose(
    steps: JudgedSteps,
    policies: Sequence[Policy],
    method: Method | None,
    schema: Schema,
    has_trace: bool,
    is_choosing: bool,
    on_progress: OnProgress,
    deadline: Deadline,
) -> tuple[Estimator, Memory, ModelEstimator | None]:
    """Return the estimator, the system's memory, and any simulator that was set aside."""
    reason = why_no_model(steps, policies)
    if method == "model" and reason:
        raise InputError(f"--method model cannot be used, since {reason}. Use --method fqe.")
    if method == "dr" and (unfit := why_not_doubly_robust(steps, policies)):
        raise InputError(f"--method dr cannot be used, since {unfit}. Leave --method out.")
    if method == "dr" or (method is None and prefers_doubly_robust(steps, policies)):
        memory = NO_MEMORY if reason or steps.is_one_step else memory_of_table(steps)
        if method or not memory:
            return DoublyRobustEstimator(steps, on_progress), memory, None

    # Even for another method, a first simulator shows whether the system has a memory.
    model = None if reason else ModelEstimator(steps, schema, has_trace, on_progress, deadline)
    memory = model.structure.memory if model else NO_MEMORY
    if model and method != "fqe":
        if method or memory:
            return model, memory, None
        if is_choosing and model.is_rough():
            reason = "the simulator is too rough to rank policies"
        elif model.reproduces_log():
            return model, memory, None
    if method is None:
        logger.info(f"Fitted Q evaluation is used, since {reason or doubts.POOR_MODEL}.")
    return FittedQEstimator(steps, on_progress, deadline), memory, model


def _why_no_simulator(
    steps: JudgedSteps, policies: Sequence[Policy], set_aside: ModelEstimator | None
) -> str:
    """Say what would keep a judge from running policies, if it has no simulator to trust."""
    if set_aside:
        return doubts.POOR_MODEL
    if reason := why_no_model(steps, policies):
        return f"that takes a simulator, and {reason}"
    return "that takes a simulator, which only --method model has"


def _with_simulator(grounds: Grounds, estimator: ModelEstimator, names: Sequence[str]) -> Grounds:
    return replace(
        grounds,
        memory=estimator.structure.memory,
        controller_memory=estimator.controller.memory,
        inputs=[names[column] for column in estimator.structure.inputs],
        drifts=estimator.structure.drifts,
        uses_formula=estimator.system.formula is not None,
    )
