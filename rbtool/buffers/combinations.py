"""Refusing parts and options that make no sense together."""

from typing import TYPE_CHECKING

from rbtool.buffers.neighbours import Neighbours
from rbtool.buffers.storages.base import Storage
from rbtool.errors import InputError

if TYPE_CHECKING:
    from rbtool.buffers.replay_buffer import ReplayBuffer


def check_combination(buffer: "ReplayBuffer", neighbours: Neighbours | None) -> None:
    storage, writer, sampler = buffer.storage, buffer.writer, buffer.sampler
    require_storage(storage)
    for role, part, methods in (
        ("writer", writer, ("register_storage", "add", "extend")),
        ("sampler", sampler, ("sample",)),
    ):
        if isinstance(part, type) or not all(hasattr(part, method) for method in methods):
            raise InputError(f"{role} must be an object with {', '.join(methods)}, not {part!r}.")
    if getattr(sampler, "drop_last", False) and buffer.batch_size is None:
        raise InputError("drop_last needs to know what a short batch is. Pass batch_size too.")

    needs_episodes = type(sampler).__name__ if getattr(sampler, "needs_episodes", False) else None
    if neighbours is not None:
        needs_episodes = "n_step" if neighbours.n_step else "frame_stack"
    if storage.framing.store_once:
        needs_episodes = needs_episodes or "storing each observation once"
    if needs_episodes and not getattr(writer, "keeps_episodes", True):
        raise InputError(
            f"{type(writer).__name__} picks single rows out of their episodes, which "
            f"{needs_episodes} needs whole. Use the round-robin writer, or rank whole trajectories "
            "as items and sample those singly."
        )


def require_storage(storage: object) -> None:
    if not isinstance(storage, Storage):
        raise InputError(
            f"storage must be an instance of a subclass of rbtool.Storage, not {storage!r}."
        )
