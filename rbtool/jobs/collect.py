"""`rbtool collect`: saving an environment's steps as a buffer.

`run_collect` is the outline. The `Recording` at the end keeps the saved folder up to date while the
collector fills the buffer, so that a crash loses only the last few seconds.
"""

import copy
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.analysis.episodes import Episodes, EpisodeTally, walk
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.rows import layout_of
from rbtool.buffers.saving import commit_parts, saved_parts
from rbtool.buffers.snapshots import type_name
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.collectors.collector import limit_batch_seconds
from rbtool.config.build import (
    build_collector,
    build_parts,
    build_policy,
    build_transforms,
    check_collector,
    load_trained_policy,
    shard_options,
)
from rbtool.config.environments import choose_env, env_node
from rbtool.config.preprocessing import require_fitting_steps, require_no_running_statistics
from rbtool.config.schemas import CollectConfig
from rbtool.data.disk.manifest import MANIFEST_FILE, Manifest
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.files import REPLACEMENT_FOLDER
from rbtool.data.limits import require_disk
from rbtool.data.metadata import EnvRecipe
from rbtool.data.statistics import Spread
from rbtool.data.steps import REWARD
from rbtool.distributed.buffer import RemoteReplayBuffer
from rbtool.envs.compatibility import with_true_rewards
from rbtool.envs.recipes import make_env, versioned
from rbtool.errors import InputError, JobError, describe_failure, one_line
from rbtool.interrupts import uninterrupted
from rbtool.jobs.outputs import output_folder, require_unused, save_config
from rbtool.models.policy import Policy
from rbtool.models.run_facts import recorded_env
from rbtool.models.state import all_seeded
from rbtool.progress import Progress
from rbtool.version import __version__

logger = logging.getLogger(__name__)

_MOST_UNSAVED_BYTES = 32 << 20
_NOTES = {"from_command": True}


@dataclass(frozen=True)
class CollectResult:
    """What `rbtool collect` prints. It also serves as the path of the buffer."""

    out: Path
    env: str
    frames: int
    """How many steps this run collected."""
    seconds: float
    rows: int
    """How many steps the saved buffer holds, with any that it had before."""
    episodes: int
    """How many finished episodes the saved buffer holds. `returns` describes those."""
    returns: Spread | None
    interrupted: bool

    def __fspath__(self) -> str:
        return str(self.out)


def run_collect(config: CollectConfig) -> CollectResult:
    """Collect as the config says. After an interrupt, the steps so far are saved."""
    # Check the config's classes, before anything is written.
    blueprint = check_collector(config.collector)
    transforms = build_transforms(config.env.transforms, "env.transforms")
    trained = load_trained_policy(config)
    local = ReplayBuffer(**_buffer_arguments(config))
    recipe = _choose_env(config, trained)

    with ExitStack() as stack:
        # Open the folder. An earlier buffer that is to be replaced stays until this one is whole.
        env = stack.enter_context(make_env(recipe))
        out = stack.enter_context(output_folder(config.out, "collect", recipe.to_json()["id"]))
        folder = stack.enter_context(FolderWriter(out))
        recipe = versioned(recipe, env)
        earlier = _save_to_append_to(config, folder, recipe)
        is_replacing = earlier is None and folder.holds_save()
        working = stack.enter_context(folder.replacement()) if is_replacing else folder
        recording = _start_recording(config, local, working, earlier, stack)
        seed = _run_seed(config.seed, earlier_runs=len(recording.buffer.metadata.provenance))
        filled_in = {"seed": seed, "env": env_node(config, recipe), "collector": blueprint.node}
        recording.note_config(config.resolved.with_keys(filled_in).to_save(out))

        # Build the policy and the collector, and collect.
        stack.enter_context(all_seeded(seed))
        policy, noise = build_policy(config, trained, env, recipe)
        require_no_running_statistics(env)
        collector = build_collector(
            config,
            blueprint,
            recipe,
            policy,
            recording.buffer,
            seed=seed,
            noise=noise,
            transforms=transforms,
        )
        with collector:
            check = partial(require_fitting_steps, policy, collector, bool(transforms))
            check()
            started = time.perf_counter()
            interrupted = recording.run(collector, check)
            seconds = time.perf_counter() - started

        # Put the new buffer in the earlier one's place, and describe it.
        if is_replacing and interrupted:
            logger.warning(f"The new steps are unfinished, so {out} keeps its earlier buffer.")
            out = working.folder
        elif is_replacing:
            with uninterrupted():
                folder.promote(working)
        saved = SavedBuffer(out)
    episodes = _episodes(saved)
    finished, returns = int(episodes.finished.sum()), episodes.finished_returns()
    return CollectResult(
        out, str(recipe), recording.frames, seconds, len(saved), finished, returns, interrupted
    )


