"""The one training loop, for offline training, online training and fine-tuning.

A `Trainer` updates an agent and reports on it, and writes nothing. `fit` runs a trainer and saves
it as a run, so that whatever is sound is kept however training ends.
"""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbtool.agents.base import Agent, BaseAgent
from rbtool.data.damage import MalformedError, blaming
from rbtool.errors import DivergenceError, InputError, JobError, OutsideError, one_line
from rbtool.interrupts import uninterrupted
from rbtool.models.policy import Policy
from rbtool.models.state import plain_random_state, random_state_kept, set_plain_random_state
from rbtool.progress import Progress
from rbtool.training.batches import TD_ERROR, Batches
from rbtool.training.buffers import AnyTrainingBuffer, needs_of
from rbtool.training.checkpoint import Checkpoint, is_resumable
from rbtool.training.loggers import Logger
from rbtool.training.online import PacedCollector
from rbtool.training.run import RunWriter, Status
from rbtool.training.scaling import (
    ValueWatch,
    fit_reward_scaling,
    require_rewards_that_differ,
    reward_scaling_of,
)

_SECONDS_BETWEEN_CHECKPOINTS = 60.0
_SHOWN_IN_PROGRESS = {"td_loss": "TD loss", "q": "Q", "eval_return": "return"}
# Values on a GPU are added up this many at a time, since each addition is a kernel to launch.
_QUEUE_LENGTH = 256


