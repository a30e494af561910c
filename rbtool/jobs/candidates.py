"""The contest of `agent=auto`: candidates train and are judged in rounds, within a budget.

`Contest` plans the jobs, in the process of the command. `Workbench` does them, in each worker.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from rbtool.config.auto import Auto
from rbtool.config.schemas import TrainConfig
from rbtool.config.training import AgentPlan, Schedule
from rbtool.errors import InputError, WorkerError
from rbtool.evaluation.judge.estimator import Deadline
from rbtool.evaluation.judge.hidden_causes import trace_of_cause
from rbtool.evaluation.judge.judge import Candidate, Judge
from rbtool.jobs.evaluate import build_judge
from rbtool.jobs.train import RunInputs, start_training
from rbtool.models.policy import Policy
from rbtool.models.run_facts import RunFacts
from rbtool.models.signature import Task
from rbtool.models.state import all_seeded
from rbtool.progress import Progress
from rbtool.training.budget import Budget, part_way
from rbtool.training.loop import fit
from rbtool.training.run import Run
from rbtool.training.selection import CLONE, Selection, Standing, standing
from rbtool.training.workers import JobPool, OutOfTime, TimedJob

Role: TypeAlias = Literal["choosing", "closing"]
Findings: TypeAlias = dict[str, tuple[Standing, dict[str, Any]]]
"""For each judged candidate, its standing and its verdict as JSON."""

# Each is the most that a step may take of the time that is left when it begins.
_FIRST_TRAINING, _FIRST_JUDGING, _LAST_TRAINING, _LAST_JUDGING = 0.4, 0.35, 0.5, 0.5
_CLONING, _CHOOSING_JUDGE = 0.2, 0.75
_JUDGES_LEARNING = 0.6
"""A judge stops learning after this share of a job's time, and has the rest to run policies."""
_LEAST_SECONDS_TO_CLONE = 2.0


class _NoJudgeError(Exception):
    """Nothing can be chosen without a judge. The message says why there is none."""


