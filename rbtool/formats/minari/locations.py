"""Where Minari keeps a dataset's files."""

import os
import re
from pathlib import Path

from rbtool.errors import InputError

DATA_FOLDER = "data"
METADATA_FILE = "metadata.json"
_DATASET_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def local_dataset(dataset_id: str) -> Path | None:
    """The folder in which Minari would find the dataset, if it is there."""
    if not _DATASET_ID.fullmatch(dataset_id):
        return None
    root = os.environ.get("MINARI_DATASETS_PATH")
    folder = (Path(root) if root else Path.home() / ".minari" / "datasets") / dataset_id
    return folder if (folder / DATA_FOLDER).is_dir() else None


def require_inside(folder: Path, path: Path) -> Path:
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InputError(
            f"{path} is a link to a file outside the dataset, which rbtool does not follow. Put "
            "the file itself in its place."
        )
    return path
