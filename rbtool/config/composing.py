"""Composing a config through Hydra's own entry, and wording its errors."""

import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rbtool.config.groups import CONF, TRAIN_ONLY_ENVS, group_options
from rbtool.errors import InputError, nearest, one_line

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
    task: Callable[[dict[str, Any]], None],
    overrides: Sequence[str],
    flags: Sequence[str] = (),
) -> None:
    """Call `task` with each config that Hydra composes: one, or with `--multirun` several."""

    errors: list[Exception] = []

    def resolve_and_run(config: DictConfig) -> None:
        try:
            _refuse_shadowed_files(flags)
            resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            task(cast(dict[str, Any], resolved))
        except Exception as error:
            errors.append(error)  # Hydra would print a line of its own before raising it.

    for override in overrides:
        if "=" not in override and not override.startswith("~"):
            raise InputError(f"'{override}' is not an override. Write KEY=VALUE; see --help.")
    entry = hydra.main("pkg://rbtool.conf", command, version_base="1.3")(resolve_and_run)
    with tempfile.TemporaryDirectory(prefix="rbtool-") as scratch:
        settings = _NO_HYDRA_OUTPUT | {"hydra.sweep.dir": quoted(scratch)}
        own = {override.partition("=")[0].lstrip("+") for override in overrides}
        arguments = [f"{key}={value}" for key, value in settings.items() if key not in own]
        arguments += map(_as_meant, overrides)
        try:
            with _command_line([*flags, *arguments]):
                entry()
            if errors:
                raise errors[0]
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise InputError(_explain(error, command)) from error


def quoted(text: str | Path) -> str:
    """Any text as an override's value."""
    return QuotedString(_escape(str(text)), Quote.single).with_quotes()


def to_yaml(config: Mapping[str, Any]) -> str:
    """A resolved config as a file that composes to the same values."""

    def escaped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: escaped(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [escaped(item) for item in value]
        return _escape(value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escaped(config))


def _as_meant(override: str) -> str:
    """Any env.kwargs key is welcome, and a path is text even where it looks like a number."""
    if path := re.fullmatch(
        r"(out|data|storage\.scratch_dir|policy\.path)=(?!null$)([\w.+-]+)", override
    ):
        return f"{path[1]}={quoted(path[2])}"
    return re.sub(r"^(?=env\.kwargs[.=]|collector\.(exploration|postproc)\.)", "++", override)


def _refuse_shadowed_files(flags: Sequence[str]) -> None:
    """Hydra takes a built-in file over the user's of the same name, without a word."""
    settings = HydraConfig.get()
    names = [f"{group}/{option}" for group, option in settings.runtime.choices.items()]
    folders = [flag.partition("=")[2] for flag in flags if flag.startswith("--config-dir=")]
    for folder, name in itertools.product(folders, [*names, settings.job.config_name]):
        file = f"{name}".removesuffix(".yaml") + ".yaml"
        own, built_in = Path(folder, file), CONF / file
        if own.is_file() and built_in.is_file() and own.read_bytes() != built_in.read_bytes():
            raise InputError(
                f"{own} has the name of a built-in config, which would be used in its place. "
                "Give it a name of its own."
            )


def _escape(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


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


def _explain(error: Exception, command: str) -> str:
    text = str(error)
    groups = group_options(command)
    if isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if error.options:
            offered = set(error.options) - set(TRAIN_ONLY_ENVS if command == "collect" else ())
            return f"There is no {group}={option}. {nearest(option, offered)}"
        return f"There is no config '{error.missing_cfg_file}'. Check its name and --config-dir."
    if isinstance(error, OverrideParseException):
        return (
            f"Hydra cannot read the override {error.override!r}. Quote the value, as in "
            "\"key='a b'\", or give a path with --out or --data."
        )
    if unknown := re.match(r"Could not override '(.+?)'", text):
        key, node = unknown[1], getattr(error.__cause__, "parent_node", None)
        if node is None and key in groups:
            return f"This config has no choice of {key} to replace. Write +{key}=OPTION instead."
        if node is None:
            return f"{command} has no config group '{key}'. {nearest(key, groups)}"
        if other := _command_with_key(key, command):
            return f"Unknown config key '{key}'. It belongs to {other}, not to {command}."
        return f"Unknown config key '{key}'. {_advise_key(key, node._get_root())}"
    if ambiguous := re.match(r"Ambiguous value for argument '(.+?)'\n", text):
        return (
            f"'{ambiguous[1]}' has several values. Add -m to sweep over them, or write a list as "
            "[a,b], or give a path with --out or --data."
        )
    if isinstance(error, OmegaConfBaseException):
        return f"Bad value for '{error.full_key}': {text.splitlines()[0]}. Set it."
    cause = f" ({str(error.__cause__).splitlines()[0]})" if str(error.__cause__ or "") else ""
    return f"Bad config: {one_line(error)}{cause}"


def _command_with_key(key: str, besides: str) -> str | None:
    other = "train" if besides == "collect" else "collect"
    keys = _dotted_keys(OmegaConf.to_container(OmegaConf.load(CONF / f"{other}.yaml")))
    return other if key in keys else None


def _advise_key(key: str, root: DictConfig) -> str:
    known = [
        name for name in _dotted_keys(OmegaConf.to_container(root)) if not name.startswith("hydra")
    ]
    same_name = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
    if same_name:
        return f"Did you mean '{same_name[0]}'?"
    return nearest(key, known, f"See --cfg job for the keys; a class of your own takes +{key}=...")


def _dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield f"{prefix}{name}"
            yield from _dotted_keys(value, f"{prefix}{name}.")