@dataclass
class Trainer:
    """Updates an agent, and reports on it at intervals and after the last update."""

    agent: Agent
    batches: Batches
    steps: int
    """How many updates the run has in all, with those from before it was resumed."""
    log_every: int
    eval_every: int = 0
    evaluate: Callable[[Policy], dict[str, float]] | None = None
    """Scores a policy in an environment."""
    validate: Callable[[Agent], dict[str, float]] | None = None
    """Scores the agent on held-out steps, whenever an evaluation is due."""
    online: PacedCollector | None = None
    """Fills the last of the batches' buffers, in a run that collects."""
    loggers: Sequence[Logger] = ()
    on_report: Callable[[int, Mapping[str, float], Policy], None] | None = None
    """Gets each row of metrics before the loggers do. If it raises, the row is not logged."""
    deadline: float = math.inf
    """A moment of `time.monotonic`. The first update that ends after it is the last."""

    step: int = field(default=0, init=False)
    logged_at: int = field(default=-1, init=False)
    evaluated_at: int = field(default=-1, init=False)
    latest: dict[str, float] = field(default_factory=dict, init=False)
    """The last logged value of each metric."""

    def __post_init__(self) -> None:
        self._means = MetricMeans()
        self._watch = ValueWatch(self.agent, self.batches.buffers)
        self._timed_updates, self._update_seconds = 0, 0.0
        self._longest_report = 0.0
        self._on_gpu = self.batches.device.type == "cuda"
        # The built-in update moves a batch itself, straight to where its CUDA graph reads it.
        is_built_in = getattr(self.agent.update, "__func__", None) is BaseAgent.update
        self._moves_batches = not (self._on_gpu and is_built_in)

    @property
    def updates_per_second(self) -> float | None:
        """The rate of this process's updates, without collecting, evaluating and saving."""
        return self._timed_updates / self._update_seconds if self._timed_updates else None

    def run(self, after_update: Callable[[], None] = lambda: None) -> None:
        """Make the updates that are left. An interrupt takes effect between two of them."""
        buffers = self.batches.buffers
        if self.online is None and "reward" in needs_of(self.agent):
            if not self.step:
                require_rewards_that_differ(buffers)
            fit_reward_scaling(self.agent, buffers, explores=False, anew=not self.step)
        while self.step < self.steps:
            if self.online is not None:
                self.online.collect_for(self.step, buffers)
            with uninterrupted():
                self._update()
            if time.monotonic() + self._longest_report >= self.deadline:
                self.steps = self.step
            evaluating = self._is_due(self.eval_every)
            if evaluating or self._is_due(self.log_every):
                self.report(evaluating)
            after_update()
        if isinstance(self.agent, BaseAgent) and self.agent.graphs is not None:
            self.agent.graphs.clear()  # Saving and drawing can then reuse their memory.
        if self.logged_at != self.step:  # The run had been interrupted in its last evaluation.
            self.report(evaluating=True)

    def report(self, evaluating: bool) -> None:
        """Log the metrics' means since the last report, and stop if training has diverged."""
        started = time.perf_counter()
        metrics = self._means.read()
        if self._on_gpu:  # Reading waits for the updates that are still queued.
            self._update_seconds += time.perf_counter() - started
        diverged = [name for name, value in metrics.items() if not math.isfinite(value)]
        if self.online is not None:
            metrics = {"frames": self.online.collector.frames, **metrics}
        if evaluating and self.evaluate and not diverged:
            metrics |= self._scores(self.evaluate)
        if evaluating and self.validate and not diverged:
            with random_state_kept():
                metrics |= self.validate(self.agent)
        learned_q = metrics.get("q")
        if scaling := reward_scaling_of(self.agent):
            metrics = scaling.reported(metrics)
        with uninterrupted():
            self._log(metrics)
        self._longest_report = max(self._longest_report, time.perf_counter() - started)
        if diverged:
            value = metrics[diverged[0]]
            raise DivergenceError(f"{diverged[0]} is {value} by update {self.step:,}")
        if learned_q is not None:
            self._watch.check(learned_q)

    def require_sound(self) -> None:
        """Raise `DivergenceError` unless the latest metrics and the policy are finite."""
        if not all(map(math.isfinite, self._means.read().values())):
            self.report(evaluating=False)
        if not all(weights.isfinite().all() for weights in self.agent.policy.parameters()):
            raise DivergenceError(f"the policy is no longer finite by update {self.step:,}")

    def checkpoint_state(self) -> dict[str, Any] | None:
        """Return what a checkpoint holds, or None if the agent has no state to resume from."""
        if not is_resumable(self.agent):
            return None
        return {
            "agent": self.agent.state_dict(),
            "policy": self.agent.policy.state_dict(),
            "loop": {
                "step": self.step,
                "logged_at": self.logged_at,
                "evaluated_at": self.evaluated_at,
                "latest": {name: float(value) for name, value in self.latest.items()},
                "sums": self._means.sums(),
                "torch": torch.get_rng_state(),
                "random": plain_random_state(),
            },
            "samplers": [buffer.sampling_state() for buffer in self._dataset_buffers()],
            "collector": self.online.state_dict() if self.online else None,
        }

    def resume(self, checkpoint: Checkpoint | None, replay: Path) -> None:
        """Take up all of a checkpoint but the agent, and the collected steps in `replay`.

        Args:
            checkpoint: None if the run stopped before its first one.
        """
        if checkpoint is not None:
            loop, samplers = checkpoint.state["loop"], checkpoint.state["samplers"]
            self.step, self.logged_at, self.latest = loop["step"], loop["logged_at"], loop["latest"]
            self.evaluated_at, self._means = loop["evaluated_at"], MetricMeans(loop["sums"])
            torch.set_rng_state(loop["torch"])
            if "random" in loop:
                set_plain_random_state(loop["random"])
            with blaming(checkpoint.path):
                if len(samplers) != len(self._dataset_buffers()):
                    raise MalformedError("it has no sampler for each dataset")
                for buffer, state in zip(self._dataset_buffers(), samplers, strict=True):
                    buffer.load_sampling_state(state)
        if self.online is not None:
            self.online.resume(checkpoint, replay)

    def _dataset_buffers(self) -> Sequence[AnyTrainingBuffer]:
        return self.batches.buffers[:-1] if self.online else self.batches.buffers

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.step % every == 0 or self.step == self.steps)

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
        self._timed_updates += 1
        # A GPU works on while the host does the rest, so timing `update` alone would flatter it.
        self._update_seconds += time.perf_counter() - started if self._on_gpu else updated - sampled

    def _scores(self, evaluate: Callable[[Policy], dict[str, float]]) -> dict[str, float]:
        self.require_sound()
        policy = self.agent.policy
        # One vector at a time, the trip to a GPU and back takes longer than the network does.
        if self._on_gpu and not policy.encoder.vision.images:
            policy = copy.deepcopy(policy).cpu()
        try:
            with random_state_kept():  # Evaluating must make no difference to training.
                return evaluate(policy)
        except (Exception, SystemExit) as error:
            raise self._failure("The environment failed in the evaluation", error) from error

    def _log(self, metrics: Mapping[str, float]) -> None:
        if self.on_report is not None:
            self.on_report(self.step, metrics, self.agent.policy)
        self.latest |= metrics
        if "eval_return" in metrics:
            self.evaluated_at = self.step
        self.logged_at, self._means = self.step, MetricMeans()
        for logger in self.loggers:
            try:
                logger.log(self.step, metrics)
            except Exception as error:
                raise self._failure(f"The logger {type(logger).__name__} failed", error) from error

    def _failure(self, what: str, error: BaseException) -> OutsideError:
        cause = f"{type(error).__name__}: {one_line(error).rstrip('.')}"
        return OutsideError(f"{what} after update {self.step:,}, with {cause}.")


