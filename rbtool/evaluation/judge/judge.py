"""The judge, which checks a log once and then gives verdicts on policies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rbtool.evaluation.judge import doubts
from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.effects import Effects, require_known_names
from rbtool.evaluation.judge.estimator import Deadline, Method, OnProgress
from rbtool.evaluation.judge.grounds import Grounds
from rbtool.evaluation.judge.hidden_causes import doubt_about_actions, refutes_plan
from rbtool.evaluation.judge.methods import Methods
from rbtool.evaluation.judge.model_based import ModelEstimator
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.judge.verdict import Verdict
from rbtool.logs.schema import Schema
from rbtool.models.identification import stated_inputs
from rbtool.models.policy import Policy
from rbtool.models.state import seeded


class Candidate(NamedTuple):
    """A policy to judge."""

    policy: Policy
    name: str
    """This is only for showing progress."""
    was_trained_on: bool = False
    """Whether it learned from the judged steps, and so may have fitted their noise."""
    needs_overreach: bool = False
    """Whether its estimate should have an `overreach` even if no simulator gives its value."""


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
        self._methods = methods = Methods(
            steps,
            policies,
            schema,
            asked=method,
            suspects_memory=bool(trace),
            is_choosing=is_choosing,
            on_progress=on_progress,
            deadline=self.deadline,
        )
        self.estimator = methods.estimator
        self.model = self.estimator if isinstance(self.estimator, ModelEstimator) else None
        """The estimator, if it is the one that has a simulator."""

        viewer = max(policies, key=lambda policy: policy.frame_stack or 1).without_memory()
        self.effects = Effects.learn(steps, viewer, methods.memory)
        names = steps.measurement_names
        is_planned = bool(steps.planned_names) and not refutes_plan(trace)
        grounds = Grounds(
            method=self.estimator.method,
            is_randomised=is_collected or steps.has_propensities or is_planned,
            is_planned=is_planned,
            has_known_effects=self.effects.bear_out(schema.effects or {}),
        )
        self.grounds = _with_simulator(grounds, self.model, names) if self.model else grounds
        trusted = methods.trusted_model
        self._doubts_about_log = [
            # Propensities correct a lasting cause only in part, so its trace still counts.
            doubt_about_actions(steps, viewer, trace, trusted, is_collected or is_planned),
            doubts.MIXED_SYSTEMS if trusted and trusted.simulator.episodes_differ() else None,
            doubts.few_episodes(steps),
            doubts.short_episodes(steps, self.effects),
            doubts.contradicted_effects(self.effects, schema.effects or {}),
            doubts.contradicted_inputs(
                self.effects, [names[n] for n in stated_inputs(schema, steps)]
            ),
        ]
        self._logged_risk = steps.runs.risk()
        self._limits = methods.limit_check()

    @property
    def suspects_hidden_cause(self) -> bool:
        return any(doubt and doubt.kind == "unobserved_cause" for doubt in self._doubts_about_log)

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
        with seeded(self.steps.seed):  # A user's network may draw random numbers.
            return self._verdict(*candidate)

    def _verdict(
        self, policy: Policy, name: str, was_trained_on: bool, needs_overreach: bool
    ) -> Verdict:
        estimator = self._methods.estimator_for(policy)
        estimate = estimator.estimate(policy, name, was_trained_on)
        if needs_overreach and not self.model and (trusted := self._methods.trusted_model):
            estimate = estimate._replace(overreach=trusted.overreach(policy, name))
        limits = self._limits.findings(policy)
        checks = [
            doubts.unsupported_actions(estimate),
            doubts.unseen_states(estimate),
            doubts.not_converged(estimate),
            doubts.poor_model(estimate),
            *self._doubts_about_log,
            self._methods.doubt_about_memory(policy),
            *(one.doubt for one in limits),
        ]
        return Verdict(
            steps=self.steps,
            estimate=estimate,
            doubts=[doubt for doubt in checks if doubt],
            effects=self.effects,
            grounds=replace(self.grounds, method=estimator.method),
            logged_risk=self._logged_risk,
            limits=limits,
        )

    def _stages(self) -> int:
        return self.model.stages if self.model else 0


def _with_simulator(grounds: Grounds, estimator: ModelEstimator, names: Sequence[str]) -> Grounds:
    return replace(
        grounds,
        memory=estimator.structure.memory,
        controller_memory=estimator.controller.memory,
        inputs=[names[column] for column in estimator.structure.inputs],
        drifts=estimator.structure.drifts,
        uses_formula=estimator.system.formula is not None,
    )
