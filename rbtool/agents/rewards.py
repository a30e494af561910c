"""The units in which an agent learns rewards, so that the user's own make no difference."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NotRequired

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from typing_extensions import TypedDict

from rbtool.data.damage import expect
from rbtool.data.steps import REWARD, STEPS_TO_NEXT, TERMINATED, Array
from rbtool.models.state import Stateful
from rbtool.options import Finite, Positive, PositiveOrZero

# A rare reward of more than so many units enlarges the unit, so that it need not be clipped.
LARGEST_REWARD = 100
# A later reward of more than so many units has the rewards measured again.
_LARGEST_LATER_REWARD = 10 * LARGEST_REWARD
# Values count as at least the size of earning so many units for ever.
_LEAST_REWARD_SIZE = 0.2
_STATE = ("origin", "unit", "level", "is_fixed")
UNSCALED = {"origin": None, "unit": 1.0, "level": 0.0, "is_fixed": True}
"""The state of an agent that was saved before rewards were measured, and so never measures them."""
_SQUARED_METRICS = ("td_loss", "value_loss")


class _SavedScaling(TypedDict):
    origin: Finite | None
    unit: PositiveOrZero | None
    level: Finite
    is_fixed: bool
    can_end: NotRequired[bool | None]
    scale: NotRequired[Positive | None]


class RewardUnits(Stateful):
    """Turns the data's rewards into those that an agent learns from, and values back again.

    With a number for `scale`, a reward r is learned as r * scale + shift. With "auto", it is
    learned as (r + shift - origin) / unit + level, where `measure` finds the last three. That
    moves every policy's value alike: a terminal step is paid what the move would have added to all
    later steps.
    """

    def __init__(self, gamma: float, scale: float | Literal["auto"], shift: float) -> None:
        self.gamma, self._scale, self._shift = gamma, scale, shift
        self.origin: float | None = None
        """The reward that counts as 0. It is None if an episode can terminate, where 0 is real."""
        self.level = 0.0
        """The reward that the agent learns from where the data's reward equals `origin`."""
        self.unit: float | None = None
        """A typical reward's size. It is None until measured, and 0 while all rewards are equal."""
        self.is_fixed = False
        """Whether the rewards are never measured, as for an agent from a version 1 checkpoint."""
        self.can_end: bool | None = None
        """Whether any step was terminal. Training finds out only if there is a shift."""

    @property
    def is_automatic(self) -> bool:
        return self._scale == "auto"

    @property
    def scale(self) -> float | None:
        """The user's own factor, if the rewards are not measured."""
        return None if self._scale == "auto" else self._scale

    @property
    def factor(self) -> float:
        """What one of the data's units of reward is worth in learned units."""
        if self._scale != "auto":
            return self._scale
        if self.unit is None:
            return 1.0
        return 1 / self.unit if self.unit else 0.0

    @property
    def shift(self) -> float:
        """The user's own shift, in learned units. It is paid only while an episode lasts."""
        return self._shift * self.factor if self.is_automatic else self._shift

    @property
    def has_shift(self) -> bool:
        return self._shift != 0

    @property
    def can_undo_shift(self) -> bool:
        """Whether the user's shift adds the same to every value, as it does if no episode ends."""
        return not self.has_shift or (self.can_end is False and self.gamma < 1)

    @property
    def base_value(self) -> float:
        """The value, in learned units, of getting a reward of 0 at every step for ever."""
        if self.origin is None:
            return 0.0
        return (self.level - self.origin * self.factor) / (1 - self.gamma)

    @property
    def least_value_size(self) -> float:
        """A floor for the size of values, for a loss that divides by it.

        Subtracting an origin from the rewards may put all values near 0.
        """
        return 0.0 if self.origin is None else _LEAST_REWARD_SIZE / (1 - self.gamma)

    def measure(self, rewards: Array, has_terminal: bool, explores: bool) -> None:
        """Choose units in which a typical reward has a size of 1.

        Where an episode can terminate, 0 is a real reward: that of having ended. Elsewhere only
        differences count, so the median becomes 0. For an agent that `explores` it becomes -1,
        which makes untried actions look good.
        """
        earned = rewards.astype(np.float64) + self._shift
        if has_terminal or self.gamma == 1:
            self.origin, self.level = None, 0.0
        else:
            self.origin, self.level = float(np.median(earned)), -1.0 if explores else 0.0
        sizes = np.abs(earned - (self.origin or 0))
        self.unit = float(max(sizes.mean(), sizes.max() / LARGEST_REWARD))

    def suits(self, rewards: Array, has_terminal: bool) -> bool:
        """Return whether these rewards can be learned in the present units."""
        if self.unit is None:
            return False
        earned = rewards.astype(np.float64) + self._shift
        largest = np.abs(earned - (self.origin or 0)).max(initial=0)
        if has_terminal and self.origin:
            largest = max(largest, abs(self.origin) / (1 - self.gamma))
        return bool(largest <= _LARGEST_LATER_REWARD * self.unit)

    def learned_rewards(self, steps: TensorDict) -> Tensor:
        """Return the [B] rewards of a batch, whose rows may each span several steps."""
        rewards, shift, base = steps.get(REWARD).reshape(-1), self.shift, self.base_value
        if shift == base == 0:
            return rewards.float() * self.factor
        # In float32, a large origin would round away the differences that matter.
        learned = rewards.double() * self.factor
        spans = steps.get(STEPS_TO_NEXT, None)
        count = 1.0 if spans is None else _discounted_count(spans.reshape(-1).double(), self.gamma)
        while_lasting = torch.full_like(learned, base * (1 - self.gamma)) * count
        from_base = while_lasting.masked_fill(steps.get(TERMINATED).reshape(-1).bool(), base)
        return (learned + shift * count + from_base).float()

    def learned_values(self, returns: Tensor, horizons: Tensor) -> Tensor:
        """Convert discounted returns. `horizons` is what they would be if every reward were 1."""
        known = returns.isfinite()
        learned = returns.double() * self.factor + self.shift * horizons + self.base_value
        return learned.where(known, returns).float()

    def reported_value(self, learned: float) -> float:
        """Convert a learned value to the data's units."""
        if not self.factor:
            return self.origin / (1 - self.gamma) if self.origin else 0.0
        return (learned - self.base_value) / self.factor

    def original_values(self, learned: Tensor) -> Tensor:
        """Convert learned values to the data's units, and take out the shift if that is exact."""
        unit = 1 / self.factor if self.factor else 0.0
        values = learned * unit + self.reported_value(0.0)
        if self.has_shift and self.can_undo_shift:
            values -= self._shift * (1 if self.is_automatic else unit) / (1 - self.gamma)
        return values

    def reported(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics, with those that measure values in the data's units."""
        unit = 1 / self.factor if self.factor else 0.0
        converted = dict(metrics)
        if "q" in metrics:
            converted["q"] = self.reported_value(metrics["q"])
        for name in metrics.keys() & _SQUARED_METRICS:
            converted[name] *= unit * unit
        if "holdout_td_error" in metrics:
            converted["holdout_td_error"] *= unit
        return converted

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_STATE, "can_end", "scale")}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        expect(state_dict, _SavedScaling, "its reward scaling")
        self.can_end = state_dict.get("can_end")
        # A run that starts from this state may have another scale or discount.
        if self.is_automatic and (self.gamma < 1 or state_dict["origin"] is None):
            vars(self).update({name: state_dict[name] for name in _STATE})

    def keep_scale_of(self, state_dict: Mapping[str, Any]) -> None:
        """Take a loaded state's own scale, since "return_range" gives it only with the data."""
        self._scale = state_dict.get("scale") or self._scale


def _discounted_count(steps: Tensor, gamma: float) -> Tensor:
    """Return 1 + gamma + ... + gamma**(steps - 1)."""
    if gamma == 0:
        return torch.ones_like(steps)
    if gamma == 1:
        return steps
    # 1 - gamma**steps would lose most of its digits where gamma is near 1.
    return (steps * math.log(gamma)).expm1() / (gamma - 1)
