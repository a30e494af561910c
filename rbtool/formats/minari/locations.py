"""Where Minari keeps a dataset's files."""

import os
import re
from pathlib import Path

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
