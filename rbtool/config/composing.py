"""Composing a config through Hydra's own entry."""

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from rbtool.config.defaults import read_yaml
from rbtool.config.explaining import explain
from rbtool.config.groups import CONF
from rbtool.config.overrides import all_as_meant, escaped, key_of, spelled
from rbtool.errors import InputError

_BUILT_IN = "pkg://rbtool.conf"
# rbtool writes its own output. These are overrides so that they hold for any `--config-name`.
_NO_HYDRA_OUTPUT = {
    "hydra.run.dir": ".",
    "hydra.output_subdir": "null",
    "hydra.job.chdir": "false",
    "hydra/job_logging": "none",
    "hydra/hydra_logging": "none",
}


def run_with_hydra(
    command: str,
    task: Callable[[dict[str, Any]], Any],
    overrides: Sequence[str],
    flags: Sequence[str] = (),
    sweep_folder: Path | None = None,
) -> None:
    """Call `task` with each config that Hydra composes: one, or with `--multirun` several."""
    errors: list[Exception] = []
    folders = [flag.partition("=")[2] for flag in flags if flag.startswith("--config-dir=")]
    parent = os.getpid()

    def resolve_and_run(config: DictConfig) -> Any:
        try:
            settings = HydraConfig.get()
            if settings.mode is RunMode.MULTIRUN and sweep_folder is None:
                raise InputError("The config asks for a sweep. Pass -m.")
            _refuse_ignored_choices(settings, folders)
            return task(_resolved(config))
        except Exception as error:
            if os.getpid() != parent:
                raise
            errors.append(error)  # Hydra would print a line of its own before raising it.

    entry = hydra.main(_BUILT_IN, command, version_base="1.3")(resolve_and_run)
    with tempfile.TemporaryDirectory(prefix="rbtool-") as scratch, _explained(command):
        settings = _NO_HYDRA_OUTPUT | {"hydra.sweep.dir": spelled(sweep_folder or scratch)}
        own = set(map(key_of, overrides))
        arguments = [f"{key}={value}" for key, value in settings.items() if key not in own]
        with _command_line([*flags, *arguments, *all_as_meant(overrides)]), _lenient_argparse():
            entry()
        if errors:
            raise errors[0]


def compose(
    command: str,
    overrides: Sequence[str],
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str | None = None,
) -> dict[str, Any]:
    """One config, for a Python caller. Any Hydra app that it runs in is left as it was."""
    folders = [str(Path(config_dir).expanduser().absolute())] if config_dir else []
    if folders and not Path(folders[0]).is_dir():
        raise InputError(f"config_dir must be a folder, and {config_dir} is none.")
    with _own_hydra_state(), _explained(command):
        with hydra.initialize_config_module("rbtool.conf", command, version_base="1.3"):
            loader = GlobalHydra.instance().config_loader()
            for folder in folders:
                # Where Hydra's own --config-dir goes: after the built-in configs.
                after = SearchPathQuery(provider="main")
                loader.get_search_path().append("command-line", f"file://{folder}", after)
                loader.repository.initialize_sources(loader.get_search_path())  # type: ignore[attr-defined]
            given = list(all_as_meant(overrides))
            config = hydra.compose(config_name or command, given, return_hydra_config=True)
        _refuse_ignored_choices(config.hydra, folders)
        with open_dict(config):
            del config["hydra"]
        return _resolved(config)


def _resolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


@contextmanager
def _own_hydra_state() -> Iterator[None]:
    instances = Singleton._instances
    kinds = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
    theirs = {kind: instances.pop(kind) for kind in kinds if kind in instances}
    try:
        yield
    finally:
        for kind in kinds:
            instances.pop(kind, None)
        instances.update(theirs)  # type: ignore[arg-type]


@contextmanager
def _explained(command: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(explain(error, command)) from error


def to_yaml(config: Mapping[str, Any]) -> str:
    """A resolved config as a file that composes to the same values."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return escaped(value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(plain(config))


def _refuse_ignored_choices(settings: Any, folders: Sequence[str]) -> None:
    _refuse_shadowed_files(settings, folders)
    preset, agent = (settings.runtime.choices.get(group) for group in ("preset", "agent"))
    recipes = sorted(file.stem for file in (CONF / f"shared/recipes/{preset}").glob("*.yaml"))
    if recipes and agent not in recipes and not read_yaml(CONF / f"preset/{preset}.yaml"):
        raise InputError(
            f"preset={preset} sets nothing for agent={agent}. Remove it, or use "
            f"agent={' or '.join(recipes)}."
        )


def _refuse_shadowed_files(settings: Any, folders: Sequence[str]) -> None:
    """Hydra takes a built-in file over the user's of the same name, without a word."""
    names = [f"{group}/{option}" for group, option in settings.runtime.choices.items()]
    for folder, name in itertools.product(folders, [*names, settings.job.config_name]):
        file = f"{name}".removesuffix(".yaml") + ".yaml"
        own, built_in = Path(folder, file), CONF / file
        if own.is_file() and built_in.is_file() and own.read_bytes() != built_in.read_bytes():
            raise InputError(
                f"{own} has the name of a built-in config, which would be used in its place. "
                "Give it a name of its own."
            )


@contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`, and raises its errors only under HYDRA_FULL_ERROR."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [argv[0], *arguments], "1"
    try:
        yield
    finally:
        sys.argv = argv
        if full_error is None:
            del os.environ["HYDRA_FULL_ERROR"]
        else:
            os.environ["HYDRA_FULL_ERROR"] = full_error


@contextmanager
def _lenient_argparse() -> Iterator[None]:
    """From Python 3.14 on, argparse refuses one of Hydra's help texts, which is no string."""
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None  # This hides its base class's.
    try:
        yield
    finally:
        del parser._check_help
