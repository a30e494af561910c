"""Training with the options, sampler and transforms of a `ReplayBuffer` that is passed as `data`.

Its plain options go into the config, so that the run records them. Its sampler and transforms are
code, so the run records only their names, and resuming needs the buffer again.
"""

import copy
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.samplers.base import RandomSampler
from rbtool.buffers.snapshots import is_built_in, type_name
from rbtool.config.groups import built_in_options, option_of
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import Blueprint, as_config_value
from rbtool.errors import InputError
from rbtool.training.checkpoint import Checkpoint
from rbtool.transforms.compose import Chains

logger = logging.getLogger(__name__)

_USUAL_GAMMA = 0.99


def with_buffer_options(config: TrainConfig, sources: Sequence[Any]) -> TrainConfig:
    """Copy the buffers' options into the config, except for keys that the user has set."""
    if config.resuming:  # Its config has them already.
        return config
    changes: dict[str, Any] = {}
    given = config.resolved.given
    buffers = [source for source in sources if isinstance(source, ReplayBuffer)]
    for key in ("buffer.n_step", "buffer.frame_stack", "buffer.prefetch", "train.batch_size"):
        section, name = key.split(".")
        values = {_option(buffer, name) for buffer in buffers}
        values -= {None} if name in ("prefetch", "batch_size") else set()
        if not any(values):
            continue
        if key in given:
            if values != {config.resolved.values[section][name]}:
                logger.info(f"{key} takes the place of the buffer's own {name}.")
        elif len(values) > 1:
            raise InputError(f"The buffers differ in their {name}. Choose one with {key}=N.")
        else:
            changes[key] = values.pop()
    if not {"buffer.n_step", "agent.gamma"} & set(given):
        for gamma in {_option(buffer, "gamma") for buffer in buffers} - {None, _USUAL_GAMMA}:
            if Blueprint("agent", config.agent).takes("gamma"):
                changes["agent.gamma"] = gamma
    if "buffer.hindsight" not in given:
        changes |= _hindsight_keys(buffers, given)
    if any(map(_has_own_sampler, buffers)):
        first, *others = (_sampler_node(buffer.sampler) for buffer in buffers)
        if _sets_sampler(given):
            logger.info("The config's sampler takes the place of the buffer's own.")
        elif first and all(node == first for node in others):
            changes["sampler"] = first
    return config.with_keys(changes) if changes else config


def _hindsight_keys(buffers: Sequence[ReplayBuffer], given: Collection[str]) -> dict[str, Any]:
    shares = {_option(buffer, "hindsight_share") for buffer in buffers}
    if len(shares) > 1:
        raise InputError("The buffers differ in their hindsight. Set buffer.hindsight for all.")
    if shares <= {None}:
        return {}
    keys = {"buffer.hindsight": True, "buffer.hindsight_share": shares.pop()}
    return {key: value for key, value in keys.items() if key not in given}


def given_parts(
    config: TrainConfig, sources: Sequence[Any], resumed: Checkpoint | None
) -> list["GivenParts"]:
    """Choose each source's sampler and transforms. A resumed run must get the same again."""
    if resumed is None:
        may_use_sampler = not _sets_sampler(config.resolved.given)
        return [GivenParts.of(source, may_use_sampler) for source in sources]
    recorded = resumed.facts.get("buffer_parts")
    if recorded is None:  # Release 0.1.0 used only a buffer's rows.
        return [GivenParts() for _ in sources]
    if not (isinstance(recorded, list) and len(recorded) == len(sources)):
        recorded = [GivenParts().names()] * len(sources)
    chosen = []
    for source, names in zip(sources, recorded, strict=True):
        parts = GivenParts.of(source, isinstance(names, dict) and bool(names.get("sampler")))
        if parts.names() != names:
            raise InputError(
                f"The run's buffer had {names}, and this data has {parts.names()}. Pass a buffer "
                "with the same parts, or start a new run with init_from=RUN."
            )
        chosen.append(parts)
    return chosen


