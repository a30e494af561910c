"""What a LeRobot dataset's `meta` folder declares."""

import glob
import json
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from rbtool.data import limits
from rbtool.errors import InputError, one_line
from rbtool.formats.files import damaged, in_number_order
from rbtool.formats.parquet import ParquetReader

INFO_FILE = "meta/info.json"
_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


@dataclass(frozen=True)
class Feature:
    dtype: str
    shape: tuple[int, ...]
    names: list[str] | None
    """Of each value, where the feature is a vector."""

    @property
    def is_numeric(self) -> bool:
        return bool(_NUMERIC.fullmatch(self.dtype))


def read_features(folder: Path, info: dict[str, Any]) -> dict[str, Feature]:
    source, entries = folder / INFO_FILE, info.get("features")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise damaged(source, "it lists no features")
    limits.require_field_count(source, len(entries))
    features = {}
    for name, entry in entries.items():
        shape = entry["shape"] if isinstance(entry.get("shape"), list) else []
        feature = Feature(str(entry.get("dtype")), tuple(shape), _value_names(entry, shape))
        if feature.is_numeric:
            limits.require_size(source, name, [0, *shape], 4)
        features[name] = feature
    return features


def data_files(folder: Path, info: dict[str, Any]) -> list[Path]:
    """All that fit the template, which is only matched and never filled in."""
    template = str(info.get("data_path") or "data/{chunk}/{file}.parquet")
    pattern = re.sub(r"(\{[^{}]*\}|\*)+", "*", template)
    place = PureWindowsPath(pattern)  # It knows both kinds of separator, and drives.
    if place.anchor or ".." in place.parts or not place.parts:
        raise InputError(
            f"The data_path {template!r} in {folder / INFO_FILE} leads outside the dataset. Make "
            "it relative to the dataset's folder."
        )
    files = _visible_files(folder, pattern)
    if not files:
        raise InputError(f"{folder} has no file like {template}. Download the dataset's data too.")
    return files


def declared_lengths(folder: Path) -> dict[int, int]:
    """Each episode's frames: in Parquet files from v3 on, and in JSON Lines before."""
    lines = folder / "meta" / "episodes.jsonl"
    entries = []
    for path in _visible_files(folder, "meta/episodes/**/*.parquet"):
        for batch in ParquetReader(path).batches(["episode_index", "length"]):
            entries += batch.to_pylist()
    try:
        if not entries and lines.is_file():
            with lines.open("rb") as stream:
                entries = [json.loads(line) for line in stream if not line.isspace()]
        return {int(entry["episode_index"]): int(entry["length"]) for entry in entries}
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        cause = f"its list of episodes cannot be read ({one_line(error)})"
        raise damaged(folder / "meta", cause) from error


def _visible_files(folder: Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob`, this leaves out hidden files, such as the `._*` that macOS adds."""
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    return sorted(filter(Path.is_file, (folder / name for name in names)), key=in_number_order)


def _value_names(entry: dict[str, Any], shape: list[Any]) -> list[str] | None:
    """They come as a list, or grouped, as in {"motors": [...]}."""
    names = entry.get("names")
    groups = list(names.values()) if isinstance(names, dict) else names
    if not isinstance(groups, list):
        return None
    flat = [name for group in groups for name in (group if isinstance(group, list) else [group])]
    return flat if shape == [len(flat)] and all(isinstance(name, str) for name in flat) else None
