"""Saved buffers: their manifests and their files."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch

import rbtool
from rbtool.buffers.trees import object_array, steps_to_tensordict
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.steps import Steps, concatenate
from scripts.fuzzing import forgeries
from scripts.fuzzing.cases import Case
from scripts.fuzzing.changes import change_array, change_file, change_value
from scripts.fuzzing.samples import make_metadata, make_steps

_WIDTHS = {"frames": 16, "zstd": 16}


def samples(folder: Path) -> list[Path]:
    tensor = rbtool.LazyTensorStorage
    options = {
        "plain": {"storage": tensor(), "n_step": 2, "frame_stack": 2},
        "cells": {"storage": tensor(20), "sampler": rbtool.SamplerWithoutReplacement()},
        "frames": {
            "storage": tensor(20, store_once=True),
            "sampler": rbtool.SliceSampler(slice_len=2),
        },
        "zstd": {
            "storage": rbtool.CompressedStorage(20),
            "sampler": rbtool.SliceSamplerWithoutReplacement(slice_len=2),
        },
        "prioritized": {
            "storage": rbtool.LazyMemmapStorage(20),
            "sampler": rbtool.PrioritizedSampler(20, beta_end=1.0, beta_steps=10),
        },
        "slices": {"storage": tensor(20), "sampler": rbtool.PrioritizedSliceSampler(num_slices=2)},
        "ranked": {"storage": tensor(10), "writer": rbtool.MaxValueWriter()},
        "tuples": {"storage": tensor(20)},
        "ragged": {"storage": rbtool.ListStorage(20)},
        "mixed": {"storage": rbtool.ListStorage()},
    }
    for name, own in options.items():
        buffer = rbtool.ReplayBuffer(**own, batch_size=4, seed=0)
        buffer.metadata = make_metadata(_WIDTHS.get(name, 4))
        for start, stop in ((0, 18), (18, 24)):  # The second commit leaves dead rows.
            buffer.extend(_rows(name, start, stop))
            buffer.sample()
            buffer.dumps(folder / name)
    rbtool.collect("collector.total_frames=24", env="cartpole", out=folder / "collected")
    return [folder / name for name in (*options, "collected")]


def change(case: Case) -> None:
    change_save(case, case.folder)


def change_save(case: Case, folder: Path) -> None:
    random, content = case.random, forgeries.read_manifest(folder)
    files = sorted({entry["file"] for entry in forgeries.file_entries(content)})
    kind = random.choice(["bytes", "array", "value", "value", "value"])
    if kind == "bytes":
        name = random.choice(["manifest.json", random.choice(files or ["manifest.json"])])
        case.changed(change_file(folder / name, random), is_content_known=True)
    elif kind == "array" and files:
        # Most files are plain values, of which any are valid.
        names = [
            name for name in files if "-s" in name or np.load(folder / name).dtype.kind in "iu"
        ]
        name = random.choice(random.choice([files, names, names]))
        array, description = change_array(np.load(folder / name), random)
        forgeries.write_array(folder, name, array)
        case.changed(f"{name} {description}", is_content_known=False)
    else:
        description = change_value(content, random)
        forgeries.write_manifest(folder, content)
        is_about_rows = description.startswith(("columns", "live"))
        case.changed(description, is_content_known=not is_about_rows)


def use(case: Case) -> None:
    name, folder = case.sample.name, case.folder
    with case.using("inspect"):
        json.dumps(rbtool.inspect_buffer(folder, strict=case.random.random() < 0.5))
    with case.using("read"):
        _compare(case)
    with case.using("load_dataset"):
        rbtool.load_dataset(folder).sample(4)
    with case.using("loads"):
        smaller = (
            rbtool.ListStorage(5) if name in ("ragged", "mixed") else rbtool.LazyTensorStorage(5)
        )
        rbtool.ReplayBuffer(storage=smaller, sampler=rbtool.PrioritizedSampler()).loads(folder)
    with case.using("load, sample and append"):
        buffer = rbtool.ReplayBuffer.load(folder)
        exercise(buffer, name)
        buffer.dumps(folder)
        case.require(len(rbtool.ReplayBuffer.load(folder)) == len(buffer), "Rows were lost.")


def exercise(buffer: rbtool.ReplayBuffer, name: str) -> None:
    for _ in range(2):
        _, info = buffer.sample(4, return_info=True)
        buffer.update_priority(info["index"], torch.ones(info["index"].shape))
        if "priority_weight" in info and not info["priority_weight"].isfinite().all():
            raise ArithmeticError("A priority weight is not finite.")
        buffer.extend(_rows(name, 24, 27))
    buffer.reserve_episode_ids(1)


def _rows(name: str, start: int, stop: int) -> object:
    numbers = range(start, stop)
    if name == "tuples":
        return torch.arange(start, stop), {"a": np.ones((len(numbers), 2)), 3: list(numbers)}
    if name == "ragged":
        return [{"x": torch.ones(n % 3 + 1), "n": n} for n in numbers]
    if name == "mixed":
        return [(f"é{n}", {"a": np.ones(2), "b": None}, [n, 0.5])[n % 3] for n in numbers]
    steps = make_steps(start, stop, _WIDTHS.get(name, 4))
    if name == "cells":
        steps["note",] = object_array((f"é{n}", {"a": (n, np.ones(1))})[n % 2] for n in numbers)
    return steps_to_tensordict(steps)


def _compare(case: Case) -> None:
    """Require that verified rows are the sample's, or else those that NumPy finds in the files."""
    saved = SavedBuffer(case.folder)
    saved.verify()
    rows = _read(saved)
    if case.is_content_known:
        case.require(repr(_listed(rows)) == _known(case.sample), "The rows differ.")
        return
    content = forgeries.read_manifest(case.folder)
    for column in content["columns"] if rows else ():
        if column["encoding"] in ("plain", "frames"):
            stored = np.load(case.folder / column["data"]["file"])[slice(*content["live"])]
            if column["encoding"] == "frames":
                case.require((stored >= 0).all(), "A negative frame number was read.")
                stored = np.load(case.folder / column["frames"]["data"]["file"])[stored]
            read = rows[tuple(column["key"])]
            case.require(read.tobytes() == stored.tobytes(), "NumPy reads other rows.")


def _read(saved: SavedBuffer) -> Steps:
    chunks = list(saved.chunks())
    return concatenate(chunks) if chunks else {}


def _listed(rows: Steps) -> object:
    return {key: (column.dtype, column.tolist()) for key, column in rows.items()}


@cache
def _known(sample: Path) -> str:
    return repr(_listed(_read(SavedBuffer(sample))))
