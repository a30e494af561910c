"""With `init_from`, the earlier run's settings stand in for the defaults."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rbtool.config.defaults import built_in_options, read_yaml
from rbtool.config.earlier_runs import saved_config
from rbtool.config.groups import CONF
from rbtool.config.overrides import key_of, values_given
from rbtool.data.expecting import MalformedError, expect
from rbtool.data.files import REPLAY_FOLDER
from rbtool.errors import InputError

_DEFAULT_OPTIONS = {"agent": "cql", "sampler": "random"}
_KEYS = {"buffer": ("n_step", "frame_stack", "transforms"), "train": ("batch_size",)}
_TRAINING_CONFIG = {
    **{group: {"_target_": str} for group in _DEFAULT_OPTIONS},
    **dict.fromkeys(_KEYS, dict),
}
# Without these, the loaded weights would mean something else.
_STRUCTURE = ("hidden_sizes", "layer_norm", "gamma", "reward_scale", "reward_shift")


def agent_choice(overrides: Sequence[str]) -> list[str]:
    """The override that picks the earlier run's agent, so that its options can be set too."""
    runs = [str(one) for one in values_given(overrides, "init_from") if one]
    if not runs or any("${" in run for run in runs):
        return []
    if {"agent", "agent._target_", "inherit"} & set(map(key_of, overrides)):
        return []
    targets = {_training_config(Path(run).expanduser())["agent"].get("_target_") for run in runs}
    return [
        f"agent={k}" for k, one in built_in_options("agent").items() if {one["_target_"]} == targets
    ]


def inherited(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Each key that no override names, and that is at its default, takes the earlier value."""
    config = dict(config)
    if config.get("inherit") is not True or not isinstance(config.get("init_from"), str):
        return config
    run, given = Path(config["init_from"]).expanduser(), set(map(key_of, overrides))
    earlier, defaults = _training_config(run), read_yaml(CONF / "train.yaml")
    for group in _DEFAULT_OPTIONS:
        if isinstance(config.get(group), Mapping):
            config[group] = _class_node(group, config, earlier, given, run)
    for section, keys in _KEYS.items():
        if isinstance(config.get(section), Mapping):
            offered = {key: earlier[section][key] for key in keys if key in earlier[section]}
            config[section] = _merged(
                section, config[section], defaults[section], offered, given, run
            )
    if config.get("data") is None and config.get("mode") != "online" and "data" not in given:
        config["data"], offered = _earlier_data(earlier, run / REPLAY_FOLDER, given)
        if isinstance(config.get("train"), Mapping):
            config["train"] = _merged(
                "train", config["train"], defaults["train"], offered, given, run
            )
    if config.get("schema") is None and config.get("data") and "schema" not in given:
        config["schema"] = None if "data" in given else earlier.get("schema")
    return config


def _earlier_data(
    earlier: Mapping[str, Any], replay: Path, given: Collection[str]
) -> tuple[Any, dict[str, Any]]:
    """The earlier run's data with the steps it collected, and the `train` keys that still apply."""
    if earlier.get("mode") == "online":
        return str(replay), {}
    data, keys = earlier.get("data"), [] if "train.holdout" in given else ["holdout", "holdout_by"]
    if data and replay.exists():
        data = [*(data if isinstance(data, list) else [data]), str(replay)]
    else:
        keys.append("data_weights")
    return data, {key: earlier["train"].get(key) for key in keys}


def _training_config(run: Path) -> dict[str, Any]:
    config = saved_config(run)
    try:
        expect(config, _TRAINING_CONFIG, "")
    except MalformedError:
        raise InputError(f"init_from must name a training run, and {run} is none.") from None
    return config


def _class_node(
    group: str,
    config: Mapping[str, Any],
    earlier: Mapping[str, Any],
    given: Collection[str],
    run: Path,
) -> dict[str, Any]:
    options = built_in_options(group)
    by_target = {one["_target_"]: one for one in options.values()}
    usual, node, theirs = options[_DEFAULT_OPTIONS[group]], dict(config[group]), earlier[group]
    is_chosen = group in given or f"{group}._target_" in given
    if not is_chosen and node.get("_target_") == usual["_target_"] != theirs.get("_target_"):
        if theirs.get("_target_") not in by_target:
            raise _untrusted(run, theirs.get("_target_"), f"{group}._target_")
        changed = {k: v for k, v in node.items() if f"{group}.{k}" in given or v != usual.get(k)}
        node = by_target[theirs["_target_"]] | changed
    # The decay of a learning rate was for that run's length.
    offered = {k: v for k, v in theirs.items() if k not in ("_target_", "actor_decay_steps")}
    if node.get("_target_") == theirs.get("_target_"):
        node = {k: v for k, v in offered.items() if k not in node and _vetted(v)} | node
    elif group != "agent":
        return node
    else:
        offered.pop("penalty_gradient", None)
    if group == "agent" and (earlier.get("mode"), config.get("mode")) == ("online", "offline"):
        offered = {key: value for key, value in offered.items() if key in _STRUCTURE}
    return _merged(group, node, by_target.get(node.get("_target_"), usual), offered, given, run)


def _merged(
    section: str,
    node: Mapping[str, Any],
    defaults: Mapping[str, Any],
    offered: Mapping[str, Any],
    given: Collection[str],
    run: Path,
) -> dict[str, Any]:
    merged = dict(node)
    for key in offered.keys() & node.keys() & defaults.keys():
        if f"{section}.{key}" not in given and node[key] == defaults[key]:
            if not _vetted(offered[key]):
                raise _untrusted(run, f"{section}.{key} of its own", f"{section}.{key}")
            merged[key] = offered[key]
    return merged


def _vetted(value: Any) -> bool:
    """Whether building it imports nothing but rbtool's own transforms."""
    if isinstance(value, Mapping):
        target = str(value.get("_target_", "rbtool.transforms.Compose"))
        return bool(re.fullmatch(r"rbtool\.transforms\.\w+", target)) and _vetted([*value.values()])
    if isinstance(value, list):
        return all(map(_vetted, value))
    return "${" not in str(value)  # Hydra could resolve it to a node with a target of its own.


def _untrusted(run: Path, what: object, key: str) -> InputError:
    return InputError(
        f"{run} was trained with {what}, and code that a file names is never imported unasked. "
        f"If you trust it, pass it as {key}."
    )
