"""The one training loop."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rbtool.agents.base import Agent, BaseAgent
from rbtool.errors import InputError, one_line
from rbtool.interrupts import uninterrupted
from rbtool.models.policy import Policy
from rbtool.training.batches import TD_ERROR, Batches
from rbtool.training.health import DivergenceError, OutsideError
from rbtool.training.loggers import Logger
from rbtool.training.metrics import MetricMeans
from rbtool.training.online import Experience
from rbtool.training.scaling import (
    ValueWatch,
    fit_reward_scaling,
    require_rewards_that_differ,
    reward_scaling_of,
)


@dataclass
class Trainer:
    """Updates an agent, and logs and evaluates at intervals and after the last update."""

    agent: Agent
    batches: Batches
    steps: int
    log_every: int
    loggers: Sequence[Logger] = ()
    experience: Experience | None = None
    evaluate: Callable[[Policy], dict[str, float]] | None = None
    """Gives a policy's scores, as metrics."""
    validate: Callable[[Agent], dict[str, float]] | None = None
    """Gives the agent's scores on held-out steps, whenever an evaluation is due."""
    on_report: Callable[[Mapping[str, float]], None] = lambda metrics: None
    """Hears each row of metrics before the loggers do. If it raises, the row is not logged."""
    eval_every: int = 0
    step: int = 0
    update_seconds: float = 0.0
    """Spent in the agent's `update` by this process, and on a GPU in what overlaps with that."""
    latest: dict[str, float] = field(default_factory=dict)
    """The last logged value of each metric."""
    logged_at: int = -1
    evaluated_at: int = -1
    _means: MetricMeans = field(default_factory=MetricMeans)

    def __post_init__(self) -> None:
        self._watch = ValueWatch(self.agent, self.batches.buffers)
        self._on_gpu = self.batches.device.type == "cuda"
        # The built-in update moves a batch itself, straight to where its CUDA graph reads it.
        is_built_in = getattr(self.agent.update, "__func__", None) is BaseAgent.update
        self._moves_batches = not (self._on_gpu and is_built_in)

    def run(self, after_update: Callable[[], None]) -> None:
        """An interrupt lands between two updates."""
        if self.experience is None and "reward" in getattr(self.agent, "needs", ("reward",)):
            if not self.step:
                require_rewards_that_differ(self.batches.buffers)
            fit_reward_scaling(self.agent, self.batches.buffers, explores=False, anew=not self.step)
        while self.step < self.steps:
            if self.experience is not None:
                self.experience.prepare(self.step, self.batches.buffers)
            with uninterrupted():
                self._update()
            evaluating = self._due(self.eval_every)
            if evaluating or self._due(self.log_every):
                self.report(evaluating)
            after_update()
        if self.logged_at != self.step:  # An interrupt fell into the last evaluation.
            self.report(evaluating=True)

    def report(self, evaluating: bool) -> None:
        started = time.perf_counter()
        metrics = self._means.read()
        if self._on_gpu:  # Reading waits for the updates that are still queued.
            self.update_seconds += time.perf_counter() - started
        diverged = [name for name, value in metrics.items() if not math.isfinite(value)]
        if self.experience is not None:
            metrics = {"frames": self.experience.collector.frames, **metrics}
        if evaluating and self.evaluate and not diverged:
            metrics |= self._scores(self.evaluate)
        if evaluating and self.validate and not diverged:
            with torch.random.fork_rng(()):
                metrics |= self.validate(self.agent)
        learned_q = metrics.get("q")
        if scaling := reward_scaling_of(self.agent):
            metrics = scaling.reported(metrics)
        with uninterrupted():
            self.on_report(metrics)
            self.latest |= metrics
            if "eval_return" in metrics:
                self.evaluated_at = self.step
            self.logged_at, self._means = self.step, MetricMeans()
            for logger in self.loggers:
                self._log(logger, metrics)
        if diverged:
            value = metrics[diverged[0]]
            raise DivergenceError(f"{diverged[0]} is {value} by update {self.step:,}")
        if learned_q is not None:
            self._watch.check(learned_q)

    def require_sound(self) -> None:
        if not all(map(math.isfinite, self._means.read().values())):
            self.report(evaluating=False)
        if not all(weights.isfinite().all() for weights in self.agent.policy.parameters()):
            raise DivergenceError(f"the policy is no longer finite by update {self.step:,}")

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "logged_at": self.logged_at,
            "evaluated_at": self.evaluated_at,
            "latest": {name: float(value) for name, value in self.latest.items()},
            "sums": self._means.sums(),
            "torch": torch.get_rng_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.logged_at, self.latest = state["step"], state["logged_at"], state["latest"]
        self.evaluated_at, self._means = state["evaluated_at"], MetricMeans(state["sums"])
        torch.set_rng_state(state["torch"])

    def _update(self) -> None:
        started = time.perf_counter()
        batch = self.batches.next(move=self._moves_batches)
        sampled = time.perf_counter()
        metrics = self.agent.update(batch)
        updated = time.perf_counter()
        if not isinstance(metrics, Mapping):
            raise InputError("The agent's update must return a dict of metrics, by name.")
        self.batches.feed_back(metrics.get(TD_ERROR))
        self._means.add({name: value for name, value in metrics.items() if name != TD_ERROR})
        self.step += 1
        # A GPU works on while the host does the rest, so `update` alone would flatter it.
        self.update_seconds += time.perf_counter() - started if self._on_gpu else updated - sampled

    def _log(self, logger: Logger, metrics: Mapping[str, float]) -> None:
        try:
            logger.log(self.step, metrics)
        except Exception as error:
            raise OutsideError(
                f"The logger {type(logger).__name__} failed after update {self.step:,}, with "
                f"{type(error).__name__}: {one_line(error).rstrip('.')}."
            ) from error

    def _due(self, every: int) -> bool:
        return every > 0 and (self.step % every == 0 or self.step == self.steps)

    def _scores(self, evaluate: Callable[[Policy], dict[str, float]]) -> dict[str, float]:
        self.require_sound()
        policy = self.agent.policy
        # One vector at a time, the trip to a GPU and back takes longer than the network does.
        if self._on_gpu and not policy.encoder.vision.images:
            policy = copy.deepcopy(policy).cpu()
        try:
            with torch.random.fork_rng(()):  # So that when it runs makes no difference to training.
                return evaluate(policy)
        except (Exception, SystemExit) as error:
            raise OutsideError(
                f"The environment failed in the evaluation after update {self.step:,}, with "
                f"{type(error).__name__}: {one_line(error).rstrip('.')}."
            ) from error
