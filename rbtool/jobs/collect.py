"""Collecting experience into a saved buffer."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import rbtool
from rbtool.analysis.episodes import Episodes, EpisodeTally
from rbtool.buffers.leaves import resolve_device
from rbtool.config.building import Blueprint
from rbtool.config.parts import build_buffer, build_transforms, env_recipe, seeded_torch
from rbtool.config.schemas import CollectConfig, typed
from rbtool.data.disk.reader import SavedBuffer
from rbtool.data.disk.writer import FolderWriter
from rbtool.data.metadata import EnvRecipe
from rbtool.data.steps import REWARD
from rbtool.envs.making import make_env, versioned
from rbtool.errors import InputError, require_count
from rbtool.jobs.outputs import output_folder, reproducible, require_unused, save_config
from rbtool.jobs.progress import Progress
from rbtool.jobs.recording import Recording

logger = logging.getLogger(__name__)

_SUPPLIED = (
    "create_env_fn",
    "policy",
    "num_envs",
    "replay_buffer",
    "transform",
    "policy_device",
    "seed",
)


@dataclass(frozen=True)
class CollectResult:
    out: Path
    env: EnvRecipe
    frames: int
    """Collected by this run."""
    seconds: float
    rows: int
    """In the saved buffer, as are `episodes`."""
    episodes: Episodes
    interrupted: bool


def run_collect(raw_config: Mapping[str, Any]) -> CollectResult:
    config = typed(CollectConfig, raw_config)
    assert config.env.id is not None
    recipe = env_recipe(config.env.id, config.env.kwargs)
    collector_plan = Blueprint("collector", config.collector, _SUPPLIED)
    policy_plan = Blueprint("policy", config.policy, ("observation_space", "action_space"))
    total_frames = collector_plan.arguments.get("total_frames", 0)
    require_count("collector.total_frames", total_frames)
    device = resolve_device(config.device.policy)
    buffer = build_buffer(config)
    for transform in build_transforms(config.buffer.write_transforms, "buffer.write_transforms"):
        buffer.append_transform(transform, invert=True)
    transforms = build_transforms(config.env.transforms, "env.transforms")
    if transforms and not collector_plan.takes("transform"):
        raise InputError("This collector takes no transform. Remove env.transforms.")
    with make_env(recipe) as env:
        recipe = versioned(recipe, env)
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}

    with output_folder(config.out, "collect", recipe.id) as out, FolderWriter(out) as folder:
        recording = Recording(
            buffer,
            folder,
            _earlier_save(config, folder, recipe),
            config.commit_seconds,
            on_first_commit=lambda: save_config(out, "collect", resolved),
        )
        seed = _run_seed(config.seed, earlier_runs=len(buffer.metadata.provenance))
        env_node = {**raw_config["env"], "id": recipe.id}
        resolved = reproducible({**raw_config, "seed": seed, "env": env_node}, out)
        buffer.metadata.provenance.append({"rbtool": rbtool.__version__, "config": resolved})
        with (
            seeded_torch(seed),
            collector_plan.build(
                recipe,
                policy_plan.build(**spaces),
                num_envs=config.env.num_envs,
                replay_buffer=buffer,
                transform=transforms,
                policy_device=device,
                seed=seed,
            ) as collector,
            Progress("Collecting", total_frames, "steps") as progress,
        ):
            started = time.perf_counter()
            interrupted = recording.run(collector, progress.update)
            seconds = time.perf_counter() - started
        saved = SavedBuffer(out)
    return CollectResult(
        out, recipe, recording.frames, seconds, len(saved), _episodes(saved), interrupted
    )


def _earlier_save(
    config: CollectConfig, folder: FolderWriter, recipe: EnvRecipe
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
    if earlier.metadata.env not in (None, recipe):
        raise InputError(
            f"{earlier.path} holds steps of {earlier.metadata.env}, and this run would add "
            f"{recipe}. Pass the same env, or use another out."
        )
    return earlier


def _run_seed(seed: int, earlier_runs: int) -> int:
    """Appending with an earlier run's seed must not record the same episodes again."""
    if not earlier_runs:
        return seed
    return int(np.random.SeedSequence([seed, earlier_runs]).generate_state(1, np.uint64)[0]) >> 1


def _episodes(saved: SavedBuffer) -> Episodes:
    tally = EpisodeTally()
    for steps in saved.chunks() if saved.episodic else ():
        tally.update(steps)
    episodes = tally.episodes()
    if REWARD in saved.columns and not np.isfinite(episodes.returns).all():
        logger.warning(f"Some rewards are NaN or infinite. See rbtool inspect-buffer {saved.path}")
    return episodes
