"""A buffer's transforms as a save knows them: those for samples, and those for writes."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rbtool.transforms.base import Transform
from rbtool.transforms.compose import Compose
from rbtool.transforms.on_write import OnWrite

_WRITE = "write."


class Chains:
    """A buffer's transforms for samples and for writes, each flat and in the order they run.

    State is saved by position in these, so it loads however the transforms were put together.
    """

    def __init__(self, transforms: Compose) -> None:
        flat = list(_flat(transforms))
        writes = [one.transform for one in reversed(flat) if isinstance(one, OnWrite)]
        self.by_option = {
            "transform": Compose([one for one in flat if not isinstance(one, OnWrite)]),
            "write_transform": Compose(list(_flat(writes))),
        }

    def names(self) -> dict[str, list[str]]:
        """For each constructor option that has transforms, what they are."""
        return {
            option: [code_name(getattr(one, "function", one)) for one in chain]
            for option, chain in self.by_option.items()
            if len(chain)
        }

    def state_dict(self) -> dict[str, Any]:
        samples, writes = (chain.state_dict() for chain in self.by_option.values())
        return samples | {_WRITE + name: value for name, value in writes.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for chain, own in zip(self.by_option.values(), _split(state_dict), strict=True):
            if len(chain):
                chain.load_state_dict(own)

    def warn_of_unused(self, state: Mapping[str, Any]) -> None:
        for (option, chain), own in zip(self.by_option.items(), _split(state), strict=True):
            if own and not len(chain):
                warnings.warn(
                    f"What the saved {option} had learned was not loaded, since there is none "
                    f"here. Construct the buffer with {option}=... to keep it.",
                    stacklevel=3,
                )


def code_name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _flat(transforms: Iterable[Transform]) -> Iterator[Transform]:
    for transform in transforms:
        yield from _flat(transform) if type(transform) is Compose else [transform]


def _split(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    return (
        {name: value for name, value in state.items() if not name.startswith(_WRITE)},
        {name[len(_WRITE) :]: value for name, value in state.items() if name.startswith(_WRITE)},
    )