class Contest:
    """Trains and judges the candidates of one run, and fills in its `Selection`.

    Args:
        save: Writes the selection as it stands.
    """

    def __init__(
        self,
        bench: "Workbench",
        pool: JobPool,
        selection: Selection,
        budget: Budget,
        save: Callable[[], None],
    ) -> None:
        self._bench, self._pool, self._selection = bench, pool, selection
        self._budget, self._save = budget, save
        self._policies: dict[str, Policy] = {}
        """Each candidate's policy as it was last judged."""
        self._progress = Progress("Choosing", None, "jobs")

    def decide(self) -> Policy:
        """Go through the rounds, and return the winner's policy."""
        selection, auto = self._selection, self._bench.auto
        with self._progress:
            self._start()
            try:
                if selection.finalists is None:
                    self._round(auto.first_share, _FIRST_TRAINING, _FIRST_JUDGING)
                    selection.drop_all_but(auto.finalists)
                    self._save()
                if self._pool.size == 1:  # The last round would leave it no time.
                    self._wait([self._judges["closing"]])
                self._round(1.0, _LAST_TRAINING, _LAST_JUDGING)
                selection.choose(self._policies)
                self._close()
            except _NoJudgeError as error:
                self._pool.wait([self._cloning], lambda: None)
                for one in selection.candidates:
                    if one.bound is not None:  # It may be ahead of the clone.
                        one.reason = one.reason or "its figure could not be checked"
                selection.keep(CLONE, str(error))
        assert selection.winner is not None
        policy = self._policy(selection.winner)
        selection[selection.winner].updates = policy.metadata["updates"]
        selection.was_short_of_time |= any(job.state == "late" for job in self._pool.jobs)
        return policy

    def _start(self) -> None:
        """Submit the jobs that wait for no other. Each judge stays in the worker that fits it."""
        submit, budget = self._pool.submit, self._budget
        cloning = partial(Workbench.clone, work_ends=budget.work_ends)
        self._cloning = submit(TimedJob(CLONE, cloning, math.inf))
        limits: dict[Role, float] = {
            "choosing": budget.after(_CHOOSING_JUDGE),
            "closing": budget.work_ends,
        }
        self._judges = {
            role: submit(
                TimedJob(
                    f"{role} judge",
                    partial(Workbench.fit_judge, role=role),
                    limit,
                    worker=0 if role == "choosing" else self._pool.size - 1,
                    is_spare=role == "closing",
                )
            )
            for role, limit in limits.items()
        }

    def _round(self, share: float, to_train: float, to_judge: float) -> None:
        """Train the rivals to a share of their updates, and judge them beside the clone."""
        selection, limit = self._selection, self._budget.after(to_train)
        wanted = {one.name: self._bench.updates_at(share, one.name) for one in selection.rivals}
        for _ in range(2):  # One that had to make way for the others gets what time they left.
            wanted = self._train(wanted, limit)
        self._wait([self._cloning, self._judges["choosing"]])
        clone = self._policy(CLONE)
        is_cloned = clone.metadata["updates"] >= selection[CLONE].planned_updates
        selection.was_short_of_time |= bool(wanted) or not is_cloned

        ranked = sorted(selection.rivals, key=lambda one: one.rank)
        trained = (one.name for one in ranked if self._bench.run_of(one.name).has_policy())
        policies = {name: self._bench.policy_of(name) for name in trained}
        # The clone's bound is needed first. Later, only a new judge or simulator can change it.
        if selection[CLONE].bound is None:
            policies = {CLONE: clone} | policies
        elif CLONE not in self._policies or selection[CLONE].method == "model":
            policies[CLONE] = clone
        job = self._judge("choosing", policies, self._budget.after(to_judge))
        if job.failure:
            raise _NoJudgeError(f"No candidate could be judged. {_explain(job)}")
        for name, found in self._findings(job).items():
            self._policies[name] = policies[name]
            selection[name].take(policies[name].metadata["updates"], *found)
        if not self._policies:
            raise _NoJudgeError(f"{self._budget} left no time to judge the candidates.")

    def _train(self, wanted: Mapping[str, int], limit: float) -> dict[str, int]:
        """Train candidates up to so many updates, and return those that are still short of them."""
        jobs = {
            name: self._pool.submit(
                TimedJob(name, partial(Workbench.train, name=name, updates=updates), limit)
            )
            for name, updates in wanted.items()
        }
        self._wait(jobs.values())
        short = {}
        for name, job in jobs.items():
            if job.failure:
                record = self._selection[name]
                record.status = "left out" if job.failure.is_bad_input else "failed"
                record.reason = _cause(job)
            elif (job.result or 0) < wanted[name]:
                short[name] = wanted[name]
        return short

    def _close(self) -> None:
        """Judge the winner on the held-out steps, if that judge is ready in time."""
        winner, job = str(self._selection.winner), self._judges["closing"]
        self._wait([job])
        if job.state == "done":
            job = self._judge("closing", {winner: self._policy(winner)}, self._budget.work_ends)
        if not job.failure and (findings := self._findings(job)):
            self._selection.close(findings[winner][1])
        else:
            cause = _explain(job) if job.failure else f"{self._budget} left no time for it."
            self._selection.reason = (
                f"{self._selection.reason} There is no closing verdict. {cause}"
            )

    def _judge(self, role: Role, policies: Mapping[str, Policy], limit: float) -> TimedJob:
        work = partial(Workbench.judge, role=role, policies=policies)
        job = TimedJob(f"judging {', '.join(policies)}", work, limit, self._judges[role].worker)
        self._wait([self._pool.submit(job)])
        return job

    def _findings(self, job: TimedJob) -> Findings:
        findings, was_hurried = job.result or ({}, True)
        self._selection.was_short_of_time |= was_hurried
        return dict(findings)

    def _policy(self, name: str) -> Policy:
        if name == CLONE and (failure := self._cloning.failure):
            if failure.is_bad_input:
                raise InputError(failure.summary)
            raise WorkerError(f"The clone's training {failure.summary}.\n{failure.traceback}")
        return self._policies.get(name) or self._bench.policy_of(name)

    def _wait(self, jobs: Collection[TimedJob]) -> None:
        self._pool.wait(jobs, self._look)
        self._look()

    def _look(self) -> None:
        """Show progress, and give up as soon as the rest of the work would be in vain."""
        jobs = self._pool.jobs
        running = "; ".join(job.label for job in jobs if job.state == "running")
        planned = len(self._selection.candidates) + self._bench.auto.finalists + 5
        self._progress.update(sum(job.is_over for job in jobs), running, max(planned, len(jobs)))
        if self._cloning.failure:
            self._policy(CLONE)
        choosing, closing = self._judges.values()
        if choosing.failure:
            raise _NoJudgeError(f"No candidate could be judged. {_explain(choosing)}")
        if choosing.state == "late":
            raise _NoJudgeError(f"{self._budget} left no time to fit a judge.")
        if closing.failure and closing.failure.is_bad_input:
            raise _NoJudgeError(f"The held-out part cannot be judged on. {_explain(closing)}")


def _cause(job: TimedJob) -> str:
    """Say why a candidate failed, without the advice that is meant for a run of its own."""
    assert job.failure is not None
    return job.failure.summary.removeprefix("raised JobError: ").partition(". ")[0].rstrip(".")


def _explain(job: TimedJob) -> str:
    assert job.failure is not None
    return job.failure.summary if job.failure.is_bad_input else f"The judge {job.failure.summary}."


