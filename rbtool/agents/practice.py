"""Practice: running a policy in a simulator that was learned from the log, at a cost for risk.

A policy that is free to roam finds the simulator's errors, and takes them for rewards. So a step
costs reward where the simulator is unsure of it, or where it leaves what the log covers. Costs are
in *typical rewards*, whose size is the root mean square of the logged ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rbtool.agents.limit_costs import LimitCosts
from rbtool.errors import InputError
from rbtool.models.bootstrap import Resamples
from rbtool.models.identification import learn_simulator, why_no_simulator
from rbtool.models.logged_steps import LoggedSteps, is_beyond_log
from rbtool.models.signature import Signature, Task
from rbtool.models.simulated_limits import SimulatedLimits
from rbtool.models.simulator import GREAT_DOUBT, STAGES, Situation
from rbtool.models.system import SystemSteps

MEMBERS = 4

_FIRST_STATES_SHARE, _SHARE_OF_ONE_START = 0.2, 0.002
_MOST_EXCESS = 10
_OUTSIDE_COST, _OVERREACH_COST, _ANCHOR = 2.5, 10, 5
_LIGHTEST_GRIP = 0.003
"""The share of the anchor that holds even where the simulator misses only noise."""


class Runs(NamedTuple):
    """What came of some simulated runs, in tensors of [steps, runs, ...]."""

    observation: Tensor
    """The policy's standardised observations."""
    situation: Tensor
    """All that the simulator knew, which includes its memory. It has one more step at the end."""
    outputs: Tensor
    noise: Tensor
    """The actions were sampled from the actor's `outputs`, with this noise."""
    reward: Tensor
    """The expected rewards, in the log's units."""
    ends: Tensor
    """Whether the step terminated. The run then went on from another logged state."""
    risk: Tensor
    """What each step costs a cautious learner."""
    anchor: Tensor
    """The weight with which the actor is drawn there to the logged behaviour's clone."""
    limit_flags: Tensor | None
    """What `LimitCosts.flags` says of each step, if the schema has limits."""


