"""Measuring the steps in training's buffers, so that an agent learns alike in any units."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces

from rbtool.agents.base import Agent
from rbtool.agents.rewards import RewardUnits
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.statistics import FieldStatistics, as_numbers
from rbtool.data.steps import ACTION, MISSING, OBSERVATION, REWARD, TERMINATED, Array, Key
from rbtool.data.strays import UsualCells, usual_cells
from rbtool.errors import DivergenceError, InputError
from rbtool.models.encoder import is_image
from rbtool.models.history_encoder import HistoryEncoder
from rbtool.models.policy import Policy
from rbtool.training.batches import flat, join, transformed_rewards
from rbtool.training.buffers import AnyTrainingBuffer

logger = logging.getLogger(__name__)

_OBSERVED_ROWS = 2000
_HISTORY_BATCHES, _HISTORY_FEATURES = 32, 1 << 22


def reward_scaling_of(agent: Agent) -> RewardUnits | None:
    """Return an agent's units of reward, or None if it takes the rewards as they are."""
    scaling = getattr(agent, "reward_scaling", None)
    return scaling if isinstance(scaling, RewardUnits) else None


def _outcomes(
    buffers: Sequence[AnyTrainingBuffer], newest: int | None = None
) -> tuple[Array, bool]:
    """Return the rewards that value updates will see, and whether any step is terminal.

    Args:
        newest: How many of each buffer's latest rows to read. None reads them all.
    """
    rewards, has_terminal = [np.zeros(0, np.float32)], False
    for buffer in filter(len, buffers):
        rows = buffer.newest_rows([REWARD, TERMINATED, MISSING], newest)
        is_terminal = rows[TERMINATED].ravel() != 0
        is_usable = is_terminal | (rows[MISSING].ravel() == 0) if MISSING in rows else slice(None)
        rewards.append(transformed_rewards(buffer, as_numbers(rows[REWARD]).ravel()[is_usable]))
        has_terminal |= bool(is_terminal.any())
    return np.concatenate(rewards), has_terminal


def require_rewards_that_differ(buffers: Sequence[AnyTrainingBuffer]) -> None:
    """Refuse data under which every policy has the same value."""
    rewards, has_terminal = _outcomes(buffers)
    if not len(rewards) or rewards.min() < rewards.max():
        return
    if not has_terminal:
        cause = " and none is terminal"
        fix = (
            "If the data does not flag its episodes' ends, and they are failures or successes, "
            "pass a schema with `ends: terminal`. Otherwise it needs steps that earn more or less"
        )
    elif rewards[0] == 0:
        cause, fix = "", "It needs rewards that tell good steps from bad ones"
    else:
        return
    after = ", after buffer.transforms," if len(buffers[0].transform) else ""
    raise InputError(
        f"Every transition that is trained on{after} has the reward {float(rewards[0]):g}{cause}, "
        f"so every policy has the same value and there is nothing to learn. {fix}. To copy the "
        "data's actions, use agent=bc."
    )


def fit_reward_scaling(
    agent: Agent,
    buffers: Sequence[AnyTrainingBuffer],
    explores: bool,
    newest: int | None = None,
    anew: bool = False,
) -> None:
    """Measure the rewards, unless the agent's units already suit them.

    Args:
        explores: Whether the agent learns only from steps of its own.
        newest: How many rows have been added to the last buffer since the previous call.
        anew: Measure in any case, for a new run whose data may be in other units than the last.
    """
    scaling = reward_scaling_of(agent)
    if scaling is not None and scaling.has_shift and (anew or not scaling.can_end):
        scaling.can_end = _outcomes(buffers[-1:] if newest else buffers, newest)[1]
    if scaling is None or not scaling.is_automatic or scaling.is_fixed:
        return
    if newest and scaling.suits(*_outcomes(buffers[-1:], newest)):
        return
    found = _outcomes(buffers)
    if len(found[0]) and (anew or not scaling.suits(*found)):
        scaling.measure(*found, explores)


def recent_observations(buffer: AnyTrainingBuffer, space: Space) -> dict[Key, UsualCells]:
    """Return the figures of each Box that is no image, over the buffer's latest rows."""
    keys = [
        key
        for key, leaf in leaf_spaces(space, OBSERVATION).items()
        if isinstance(leaf, spaces.Box) and not is_image(leaf)
    ]
    usual = {}
    for key, rows in buffer.newest_rows(keys, _OBSERVED_ROWS).items() if keys else ():
        field = FieldStatistics(rows.dtype, rows.shape[1:])
        field.update(rows)
        usual[key[1:]] = usual_cells(field, rows)
    return usual


@torch.no_grad()
def measure_history(policy: Policy, buffers: Sequence[AnyTrainingBuffer]) -> None:
    """Scale the past of a policy that has a history, and leave the buffers as they were."""
    encoder, signature, samples = policy.encoder, policy.signature, []
    if not isinstance(encoder, HistoryEncoder):
        return
    for buffer in filter(len, buffers):
        state, size = buffer.sampling_state(), buffer.batch_size or 1
        count = min(_HISTORY_BATCHES, 1 + _HISTORY_FEATURES // (size * encoder.size))
        samples += [flat(buffer.draw(size).batch) for _ in range(count)]
        buffer.load_sampling_state(state)
    steps = join(samples).to(encoder.mean.device)
    encoder.measure(signature.leaves_in(steps), signature.action_vectors(steps.get(ACTION)))


class ValueWatch:
    """Warns once when the mean Q has left what any sequence of the rewards could earn."""

    def __init__(self, agent: Agent, buffers: Sequence[AnyTrainingBuffer]) -> None:
        settings = getattr(agent, "settings", {})
        self._scaling = reward_scaling_of(agent) or RewardUnits(settings.get("gamma", 1), 1, 0)
        self._buffers = buffers
        self._low = self._high = 0.0
        self._is_on = self._scaling.gamma < 1

    def check(self, q: float) -> None:
        """Check a mean Q, which is in the units that the agent learns in."""
        if self._is_on and not self._allows(q):
            self._read_rewards()  # Only now, since a growing buffer may have better ones.
            if not self._allows(q):
                self._is_on = False
                q, low, high = map(self._scaling.reported_value, (q, self._low, self._high))
                logger.warning(
                    f"Q has reached {q:.4g}, and these rewards allow only {low:.4g} to "
                    f"{high:.4g}, so training may be diverging. {DivergenceError.ADVICE}, or "
                    "use an agent that stays closer to the data."
                )

    def _allows(self, q: float) -> bool:
        # Entropy bonuses and conservative penalties move sound values a little way out.
        slack = 10 + (self._high - self._low) / 4
        return self._low - slack <= q <= self._high + slack

    def _read_rewards(self) -> None:
        scaling, (rewards, has_terminal) = self._scaling, _outcomes(self._buffers)
        values = [0.0, scaling.base_value * has_terminal]  # Networks start near 0.
        for reward in (rewards.min(), rewards.max()) if len(rewards) else ():
            learned = float(reward) * scaling.factor + scaling.shift
            values.append(learned / (1 - scaling.gamma) + scaling.base_value)
        self._low, self._high = min(values), max(values)