def fit(
    trainer: Trainer,
    run: RunWriter,
    checkpoint_every: int | None = None,
    evaluate_first: bool = False,
    shows_progress: bool = True,
) -> None:
    """Train to the end, or until an interrupt, which the run's `status` then shows.

    Args:
        checkpoint_every: Updates between checkpoints. None is once a minute, and 0 only at the end.
        evaluate_first: Score the policy before the first update, so that it is the one to beat.
    """
    run.start(trainer.step, first_row=trainer.logged_at + 1)
    trainer.on_report = run.log
    try:
        try:
            _train(trainer, run, checkpoint_every, evaluate_first, shows_progress)
        except KeyboardInterrupt:
            save(trainer, run, "interrupted")
        except OutsideError as error:
            save(trainer, run, "failed")
            message = f"{error} The policy is saved. {run.way_to_go_on()}"
            raise JobError(message) from error.__cause__
        else:
            save(trainer, run, "finished")
    except Exception as error:
        with suppress(OSError):  # The first error is the one to tell.
            _give_up(trainer, run, error)
        if isinstance(error, DivergenceError):
            raise JobError(f"{error} {run.way_to_go_on()}") from None
        raise


def _train(
    trainer: Trainer,
    run: RunWriter,
    checkpoint_every: int | None,
    evaluate_first: bool,
    shows_progress: bool,
) -> None:
    saved_at = time.monotonic()

    def after_update() -> None:
        nonlocal saved_at
        if checkpoint_every is None:
            is_due = time.monotonic() - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS
        else:
            is_due = checkpoint_every > 0 and trainer.step % checkpoint_every == 0
        if is_due and trainer.step < trainer.steps:
            save(trainer, run, "running")
            saved_at = time.monotonic()
        if shows_progress:
            progress.update(trainer.step, _status_line(trainer.latest))

    progress = Progress("Training", trainer.steps, "updates", done=trainer.step)
    with progress if shows_progress else nullcontext():
        if evaluate_first and trainer.evaluate and trainer.logged_at < 0:
            trainer.report(evaluating=True)
        trainer.run(after_update)


def save(trainer: Trainer, run: RunWriter, status: Status) -> None:
    """Save the collected steps, a checkpoint and the policy, unless training has diverged."""
    with uninterrupted():
        trainer.require_sound()
        with run.saving():
            if trainer.online is not None:
                trainer.online.save_steps(run.working.replay)
            run.save(status, trainer.step, trainer.agent.policy, trainer.checkpoint_state())


def _give_up(trainer: Trainer, run: RunWriter, error: Exception) -> None:
    """End a run whose agent may be half updated or diverged, without another checkpoint."""
    if run.status != "running" or isinstance(error.__cause__, OSError):
        return
    if isinstance(error, InputError) and not trainer.step:
        run.discard()
        return
    if trainer.online is not None and isinstance(error, DivergenceError):
        trainer.online.save_steps(run.working.replay)
    run.mark_failed(trainer.step)


def _status_line(metrics: Mapping[str, float]) -> str:
    shown = _SHOWN_IN_PROGRESS.items()
    return "  ".join(f"{label} {metrics[name]:.4g}" for name, label in shown if name in metrics)


class MetricMeans:
    """Sums metrics on their own device, so that a GPU is waited for only when they are read."""

    def __init__(self, sums: Mapping[str, tuple[float, int]] | None = None) -> None:
        self._totals: dict[str, tuple[Any, int]] = dict(sums or {})
        self._queues: dict[str, list[Tensor]] = {}

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, given in metrics.items():
            value = _as_metric(name, given)
            total, count = self._totals.get(name, (0.0, 0))
            if isinstance(value, Tensor) and value.is_cuda:
                queue = self._queues.setdefault(name, [])
                queue.append(value)
                if len(queue) == _QUEUE_LENGTH:
                    total = total + self._take_queue(name)
            else:
                total = total + value
            self._totals[name] = total, count + 1

    def sums(self) -> dict[str, tuple[float, int]]:
        """Return each metric's sum and count."""
        for name in list(self._queues):
            total, count = self._totals[name]
            self._totals[name] = total + self._take_queue(name), count
        return {name: (float(total), count) for name, (total, count) in self._totals.items()}

    def read(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums().items()}

    def _take_queue(self, name: str) -> Tensor:
        return torch.stack(self._queues.pop(name)).sum(dtype=torch.float64)


def _as_metric(name: str, value: Any) -> Tensor | float:
    """Return one number, without any graph of gradients, which a sum would keep alive."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()) if value.requires_grad or value.ndim else value
    if isinstance(value, Real) or (isinstance(value, np.ndarray | np.bool_) and value.size == 1):
        return float(np.asarray(value).item())
    shape = getattr(value, "shape", None)
    found = f"a {type(value).__name__}" if shape is None else f"values of the shape {list(shape)}"
    raise InputError(
        f"The agent's update gave {found} for the metric {name!r}. Give one number, such as a mean."
    )
