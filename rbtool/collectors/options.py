"""Checking the collectors' options."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType

from rbtool.buffers.tensors import CPU, canonical_device, resolve_device, to_host
from rbtool.collectors.counts import frame_count
from rbtool.collectors.exploration import Exploration
from rbtool.data.steps import Array
from rbtool.errors import InputError, nearest, require_count


def check_names(collector: type, given: Iterable[str]) -> None:
    known = {
        name
        for base in collector.__mro__
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    for name in given:
        if name not in known:
            advice = nearest(name, known, "See docs/collectors.md and docs/porting.md.")
            raise InputError(f"{collector.__name__} has no option '{name}'. {advice}")


def limit(name: str, value: float | None) -> int | None:
    """None for no limit, which TorchRL also spells -1 or infinity."""
    return None if value is None or value in (-1, math.inf) else frame_count(name, value)


def seed(value: int) -> int:
    require_count("seed", value, minimum=0)
    return int(value)


def device(own: str | torch.device | None, shorthand: str | torch.device | None) -> Any:
    chosen = shorthand if own is None else own
    return None if chosen is None else canonical_device(resolve_device(chosen))


def env_device(own: Any, shorthand: Any, has_transform: bool) -> torch.device:
    chosen = device(own, shorthand) or CPU
    return chosen if own is not None or has_transform else CPU


def interaction_type(given: str | InteractionType) -> InteractionType:
    known = {kind.value: kind for kind in InteractionType}
    name = str(getattr(given, "value", given)).lower()
    if name not in known:
        raise InputError(f"exploration_type cannot be {given!r}. {nearest(name, known)}")
    return known[name]


def check_exploration(exploration: Any, interaction: InteractionType, has_policy: bool) -> None:
    if exploration is None:
        return
    if not isinstance(exploration, Exploration):
        raise InputError(
            f"exploration is an EpsilonGreedy or a GaussianNoise, not {exploration!r}."
        )
    if not has_policy:
        raise InputError(
            "exploration adds noise to a policy, and these actions are random already."
        )
    if interaction is not InteractionType.RANDOM:
        raise InputError(
            f"exploration adds noise, which exploration_type '{interaction.value}' forbids. "
            "Keep one."
        )


def check_callables(**given: Any) -> None:
    for name, value in given.items():
        if value is not None and not callable(value):
            raise InputError(f"The {name} must be callable or None, not {value!r}.")


def check_buffer(buffer: Any, split_trajs: bool | None) -> None:
    if buffer is None:
        return
    if not hasattr(buffer, "reserve_episode_ids"):
        raise InputError(
            f"replay_buffer must be one rbtool buffer, not a {type(buffer).__name__}. For any "
            "other, extend it with the batches that the collector yields."
        )
    if split_trajs:
        raise InputError(
            "split_trajs would put padding into replay_buffer. Leave it out, and draw episodes "
            "with a SliceSampler."
        )


def mask(index: Any, count: int) -> Array:
    """Flags for an index of numbers or flags. None is all."""
    flags = np.zeros(count, bool)
    chosen = np.arange(count) if index is None else to_host(index).reshape(-1)
    try:
        flags[chosen if chosen.size else []] = True
    except IndexError as error:
        raise InputError(
            f"index must be numbers below {count}, or {count} flags, not {index!r}."
        ) from error
    return flags
