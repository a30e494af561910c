"""Valuing a policy by running it in a simulator that was learned from the log.

The logged controller is learned too, and runs in the same simulator under the same disturbances.
That gives the data's value. It also tests the simulator, since the log shows what that controller
should earn. Both are learned in stages of growing length, until the values no longer change.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import Estimate, Method, OnProgress, Valuation
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.models.bootstrap import EnsembleFit, OnUpdate, draw_category, evenly_drawn, squashed
from rbtool.models.networks import MLP
from rbtool.models.policy import Policy
from rbtool.models.simulator import (
    MOST_FEATURES,
    MOST_MODES,
    Simulator,
    SystemSteps,
    stepped_columns,
)
from rbtool.wording import listed

STAGES = (1000, 2000, 4000, 8000)
"""The simulator's updates in each stage. The controller gets half as many."""

_FEWEST_ROWS = 500
_ROLLOUTS = 256
_LEFT_OVER = 0.01
"""A rollout stops when the discount has fallen to this, and its last reward stands for the rest."""
_MARGIN = 0.05
"""A state is outside the log once a feature is this share of its range beyond it."""
_COMPONENTS = 4

Control: TypeAlias = Callable[[Tensor, torch.Generator], Tensor]
"""A function from [resamples, rollouts, ...] states to the features of the actions taken there."""


class _Rollouts(NamedTuple):
    """What came of running from the start states. Returns are [resamples, rollouts]."""

    returns: Array
    opening_returns: Array
    """The part of `returns` from as many first steps as the log can be compared on."""
    outside_share: float


class _Stage(NamedTuple):
    """The simulator after a stage of learning, and how the logged controller fares in it."""

    simulator: Simulator
    data: _Rollouts
    error: float
    """By how much the controller's value misses the log's own."""
    reproduces_log: bool


def why_no_model(steps: JudgedSteps, policies: Sequence[Policy]) -> str | None:
    """Return the reason why these policies cannot be run in a simulator, if there is one."""
    for signature in (policy.signature for policy in policies):
        if signature.history or signature.is_masked:
            return "the policy takes stacks of frames or action masks"
        leaves = leaf_spaces(signature.observation_space).values()
        are_measurements = all(isinstance(leaf, spaces.Box) for leaf in leaves)
        if signature.encoder.size > MOST_FEATURES or not are_measurements:
            return f"the observations are not a vector of up to {MOST_FEATURES} measurements"
    if len(steps.rows) < _FEWEST_ROWS:
        return f"only {len(steps.rows)} transitions are judged; a simulator needs {_FEWEST_ROWS}"
    states = steps.measurements(steps.rows)
    if (columns := stepped_columns(states)) and len(states[:, columns].unique(dim=0)) > MOST_MODES:
        names = steps.signature.observation_names or range(states.shape[1])
        return (
            f"the few-valued columns ({listed([str(names[column]) for column in columns])}) take "
            f"over {MOST_MODES} combinations"
        )
    return None