def _buffer_arguments(config: CollectConfig) -> dict[str, Any]:
    on_write = build_transforms(config.buffer.write_transforms, "buffer.write_transforms")
    return build_parts(config) | {"seed": config.seed, "write_transform": on_write}


def _choose_env(config: CollectConfig, trained: Policy | None) -> EnvRecipe:
    """Return the config's environment, or else the one that a trained policy records."""
    recorded = recorded_env(trained.metadata) if trained else None
    recipe = choose_env(config, recorded and with_true_rewards(recorded), "the policy")
    if recipe is None:
        raise InputError(
            "collect needs an environment, and env=auto takes only a trained policy's. Pass "
            "env=cartpole or env.id=ID."
        )
    return recipe


def _save_to_append_to(
    config: CollectConfig, folder: FolderWriter, recipe: EnvRecipe
) -> SavedBuffer | None:
    """Refuse a folder that this run may not write to, and return the save to add to, if any."""
    is_saved = folder.holds_save()
    require_unused(
        folder.folder,
        is_own=is_saved,
        may_replace=config.append or config.overwrite,
        what="saved buffer",
        fix="append=true or overwrite=true",
    )
    if config.append and not is_saved:
        logger.info(f"{folder.folder} holds no buffer to append to, so this starts one.")
    if not (config.append and is_saved):
        return None
    earlier = SavedBuffer(folder.folder)
    if earlier.metadata.env is not None and not earlier.metadata.env.is_same_task(recipe):
        raise InputError(
            f"{earlier.path} holds steps of {earlier.metadata.env}, and this run would add "
            f"{recipe}. Pass the same env, or use another out."
        )
    as_saved = config.resolved.to_save(folder.folder)
    for run in [one for one in earlier.metadata.provenance if "config" in one][-1:]:
        for name in ("env.transforms", "buffer.write_transforms"):
            group, key = name.split(".")
            transforms = as_saved[group][key]
            if run.get("config", {}).get(group, {}).get(key, transforms) != transforms:
                raise InputError(
                    f"{earlier.path} was collected with other {name}, so its rows would not match "
                    "this run's. Pass the same, or use another out."
                )
    return earlier


def _start_recording(
    config: CollectConfig,
    local: ReplayBuffer,
    folder: FolderWriter,
    earlier: SavedBuffer | None,
    stack: ExitStack,
) -> "Recording":
    if (shards := shard_options(config)) is None:
        return Recording(local, folder, earlier, config.commit_seconds)
    remote = stack.enter_context(RemoteReplayBuffer(**shards, **_buffer_arguments(config)))
    return RemoteRecording(remote, local, folder, earlier, config.commit_seconds)


def _run_seed(seed: int, earlier_runs: int) -> int:
    """Derive a new seed when appending, so that the same episodes are not recorded again."""
    if not earlier_runs:
        return seed
    return int(np.random.SeedSequence([seed, earlier_runs]).generate_state(1, np.uint64)[0]) >> 1


