"""The parts of a simulated step that are jumps: terminating, and switching between a few values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.bootstrap import Folds, Scaling, draw_category, evenly_drawn
from rbtool.models.system import SystemSteps

_MOST_JOINT_MODES = 64
_TERMINAL_SHARE = 0.05
"""Rare terminals are drawn more often, so that they make up this share of a batch."""
_FEWEST_CROSSINGS = 3
"""Fewer terminals may well lie at the end of some range by chance."""
_LEAST_CHANCE = 1e-6
_FITTED_ROWS, _NEWTON_STEPS, _PRIOR = 8192, 12, 0.01


class Outlook(NamedTuple):
    """What is known of some steps before they are taken, in tensors of [members, rows, ...]."""

    features: Tensor
    """The simulator's features, which begin with the state and the action."""
    logits: Tensor
    """A network's logits of terminating."""
    successor: Tensor
    spread: Tensor
    """The deviation of the successor from that expected one."""


EndingRule: TypeAlias = Callable[[Outlook], Tensor]
"""A function that gives the logits of terminating."""


class Ending:
    """The chance of terminating, by the simplest of three rules that fits held-out steps.

    A log may have only a dozen terminals. They are often the crossing of a limit, which the log
    shows exactly, since no state lies beyond it. Otherwise a logistic regression serves, or a
    network. All logits are those of the odds among rows that are drawn by `attention`.
    """

    def __init__(self, steps: SystemSteps, folds: Folds) -> None:
        self._steps, self._terminal = steps, steps.terminated.float()
        self._count = int((steps.terminated & (steps.weight > 0)).sum())
        self.is_uncertain = self._count > 0 and bool(steps.continues.any())
        share = float(steps.weight @ self._terminal / steps.weight.sum())
        self._boost = max(1.0, _TERMINAL_SHARE / share) if self._count else 1.0
        self.attention = steps.weight * (1 + (self._boost - 1) * self._terminal)

        present = torch.cat([steps.scaling(steps.state), 2 * steps.action], dim=1)
        self._slopes = torch.zeros(folds.members, 1 + present.shape[1], 1)
        if self.is_uncertain:
            rows = evenly_drawn(folds.weights * self.attention, _FITTED_ROWS)
            self._fit(functional.pad(present[rows], (1, 0), value=1), self._terminal[rows])

    def chance(self, rule: EndingRule, outlook: Outlook) -> Tensor:
        return (rule(outlook).double() - math.log(self._boost)).sigmoid()

    def loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, self._terminal[rows])

    def choose_rule(self, outlook: Outlook, rows: Tensor) -> EndingRule:
        """Test the rules on held-out rows. A later one must win by more than luck would explain."""
        crossing = self._crossing(outlook, rows)
        rules: list[EndingRule] = [*filter(None, [crossing]), self._linear, attrgetter("logits")]
        margin = 1 + 2 / math.sqrt(self._count)
        losses = [self.loss(rule(outlook), rows) * margin**n for n, rule in enumerate(rules)]
        return rules[int(torch.stack(losses).argmin())]

    def _crossing(self, outlook: Outlook, rows: Tensor) -> EndingRule | None:
        """Return the rule that an episode ends at the limits where terminals lie, if any do."""
        outermost = torch.cat([self._steps.state, -self._steps.state], dim=1).topk(6, dim=0).values
        # A limit lies beyond the outermost state, by about as much as the outer ones lie apart.
        members = len(rows)
        spacings = -((torch.arange(members) + 0.5) / members).log()[:, None, None]
        limits = outermost[0] + spacings * (outermost[0] - outermost[-1]) / 5

        def chances(outlook: Outlook) -> Tensor:
            outward = torch.cat([outlook.successor, -outlook.successor], dim=2)
            return torch.special.ndtr((outward - limits) / outlook.spread.tile(2).clamp(min=1e-200))

        found, ends = chances(outlook), self._steps.terminated[rows]
        is_limit = found[ends].mean(dim=0) > 0.01 + 5 * found[~ends].mean(dim=0)

        def rule(outlook: Outlook) -> Tensor:
            chance = (chances(outlook) * is_limit).sum(dim=2).clamp(_LEAST_CHANCE, 1 - 1e-4)
            return chance.logit().float() + math.log(self._boost)

        return rule if is_limit.any() and self._count >= _FEWEST_CROSSINGS else None

    def _linear(self, outlook: Outlook) -> Tensor:
        present = outlook.features[..., : self._slopes.shape[1] - 1]
        return torch.baddbmm(self._slopes[:, :1], present, self._slopes[:, 1:]).squeeze(2)

    def _fit(self, design: Tensor, terminal: Tensor) -> None:
        """Take Newton's steps. The prior is as strong as it would be beside the real terminals."""
        prior = _PRIOR * terminal.sum(dim=1).mean() / self._count * torch.eye(design.shape[2])
        for _ in range(_NEWTON_STEPS):
            chances = (design @ self._slopes).sigmoid()
            gradient = design.mT @ (terminal.unsqueeze(2) - chances) - prior @ self._slopes
            curvature = design.mT @ (design * chances * (1 - chances)) + prior
            self._slopes += torch.linalg.solve(curvature.double(), gradient.double()).float()


@dataclass(frozen=True)
class Modes:
    """The logged combinations of some columns that take few values. No other is ever simulated."""

    columns: list[int]
    values: Tensor
    """The columns' values in each mode, as [modes, columns]."""
    scaling: Scaling
    log_chances: Tensor
    """The [modes, modes] log-chance of each switch in the whole log, which a network adjusts."""
    logged: Tensor
    """The mode before and after each logged step, as [2, rows]."""

    @classmethod
    def of_columns(cls, steps: SystemSteps, columns: list[int]) -> list[Self]:
        """Switch the columns together, or each by itself if they have many combinations.

        A category's flags always switch together.
        """
        whole = {column: tuple(flags) for flags in steps.categories for column in flags}
        groups = dict.fromkeys(whole.get(column, (column,)) for column in columns)
        columns = [column for group in groups for column in group]
        if columns and len(steps.state[:, columns].unique(dim=0)) <= _MOST_JOINT_MODES:
            return [cls._of(steps, columns)]
        return [cls._of(steps, list(group)) for group in groups]

    @classmethod
    def _of(cls, steps: SystemSteps, columns: list[int]) -> Self:
        after = steps.successor.where(steps.continues[:, None], steps.state)
        both = torch.cat([steps.state, after])[:, columns]
        values, numbers = both.unique(dim=0, return_inverse=True)
        counts = 1e-3 * torch.eye(len(values)) + 1e-6
        counts.index_put_(numbers.chunk(2), steps.continues.float(), accumulate=True)
        log_chances = (counts / counts.sum(dim=1, keepdim=True)).log()
        return cls(columns, values, Scaling.of(values), log_chances, numbers.view(2, -1))

    def draw(self, state: Tensor, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Return the columns' next values."""
        distances = torch.cdist(self.scaling(state[..., self.columns]), self.scaling(self.values))
        logits = logits + self.log_chances[distances.argmin(dim=-1)]
        return self.values[draw_category(logits, generator)]

    def surprise(self, logits: Tensor, rows: Tensor) -> Tensor:
        before, after = self.logged[:, rows]
        logits = logits + self.log_chances[before]
        return functional.cross_entropy(logits.mT, after, reduction="none")
