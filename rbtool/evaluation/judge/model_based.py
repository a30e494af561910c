"""Valuing a policy by running it in a simulator that was learned from the log.

The logged controller is learned too, and runs in the same simulator under the same disturbances.
That gives the data's value. Both are learned in stages of growing length, until the values no
longer change. Two checks then look for an error that all the fits share: how well the simulator
predicts held-out stretches of the log, and what a second method says.
"""

import copy
import itertools
import math
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import (
    Deadline,
    Disagreement,
    Estimate,
    Method,
    OnProgress,
    Valuation,
)
from rbtool.evaluation.judge.logged_controller import Driver, LoggedController
from rbtool.evaluation.judge.logged_runs import Outcomes
from rbtool.evaluation.judge.second_opinion import second_opinion
from rbtool.evaluation.judge.simulated_runs import (
    RunSummary,
    policy_driver,
    simulate,
    summarise_runs,
)
from rbtool.evaluation.judge.steps import RESAMPLES, JudgedSteps
from rbtool.evaluation.judge.support import Support
from rbtool.logs.schema import Schema
from rbtool.models.bootstrap import Scaling, evenly_drawn
from rbtool.models.identification import learn_simulator, why_no_simulator
from rbtool.models.logged_steps import is_beyond_log
from rbtool.models.policy import Policy
from rbtool.models.simulator import STAGES, Simulator

PRESENT_SHARE = 0.1
"""A system that drifts is valued as it was in this last share of the log."""

_RUNS = 128
"""How many runs each member makes."""
_FINEST_SHARE = 0.005
_UNSETTLED = 2
"""A last change widens the interval. One of so many times a harmless size rules out a verdict."""
_STAGES_TO_REPRODUCE = 3
_FEWEST_STAGES = 2
"""An estimate takes two stages to show how much it still changes."""
_SECOND_OPINION_ROWS = 24_000


class _Stage(NamedTuple):
    """The simulator after a stage of learning, and how the logged controller fares in it."""

    simulator: Simulator
    data_value: Valuation
    outside_share: float
    """The share of its time that even the logged controller spends beyond the logged states."""
    overreach: float
    miss: Disagreement
    """By how much the log's held-out stretches are worth more than the simulator predicts."""
    reproduces_log: bool


def why_no_model(steps: JudgedSteps, policies: Sequence[Policy]) -> str | None:
    """Return the reason why these policies cannot be run in a simulator, if there is one."""
    return next(filter(None, (why_no_simulator(steps, one.signature) for one in policies)), None)


