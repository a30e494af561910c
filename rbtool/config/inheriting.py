"""With `init_from`, the earlier run's settings stand in for the defaults."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rbtool.config.building import locate
from rbtool.config.checking import parameters_of
from rbtool.config.defaults import built_in_keys, built_in_options, read_yaml
from rbtool.config.earlier_runs import NEVER_IMPORTED, NEVER_READ, is_built_in, saved_config
from rbtool.config.groups import CONF
from rbtool.config.overrides import key_of, values_given
from rbtool.config.variables import REFERENCES, Source, read, sources_of
from rbtool.data.damage import MalformedError, expect
from rbtool.data.files import REPLAY_FOLDER
from rbtool.data.metadata import READS_A_VARIABLE, Place, key_at, leaves, replaced
from rbtool.data.values import Reference
from rbtool.errors import InputError

_DEFAULT_OPTIONS = {"agent": "cql", "sampler": "random"}
_KEYS = {"buffer": ("n_step", "frame_stack", "transforms"), "train": ("batch_size",)}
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


def inherited(
    config: Mapping[str, Any], overrides: Sequence[str], trust: bool = False
) -> dict[str, Any]:
    """Each key that no override names, and that is at its default, takes the earlier value."""
    config = dict(config)
    if config.get("inherit") is not True or not isinstance(config.get("init_from"), str):
        return config
    run, given = Path(config["init_from"]).expanduser(), keys_given(config, overrides)
    earlier, defaults = _training_config(run), read_yaml(CONF / "train.yaml")
    own = dict(leaves(config))
    for group in _DEFAULT_OPTIONS:
        if isinstance(config.get(group), Mapping):
            config[group] = _class_node(group, config, earlier, given, run, trust)
    for section, keys in _KEYS.items():
        if isinstance(config.get(section), Mapping):
            offered = {key: earlier[section][key] for key in keys if key in earlier[section]}
            config[section] = _merged(section, config[section], defaults[section], offered, given)
    if config.get("data") is None and config.get("mode") != "online" and "data" not in given:
        config["data"], offered = _earlier_data(earlier, run / REPLAY_FOLDER, given)
        if isinstance(config.get("train"), Mapping):
            config["train"] = _merged("train", config["train"], defaults["train"], offered, given)
    if config.get("schema") is None and config.get("data") and "schema" not in given:
        config["schema"] = None if "data" in given else earlier.get("schema")
    taken = {at: one for at, one in leaves(config) if at not in own or own[at] != one}
    if not trust:
        _require_harmless(taken, run)
    return _with_variables_read(config, taken)


def keys_given(config: Mapping[str, Any], overrides: Sequence[str]) -> set[str]:
    """The keys that the user has set by an override or by an environment variable."""
    return {*map(key_of, overrides), *map(key_at, sources_of(config))}


def _require_harmless(taken: Mapping[Place, Any], run: Path) -> None:
    for place, value in taken.items():
        key = "data" if place[0] == "data" else key_at(place[:2])
        if isinstance(value, Reference):
            rule = NEVER_READ if READS_A_VARIABLE in value else NEVER_IMPORTED
            raise _untrusted(run, f"{key} from {value}", key, rule)
        if place[-1] == "_target_" and not is_built_in(place, value):
            raise _untrusted(run, value, key)


def _with_variables_read(config: dict[str, Any], taken: Mapping[Place, Any]) -> dict[str, Any]:
    sources = {
        place: Source(text, read(text, key_at(place)))
        for place, text in taken.items()
        if isinstance(text, Reference)
    }
    if not sources:
        return config
    values = replaced(config, {place: source.value for place, source in sources.items()})
    return {**values, REFERENCES: sources_of(config) | sources}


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
        for key in (*_DEFAULT_OPTIONS, *_KEYS):
            expect(config.get(key), dict, key)
        for group in _DEFAULT_OPTIONS:
            expect(config[group].get("_target_"), str, group)
    except MalformedError:
        raise InputError(f"init_from must name a training run, and {run} is none.") from None
    return config


def _class_node(
    group: str,
    config: Mapping[str, Any],
    earlier: Mapping[str, Any],
    given: Collection[str],
    run: Path,
    trust: bool,
) -> dict[str, Any]:
    options = built_in_options(group)
    by_target = {one["_target_"]: one for one in options.values()}
    usual, node, theirs = options[_DEFAULT_OPTIONS[group]], dict(config[group]), earlier[group]
    is_chosen = group in given or f"{group}._target_" in given
    if not is_chosen and node.get("_target_") == usual["_target_"] != theirs["_target_"]:
        if theirs["_target_"] not in by_target and not trust:
            raise _untrusted(run, theirs["_target_"], f"{group}._target_")
        changed = {k: v for k, v in node.items() if f"{group}.{k}" in given or v != usual.get(k)}
        node = by_target.get(theirs["_target_"], {"_target_": theirs["_target_"]}) | changed
    is_same_class = node.get("_target_") == theirs["_target_"]
    if group != "agent" and not is_same_class:
        return node
    # The decay of a learning rate was for that run's length.
    left_out = {"_target_", "actor_decay_steps"} | (
        set() if is_same_class else {"penalty_gradient"}
    )
    if group == "agent" and (earlier.get("mode"), config.get("mode")) == ("online", "offline"):
        left_out |= built_in_keys(group) - set(_STRUCTURE)
    offered = {key: value for key, value in theirs.items() if key not in left_out}
    if node.get("_target_") in by_target:
        missing = {key: one for key, one in offered.items() if is_same_class and key not in node}
        return _merged(group, node, by_target[node["_target_"]], offered, given) | missing

    # The node of a user's class holds only what the user has set.
    parameters, open_ended = parameters_of(locate(node.get("_target_"), f"{group}._target_"))
    for key, value in offered.items():
        if key not in parameters:
            is_inherited = is_same_class and open_ended
        else:  # The new class keeps its own default, unless the weights depend on the key.
            is_inherited = is_same_class or key in _STRUCTURE or parameters[key].is_built_in
        if is_inherited:
            node.setdefault(key, value)
    return node


def _merged(
    section: str,
    node: Mapping[str, Any],
    defaults: Mapping[str, Any],
    offered: Mapping[str, Any],
    given: Collection[str],
) -> dict[str, Any]:
    merged = dict(node)
    for key in offered.keys() & node.keys() & defaults.keys():
        if f"{section}.{key}" not in given and node[key] == defaults[key]:
            merged[key] = offered[key]
    return merged


def _untrusted(run: Path, what: object, key: str, rule: str = NEVER_IMPORTED) -> InputError:
    return InputError(
        f"{run} was trained with {what}, and {rule}. If you trust it, pass --trust (in Python, "
        f"trust=True), or pass it as {key}."
    )
