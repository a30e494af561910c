"""Where Minari keeps a dataset's files, and how that place gives the dataset's id."""

import os
import re
from pathlib import Path

from rbtool.errors import InputError

DATA_FOLDER = "data"
METADATA_FILE = "metadata.json"
_NAMESPACE_FILE = "namespace_metadata.json"
_DATASET_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def local_dataset(dataset_id: str) -> Path | None:
    """The folder in which Minari would find the dataset, if it is there."""
    if not _DATASET_ID.fullmatch(dataset_id):
        return None
    folder = _root() / dataset_id
    return folder if (folder / DATA_FOLDER).is_dir() else None


def dataset_id_at(folder: Path) -> str:
    """The id for a new dataset. Under Minari's root, the id must be the path from there.

    A single folder whose path is no id makes Minari fail to list any dataset, so it is refused.
    """
    name = _as_id_part(folder.name)
    name = name if _DATASET_ID.fullmatch(name) else f"{name}-v0"
    place = _place_under_root(folder)
    if place is None:
        return name
    # Minari takes a folder that holds "data" for a dataset, and wants two letters in a namespace.
    parts = ["datasets" if part == DATA_FOLDER else _as_id_part(part) for part in place.parts[:-1]]
    if len("/".join(parts)) == 1:
        parts[0] += "_"
    dataset_id = "/".join([*parts, name])
    if dataset_id != place.as_posix():
        raise InputError(
            f"{folder} is among Minari's datasets, where a folder's path is its id, and Minari "
            f"cannot list '{place.as_posix()}'. Write to {_root() / dataset_id} instead."
        )
    return dataset_id


def create_namespaces(dataset_id: str) -> None:
    """Mark the folders above a dataset as Minari does, so that it lists them as namespaces."""
    for namespace in Path(dataset_id).parents[:-1]:
        if not (marker := _root() / namespace / _NAMESPACE_FILE).exists():
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text("{}", encoding="utf-8")


def _root() -> Path:
    root = os.environ.get("MINARI_DATASETS_PATH")
    return Path(root) if root else Path.home() / ".minari" / "datasets"


def _place_under_root(folder: Path) -> Path | None:
    """Either the root or a namespace may be a link to another disk."""
    for spelled in (os.path.abspath, os.path.realpath):
        root, path = Path(spelled(_root())), Path(spelled(folder))
        if path.is_relative_to(root):
            return path.relative_to(root)
    return None


def _as_id_part(name: str) -> str:
    return "-".join(re.findall(r"[-\w]+", name)) or "dataset"