def _episodes(saved: SavedBuffer) -> Episodes:
    """Find the saved buffer's episodes, and warn of rewards that are not finite."""
    tally = EpisodeTally(digests=False)
    for chunk in walk(saved):
        tally.update(chunk)
    episodes = tally.episodes()
    if REWARD in saved.columns and not np.isfinite(episodes.returns).all():
        logger.warning(f"Some rewards are NaN or infinite. See rbtool inspect-buffer {saved.path}")
    return episodes


class Recording:
    """Commits a buffer to a folder every few seconds, while a collector fills it.

    With no `max_size`, each commit moves the buffer's rows to the folder, so memory stays flat.

    Args:
        earlier: The save to add to. With None, the first commit replaces any that is there.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        folder: FolderWriter,
        earlier: SavedBuffer | None,
        commit_seconds: float,
    ) -> None:
        self._local, self.folder = buffer, folder
        self.frames = 0
        """How many of the collector's steps have been committed."""
        self._config: dict[str, Any] | None = None
        self._commit_seconds = commit_seconds
        self._onto = None if earlier is None else earlier.manifest
        # State such as priorities covers every row, so keeping it takes the rows as well.
        needs_rows = self._onto and (
            self._onto.arrays
            or not folder.can_add_to(self._onto)
            or not self._onto.is_framed_as(buffer.storage.framing)
        )
        self._streams = buffer.storage.max_size is None and not needs_rows
        if earlier is not None:
            _require_continuable(buffer, earlier)
            if self._streams:
                self.buffer.metadata = copy.deepcopy(earlier.metadata)
                buffer.storage.ring.next_episode_id = earlier.manifest.next_episode_id
            else:
                earlier.verify()
                self.buffer.loads(earlier.path)

    @property
    def buffer(self) -> ReplayBuffer | RemoteReplayBuffer:
        """The buffer that the collector fills."""
        return self._local

    def note_config(self, config: dict[str, Any]) -> None:
        """Record how the steps are made, in their metadata and beside their first commit."""
        self.buffer.metadata.provenance.append({"rbtool": __version__, "config": config})
        self._config = config

    def run(self, collector: Any, check: Callable[[], None]) -> bool:
        """Collect to the end and save the steps, even after a failure.

        Returns whether it was interrupted.

        Args:
            check: Runs after each batch. If it raises an error, nothing more is saved.
        """
        # A slow environment must still move the progress bar, and be saved in time.
        limit_batch_seconds(collector, min(max(self._commit_seconds / 2, 0.05), 0.5))
        by_episodes = collector.total_episodes is not None
        total = collector.total_episodes if by_episodes else collector.total_frames
        batches, committed_at = iter(collector), time.monotonic()
        with Progress("Collecting", total, "episodes" if by_episodes else "steps") as progress:
            try:
                while self._advance(batches, collector):
                    check()
                    if not self.frames:
                        self._require_room(collector)
                    is_due = time.monotonic() - committed_at >= self._commit_seconds
                    if is_due or self._unsaved_bytes() >= _MOST_UNSAVED_BYTES:
                        self._commit(collector)
                        committed_at = time.monotonic()
                    progress.update(collector.episodes if by_episodes else collector.frames)
                self._commit(collector)
            except KeyboardInterrupt:
                self._commit(collector)
                if not self.frames:
                    raise
                return True
        return False

    def _advance(self, batches: Any, collector: Any) -> bool:
        """Collect one batch, and return False if there is none left."""
        try:
            return next(batches, False) is not False
        except (Exception, SystemExit) as error:
            self._commit(collector)
            if isinstance(error, InputError) and not self.frames:
                raise
            raise JobError(f"{describe_failure(error)} {self._what_is_kept()}") from error

    def _commit(self, collector: Any) -> None:
        if collector.frames == self.frames:
            return
        with uninterrupted():
            try:
                self._onto = self._save()
                first, self.frames = not self.frames, collector.frames
                if first and self._config is not None:
                    save_config(self.folder.folder, "collect", self._config)
            except OSError as error:
                raise JobError(
                    f"Saving failed: {one_line(error)}. {self._what_is_kept()}"
                ) from error

    def _save(self) -> Manifest:
        local = self._local
        if self._streams and self._onto and local.storage.holds_items:
            self._stop_streaming_if_shapes_differ()
        manifest = commit_parts(
            _saved_parts(local),
            self.folder,
            metadata=self.buffer.metadata,
            buffer_options=local.options(),
            notes=_NOTES,
            streaming=self._streams,
            stream_onto=self._onto,
        )
        if self._streams:
            local.storage.empty()
        return manifest

    def _stop_streaming_if_shapes_differ(self) -> None:
        """Take the saved rows back in if new ones have other shapes, which no column can mix."""
        buffer, saved = self._local, SavedBuffer(self.folder.folder)
        new, old = layout_of(next(buffer.storage.chunks())), layout_of(saved.columns)
        if new.keys() == old.keys() and new != old:
            items = buffer.storage[:]
            buffer.storage.loads(saved.path)
            buffer.writer.extend(items)
            self._streams = False

    def _unsaved_bytes(self) -> int:
        return len(self.buffer) * self.buffer.storage.row_bytes() if self._streams else 0

    def _require_room(self, collector: Any) -> None:
        if collector.total_episodes is not None:  # Nobody knows how many rows those make.
            return
        rows = min(collector.total_frames, self.buffer.storage.max_size or collector.total_frames)
        require_disk(
            self.folder.folder,
            rows * self.buffer.storage.row_bytes(),
            "Lower collector.total_frames, set storage.max_size, or use an out with more room.",
        )

    def _what_is_kept(self) -> str:
        folder = self.folder.folder
        kept = "No steps were saved."
        if self.frames:
            kept = f"This run's first {self.frames:,} steps are saved in {folder}."
        if folder.name == REPLACEMENT_FOLDER and (folder.parent / MANIFEST_FILE).exists():
            kept += f" The earlier buffer in {folder.parent} is unchanged."
        return kept


