"""The training loop."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rbtool.agents.policy import Policy
from rbtool.agents.protocol import Agent
from rbtool.data.steps import Array
from rbtool.errors import InputError, JobError, one_line
from rbtool.interrupts import uninterrupted
from rbtool.training.batches import TD_ERROR, Batches
from rbtool.training.metrics import CsvLogger, MetricMeans


class EvaluationError(JobError):
    """The run cannot go on, but its policy is sound."""


@dataclass
class Trainer:
    """Updates an agent, and logs and evaluates at intervals and after the last update."""

    agent: Agent
    batches: Batches
    logger: CsvLogger
    log_every: int
    evaluate: Callable[[Policy], Array] | None = None
    """Gives a policy's returns."""
    eval_every: int = 0
    step: int = 0
    update_seconds: float = 0.0
    latest: dict[str, float] = field(default_factory=dict)
    """The last logged value of each metric."""

    def run(self, steps: int, on_step: Callable[[int, Mapping[str, float]], None]) -> None:
        """Train until `steps` updates are done. An interrupt lands between two updates."""
        means = MetricMeans()
        while self.step < steps:
            started = time.perf_counter()
            with uninterrupted():
                batch = self.batches.next()
                metrics = self.agent.update(batch)
                if not isinstance(metrics, Mapping):
                    raise InputError("The agent's update must return a dict of metrics, by name.")
                self.batches.feed_back(batch, metrics.get(TD_ERROR))
                means.add({name: value for name, value in metrics.items() if name != TD_ERROR})
                self.step += 1
            evaluating = self.evaluate is not None and self._due(self.eval_every, steps)
            logging = evaluating or self._due(self.log_every, steps)
            logged = means.pop() if logging else {}
            self.update_seconds += time.perf_counter() - started
            if logging:
                self._log(logged, evaluating)
            on_step(self.step, self.latest)

    def _due(self, every: int, steps: int) -> bool:
        return self.step % every == 0 or self.step == steps

    def _log(self, metrics: dict[str, float], evaluating: bool) -> None:
        diverged = [name for name, value in metrics.items() if not math.isfinite(value)]
        if evaluating and self.evaluate and not diverged:
            try:
                returns = self.evaluate(self.agent.policy)
            except (Exception, SystemExit) as error:
                self.logger.log(self.step, metrics)
                raise EvaluationError(
                    f"The environment failed in the evaluation after update {self.step:,}, with "
                    f"{type(error).__name__}: {one_line(error).rstrip('.')}. The policy is saved."
                ) from error
            metrics |= {"eval_return": returns.mean(), "eval_return_std": returns.std()}
        self.logger.log(self.step, metrics)
        self.latest |= metrics
        if diverged:
            raise JobError(
                f"Training diverged by update {self.step:,}: {diverged[0]} is "
                f"{metrics[diverged[0]]}. Lower the agent's learning rates or its reward_scale. "
                f"The metrics so far are in {self.logger.path}."
            )
