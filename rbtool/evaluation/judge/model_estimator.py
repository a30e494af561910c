"""Valuing a policy by running it in simulators that were learned from the log."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import OnProgress, Scaling, Values, evenly_drawn
from rbtool.evaluation.judge.logged import Log
from rbtool.evaluation.judge.modes import MOST_MODES, Modes, stepped_columns
from rbtool.evaluation.judge.world import STAGES, Experience, World, learn
from rbtool.models.policy import Policy
from rbtool.wording import listed

MOST_FEATURES, FEWEST_ROWS = 64, 500
ROLLOUTS = 256
_LEFT_OVER = 0.01
_MARGIN = 0.05
"""A state is outside the log once it is this share of a feature's range beyond it."""

Controller = Callable[[World, Tensor, torch.Generator], Tensor]


class _Rollouts(NamedTuple):
    """Returns are [members, rollouts]."""

    returns: Array
    opening_returns: Array
    outside_share: float


class _Reenactment(NamedTuple):
    """The learned controller in the learned system."""

    rollouts: _Rollouts
    error: float
    """By how much its value misses the log's own."""
    is_faithful: bool


def why_no_model(log: Log, policies: Sequence[Policy]) -> str | None:
    for policy in policies:
        leaves = leaf_spaces(policy.observation_space).values()
        if policy.frame_stack or policy.signature.is_masked:
            return "the policy takes stacks of frames or action masks"
        if policy.encoder.size > MOST_FEATURES or not all(
            isinstance(x, spaces.Box) for x in leaves
        ):
            return f"the observations are not a vector of up to {MOST_FEATURES} measurements"
    if len(log.rows) < FEWEST_ROWS:
        return f"the data has fewer than {FEWEST_ROWS} transitions"
    states = log.vectors(policies[0], log.rows)
    if (columns := stepped_columns(states)) and len(states[:, columns].unique(dim=0)) > MOST_MODES:
        names = policies[0].metadata.get("observation_names") or range(states.shape[1])
        return (
            f"the few-valued columns ({listed([str(names[n]) for n in columns])}) take over "
            f"{MOST_MODES} combinations"
        )
    return None