class Practice:
    """A simulator of the task's log, which learns in stages, and in which policies can be run."""

    def __init__(self, task: Task, signature: Signature, gamma: float) -> None:
        if not task.datasets:
            raise InputError("A simulator is learned from the task's datasets, and it has none.")
        self._signature = signature
        self._log = log = LoggedSteps(task.datasets, signature, gamma=gamma)
        if reason := why_no_simulator(log, signature):
            raise InputError(f"No simulator can be learned, since {reason}. Use agent=cql.")
        limits = task.schema.limits
        self.limit_costs = LimitCosts(SimulatedLimits(limits, log)) if limits else None
        # Learning draws on a stream of its own, so that a resumed run can repeat it.
        self._generator = torch.Generator().manual_seed(task.seed + 1)
        folds = log.folds(MEMBERS, self._generator)
        self.simulator = learn_simulator(log, task.schema, folds, self._generator, STAGES[0])
        self._stages, self._starts = 1, Resamples(_start_weights(log, self.simulator.steps)[None])
        self._measure_doubt()

        # Where an episode can terminate, 0 is a real reward. Elsewhere only differences count.
        mean = log.reward.mean().item()
        self._origin = 0.0 if log.can_end else mean
        self._unit = (log.reward - self._origin).square().mean().sqrt().item() or 1.0
        # This is what there is to lose in a step. A log that is at its worst has nothing.
        self._stake = (mean - min(log.reward.min().item(), self._origin)) / self._unit
        going_on = gamma * log.continues.double().mean().item()
        self.logged_value = (mean - self._origin) / self._unit / (1 - going_on)
        """About what a logged state is worth under the logged behaviour, in typical rewards."""

    def situations(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw all that the simulator knows at some logged rows, as `Runs.situation` has it."""
        rows = self._draw_rows(count, generator)
        past = self._log.past(self._signature, self._log.sequence[rows.numpy()])
        return self._known(self.simulator.start(rows[None]), past)

    @property
    def unsureness(self) -> float:
        """How unsure the simulator's networks are of a typical logged step, from 0 to 1."""
        return min(self._sureness.roughness, 1)

    def in_typical_rewards(self, rewards: Tensor) -> Tensor:
        return ((rewards - self._origin) / self._unit).float()

    def learn_up_to(self, stages: int, most_updates: int) -> None:
        """Take the simulator through so many stages in all, unless it stops improving before."""
        while self._stages < min(stages, len(STAGES)):
            # It takes a second stage to show whether learning goes on.
            is_done = self._stages > 1 and not self.simulator.is_improving
            if is_done or sum(STAGES[: self._stages + 1]) > most_updates:
                return
            self.simulator.learn(STAGES[self._stages])
            self._stages += 1
            self._measure_doubt()

    def examples(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw standardised observations from the log, with their encoded actions."""
        signature, rows = self._signature, self._draw_rows(count, generator)
        actions = self._log.as_actions(self.simulator.steps.action[rows])
        return signature.encoder(self._observed(rows)), signature.actions.encode(actions)

    @torch.no_grad()
    def run(
        self,
        actor: Callable[[Tensor], Tensor],
        count: int,
        length: int,
        generator: torch.Generator,
        *,
        explores: bool = True,
    ) -> Runs:
        """Make about `count` runs of so many steps, from logged states.

        Args:
            actor: Gives the outputs to sample from, for a batch of standardised observations.
            explores: Whether to sample the actions, and not to take those that a policy would.
        """
        signature, simulator, head = self._signature, self.simulator, self._signature.actions
        shape = MEMBERS, -(-count // MEMBERS)
        rows = self._draw_rows(shape[0] * shape[1], generator)
        now, leaves = simulator.start(rows.view(shape)), self._observed(rows)
        taken, features, flags, situations = [], [], [], [self._known(now, leaves)]
        for _ in range(length):
            outputs = actor(observation := signature.encoder(leaves))
            noise = torch.randn(len(rows), head.size, generator=generator)
            best = outputs[:, : head.size]
            chosen = head.sample(outputs, noise)[0] if explores else head.choose(best)
            applied = signature.limited(head.decode(chosen), leaves)
            action = self._log.action_features(applied).unflatten(0, shape)
            step = simulator.step(now, action, generator)
            ends = torch.rand(shape, generator=generator) < step.ending
            is_outside = step.is_outside & ~ends | is_beyond_log(action)
            trespass = _OUTSIDE_COST * self._stake * is_outside
            outcome = step.reward, ends, trespass + _OVERREACH_COST * step.overreach.float() * ~ends
            taken.append((observation, outputs, noise, *(one.flatten() for one in outcome)))
            features.append(step.features)
            if self.limit_costs:
                flags.append(self.limit_costs.flags(now, action, step.situation).flatten(0, 1))

            now = step.situation
            leaves = signature.leaves_after(leaves, applied, now.state.flatten(0, 1))
            if ends.any():
                now, leaves = self._restarted(now, leaves, ends, generator)
            situations.append(self._known(now, leaves))
        seen, outputs, noise, reward, ends, trespass = map(torch.stack, zip(*taken, strict=True))
        doubt = simulator.doubt(torch.cat(features, dim=1)).unflatten(1, (length, -1))
        costs = self._costs(doubt.transpose(0, 1).flatten(1), trespass)
        stacked = torch.stack(flags) if flags else None
        return Runs(seen, torch.stack(situations), outputs, noise, reward, ends, *costs, stacked)

    def _costs(self, doubt: Tensor, trespass: Tensor) -> tuple[Tensor, Tensor]:
        """Return the steps' `risk` and `anchor`."""
        sureness = self._sureness
        excess = (doubt / sureness.rare_doubt - 1).clamp(0, _MOST_EXCESS)
        # The anchor holds hardest where the simulator is less sure than usual.
        anchor = _ANCHOR * doubt * (doubt / sureness.typical_doubt).clamp(max=_MOST_EXCESS)
        if not self.simulator.is_linear:
            anchor *= (doubt / GREAT_DOUBT).square().clamp(1, _MOST_EXCESS)
        care = min(self._stake, 1)
        return care * (excess + trespass), care * max(sureness.own_fault, _LIGHTEST_GRIP) * anchor

    def _measure_doubt(self) -> None:
        self._sureness = self.simulator.sureness(self._generator)
        if self.limit_costs:
            self.limit_costs.measure(self.simulator)

    def _draw_rows(self, count: int, generator: torch.Generator) -> Tensor:
        return self._starts.draw(count, generator)[0].long()

    def _observed(self, rows: Tensor) -> list[Tensor]:
        return self._log.observed(self._signature, self._log.sequence[rows.numpy()])

    def _known(self, now: Situation, leaves: list[Tensor]) -> Tensor:
        """Return all that the simulator knows of some runs, as [runs, features].

        Under a `max_change`, their future also depends on where the actuators stand, which the
        last of the leaves says.
        """
        last = now.state[..., :0].float()
        if self._signature.change_limit is not None:
            last = self._log.action_features(leaves[-1]).nan_to_num().unflatten(0, last.shape[:2])
        return self.simulator.features(now, last).flatten(0, 1)

    def _restarted(
        self, now: Situation, leaves: list[Tensor], ends: Tensor, generator: torch.Generator
    ) -> tuple[Situation, list[Tensor]]:
        """Put the runs that have ended at other logged states."""
        rows = self._draw_rows(int(ends.sum()), generator)
        starts = zip(now, self.simulator.start(rows), strict=True)
        seen = zip(leaves, self._observed(rows), strict=True)
        return (
            Situation(*(old.index_put((ends,), new.to(old)) for old, new in starts)),
            [old.index_put((ends.flatten(),), new.to(old)) for old, new in seen],
        )


def _start_weights(log: LoggedSteps, system: SystemSteps) -> Tensor:
    """Return how often runs start at each row.

    Thinly logged states come up more often. So do the first states of episodes, since a policy
    that fails there never reaches the others.
    """
    usual = system.weight * system.attention
    is_first = torch.from_numpy(log.links.position[log.sequence] == 0) & (system.weight > 0)
    each = min(_SHARE_OF_ONE_START, _FIRST_STATES_SHARE / max(1, int(is_first.sum())))
    return usual / usual.sum() + each * is_first
