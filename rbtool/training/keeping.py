"""What a run saves and when, and the way back from it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from rbtool.data.damage import MalformedError, blaming
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import REPLAY_FOLDER
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError, JobError, one_line
from rbtool.interrupts import uninterrupted
from rbtool.models.policy_file import POLICY_FILES, Which, load_policy, save_policy
from rbtool.training.buffer import AnyTrainingBuffer
from rbtool.training.checkpoint import CHECKPOINT_FILE, Checkpoint, is_resumable
from rbtool.training.curves import draw_curves
from rbtool.training.health import DivergenceError, OutsideError
from rbtool.training.loggers import CsvLogger
from rbtool.training.loop import Trainer
from rbtool.training.run_folder import RunFolder, Status

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKPOINTS = 60.0


@dataclass
class Keeper:
    """Runs a trainer, and keeps whatever is sound however that ends."""

    trainer: Trainer
    folder: RunFolder
    problem: Metadata
    datasets: list[AnyTrainingBuffer]
    """The buffers whose rows are not saved with the run."""
    checkpoint_every: int | None
    save_config: Callable[[], None]
    best: tuple[float, int] | None = None
    """The highest mean return of any evaluation, and its update."""
    status: Status = "running"
    """As it was last saved."""
    _saved_step: int | None = None
    _saved_at: float = field(default_factory=time.monotonic)

    def resume(self, checkpoint: Checkpoint | None) -> None:
        """Take up all of a checkpoint but the agent. With None, the run had saved no update."""
        trainer, working = self.trainer, self.folder.working
        state = checkpoint.state if checkpoint else {}
        if checkpoint is not None:
            trainer.load_state_dict(state["loop"])
            self._saved_step = trainer.step
            with blaming(checkpoint.path):
                if len(state["samplers"]) != len(self.datasets):
                    raise MalformedError("it has no sampler for each dataset")
                for buffer, own in zip(self.datasets, state["samplers"], strict=True):
                    buffer.load_sampling_state(own)
        if (experience := trainer.experience) is not None:
            if (working / REPLAY_FOLDER / MANIFEST_FILE).exists() or trainer.step:
                ours = experience.buffer.metadata.provenance
                experience.buffer.loads(working / REPLAY_FOLDER)
                experience.buffer.metadata.provenance += ours
            experience.resume(state.get("collector"))
        if checkpoint is None:
            (working / POLICY_FILES["best"]).unlink(missing_ok=True)
        elif (working / POLICY_FILES["best"]).exists():
            saved = load_policy(working, "best").metadata
            self.best = saved["eval_return"], saved["updates"]

    def run(self, on_update: Callable[[], None], evaluate_first: bool) -> bool:
        """True if it was interrupted."""

        def after_update() -> None:
            if self._is_checkpoint_due():
                self._save("running")
            on_update()

        trainer = self.trainer
        with self._saving():
            self.folder.record("running", trainer.step)
            if self._saved_step is None:
                self.save_config()
            table = CsvLogger(self.folder.working, trainer.logged_at + 1)
        trainer.on_report = partial(self._keep_report, table)
        try:
            try:
                if evaluate_first and trainer.logged_at < 0:
                    trainer.report(evaluating=True)
                trainer.run(after_update)
            except KeyboardInterrupt:
                self._save("interrupted")
                return True
            except OutsideError as error:
                self._save("failed")
                raise JobError(
                    f"{error} The policy is saved. {self._way_on()}"
                ) from error.__cause__
            self._save("finished")
        except Exception as error:
            with suppress(OSError):  # The first error is the one to tell.
                self._give_up(error)
            if isinstance(error, DivergenceError):
                raise JobError(f"{error} {self._way_on()}") from None
            raise
        return False

    def end(self) -> None:
        """Once the loggers are closed."""
        if self.status == "finished":
            with uninterrupted(), self._saving():
                self.folder.promote()

    def _keep_report(self, table: CsvLogger, metrics: Mapping[str, float]) -> None:
        """If this fails, no checkpoint follows it, so a resumed run makes the row again."""
        mean_return = metrics.get("eval_return", math.nan)
        with self._saving():
            if math.isfinite(mean_return) and (self.best is None or mean_return >= self.best[0]):
                self._save_policy("best", eval_return=mean_return)
                self.best = mean_return, self.trainer.step
            table.log(self.trainer.step, metrics)

    def _is_checkpoint_due(self) -> bool:
        if self.trainer.step == self.trainer.steps:
            return False
        if self.checkpoint_every is None:
            return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS
        return self.checkpoint_every > 0 and self.trainer.step % self.checkpoint_every == 0

    def _save(self, status: Status) -> None:
        trainer = self.trainer
        with uninterrupted():
            trainer.require_sound()
            with self._saving():
                self._save_checkpoint()
                self._save_policy("final", finished=status == "finished")
                self.folder.record(status, trainer.step)
            self._saved_at, self.status = time.monotonic(), status
            if status != "running":
                self._draw()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobError(f"Saving failed: {one_line(error)}. {self._way_on()}") from error

    def _save_checkpoint(self) -> None:
        trainer, agent, working = self.trainer, self.trainer.agent, self.folder.working
        collector = trainer.experience and trainer.experience.save(working / REPLAY_FOLDER)
        if is_resumable(agent):
            state = {
                "agent": agent.state_dict(),  # type: ignore[attr-defined]
                "policy": agent.policy.state_dict(),
                "loop": trainer.state_dict(),
                "samplers": [buffer.sampling_state() for buffer in self.datasets],
                "collector": collector,
            }
            Checkpoint(working / CHECKPOINT_FILE, self.problem, self.folder.facts, state).save()
            # A resumed run's changes count once they have made sound updates.
            if self._saved_step not in (None, trainer.step):
                self.save_config()
            self._saved_step = trainer.step

    def _save_policy(self, which: Which, **facts: object) -> None:
        metadata = self.folder.facts | {"checkpoint": which, "updates": self.trainer.step} | facts
        save_policy(self.trainer.agent.policy, self.folder.working / POLICY_FILES[which], metadata)

    def _give_up(self, error: Exception) -> None:
        """The agent may be half updated or diverged, so the last checkpoint stays as it is."""
        trainer = self.trainer
        if self.status != "running" or isinstance(error.__cause__, OSError):
            return
        if isinstance(error, InputError) and not trainer.step:
            self.folder.discard()
            return
        if trainer.experience is not None and isinstance(error, DivergenceError):
            trainer.experience.save(self.folder.working / REPLAY_FOLDER)
        self.folder.record("failed", trainer.step)
        self._draw()

    def _draw(self) -> None:
        data_return = self.folder.facts["data_return"]
        try:
            draw_curves(self.folder.working, data_return and data_return["mean"])
        except OSError as error:  # The run is saved, and is worth more than its picture.
            logger.warning(f"The curves were not drawn: {one_line(error)}.")

    def _way_on(self) -> str:
        folder = self.folder.working
        if self._saved_step is None:
            return f"The metrics so far are in {folder}."
        return f"`rbtool train --resume {folder}` goes on from update {self._saved_step:,}."