class ModelEstimator:
    """Values policies in one simulator, which learns only as long as some estimate needs."""

    method: Method = "model"

    def __init__(self, steps: JudgedSteps, on_progress: OnProgress) -> None:
        self._steps, self._on_progress = steps, on_progress
        system = SystemSteps(
            state=steps.measurements(steps.rows),
            action=steps.actions(steps.rows),
            reward=steps.reward,
            successor=steps.measurements(steps.rows, successors=True),
            terminated=~steps.continues,
        )
        generator = torch.Generator().manual_seed(steps.seed)
        self._simulator = Simulator(system, steps.weights(steps.rows), generator)
        self._controller = _LoggedController(steps, system, self._simulator, generator)
        self._stages: list[_Stage] = []

        self._opening_steps, logged_returns = steps.opening_returns()
        # An even draw of the starts is a fair one, if they are in order of their outcome.
        order = np.argsort(logged_returns, kind="stable")
        picks = order[evenly_drawn(steps.weights(steps.start_rows[order]), _ROLLOUTS).numpy()]
        self._start_rows, self._logged_returns = steps.start_rows[picks], logged_returns[picks]
        self._starts = steps.measurements(steps.start_rows)[picks]

    def estimate(self, policy: Policy, name: str) -> Estimate:
        steps, act = self._steps, partial(self._act, policy)
        expected_length = 1 / (1 - steps.gamma * steps.continues.double().mean().item())
        negligible = 0.01 * self._simulator.reward_scaling.std.item() * expected_length
        earlier: Array = np.full(2, np.inf)
        for stage in map(self._stage, range(len(STAGES))):
            own = self._run(stage.simulator, act, f"Running {name}")
            # The policy's values are in the first row, and the data's in the second.
            values = np.stack([own.returns.mean(axis=1), stage.data.returns.mean(axis=1)])
            means, spreads = values.mean(axis=1), values.std(axis=1, ddof=1)
            change, earlier = np.abs(means - earlier), means
            harmless = max(negligible, 0.02 * abs(means[0] - means[1]))
            if converged := bool((change <= np.maximum(spreads, harmless)).all()):
                break
        errors = np.maximum(stage.error, change).tolist()
        return Estimate(
            policy=Valuation(values[0], errors[0]),
            data=Valuation(values[1], errors[1]),
            converged=converged,
            outside_share=max(0.0, own.outside_share - stage.data.outside_share),
            reproduces_log=self.reproduces_log(),
        )

    def reproduces_log(self) -> bool:
        """Return whether the learned controller, in the simulator, earns what the log shows."""
        return any(self._stage(number).reproduces_log for number in range(2))

    def _stage(self, number: int) -> _Stage:
        for updates in STAGES[len(self._stages) : number + 1]:
            self._simulator.learn(updates, partial(self._on_progress, "Learning the system"))
            on_update = partial(self._on_progress, "Learning the logged controller")
            self._controller.learn(updates // 2, on_update)
            act = partial(self._controller.act, self._start_rows)
            data = self._run(self._simulator, act, "Running the logged controller")
            self._stages.append(_Stage(copy.copy(self._simulator), data, *self._compare(data)))
        return self._stages[number]

    def _compare(self, data: _Rollouts) -> tuple[float, bool]:
        """Return by how much the controller's value misses the log's, and if that is harmless."""
        steps, logged, simulated = self._steps, self._logged_returns, data.opening_returns
        is_known = np.isfinite(logged)
        gaps = np.where(is_known, simulated - logged, 0).sum(axis=1) / is_known.sum(axis=1).clip(1)
        gap, chance = abs(gaps.mean()), 2 * gaps.std(ddof=1)
        spread = logged[is_known].std() if is_known.any() else 0
        opening_share = 1 - steps.gamma**self._opening_steps
        # Without terminals, a constant added to the rewards changes nothing, so it must not count.
        endless_size = self._simulator.reward_scaling.std.item() * opening_share * steps.horizon
        size = np.abs(simulated).mean() if steps.can_end else endless_size
        return gap / opening_share, bool(gap <= chance + 0.15 * spread + 0.01 * size)

    def _act(self, policy: Policy, states: Tensor, _: torch.Generator) -> Tensor:
        shapes = policy.signature.encoder.shapes.values()
        parts = states.flatten(0, 1).split([math.prod(shape) for shape in shapes], dim=1)
        leaves = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]
        return self._steps.action_features(policy.act(leaves)).unflatten(0, states.shape[:2])

    @torch.no_grad()
    def _run(self, simulator: Simulator, control: Control, label: str) -> _Rollouts:
        """Run from each start. A chance of ending lowers the weight of all that follows."""
        gamma, seed, states = self._steps.gamma, self._steps.seed, self._starts
        length = math.ceil(math.log(_LEFT_OVER) / math.log(gamma)) if gamma else 1
        # Every run meets the same disturbances, which sharpens their differences.
        disturbances = torch.Generator().manual_seed(seed)
        whims = torch.Generator().manual_seed(seed + 1)
        weight = torch.ones(states.shape[:2], dtype=torch.float64)
        opening, rest, time, time_outside = weight.new_zeros(4, *weight.shape)
        beyond_log = torch.zeros_like(states)
        for number in range(length):
            step = simulator.step(states, control(states, whims), disturbances)
            (opening if number < self._opening_steps else rest).add_(weight * step.reward)
            time += weight
            time_outside += weight * (beyond_log > _MARGIN).any(dim=2)
            # The simulator holds a state at the edge, so overshoots add up while it stays there.
            beyond_log = (beyond_log + step.overshoot) * (step.overshoot > 0)
            discount = gamma * (1 - step.ending.double())
            states, weight = step.successor, weight * discount
            self._on_progress(label, number + 1, length)
            if weight.mean() < _LEFT_OVER**2:
                break
        rest += weight * step.reward / (1 - discount)
        outside_share = (time_outside.sum() / time.sum()).item()
        return _Rollouts((opening + rest).numpy(), opening.numpy(), outside_share)


