"""Recording an episode as a video."""

import io
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium

from rbtool.data.files import make_folder, replace_file
from rbtool.data.metadata import EnvRecipe
from rbtool.data.steps import Array
from rbtool.envs.gymnasium_envs import Env
from rbtool.envs.recipes import make_env
from rbtool.errors import InputError, missing_extra, one_line
from rbtool.evaluation.rollouts import episode_steps
from rbtool.wording import argument


def check_video_path(path: Path) -> None:
    """Refuse a path that `record_episode` could not write, before any work is done."""
    if path.suffix.lower() not in _ENCODERS:
        raise InputError(f"{argument('video')} must name a .gif or .mp4 file, not {path}.")
    if path.exists():
        raise InputError(f"{path} already exists. Delete it, or name another {argument('video')}.")


def record_episode(policy: Any, recipe: EnvRecipe, path: Path) -> None:
    """Record the episode of seed 0, which is the first that `evaluate` scores."""
    if recipe.vector:
        raise InputError(
            f"{argument('video')} cannot record {recipe}. Name a plain environment with "
            f"{argument('env')}."
        )
    try:
        with make_env(recipe, render_mode="rgb_array") as env:
            rate = env.metadata.get("render_fps") or 30
            content = _ENCODERS[path.suffix.lower()](_frames(policy, env), rate)
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra(f"Drawing {recipe.id}", "video") from error
    except (TypeError, NotImplementedError) as error:
        raise InputError(f"{recipe.id} cannot be drawn: {one_line(error)}") from error
    make_folder(path.parent)
    replace_file(path, content)


def _frames(policy: Any, env: Env) -> Iterator[Any]:
    for _ in episode_steps(policy, env, seed=0):
        frame = env.render()
        if frame is None:
            raise NotImplementedError("it gives no picture with render_mode=rgb_array.")
        yield frame


def _gif(frames: Iterable[Array], rate: float) -> bytes:
    from PIL import Image

    pictures, content = map(Image.fromarray, frames), io.BytesIO()
    delay = max(20, round(1000 / rate))  # Browsers slow down anything faster.
    next(pictures).save(
        content, "GIF", save_all=True, append_images=pictures, duration=delay, loop=0
    )
    return content.getvalue()


def _mp4(frames: Iterable[Array], rate: float) -> bytes:
    try:
        import imageio_ffmpeg
    except ImportError as error:
        raise missing_extra("An .mp4 file", "video") from error
    with tempfile.TemporaryDirectory(prefix="rbtool-") as scratch:
        file, writer = Path(scratch, "episode.mp4"), None
        try:
            for frame in frames:
                if writer is None:
                    options = {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"}
                    writer = imageio_ffmpeg.write_frames(file, frame.shape[1::-1], **options)
                    next(writer)
                writer.send(frame.tobytes())
        finally:
            if writer is not None:
                writer.close()
        return file.read_bytes()


_ENCODERS: dict[str, Callable[[Iterable[Array], float], bytes]] = {".gif": _gif, ".mp4": _mp4}