def _sets_sampler(given: Collection[str]) -> bool:
    return any(key.partition(".")[0] == "sampler" for key in given)


def require_same_discount(config: TrainConfig, sources: Sequence[Any], gamma: float | None) -> None:
    """Refuse a buffer that discounts its n-step rewards by another gamma than the agent's."""
    if config.resuming or "buffer.n_step" in config.resolved.given:
        return
    for source in sources:
        own = _option(source, "gamma") if isinstance(source, ReplayBuffer) else None
        if None not in (own, gamma) and own != gamma:
            raise InputError(
                f"The buffer discounts its n_step rewards by {own}, and the agent by {gamma}. Give "
                f"both one gamma, or pass buffer.n_step={_option(source, 'n_step')} to use the "
                "agent's."
            )


@dataclass(frozen=True)
class GivenParts:
    """The sampler and the transforms to take from one source of data."""

    buffer: ReplayBuffer | None = None
    uses_sampler: bool = False

    @classmethod
    def of(cls, source: Any, may_use_sampler: bool) -> Self:
        if not isinstance(source, ReplayBuffer):
            return cls()
        if source.collate_fn is not None:
            raise InputError(
                "The buffer has a collate_fn, and agents need batches in the step layout. Set "
                "buffer.collate_fn = None, and move what it does into the buffer's transform."
            )
        return cls(source, may_use_sampler and _has_own_sampler(source))

    @property
    def transforms(self) -> list[Any]:
        return [] if self.buffer is None else list(self.buffer.transform)

    def names(self) -> dict[str, Any]:
        """Name the sampler and the transforms, so that a resumed run can check them."""
        if self.buffer is None:
            return {"sampler": None, "transform": []}
        return {
            "sampler": type(self.buffer.sampler).__name__ if self.uses_sampler else None,
            "transform": Chains(self.buffer.transform).names().get("transform", []),
        }

    def sampler(self, has_all_rows: bool) -> Any:
        """Return a copy of the sampler, for a new storage that holds the rows oldest first.

        Args:
            has_all_rows: False if a holdout or a schema has changed which rows there are.
        """
        assert self.buffer is not None
        storage = self.buffer.storage
        sampler = copy.deepcopy(self.buffer.sampler, {id(storage): None})
        order = storage.ring.slots_by_age(0, len(storage))
        cause = "the buffer has wrapped around" if has_all_rows else "only some rows are used"
        if not is_built_in(type(sampler)):
            if has_all_rows and (order == np.arange(len(storage))).all():
                return sampler
            raise InputError(
                f"The rows get new indices in training, since {cause}, and the buffer's "
                f"{type(sampler).__name__} may rely on the old ones. Choose a new sampler, with "
                "sampler=random or sampler._target_=MODULE.CLASS."
            )
        if self.buffer.is_prioritized:
            state: dict[str, Any] = self.buffer.sampler.state_dict()
            by_row = {name: one for name, one in state.items() if name.startswith("rows.")}
            if has_all_rows:
                sampler.load_state_dict(state | {name: one[order] for name, one in by_row.items()})
                return sampler
            if any((one != one[0]).any() for one in by_row.values()):
                raise InputError(
                    f"The buffer's priorities would no longer match its rows, since {cause}. "
                    "Choose a new sampler, such as sampler=prioritized or sampler=random."
                )
        sampler.on_reset()
        return sampler


def _option(buffer: ReplayBuffer, name: str) -> Any:
    return buffer.prefetch if name == "prefetch" else buffer.options().get(name)


def _has_own_sampler(buffer: ReplayBuffer) -> bool:
    return type(buffer.sampler) is not RandomSampler


def _sampler_node(sampler: Any) -> dict[str, Any] | None:
    """Return the config that builds a built-in sampler, or None for any other sampler."""
    option = option_of("sampler", f"rbtool.{type_name(sampler)}")
    if option is None:
        return None
    node, own = built_in_options("sampler")[option], sampler.options()
    return node | {key: as_config_value(own[key]) for key in node if key in own}
