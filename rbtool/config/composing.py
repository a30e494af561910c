"""Composing a config through Hydra's own entry."""

import argparse
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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

from rbtool.config.building import base_option, locate
from rbtool.config.checking import parameters_of
from rbtool.config.defaults import built_in_options, option_of, read_yaml
from rbtool.config.explaining import explain
from rbtool.config.groups import CLASS_GROUPS, CONF
from rbtool.config.overrides import all_as_meant, as_written, key_of, spelled, values_given
from rbtool.config.variables import resolved, without_values
from rbtool.errors import InputError

_BUILT_IN = "pkg://rbtool.conf"
_COUNTS = {"total_frames", "total_episodes", "frames_per_batch", "init_random_frames"}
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
    task: Callable[..., Any],
    overrides: Sequence[str],
    flags: Sequence[str] = (),
    sweep_folder: Path | None = None,
) -> None:
    """Call `task` with each config that Hydra composes: one, or with `--multirun` several.

    If a config of a sweep is refused, `task` gets an empty config and the error, to record it.
    """
    errors: list[Exception] = []
    folders = [flag.partition("=")[2] for flag in flags if flag.startswith("--config-dir=")]
    parent = os.getpid()
    if "--cfg=job" in flags:  # Hydra would show defaults that a class of the user's never gets.
        names = [flag.partition("=")[2] for flag in flags if flag.startswith("--config-name=")]
        folder, name = next(iter(folders), None), next(iter(names), None)
        with _composed(command, overrides, folder, name) as config:
            print(OmegaConf.to_yaml(config), end="")
        return

    def resolve_and_run(config: DictConfig) -> Any:
        try:
            settings = HydraConfig.get()
            if settings.mode is RunMode.MULTIRUN and sweep_folder is None:
                raise InputError("The config asks for a sweep. Pass -m.")
            try:
                with _explained(command):
                    _refuse_ignored_choices(settings, folders)
                    _drop_other_classes_defaults(config, settings)
                    values = resolved(config)
            except InputError as error:
                if sweep_folder is None:
                    raise
                # Any word of the config may be the name of a variable that the error quotes.
                refusal = without_values(str(error), re.findall(r"[\w.-]+", str(config)))
            else:
                return task(values)
            return task({}, InputError(refusal))
        except Exception as error:
            if os.getpid() != parent:
                raise
            errors.append(error)  # Hydra would print a line of its own before raising it.

    entry = hydra.main(_BUILT_IN, command, version_base="1.3")(resolve_and_run)
    with tempfile.TemporaryDirectory(prefix="rbtool-") as scratch, _explained(command):
        settings = _NO_HYDRA_OUTPUT | {"hydra.sweep.dir": spelled(sweep_folder or scratch)}
        own = set(map(key_of, overrides))
        arguments = [f"{key}={value}" for key, value in settings.items() if key not in own]
        given = all_as_meant(overrides, has_own_files=bool(folders))
        with _command_line([*flags, *arguments, *given]), _lenient_argparse():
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
    with _composed(command, overrides, config_dir, config_name) as config:
        return resolved(config)


@contextmanager
def _composed(
    command: str,
    overrides: Sequence[str],
    config_dir: str | os.PathLike[str] | None,
    config_name: str | None,
) -> Iterator[DictConfig]:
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
            given = list(all_as_meant(overrides, has_own_files=bool(folders)))
            config = hydra.compose(config_name or command, given, return_hydra_config=True)
            _refuse_ignored_choices(config.hydra, folders)
            _drop_other_classes_defaults(config, config.hydra)
        with open_dict(config):
            del config["hydra"]
        yield config


def overrides_of(settings: Any) -> list[str]:
    """Return a job's overrides as they were written, with no interpolation resolved."""
    return list(map(str, OmegaConf.to_container(settings.overrides.task, resolve=False) or ()))


def _drop_other_classes_defaults(config: DictConfig, settings: Any) -> None:
    """Remove the built-in option's keys from each group whose `_target_` names another class."""
    for group in CLASS_GROUPS:
        node, choice = config.get(group), settings.runtime.choices.get(group)
        if not isinstance(node, DictConfig) or not isinstance(node.get("_target_"), str):
            continue  # Building it says what is wrong.
        options, option = built_in_options(group), option_of(group, node._target_)
        if option is not None and (choice == option or choice not in options):
            continue
        overridden, in_files, in_recipe = _keys_given(group, settings)
        if in_recipe and not _is_recipe_for(node._target_, settings):
            in_recipe = set()
        others = set(map(str, node)) - overridden - in_files - in_recipe - {"_target_"}
        own: dict[str, Any] = {}
        if option is not None:
            others &= set(options[choice])
            own = {
                key: one for key, one in options[option].items() if key not in node or key in others
            }
        else:
            parameters, _ = parameters_of(locate(node._target_, f"{group}._target_"))
            # The job reads a collector's frame and episode counts too, so these stay in the config.
            for key in others & _COUNTS & set(parameters) if group == "collector" else ():
                others.remove(key)
                if not parameters[key].is_built_in and isinstance(parameters[key].default, int):
                    own[key] = parameters[key].default
        with open_dict(node):
            for key in others & set(node.keys()) - {"_target_"}:
                del node[key]
            node.update(own)


def _keys_given(group: str, settings: Any) -> tuple[set[str], set[str], set[str]]:
    """Return the group's keys that overrides, the user's files and a preset's recipe each set.

    The composed config cannot tell, since a user may set a key to its built-in default.
    """
    overrides = overrides_of(settings)
    paths = (key_of(one).split(".") for one in overrides)
    overridden = {path[1] for path in paths if path[0] == group and len(path) > 1}
    overridden.update(*(one for one in values_given(overrides, group) if isinstance(one, dict)))
    in_files: set[str] = set()
    in_recipe: set[str] = set()
    loader: Any = GlobalHydra.instance().config_loader()
    files = loader.compute_defaults_list(settings.job.config_name, overrides, RunMode.RUN).defaults
    for file in files:
        loaded = loader.repository.load_config(file.config_path)
        if loaded.provider == "main" and not file.config_path.startswith("shared/recipes/"):
            continue
        content = OmegaConf.to_container(loaded.config)
        for name in reversed(file.package.split(".") if file.package else []):
            content = {name: content}
        if isinstance(content, dict) and isinstance(keys := content.get(group), dict):
            (in_recipe if loaded.provider == "main" else in_files).update(keys)
    return overridden, in_files, in_recipe


def _is_recipe_for(target: str, settings: Any) -> bool:
    """Whether the preset's recipe, which `agent=NAME` selects, is meant for this class."""
    preset, choice = (settings.runtime.choices.get(group) for group in ("preset", "agent"))
    base = base_option("agent", target)
    if base is not None and base != choice:
        raise InputError(
            f"preset={preset} would give {target} the recipe of agent={choice}. Pass agent={base}."
        )
    if base is not None or "agent" in map(key_of, overrides_of(settings)):
        return True
    if not read_yaml(CONF / f"preset/{preset}.yaml"):
        raise InputError(
            f"preset={preset} sets nothing for {target}. Remove it, or name the agent whose recipe "
            "you want, with agent=NAME."
        )
    return False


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
    return OmegaConf.to_yaml(as_written(config))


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