class _LoggedController:
    """Learns to act as the log did: by a softmax, or by a mixture of Gaussians.

    It also knows when a step was logged, since a controller may change, as in a learner's replay.
    """

    def __init__(
        self,
        steps: JudgedSteps,
        system: SystemSteps,
        simulator: Simulator,
        generator: torch.Generator,
    ) -> None:
        self._steps, self._scaling = steps, simulator.scaling
        self._inputs, self._actions = self._features(steps.rows, system.state), system.action
        size = system.action.shape[1]
        outputs = size if steps.is_discrete else _COMPONENTS * (1 + 2 * size)
        inputs, weights = self._inputs.shape[1], steps.weights(steps.rows)
        self._fit = EnsembleFit(inputs, simulator.width, outputs, weights, generator)

    def learn(self, updates: int, on_update: OnUpdate) -> None:
        self._network = self._fit.train(self._loss, updates, on_update)

    def act(self, rows: Array, states: Tensor, generator: torch.Generator) -> Tensor:
        """Draw an action for each state, as the controller acted at the time of these rows."""
        outputs = self._network(self._features(rows, states))
        if self._steps.is_discrete:
            return functional.one_hot(draw_category(outputs, generator), outputs.shape[2]).float()
        logits, means, log_stds = _mixture(outputs)
        picked = draw_category(logits, generator)[..., None, None]
        mean, log_std = (one.take_along_dim(picked, 2).squeeze(2) for one in (means, log_stds))
        return (mean + log_std.exp() * torch.randn(mean.shape, generator=generator)).clamp(-1, 1)

    def _features(self, rows: Array, states: Tensor) -> Tensor:
        time = torch.from_numpy(rows / self._steps.count).float().unsqueeze(-1)
        # The logarithm dwells on the start of the log, where a learner changes fastest.
        return torch.cat([self._scaling(states), 2 * time - 1, (time + 0.01).log() + 1], dim=-1)

    def _loss(self, network: MLP, rows: Tensor) -> Tensor:
        outputs, action = network(self._inputs[rows]), self._actions[rows]
        if self._steps.is_discrete:
            return -(outputs.log_softmax(dim=2) * action).sum(dim=2).mean()
        logits, means, log_stds = _mixture(outputs)
        misses = ((action.unsqueeze(2) - means) / log_stds.exp()).square() / 2 + log_stds
        return -(logits.log_softmax(dim=2) - misses.sum(dim=3)).logsumexp(dim=2).mean()


def _mixture(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the components' logits, and their [..., components, actions] means and log-stds."""
    parts = outputs.unflatten(2, (_COMPONENTS, -1))
    means, log_stds = parts[..., 1:].chunk(2, dim=3)
    return parts[..., 0], means, squashed(log_stds, -4, 1)
