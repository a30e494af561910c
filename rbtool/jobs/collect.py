"""Collecting experience into a saved buffer."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.analysis.episodes import Episodes, EpisodeTally, walk
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.config.build import (
    build_collector,
    build_parts,
    build_policy,
    build_transforms,
    check_collector,
    load_trained_policy,
    seeded_torch,
    shard_options,
)
from rbtool.config.environments import choose_env, env_node
from rbtool.config.schemas import CollectConfig
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.metadata import EnvRecipe
from rbtool.data.statistics import Spread
from rbtool.data.steps import REWARD
from rbtool.distributed.buffer import RemoteReplayBuffer
from rbtool.envs.compatibility import with_true_rewards
from rbtool.envs.recipes import make_env, versioned
from rbtool.errors import InputError
from rbtool.interrupts import uninterrupted
from rbtool.jobs.outputs import output_folder, require_unused, save_config
from rbtool.jobs.preprocessing import require_fitting_steps, require_no_running_statistics
from rbtool.jobs.recording import Recording, RemoteRecording
from rbtool.progress import Progress
from rbtool.version import __version__

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CollectResult:
    """It also serves as the path of the buffer."""

    out: Path
    env: str
    frames: int
    """Collected by this run."""
    seconds: float
    rows: int
    """In the saved buffer, as are `episodes`, the finished ones, and their `returns`."""
    episodes: int
    returns: Spread | None
    interrupted: bool

    def __fspath__(self) -> str:
        return str(self.out)


def run_collect(config: CollectConfig) -> CollectResult:
    blueprint = check_collector(config.collector)
    transforms = build_transforms(config.env.transforms, "env.transforms")
    trained = load_trained_policy(config)
    has_transforms = bool(transforms)
    on_write = build_transforms(config.buffer.write_transforms, "buffer.write_transforms")
    local = ReplayBuffer(**build_parts(config), seed=config.seed, write_transform=on_write)
    entry = trained and trained.metadata.get("env")
    recorded = with_true_rewards(EnvRecipe.from_json(entry)) if entry else None
    recipe = choose_env(config, recorded, "the policy")
    if recipe is None:
        raise InputError(
            "collect needs an environment, and env=auto takes only a trained policy's. Pass "
            "env=cartpole or env.id=ID."
        )

    with (
        make_env(recipe) as env,
        output_folder(config.out, "collect", recipe.to_json()["id"]) as out,
        FolderWriter(out) as folder,
        ExitStack() as stack,
    ):
        recipe = versioned(recipe, env)
        earlier = _earlier_save(config, config.resolved.to_save(out), folder, recipe)
        # An earlier buffer stays as it is until this one is whole.
        is_replacing = earlier is None and folder.holds_save()
        working = stack.enter_context(folder.replacement()) if is_replacing else folder
        start: Callable[..., Recording] = Recording
        if shards := shard_options(config):
            options = {**build_parts(config), "seed": config.seed, "write_transform": on_write}
            remote = stack.enter_context(RemoteReplayBuffer(**shards, **options))
            start = partial(RemoteRecording, remote)
        recording = start(
            local,
            working,
            earlier,
            config.commit_seconds,
            on_first_commit=lambda: save_config(working.folder, "collect", resolved),
        )
        buffer = recording.buffer
        seed = _run_seed(config.seed, earlier_runs=len(buffer.metadata.provenance))
        filled_in = {"seed": seed, "env": env_node(config, recipe), "collector": blueprint.node}
        resolved: dict[str, Any] = config.resolved.with_keys(filled_in).to_save(out)
        buffer.metadata.provenance.append({"rbtool": __version__, "config": resolved})
        with seeded_torch(seed):
            policy, noise = build_policy(config, trained, env, recipe)
            require_no_running_statistics(env)
            with build_collector(
                config,
                blueprint,
                recipe,
                policy,
                buffer,
                seed=seed,
                noise=noise,
                transforms=transforms,
            ) as collector:
                check = partial(require_fitting_steps, policy, collector, has_transforms)
                check()
                started = time.perf_counter()
                interrupted = _record(recording, collector, check)
                seconds = time.perf_counter() - started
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


def _record(recording: Recording, collector: Any, check: Callable[[], None]) -> bool:
    if collector.total_episodes is None:
        with Progress("Collecting", collector.total_frames, "steps") as progress:
            return recording.run(collector, check, lambda: progress.update(collector.frames))
    with Progress("Collecting", collector.total_episodes, "episodes") as progress:
        return recording.run(collector, check, lambda: progress.update(collector.episodes))


def _earlier_save(
    config: CollectConfig, as_saved: Mapping[str, Any], folder: FolderWriter, recipe: EnvRecipe
) -> SavedBuffer | None:
    """The save to add to, once it is clear that this run may write to the folder."""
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


def _run_seed(seed: int, earlier_runs: int) -> int:
    """Appending with an earlier run's seed must not record the same episodes again."""
    if not earlier_runs:
        return seed
    return int(np.random.SeedSequence([seed, earlier_runs]).generate_state(1, np.uint64)[0]) >> 1


def _episodes(saved: SavedBuffer) -> Episodes:
    tally = EpisodeTally(digests=False)
    for chunk in walk(saved):
        tally.update(chunk)
    episodes = tally.episodes()
    if REWARD in saved.columns and not np.isfinite(episodes.returns).all():
        logger.warning(f"Some rewards are NaN or infinite. See rbtool inspect-buffer {saved.path}")
    return episodes
