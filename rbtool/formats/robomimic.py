"""robomimic's HDF5 files and Isaac Lab's variant, which have a group for each demonstration."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.metadata import EnvRecipe
from rbtool.data.steps import (
    ACTION,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TRUNCATED,
    Key,
    Steps,
    fields_under,
    take_rows,
)
from rbtool.formats.chunks import complete_flags, episode_chunks, with_successors
from rbtool.formats.columns import (
    INFO,
    ExtraFields,
    StoredColumns,
    common_length,
    read_rewards,
    require_members,
    require_successors,
    spans,
)
from rbtool.formats.files import DataFiles
from rbtool.formats.hdf5 import Hdf5Group, is_hdf5, open_hdf5
from rbtool.formats.notes import RowTally, metadata_mismatch
from rbtool.wording import counted

_ROOTS = {"obs": OBSERVATION, "actions": ACTION, "next_obs": NEXT_OBSERVATION}
_OWN = (*_ROOTS, "rewards")
_SPLIT: Key = ("split",)
_NO_OBSERVATIONS = Problem(
    "no_observations",
    "warning",
    "The demos have no 'obs', and 'states' is the simulator's state. To train on them, extract "
    "observations with robomimic's dataset_states_to_obs.py.",
)


def open_robomimic(files: DataFiles) -> Dataset | None:
    if not is_hdf5(files.path):
        return None
    with open_hdf5(files.path) as root:
        if not root.has_group("data"):
            return None
        data = root.group("data")
        attributes = data.attributes()
        if "env_args" in attributes or data.numbered("demo_"):
            return Robomimic(files.path, attributes)
    return None


class Robomimic(Dataset):
    format = "robomimic"

    def __init__(self, path: Path, attributes: dict[str, Any]) -> None:
        super().__init__(path)
        self._declared_total = attributes.get("total")
        self._extras: ExtraFields | None = None
        if "env_args" in attributes:
            self._read_env(attributes["env_args"])

    def chunks(self) -> Iterator[Steps]:
        with open_hdf5(self.path) as root:
            yield from episode_chunks(self, self._read_demos(root))

    def _read_demos(self, root: Hdf5Group) -> Iterator[tuple[int, Steps]]:
        data = root.group("data")
        demos = data.numbered("demo_")
        extras = self._extras = self._extras or self._find_extras(data, demos)
        splits = self._read_splits(root, extras, {name for _, name in demos})
        extras.report(self)
        total, misdeclared = 0, RowTally()
        for number, name in demos:
            demo = data.group(name)
            arrays = demo.arrays()
            length = _count_steps(demo, arrays)
            if demo.count_attribute("num_samples") not in (None, length):
                misdeclared.add([total])
            for start, stop in spans(length, arrays.values()):
                steps = _read_steps(arrays, start, stop, length)
                for key, extra in extras.kept.items():
                    rows = arrays[key].read(start, stop)
                    steps[INFO + key] = rows.astype(extra.dtype, copy=False)
                for key, members in splits.items():
                    steps[_SPLIT + key] = np.full(stop - start, name in members)
                yield number, steps
            total += length
        if misdeclared.count:
            message = f"In {counted(misdeclared.count, 'demo')}, 'num_samples' is not the length"
            self.note(metadata_mismatch("num_samples", message, misdeclared.first))
        if self._declared_total not in (None, total):
            held = counted(total, "step")
            message = f"The file declares a total of {self._declared_total}, and holds {held}"
            self.note(metadata_mismatch("total", message))

    def _find_extras(self, data: Hdf5Group, demos: list[tuple[int, str]]) -> ExtraFields:
        """Look through all demos for further arrays to keep, and note what the demos lack."""
        extras, names = ExtraFields(), set[str]()
        for _, name in demos:
            demo = data.group(name)
            arrays = demo.arrays()
            if length := _count_steps(demo, arrays):
                others = {key: one for key, one in arrays.items() if key[0] not in _OWN}
                extras.add_episode(others, length)
                names |= {key[0] for key in arrays}
            else:
                extras.skip((name,), "no steps")
        # Isaac Lab's initial state has one row, so it passes for a field if demos have one step.
        for key in [key for key in extras.kept if key[0] == "initial_state"]:
            extras.skip(key, "not per step")
        message = "The file has no end flags, so each demo counts as one truncated episode."
        if "dones" in names:
            kept = " It is kept as 'info.dones'." if ("dones",) in extras.kept else ""
            message = (
                "Each demo counts as one truncated episode. 'dones' can mean success, the last "
                f"step or either, so it ends and terminates nothing.{kept}"
            )
        self.note(Problem("inferred_episode_ends", "info", message))
        if names and "obs" not in names:
            self.note(_NO_OBSERVATIONS)
        return extras

    def _read_splits(
        self, root: Hdf5Group, extras: ExtraFields, demos: set[str]
    ) -> dict[Key, set[str]]:
        """Return the names of the demos that each mask lists."""
        splits: dict[Key, set[str]] = {}
        for key, array in (root.group("mask").arrays() if "mask" in root else {}).items():
            if len(array.shape) != 1 or (array.shape[0] and array.content != "text"):
                extras.skip(("mask", *key), "not a list of demos")
                continue
            blocks = (array.read(*span) for span in spans(array.shape[0], [array]))
            splits[key] = {name for block in blocks for name in block}
            if absent := splits[key] - demos:
                message = (
                    f"'{array.name}' lists {counted(len(absent), 'demo')} that the file lacks, "
                    f"such as '{min(absent)}'"
                )
                self.note(metadata_mismatch(array.name, message))
        return splits

    def _read_env(self, text: Any) -> None:
        try:
            arguments = json.loads(text)
            name, kwargs = arguments["env_name"], dict(arguments.get("env_kwargs") or {})
        except (ValueError, TypeError, KeyError, RecursionError):
            message = "'env_args' is not JSON with an 'env_name', so the environment is unknown."
            self.note(Problem("skipped_metadata", "warning", message, field="env_args"))
            return
        self.metadata.env = EnvRecipe(str(name), kwargs) if name else None
        details = {key: value for key, value in arguments.items() if key != "env_kwargs"}
        self.metadata.provenance.append(details | {"format": self.format})


def _count_steps(demo: Hdf5Group, arrays: StoredColumns) -> int:
    if not arrays:
        return 0
    actions = require_members(arrays, "actions", demo)
    require_successors(fields_under(arrays, ("obs",)), fields_under(arrays, ("next_obs",)), demo)
    own = (array for key, array in arrays.items() if key[0] in _OWN)
    return common_length([*actions.values(), *own])


def _read_steps(arrays: StoredColumns, start: int, stop: int, length: int) -> Steps:
    span = start, min(stop + 1, length)  # The extra row is the successor of the last one.
    ends = np.arange(*span) == length - 1
    steps = {
        root + key: array.read(*span)
        for name, root in _ROOTS.items()
        for key, array in fields_under(arrays, (name,)).items()
    }
    if ("rewards",) in arrays:
        steps[REWARD] = read_rewards(arrays["rewards",], *span)
    steps |= complete_flags({TRUNCATED: ends})
    if not fields_under(arrays, ("next_obs",)):
        steps = with_successors(steps, ends)
    return take_rows(steps, slice(stop - start))