@dataclass
class Workbench:
    """All that a worker needs, which includes no environment. Its methods are the jobs."""

    auto: Auto
    configs: Mapping[str, TrainConfig]
    inputs: RunInputs
    """Those of the whole run, with the folder in which it works as `out`."""
    task: Task
    facts: RunFacts
    viewers: Sequence[Policy]
    """An untrained policy with each history, to show the judges what the candidates take."""
    is_trusted: bool
    """Whether a candidate's file may be unpickled, as when this very command wrote it."""
    _judges: dict[Role, Judge] = field(default_factory=dict)

    def run_of(self, name: str) -> Run:
        return self.inputs.out.candidate(name)

    def policy_of(self, name: str) -> Policy:
        return self.run_of(name).policy(trust=self.is_trusted)

    def updates_at(self, share: float, name: str) -> int:
        """Return how many updates a candidate should have by a round for this share of them."""
        config = self.configs[name]
        # An agent that models the log would have to learn its model again after a pause.
        goes_at_once = "log" in AgentPlan(config).needs
        return math.ceil((1 if goes_at_once else share) * (config.train.steps or 0))

    def clone(self, _: float, work_ends: float) -> int:
        """Train the clone in full, and for a moment even if the budget is spent."""
        stop_by = max(part_way(work_ends, _CLONING), time.monotonic() + _LEAST_SECONDS_TO_CLONE)
        return self.train(stop_by, CLONE, self.configs[CLONE].train.steps or 0)

    def train(self, stop_by: float, name: str, updates: int) -> int:
        """Bring a candidate's own run up to so many updates, and return how many it has."""
        run, config = self.run_of(name), self.configs[name]
        resumed = run.checkpoint() if run.has_checkpoint else None
        if resumed and resumed.step >= updates and run.has_policy():
            return resumed.step
        if resumed is None:
            run.delete()
        config = replace(config, out=run.path, resuming=resumed is not None)
        assert self.inputs.data is not None and config.train.steps is not None
        inputs = replace(
            self.inputs,
            out=run,
            resumed=resumed,
            earlier=resumed,
            data=replace(self.inputs.data, held_out=(), whole=()),
            schedule=Schedule(config.train.steps),
        )
        with all_seeded(config.seed), ExitStack() as stack:
            plan = AgentPlan(config)
            _, trainer, writer = start_training(config, plan, self.task, inputs, self.facts, stack)
            trainer.steps, trainer.deadline, writer.draws_curves = updates, stop_by, False
            try:
                fit(trainer, writer, config.train.checkpoint_every, shows_progress=False)
            except OutOfTime:
                # In the midst of an update the agent is no state to save, but its policy is sound.
                if trainer.step:
                    writer.save("interrupted", trainer.step, trainer.agent.policy, None)
        return trainer.step

    def fit_judge(self, stop_by: float, role: Role) -> None:
        """Fit the judge that chooses, or the one that `evaluate` fits to the held-out steps."""
        data = self.inputs.data
        assert data is not None
        if role == "closing":
            judged, seed, trace = data.held_out, 0, trace_of_cause(data.whole, data.summaries)
        else:
            # With a seed of its own, its simulator shares no resample with a candidate's.
            seed = int(np.random.SeedSequence(self.task.seed).spawn(1)[0].generate_state(1)[0])
            judged, trace = data.datasets, trace_of_cause(data.datasets, data.trained_summaries)
        judge = build_judge(
            data,
            judged,
            self.viewers,
            schema=self.task.schema,
            trace=trace,
            gamma=self.auto.gamma,
            seed=seed,
            starts=self.facts["starts"],
            is_choosing=role == "choosing",
            deadline=Deadline(part_way(stop_by, _JUDGES_LEARNING)),
        )
        judge.prepare()
        self._judges[role] = judge

    def judge(
        self, stop_by: float, role: Role, policies: Mapping[str, Policy]
    ) -> tuple[Findings, bool]:
        """Judge as many policies as time allows, and also return whether it was short."""
        if role not in self._judges:  # It was lost with a process that a candidate killed.
            self.fit_judge(stop_by, role)
        judge, findings = self._judges[role], Findings()
        judge.deadline.moment = part_way(stop_by, _JUDGES_LEARNING)
        fine = self.auto.overreach_fine
        candidates = [
            Candidate(policy, name, was_trained_on=role == "choosing", needs_overreach=fine > 0)
            for name, policy in policies.items()
        ]
        with suppress(OutOfTime):
            for position, verdict in judge.each_verdict(candidates):
                findings[candidates[position].name] = standing(verdict, fine), verdict.to_json()
            return findings, judge.deadline.was_reached
        return findings, True