class ModelEstimator:
    """`policy` only says how observations and actions are laid out."""

    method = "model"

    def __init__(self, log: Log, policy: Policy, seed: int, on_progress: OnProgress) -> None:
        self._log, self._seed, self._on_progress = log, seed, on_progress
        before, after = (log.vectors(policy, log.rows, successors=one) for one in (False, True))
        self._state, self._reward = Scaling.of(before), Scaling.of(log.reward)
        states, successors, goes_on = self._state(before), self._state(after), log.continues
        stepped = stepped_columns(before)
        changes = (successors - states) * goes_on[:, None]
        changes[:, stepped] = 0
        self._change = Scaling.of(changes[goes_on] if goes_on.any() else changes)
        self._low, self._high = (end(states, dim=0) for end in (torch.amin, torch.amax))
        self._moves = (changes != 0).any(dim=0)
        has_modes = stepped and goes_on.any()
        steps = Experience(
            state=states,
            action=log.choices(policy, log.rows).logged,
            era=log.eras(log.rows),
            outcome=torch.cat([self._change(changes), self._reward(log.reward)[:, None]], dim=1),
            terminal=(~goes_on).float(),
            weights=log.resampled(log.rows),
            is_discrete=isinstance(policy.action_space, spaces.Discrete),
            modes=Modes.of(states[goes_on], successors[goes_on], stepped) if has_modes else None,
            next_state=successors,
        )
        self._learning = learn(steps, seed, partial(on_progress, "Learning the system"))
        self._worlds: list[World] = []
        self._reenacted = cache(self._reenact)

        self._horizon, self._logged = log.opening_returns()
        # In order of their outcome, an even draw of the starts is a fair one.
        order = np.argsort(self._logged, kind="stable")
        self._picks = torch.from_numpy(order)[
            evenly_drawn(log.resampled(log.start_rows[order]), ROLLOUTS)
        ]
        self._starts = self._state(log.vectors(policy, log.start_rows))[self._picks]
        self._eras = log.eras(log.start_rows)[self._picks]

    def values(self, policy: Policy, name: str) -> Values:
        """Learning goes on until the policy's value and the data's no longer change."""
        negligible = 0.01 * self._reward.std.item() * len(self._log.rows) / self._expected_ends()
        earlier = None
        for stage in range(len(STAGES)):
            own = self._run(stage, partial(self._act, policy), f"Running {name}")
            data = self._reenacted(stage)
            found = np.stack([one.returns.mean(axis=1) for one in (own, data.rollouts)])
            change = np.abs(found.mean(1) - (np.inf if earlier is None else earlier.mean(1)))
            harmless = max(negligible, 0.02 * abs((found[0] - found[1]).mean()))
            if converged := bool((change <= np.maximum(found.std(1, ddof=1), harmless)).all()):
                break
            earlier = found
        policy_error, data_error = np.maximum(data.error, change).tolist()
        outside = max(0.0, own.outside_share - data.rollouts.outside_share)
        return Values(found[0], found[1], converged, policy_error, data_error, outside)

    def reproduces_log(self) -> bool:
        """Whether the learned controller, in the learned system, earns what the log shows."""
        return any(self._reenacted(stage).is_faithful for stage in range(2))

    def _world(self, stage: int) -> World:
        while len(self._worlds) <= stage:
            self._worlds.append(next(self._learning))
        return self._worlds[stage]

    def _expected_ends(self) -> float:
        return (1 - self._log.gamma * self._log.continues.double()).sum().item()

    def _reenact(self, stage: int) -> _Reenactment:
        rollouts = self._run(
            stage,
            lambda world, states, generator: world.act(states, self._eras, generator),
            "Running the logged controller",
        )
        logged, simulated = self._logged[self._picks.numpy()], rollouts.opening_returns
        is_known = np.isfinite(logged)
        gaps: Array = np.where(is_known, simulated - logged, 0).sum(1) / is_known.sum(1).clip(1)
        gap, chance = abs(gaps.mean()), 2 * gaps.std(ddof=1)
        spread = logged[is_known].std() if is_known.any() else 0
        opening_share = 1 - self._log.gamma**self._horizon
        # Without terminals, a constant added to the rewards changes nothing, so it must not count.
        endless_size = self._reward.std.item() * opening_share / (1 - self._log.gamma)
        size = np.abs(simulated).mean() if self._log.can_end else endless_size
        harmless = 0.15 * spread + 0.01 * size
        return _Reenactment(rollouts, gap / opening_share, bool(gap <= chance + harmless))

    def _act(self, policy: Policy, world: World, states: Tensor, _: torch.Generator) -> Tensor:
        vectors, shapes = self._state.undo(states.flatten(0, 1)), policy.encoder.shapes.values()
        parts = vectors.split([math.prod(shape) for shape in shapes], dim=1)
        leaves = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]
        return self._log.action_features(policy, policy.act(leaves)).unflatten(0, states.shape[:2])

    @torch.no_grad()
    def _run(self, stage: int, control: Controller, label: str) -> _Rollouts:
        """States are held inside the logged range, where alone the simulators mean anything."""
        log, world = self._log, self._world(stage)
        # Every run meets the same disturbances, which sharpens their differences.
        noise, choice = (torch.Generator().manual_seed(self._seed + n) for n in (0, 1))
        length = math.ceil(math.log(_LEFT_OVER) / math.log(log.gamma)) if log.gamma else 1
        states, limits = self._starts, log.reward.aminmax()
        weight = torch.ones(states.shape[:2], dtype=torch.float64)
        opening, rest, time, time_outside = weight.new_zeros(4, *weight.shape)
        held_back, margin = torch.zeros_like(states), _MARGIN * (self._high - self._low)
        for step in range(length):
            change, mode, reward, ending = world.step(states, control(world, states, choice), noise)
            reward = self._reward.undo(reward.double()).clamp(*limits)
            (opening if step < self._horizon else rest).add_(weight * reward)
            time += weight
            time_outside += weight * (held_back > margin).any(dim=2)
            goes_on = 1 - ending if log.can_end and log.continues.any() else float(not log.can_end)
            weight *= log.gamma * goes_on
            moved = states + self._change.undo(change) * self._moves
            states = moved.clamp(self._low, self._high)
            held_back = (held_back + (moved - states).abs()) * (moved != states)
            if world.modes:
                states[..., world.modes.columns] = world.modes.values[mode]
            self._on_progress(label, step + 1, length)
            if weight.mean() < _LEFT_OVER**2:
                break
        rest += weight * reward / (1 - log.gamma * goes_on)
        outside = (time_outside.sum() / time.sum()).item()
        return _Rollouts((opening + rest).numpy(), opening.numpy(), outside)
