"""Writing D4RL's HDF5 layout, with `timeouts` and `next_observations`."""

from pathlib import Path

import numpy as np

from rbtool.data.steps import (
    ACTION,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
)
from rbtool.formats.common.completing import Completed, undescribed
from rbtool.formats.common.extras import SUCCESSOR_MISSING, info_paths, moved_to_infos
from rbtool.formats.hdf5.writing import create_hdf5, is_storable
from rbtool.formats.writing import Export
from rbtool.wording import counted, quoted_list


def write_d4rl(export: Export, path: Path) -> list[str]:
    # An unflagged tail is how D4RL itself leaves an unfinished last episode.
    data = Completed(export, "D4RL", closes_last_episode=False)
    data.require_numbers([*data.observations, *data.actions])
    successors = [("next", *key) for key in data.observations]
    infos = info_paths(key for key in data.extras if data.is_numeric(key) and is_storable(key))
    length, start = int(export.lengths.sum()), 0
    with create_hdf5(path) as root:
        for steps in data.chunks():
            arrays: dict[Key, Array] = {
                ("observations",): _joined(steps, data.observations),
                ("next_observations",): _joined(steps, successors),
                ("actions",): _joined(steps, data.actions),
                ("rewards",): steps[REWARD][:, 0],
                ("terminals",): steps[TERMINATED][:, 0],
                ("timeouts",): steps[TRUNCATED][:, 0],
                **{("infos", *place): steps[key] for key, place in infos.items()},
            }
            if data.may_lack_successors:
                arrays["infos", *SUCCESSOR_MISSING] = steps[MISSING][:, 0]
            for place, rows in arrays.items():
                root.write(place, rows, start, length)
            start += count_rows(steps)

    losses = data.losses(dropped=(key for key in data.extras if key not in infos))
    for root_key, members in ((OBSERVATION, data.observations), (ACTION, data.actions)):
        if members != [root_key]:
            losses.append(
                f"D4RL holds one array of {root_key[0]}s, so these were flattened and joined in "
                f"one dtype, in this order: {quoted_list(dotted(key) for key in members)}."
            )
    if data.lost_successors:
        losses.append(
            f"No successor is known for {counted(data.lost_successors, 'step')}, so "
            "'next_observations' repeats the observation there. 'infos/successor_missing' flags "
            "that, which only rbtool heeds."
        )
    if data.early_ends:
        losses.append(
            f"The data has {counted(data.early_ends, 'end flag')} before an episode's last step. "
            "D4RL has no episode ids, so it ends an episode at each."
        )
    return losses + moved_to_infos(infos, "D4RL") + undescribed(data.metadata, "D4RL")


def _joined(steps: Steps, keys: list[Key]) -> Array:
    if keys in ([OBSERVATION], [NEXT_OBSERVATION], [ACTION]):
        return steps[keys[0]]
    return np.concatenate([steps[key].reshape(len(steps[key]), -1) for key in keys], axis=1)
