"""What a local worker inherits from its parent, for a worker that Ray starts.

This runs before torch is imported there, so it imports nothing of weight.
"""

import importlib.util
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, Self

from rbtool.collectors.workers import ONE_THREAD


@dataclass(frozen=True)
class Surroundings:
    argv: list[str]
    folder: str
    import_paths: list[str]
    variables: dict[str, str]
    modules: dict[str, tuple[str, bytes]]
    """The file and source of the user's modules, for machines that lack the working folder."""

    @classmethod
    def of_this_process(cls, with_variables: bool) -> Self:
        """Another machine's environment variables are its own."""
        variables = {
            name: value
            for name, value in os.environ.items()
            # Ray sets these for each actor.
            if with_variables and not name.startswith("RAY_") and "VISIBLE_" not in name
        }
        paths = [str(Path(path).absolute()) for path in sys.path]
        return cls(list(sys.argv), str(Path.cwd()), paths, variables, _modules_in(Path.cwd()))

    def adopt(self, variables_to_keep: Collection[str]) -> None:
        sys.argv[:] = self.argv
        for name, value in (self.variables | ONE_THREAD).items():
            if name not in variables_to_keep:
                os.environ[name] = value
        with suppress(OSError):
            os.chdir(self.folder)
        sys.path[:0] = [path for path in self.import_paths if path not in sys.path]
        sys.meta_path.append(_SentModules(self.modules))


class _SentModules(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    def __init__(self, modules: Mapping[str, tuple[str, bytes]]) -> None:
        self._modules, self._sources = modules, dict(modules.values())

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_known = fullname in self._modules
        return importlib.util.spec_from_loader(fullname, self) if is_known else None

    def get_filename(self, fullname: str) -> str:
        return self._modules[fullname][0]

    def get_data(self, path: str) -> bytes:
        return self._sources[path]


def _modules_in(folder: Path) -> dict[str, tuple[str, bytes]]:
    """Those imported from the folder itself, and not from, say, a virtual environment in it."""
    own = {path.name.removesuffix(".py") for path in folder.iterdir()} - {"rbtool", "__main__"}
    modules = {}
    for name in [name for name in list(sys.modules) if name.partition(".")[0] in own]:
        place, module = folder.joinpath(*name.split(".")), sys.modules[name]
        file = getattr(module, "__file__", None)
        if file is None and place.is_dir():  # A package needs no such file.
            modules[name] = str(place / "__init__.py"), b""
        elif file and Path(file).absolute() in (place.with_suffix(".py"), place / "__init__.py"):
            with suppress(OSError):
                modules[name] = file, Path(file).read_bytes()
    return modules