class ModelEstimator:
    """Values policies in one simulator, which learns only as long as some estimate needs.

    Args:
        suspects_memory: Whether the log shows signs that its controller had a memory.
    """

    method: Method = "model"

    def __init__(
        self,
        steps: JudgedSteps,
        schema: Schema,
        suspects_memory: bool,
        on_progress: OnProgress,
        deadline: Deadline,
    ) -> None:
        self._steps, self._on_progress = steps, on_progress
        self._deadline, self._stage_seconds = deadline, 0.0
        self._generator = torch.Generator().manual_seed(steps.seed)
        self._blocks = torch.from_numpy(steps.block[steps.sequence])
        self.folds = steps.folds(RESAMPLES, self._generator)
        on_update = partial(on_progress, "Learning the system")
        self.simulator = learn_simulator(
            steps, schema, self.folds, self._generator, STAGES[0], on_update
        )
        """The simulator, as far as it has learned by now."""
        self.system, self.structure = self.simulator.steps, self.simulator.structure
        self._may_remember = suspects_memory or bool(self.structure.memory)
        self._stages: list[_Stage] = []
        self._reward_size = Scaling.of(steps.reward).std.item()

        self._is_start = torch.from_numpy(np.isin(steps.sequence, steps.start_rows))
        is_late = self.system.time >= self.system.time[self._is_start].quantile(1 - PRESENT_SHARE)
        self._is_start &= is_late | (not self.structure.drifts)
        starts = self._is_start.nonzero()[:, 0]
        # An even draw of the starts is a fair one, if they are in order of their outcome.
        outcomes = steps.runs.outcomes(steps.sequence[starts], steps.runs.opening_steps).returns
        starts = starts[np.argsort(outcomes, kind="stable")]
        self.starts = starts[evenly_drawn(steps.weights(steps.sequence[starts]), _RUNS)]
        """The [members, runs] rows of `system` at which the runs begin."""

    @property
    def stages(self) -> int:
        """How many stages of learning it has gone through."""
        return len(self._stages)

    @cached_property
    def controller(self) -> LoggedController:
        given = self.system, self._steps.signature.actions, self.folds, self._generator
        first = LoggedController(*given)
        self._teach(first, STAGES[0])
        if self._may_remember and (remembering := first.with_memory()) is not first:
            self._teach(remembering, 2 * STAGES[0])
            return remembering
        return first

    def estimate(self, policy: Policy, name: str, was_trained_on: bool = False) -> Estimate:
        steps = self._steps
        expected_length = 1 / (1 - steps.gamma * steps.continues.double().mean().item())
        negligible = 0.01 * self._reward_size * expected_length
        earlier: Array = np.full(2, np.inf)
        is_reproducible = self.reproduces_log()
        first = max(0, len(self._stages) - 2)
        for number in itertools.takewhile(self._has_time_for, range(first, len(STAGES))):
            stage = self._stage(number)
            latest = self._stages[number - 1 : number + 1]
            if number == first or any(one.simulator.uses_network for one in latest):
                drive = policy_driver(policy, steps, self.starts)
                own = self._run(stage.simulator, drive, f"Running {name}")
            # The policy's values are in the first row, and the data's in the second.
            values = np.stack([own.values, stage.data_value.refits])
            means, spreads = values.mean(axis=1), values.std(axis=1, ddof=1)
            change, earlier = np.abs(means - earlier), means
            harmless = np.maximum(spreads, max(negligible, 0.03 * abs(means[0] - means[1])))
            if (change <= harmless).all() and (stage.reproduces_log or not is_reproducible):
                break
        second = self._second_opinion(stage.simulator, policy)
        is_linear = stage.simulator.is_linear and self.system.formula is not None
        # However well the simulators agree, their runs are finite and their ends are approximate.
        finest = _FINEST_SHARE * (
            abs(means[0]) if steps.can_end else self._reward_size * steps.horizon
        )
        return Estimate(
            policy=Valuation(values[0], finest).widened(
                change[0], stage.miss.beyond(1), second.beyond(2)
            ),
            data=stage.data_value.widened(change[1]),
            converged=bool((change <= _UNSETTLED * harmless).all()),
            outside_share=max(0.0, own.outside_share - stage.outside_share),
            unsupported_share=self._support.untried_share(
                own.states, own.actions, is_linear=is_linear
            ),
            extreme_share=is_beyond_log(own.actions).float().mean().item(),
            overreach=max(0.0, own.overreach - stage.overreach),
            risk=own.risk,
            log_check=stage.miss,
            second_opinion=second,
            reproduces_log=is_reproducible,
        )

    def reproduces_log(self) -> bool:
        """Return whether the learned controller, in the simulator, earns what the log shows."""
        stages = itertools.takewhile(self._has_time_for, range(len(STAGES[:_STAGES_TO_REPRODUCE])))
        return any(self._stage(number).reproduces_log for number in stages)

    def is_rough(self) -> bool:
        """Return whether the simulator's networks are too unsure to show small differences."""
        simulator = self._stage(_FEWEST_STAGES - 1).simulator
        return simulator.sureness(torch.Generator().manual_seed(self._steps.seed)).roughness > 1

    def overreach(self, policy: Policy, name: str) -> float:
        """Return `Estimate.overreach` alone, from the simulator as it is."""
        stage = self._stages[-1]
        drive = policy_driver(policy, self._steps, self.starts)
        own = self._run(stage.simulator, drive, f"Running {name}")
        return max(0.0, own.overreach - stage.overreach)

    def prepare(self) -> None:
        """Go through the stages that any estimate needs."""
        self.reproduces_log()
        self._stage(_FEWEST_STAGES - 1)

    def controller_driver(self, rows: Tensor) -> Driver:
        return self.controller.driver(rows, torch.Generator().manual_seed(self._steps.seed + 1))

    @cached_property
    def _support(self) -> Support:
        is_sound = self.system.weight > 0
        generator = torch.Generator().manual_seed(self._steps.seed)
        return Support(
            self.system.state[is_sound],
            self.system.action[is_sound],
            generator,
            amounts=self._steps.signature.actions.amounts,
        )

    def _teach(self, controller: LoggedController, updates: int) -> None:
        controller.learn(updates // 2, partial(self._on_progress, "Learning the logged controller"))

    def _has_time_for(self, stage: int) -> bool:
        is_optional = stage >= max(len(self._stages), _FEWEST_STAGES)
        return not is_optional or self._deadline.allows(2 * self._stage_seconds)

    def _stage(self, number: int) -> _Stage:
        for updates in STAGES[len(self._stages) : number + 1]:
            started = time.monotonic()
            if self._stages:
                self.simulator.learn(updates, partial(self._on_progress, "Learning the system"))
                self._teach(self.controller, updates)
            self._stages.append(self._test())
            self._stage_seconds = time.monotonic() - started
        return self._stages[number]

    def _run(self, simulator: Simulator, drive: Driver, label: str) -> RunSummary:
        on_step = partial(self._on_progress, label)
        return summarise_runs(simulator, drive, self.starts, self._steps, on_step)

    def _test(self) -> _Stage:
        """Run the logged controller, and compare it with the log."""
        steps, runs = self._steps, self._steps.runs
        rows = self.folds.held_out(self._is_start.float(), RESAMPLES * _RUNS)
        rows = rows.repeat(1, _RUNS // rows.shape[1])
        logged = runs.outcomes(steps.sequence[rows.flatten()], runs.opening_steps)
        miss = of_both = self._miss(logged, rows, self.controller_driver(rows))
        if miss.beyond(2) and not steps.can_end:
            # The logged actions test the simulator alone, but can steer only a stable system.
            later = (rows + self.system.steps_left[rows].clamp(max=n) for n in itertools.count())
            replayed = self._miss(logged, rows, lambda *_: self.system.action[next(later)])
            miss = min(of_both, replayed, key=lambda one: abs(one.amount) + one.standard_error)

        size, spread = logged.moments()
        if not steps.can_end:  # A constant added to the rewards changes nothing, so must not count.
            size = self._reward_size * logged.share * steps.horizon
        harmless = 3 * miss.standard_error + (0.15 * spread + 0.01 * size) / logged.share

        drive = self.controller_driver(self.starts)
        data = self._run(self.simulator, drive, "Running the logged controller")
        # The log itself corrects the data's value. Only what follows the stretches stays in doubt.
        correction = math.copysign(of_both.beyond(1), of_both.amount)
        starts = steps.sequence[self._is_start]
        longer = runs.outcomes(starts, runs.risk_steps)
        left = longer.exceed(data.opening_value + correction * longer.share, steps.block[starts])
        value = Valuation(data.values + correction).widened(
            correction * (1 - logged.share), left.beyond(1) * longer.share
        )
        snapshot, is_harmless = copy.copy(self.simulator), abs(miss.amount) <= harmless
        return _Stage(snapshot, value, data.outside_share, data.overreach, miss, is_harmless)

    def _miss(self, logged: Outcomes, rows: Tensor, drive: Driver) -> Disagreement:
        """Compare what came of held-out stretches with what comes of them under a driver."""
        steps, length = self._steps, self._steps.runs.opening_steps
        runs = enumerate(simulate(self.simulator, drive, rows, length, steps.seed))
        returns = sum(steps.gamma**n * one.survival * one.prediction.reward for n, one in runs)
        return logged.exceed(np.ravel(returns), self._blocks[rows.flatten()].numpy())

    def _second_opinion(self, simulator: Simulator, policy: Policy) -> Disagreement:
        steps, system = self._steps, self.system

        def act(rows: Tensor, successor: Tensor | None, reward: Tensor | None) -> Tensor:
            drive = policy_driver(policy, steps, rows, after=successor is not None)
            return drive(system.state[rows] if successor is None else successor, reward)

        rows = self.folds.held_out(system.weight, _SECOND_OPINION_ROWS)
        generator = torch.Generator().manual_seed(steps.seed)
        blocks = self._blocks[rows]
        return second_opinion(simulator, act, self.starts, rows, blocks, steps.gamma, generator)