class RemoteRecording(Recording):
    """Records a remote buffer. Rows that move to the folder pass through the local one."""

    def __init__(self, remote: RemoteReplayBuffer, *arguments: Any) -> None:
        self._remote = remote
        super().__init__(*arguments)
        self._drain = remote.drain(self._local.storage.ring.next_episode_id)

    @property
    def buffer(self) -> RemoteReplayBuffer:
        return self._remote

    def _save(self) -> Manifest:
        try:
            if not self._streams:
                return self._remote.commit(self.folder, _saved_parts(self._remote), _NOTES)
            if steps := self._drain.take():
                self._local.writer.extend(steps_to_tensordict(steps))  # Past the write transforms.
        except JobError as error:
            raise JobError(f"Every shard of the buffer is lost. {self._what_is_kept()}") from error
        return super()._save()

    def _unsaved_bytes(self) -> int:
        return self._drain.waiting_bytes() if self._streams else 0


def _saved_parts(buffer: ReplayBuffer | RemoteReplayBuffer) -> dict[str, Any]:
    """Return the parts to save. Write transforms have done their work, and are left out."""
    return {role: part for role, part in buffer.parts.items() if role != "transform"}


def _require_continuable(buffer: ReplayBuffer, earlier: SavedBuffer) -> None:
    """Refuse to append in a way that would drop saved rows or a part's state at once."""
    if len(earlier) > (buffer.storage.max_size or len(earlier)):
        raise InputError(
            f"{earlier.path} holds {len(earlier):,} rows, and storage.max_size would keep only "
            f"{buffer.storage.max_size:,}. Raise it, or leave it out."
        )
    for role, saved in saved_parts(earlier).items():
        if role in ("writer", "sampler") and saved["type"] != type_name(buffer.parts[role]):
            raise InputError(
                f"{earlier.path} was saved with the {role} {saved['type']}, which this run would "
                f"replace. Pass the same {role}."
            )
