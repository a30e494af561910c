"""Wording Hydra's errors as one line with the fix."""

import re
from collections.abc import Iterator
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rbtool.config.defaults import built_in_options
from rbtool.config.groups import CONF, TRAIN_ONLY_ENVS, group_options
from rbtool.config.variables import describe_unset
from rbtool.errors import nearest, one_line


def explain(error: Exception, command: str) -> str:
    text = str(error)
    groups = group_options(command)
    if isinstance(error, MissingConfigException):
        if error.options:
            offered = set(error.options) - set(TRAIN_ONLY_ENVS if command == "collect" else ())
            return _advise_option(str(error.missing_cfg_file), offered)
        return f"There is no config '{error.missing_cfg_file}'. Check its name and --config-dir."
    if isinstance(error, OverrideParseException):
        if "=~" in error.override or "[~" in error.override:
            return f"Hydra cannot read the ~ in {error.override!r}. Write $HOME in its place."
        return (
            f"Hydra cannot read the override {error.override!r}. Quote the value, as in "
            "\"key='a b'\", or give a path with --out or --data."
        )
    if unknown := re.match(r"Could not override '(.+?)'", text):
        key, node = unknown[1], getattr(error.__cause__, "parent_node", None)
        if (command, key) == ("train", "resume"):
            return "resume is not a config key. Write --resume RUN."
        if node is None and key in groups:
            return f"This config has no choice of {key} to replace. Write +{key}=OPTION instead."
        if node is None:
            return f"{command} has no config group '{key}'. {nearest(key, groups)}"
        if other := _command_with_key(key, command):
            return f"Unknown config key '{key}'. It belongs to {other}, not to {command}."
        return f"Unknown config key '{key}'. {_advise_key(key, node._get_root())}"
    if ambiguous := re.match(r"Ambiguous value for argument '(.+?)'\n", text):
        if re.search(r"=\d{1,3}(,0\d\d)+$", ambiguous[1]):
            return f"Commas separate a sweep's values. Write {ambiguous[1].replace(',', '')}."
        return (
            f"'{ambiguous[1]}' has several values. Add -m to sweep over them, or write a list as "
            "[a,b], or give a path with --out or --data."
        )
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required. Pass {error.full_key}=..."
    if isinstance(error, OmegaConfBaseException):
        if unset := re.search(r"Environment variable '(.+?)' not found", text):
            return describe_unset(str(error.full_key), unset[1])
        return f"Bad value for '{error.full_key}': {text.splitlines()[0]}. Set it."
    cause = f" ({str(error.__cause__).splitlines()[0]})" if str(error.__cause__ or "") else ""
    return f"Bad config: {one_line(error)}{cause}"


def _advise_option(file: str, offered: set[str]) -> str:
    group, _, option = file.partition("/") if file.startswith("policy/") else file.rpartition("/")
    advice = nearest(option, offered)
    if group == "env" and re.search(r"-v\d+$", option):
        advice = f"For a Gymnasium id, write env.id={option}."
    elif group == "policy" and "/" in option:
        advice = f"For a trained one, write policy=checkpoint policy.path={option}."
    elif (group, option.lower()) == ("device", "gpu"):  # The nearest spelling is cpu.
        advice = "Did you mean 'cuda'?"
    return f"There is no {group}={option}. {advice}"


def _command_with_key(key: str, besides: str) -> str | None:
    other = "train" if besides == "collect" else "collect"
    keys = _dotted_keys(OmegaConf.to_container(OmegaConf.load(CONF / f"{other}.yaml")))
    return other if key in keys else None


def _advise_key(key: str, root: DictConfig) -> str:
    known = [
        name for name in _dotted_keys(OmegaConf.to_container(root)) if not name.startswith("hydra")
    ]
    same_name = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
    group, _, name = key.partition(".")
    if owners := [one for one, keys in built_in_options(group).items() if name in keys]:
        return f"It belongs to {group}={' or '.join(owners)}."
    rates = [one for one in known if re.fullmatch(r"agent\.(\w+_)?lr", one)]
    if rates and key.rpartition(".")[2] in ("lr", "learning_rate"):
        return f"This agent's learning rates are {', '.join(rates)}."
    if same_name:
        return f"Did you mean '{same_name[0]}'?"
    return nearest(key, known, f"See --cfg job for the keys; a class of your own takes +{key}=...")


def _dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield f"{prefix}{name}"
            yield from _dotted_keys(value, f"{prefix}{name}.")
