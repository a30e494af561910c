"""Keeping a reader inside the folder that it was given."""

import os
from pathlib import Path

from rbtool.errors import InputError


def require_inside(folder: Path, path: Path) -> Path:
    """The folder itself may be a link, since the user named it."""
    if path.parent == folder and not path.is_symlink():
        return path
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InputError(
            f"{path} is a link that leads outside {folder}, which rbtool does not follow. Put "
            "what it leads to in its place, as `cp -rL` does."
        )
    return path


def require_all_inside(folder: Path, subfolder: Path) -> None:
    """For `subfolder`, and all that is under it."""
    for parent, folders, files in os.walk(require_inside(folder, subfolder)):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink():
                require_inside(folder, path)
