"""Episodes in main_data.hdf5: a group for each."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

from rbtool.data.steps import Key
from rbtool.formats.hdf5.groups import Group
from rbtool.formats.hdf5.opening import open_hdf5
from rbtool.formats.minari.episodes import Episode

MAIN_FILE = "main_data.hdf5"
EPISODE_PREFIX = "episode_"
TUPLE_PREFIX = "_index_"


@contextmanager
def hdf5_episodes(path: Path, skipping: Container[str]) -> Iterator[Iterator[Episode]]:
    """`skipping` names members of an episode that the caller has no use for."""
    with open_hdf5(path) as root:
        names = root.numbered(EPISODE_PREFIX)
        yield (_episode(number, root.group(name), skipping) for number, name in names)


def _episode(number: int, group: Group, skipping: Container[str]) -> Episode:
    columns = {_key(path): array for path, array in group.arrays(skipping).items()}
    return Episode(number, group, columns, partial(group.count_attribute, "total_steps"))


@lru_cache(maxsize=1024)
def _key(path: Key) -> Key:
    return tuple(re.sub(rf"^{TUPLE_PREFIX}(?=\d+$)", "", name) for name in path)
