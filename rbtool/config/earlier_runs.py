"""The saved configs of earlier runs, and starting from one.

`--resume RUN` composes the run's own config again. `init_from=RUN` starts a new run, whose keys
take the earlier run's values in place of their defaults. A saved config may come from a stranger,
so the code and the environment variables that it names are used only with `--trust`.

The file has four parts: reading a saved config, trusting it, resuming, and inheriting. At its end
is the search for the way in which release 0.1.0 read a run's logs.
"""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from rbtool.analysis.inspection import summarize
from rbtool.config.groups import (
    AUTO,
    CLASS_GROUPS,
    built_in_file,
    built_in_keys,
    built_in_options,
    default_training_collector,
    option_of,
    read_yaml,
)
from rbtool.config.overrides import from_omegaconf, key_of, spelled, values_given
from rbtool.config.resolved import FromVariable, ResolvedConfig, read_reference
from rbtool.config.targets import Node, locate, missing_objects, parameters_of
from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.dataset import Dataset, Fingerprint
from rbtool.data.files import CONFIG_FILE, REPLAY_FOLDER
from rbtool.data.given import Given, is_missing, is_stand_in, short_name
from rbtool.data.metadata import (
    READS_A_VARIABLE,
    EnvRecipe,
    Place,
    key_at,
    leaves,
    replaced,
    variables_in,
)
from rbtool.data.values import Reference
from rbtool.envs.recipes import unvetted_part
from rbtool.errors import InputError, one_line
from rbtool.logs.schema import require_bounded
from rbtool.options import as_list
from rbtool.sources import open_source
from rbtool.transforms import __all__ as TRANSFORM_NAMES
from rbtool.wording import argument

if TYPE_CHECKING:  # Composing a config should not wait for the training code to load.
    from rbtool.training.run import Run

NEVER_IMPORTED = "code that a file names is never imported unasked"
NEVER_READ = "a file never reads your environment variables unasked"

# A resumed run may change the keys that begin like these. Changing any other would be ignored,
# or would make it another run.
_CHANGEABLE = (
    *("train", "agent.", "collector", "device", "logger", "data", "schema", "allow_pickle"),
    *("buffer.num_shards", "buffer.address", "buffer.remote_configs"),
    *("buffer.prefetch", "storage.scratch_dir", "hydra"),
)
_UNCHANGEABLE = (
    *("agent._target_", "agent.orthogonal_init", "agent.history", "train.updates_per_frame"),
    *("collector.init_random_frames", "collector.info_keys"),
)
_INHERITED_GROUPS = {"agent": "cql", "sampler": "random"}
"""The groups that `init_from` inherits, each with its default option."""
_INHERITED_KEYS = {
    "buffer": ("n_step", "frame_stack", "transforms", "hindsight", "hindsight_share"),
    "train": ("batch_size",),
}
_KEYS_OF_THE_WEIGHTS = (
    *("hidden_sizes", "history", "layer_norm"),
    *("gamma", "reward_scale", "reward_shift"),
)
"""The agent's keys without which the loaded weights would mean something else."""
_CQL_BEFORE = {"average_steps": 1, "reach": 1.0}
_ADDED_AGENT_KEYS: dict[str | None, Node] = {
    **{name: {"average_steps": 1} for name in ("iql", "td3_bc", "rebrac")},
    "bc": {"average_steps": 1, "loss": "likelihood"},
    "cql": _CQL_BEFORE,
    "calql": _CQL_BEFORE,
}
"""The keys that agents have gained since release 0.1.0, with the values that act as it did."""


def saved_config(run: Path) -> dict[str, Any]:
    """Read a run's config as plain values. Nothing is imported, and no `Reference` is resolved."""
    try:
        require_bounded((run / CONFIG_FILE).read_bytes())
        return dict(from_omegaconf(read_yaml(run / CONFIG_FILE)))
    except (FileNotFoundError, NotADirectoryError):
        fix = f"one job of the sweep, such as {run / '0'}" if (run / "0").is_dir() else "its folder"
        raise InputError(f"{run} is not a run: it has no {CONFIG_FILE}. Name {fix}.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException, *DECODING_ERRORS) as error:
        raise InputError(f"Cannot read {run / CONFIG_FILE}: {one_line(error)}") from error


def run_config(run: "Run") -> dict[str, Any]:
    """Return a run's saved config, or no keys for a policy that lies in a folder without one."""
    return saved_config(run.folder) if run.has_config else {}


def saved_data(run: "Run", trust: bool, needed: bool = True) -> list[Any]:
    """Return the paths of the data that a run was trained on.

    Args:
        needed: With False, a path that is behind a variable is left out if it cannot be read.
    """
    data = run_config(run).get("data")
    paths = []
    for _, path in leaves(data):
        if not isinstance(path, Reference):
            paths += [] if path is None else [path]
        elif trust and (needed or set(variables_in(path)) <= set(os.environ)):
            paths += [one for _, one in leaves(read_reference(path, "data"))]
        elif needed:
            raise InputError(
                f"{run} takes its data from {path}, and {NEVER_READ}. If you trust it, pass "
                f"{argument('trust', True)}, or name the data with {argument('data', 'PATH')}."
            )
    return paths


def untrusted_part(
    run: Path, overrides: Sequence[str] = (), objects: Collection[str] = ()
) -> str | None:
    """Describe what in a run's config needs `--trust` to resume, or return None if nothing does."""
    config = saved_config(run)
    # Through these, Hydra would load other files, plugins or callbacks, or set variables.
    has_header = b"@package" in (run / CONFIG_FILE).read_bytes()
    if has_header or {"defaults", "hydra"} & set(config) or os.path.lexists(run / "hydra"):
        return f"has settings for Hydra itself, and {NEVER_IMPORTED}"
    # A key that the user gives again needs no trust, unless it is a dict, which Hydra merges.
    given = {key_of(one) for one in overrides if not one.partition("=")[2].lstrip().startswith("{")}
    given.update(objects)
    for group in ("collector", "logger"):
        if _chosen_option(group, overrides):
            given.add(f"{group}._target_")
    replaced_at_top = {"out"} | (given & {"data", "allow_pickle"})
    for place, value in leaves(config):
        is_given = any(key_at(place[:end]) in given for end in range(2, len(place) + 1))
        if not is_given and place[0] not in replaced_at_top and (risk := _risk_of(place, value)):
            return risk
    return None


def _risk_of(place: Place, value: Any) -> str | None:
    key = key_at(place)
    if isinstance(value, Reference):
        return f"takes {key} from {value}, and {NEVER_READ}"
    if _names_foreign_class(place, value) or (key == "env.id" and ":" in str(value)):
        return f"was trained with {value}, and {NEVER_IMPORTED}"
    if key == "logger.entity" and value:
        return f"sends its config and its metrics to the W&B account {value}"
    if key == "allow_pickle" and value:
        return "reads pickles, which can run any code"
    if place[0] in ("collector", "buffer") and value is not None:
        if place[1:] == ("address",) and value != "auto":
            return f"joins the Ray cluster at {value}, which can run any code here"
        if "runtime_env" in place:
            return f"sets {key}, with which Ray can run any code"
    return None


def _names_foreign_class(place: Place, value: object) -> bool:
    """Return whether this is a `_target_` other than the harmless classes that belong there."""
    if place[-1] != "_target_" or is_stand_in(value):  # A stand-in is never imported.
        return False
    if len(place) == 2 and place[0] in CLASS_GROUPS:
        return option_of(place[0], value) is None
    if place[:2] == ("env", "wrappers"):
        return unvetted_part(EnvRecipe("", wrappers=[{"_target_": value}]), True) is not None
    transforms = [f"rbtool.transforms.{name}" for name in TRANSFORM_NAMES]
    return value not in (*transforms, "rbtool.EpsilonGreedy", "rbtool.GaussianNoise")


def resume_overrides(
    run: Path, overrides: Sequence[str], trust: bool, objects: Mapping[str, Given]
) -> list[str]:
    """Check the user's overrides for resuming, and return those to compose the run's config."""
    config = saved_config(run)
    if "agent" not in config:
        raise InputError(
            f"{run} is not a training run. To add to a buffer, collect with append=true."
        )
    changes = [one for one in overrides if not _repeats(one, config)]
    for override in changes:
        key = key_of(override)
        if not (_is_changeable(key) or _names_again(override, config)):
            agents = run / "candidates"
            raise InputError(
                f"A resumed run cannot change {key}. To start another run from its agent, pass "
                f"init_from={agents / 'NAME' if agents.is_dir() else run} in place of "
                f"{argument('resume')}."
            )
    _require_objects_again(run, config, overrides)
    if not trust and (risk := untrusted_part(run, overrides, objects)):
        raise InputError(f"{run} {risk}. If you trust it, pass {argument('trust', True)}.")
    groups = ("collector", "device", "logger")  # A saved config has no choices left to replace.
    given = [f"+{one}" if one.partition("=")[0] in groups else one for one in changes]
    for group in CLASS_GROUPS:
        node = config[group] if isinstance(config.get(group), dict) else {}
        for key in _keys_of_other_class(group, node, overrides, objects):
            if not str(key).isidentifier():  # It must not be read as part of an override.
                raise InputError(f"{group}.{key} in {run} is not a known key. Remove it.")
            if node[key] is None:  # Hydra refuses to delete a null key, as if it were absent.
                given.append(f"{group}.{key}=0")
            given.append(f"~{group}.{key}")
    return [*_added_agent_keys(run, config["agent"]), *given, f"out={spelled(run)}"]


def _is_changeable(key: str) -> bool:
    return key.startswith(_CHANGEABLE) and key not in _UNCHANGEABLE


def _repeats(override: str, config: Node) -> bool:
    """Return whether an override gives the agent, or what cannot change, as the run has it."""
    key = key_of(override)
    if override.startswith("~") or (_is_changeable(key) and not key.startswith("agent.")):
        return False
    saved = {key_at(place): one for place, one in leaves(config)}
    given = [pair for one in values_given([override], key) for pair in leaves(one, (key,))]
    inside = {name for name in saved if f"{name}.".startswith(f"{key}.")}
    return bool(given) and {key_at(at): one for at, one in given} == {k: saved[k] for k in inside}


def _names_again(override: str, config: Node) -> bool:
    """Return whether an override gives the run's object or class again, by another name."""
    key = key_of(override)
    saved = next((one for place, one in leaves(config) if key_at(place) == key), None)
    given = next(iter(values_given([override], key)), None)
    if not (isinstance(saved, str) and isinstance(given, str)):
        return False
    if key == "env.id":
        return is_stand_in(saved) and given != "auto"
    is_object = is_stand_in(saved) or (is_stand_in(given) and not saved.startswith("rbtool."))
    return is_object and short_name(saved).strip("()") == short_name(given).strip("()")


def _require_objects_again(run: Path, config: Node, overrides: Sequence[str]) -> None:
    given = set(map(key_of, overrides))
    missing = {
        key_at(place): name
        for place, name in leaves(config)
        if is_missing(name) and (place[-1] == "_target_" or place == ("env", "id"))
        if not any(key_at(place[:end]) in given for end in range(1, len(place) + 1))
    }
    if missing:
        raise missing_objects(str(run), missing)


def _added_agent_keys(run: Path, node: Any) -> list[str]:
    """Return the overrides that keep an older run's agent from taking up newer defaults."""
    if not isinstance(node, dict):
        return []
    target = node.get("_target_")
    added = _ADDED_AGENT_KEYS.get(option_of("agent", target), {})
    is_own = isinstance(target, str) and not (option_of("agent", target) or is_stand_in(target))
    if is_own and _is_of_first_release(run):
        own = locate(target, "agent")
        bases = (
            option_of("agent", f"rbtool.{one.__name__}") for one in getattr(own, "__mro__", ())
        )
        of_base = _ADDED_AGENT_KEYS.get(next(filter(None, bases), None), {})
        added = {key: value for key, value in of_base.items() if key in parameters_of(own)[0]}
    return [f"++agent.{key}={value}" for key, value in added.items() if key not in node]


def _is_of_first_release(run: Path) -> bool:
    from rbtool.training.run import Run

    return Run(run).has_checkpoint and Run(run).checkpoint().version == 1


def _keys_of_other_class(
    group: str, node: Node, overrides: Sequence[str], objects: Mapping[str, Given]
) -> set[str]:
    """Find the keys of a saved node that belong to another class than the one to resume with."""
    shared = default_training_collector() if group == "collector" else {}
    if option := _chosen_option(group, overrides):
        return node.keys() - option.keys() - shared.keys()
    target = next(iter(values_given(overrides, f"{group}._target_")), node.get("_target_"))
    target = objects.get(f"{group}._target_", target)
    is_other_object = isinstance(target, Given) and target != node.get("_target_")
    if not isinstance(target, str) or "${" in target:
        return set()
    if option_of(group, target) and not is_other_object:
        return set()
    # Release 0.1.0 saved the built-in option's keys even where the user's class took none of them.
    parameters, takes_others = parameters_of(locate(target, group))
    if takes_others:
        return set()
    stale = node.keys() if is_other_object else node.keys() & {*built_in_keys(group), *shared}
    given = set(map(key_of, overrides))
    return {key for key in stale - {"_target_", *parameters} if f"{group}.{key}" not in given}


def _chosen_option(group: str, overrides: Sequence[str]) -> Node | None:
    """Return the keys of the built-in option that the overrides pick for a group, if they do."""
    chosen = values_given(overrides, group)
    return built_in_options(group).get(str(chosen[0])) if chosen else None


def inherited_agent(overrides: Sequence[str]) -> str | None:
    """Return the `agent` option of the run in `init_from`, so that its keys can be overridden."""
    runs = [str(one) for one in values_given(overrides, "init_from") if one]
    if not runs or any("${" in run for run in runs):
        return None
    if {"agent", "agent._target_", "inherit"} & set(map(key_of, overrides)):
        return None
    targets = {_training_config(Path(run).expanduser())["agent"]["_target_"] for run in runs}
    return option_of("agent", targets.pop()) if len(targets) == 1 else None


def inherit_settings(resolved: ResolvedConfig, trust: bool) -> ResolvedConfig:
    """Give the keys that the user has left at their defaults the values of `init_from`'s run."""
    config, given = dict(resolved.values), resolved.given
    if config.get("inherit") is not True or not isinstance(config.get("init_from"), str):
        return resolved
    run = Path(config["init_from"]).expanduser()
    earlier, defaults = _training_config(run), built_in_file("train")

    def inherit(section: str, offered: Node) -> None:
        if isinstance(config.get(section), Mapping):
            config[section] = _merged(section, config[section], defaults[section], offered, given)

    for group in _INHERITED_GROUPS:
        if isinstance(config.get(group), Mapping):
            node = _with_earlier_class(group, config[group], earlier[group], given, run, trust)
            offered = _offered_arguments(group, node, earlier, config.get("mode"))
            config[group] = _with_arguments(group, node, earlier[group], offered, given)
    for section, keys in _INHERITED_KEYS.items():
        inherit(section, {key: earlier[section][key] for key in keys if key in earlier[section]})
    if "data" not in given:
        if config.get("data") is None and config.get("mode") != "online":
            config["data"], train_keys = _earlier_data(earlier, run / REPLAY_FOLDER, given)
            inherit("train", train_keys)
        if config.get("schema") is None and config.get("data") and "schema" not in given:
            config["schema"] = earlier.get("schema")

    own = dict(leaves(resolved.values))
    taken = {at: one for at, one in leaves(config) if at not in own or own[at] != one}
    if not trust:
        _require_harmless(taken, run)
    variables = {
        place: FromVariable(text, read_reference(text, key_at(place)))
        for place, text in taken.items()
        if isinstance(text, Reference)
    }
    values = replaced(config, {place: one.value for place, one in variables.items()})
    return replace(resolved, values=values, variables=resolved.variables | variables)


def _training_config(run: Path) -> dict[str, Any]:
    config = saved_config(run)
    match config:
        case {"agent": {"_target_": target}} if option_of("agent", target) == AUTO:
            raise InputError(
                f"{run} chose among several agents. Start from one of them, with "
                f"init_from={run}/candidates/NAME. Its selection.json names the winner."
            )
        case {
            "agent": {"_target_": str()},
            "sampler": {"_target_": str()},
            "buffer": dict(),
            "train": dict(),
        }:
            return config
    raise InputError(f"init_from must name a training run, and {run} is not one.")


def _with_earlier_class(
    group: str, node: Node, theirs: Node, given: Collection[str], run: Path, trust: bool
) -> Node:
    """Switch a node from the default class to the earlier run's, unless the user chose a class."""
    options = built_in_options(group)
    default, target = options[_INHERITED_GROUPS[group]], theirs["_target_"]
    is_chosen = group in given or f"{group}._target_" in given
    if is_chosen or node.get("_target_") != default["_target_"] or target == default["_target_"]:
        return node
    if is_missing(target):
        raise missing_objects(str(run), {f"{group}._target_": target})
    option = option_of(group, target)
    if option is None and not trust:
        raise _untrusted(run, target, f"{group}._target_", NEVER_IMPORTED)
    changed = {k: v for k, v in node.items() if f"{group}.{k}" in given or v != default.get(k)}
    return (options[option] if option else {"_target_": target}) | changed


def _offered_arguments(group: str, node: Node, earlier: Node, mode: object) -> Node:
    """Return the earlier run's keys in a group that could still mean something to this node."""
    is_same_class = node.get("_target_") == earlier[group]["_target_"]
    if group != "agent" and not is_same_class:
        return {}
    left_out = {"_target_", "actor_decay_steps"}  # The decay was for that run's length.
    if not is_same_class:
        left_out.add("penalty_gradient")  # A subclass with its own penalty chooses this anew.
    if group == "agent" and (earlier.get("mode"), mode) == ("online", "offline"):
        left_out |= built_in_keys(group) - set(_KEYS_OF_THE_WEIGHTS)
    return {key: value for key, value in earlier[group].items() if key not in left_out}


def _with_arguments(
    group: str, node: Node, theirs: Node, offered: Node, given: Collection[str]
) -> Node:
    """Return a node with those of the offered keys that its class should inherit."""
    is_same_class = node.get("_target_") == theirs["_target_"]
    if option := option_of(group, node.get("_target_")):
        missing = {key: one for key, one in offered.items() if is_same_class and key not in node}
        return _merged(group, node, built_in_options(group)[option], offered, given) | missing

    # The node of a user's class holds only what the user has set.
    node = dict(node)
    parameters, takes_others = parameters_of(locate(node.get("_target_"), group))
    for key, value in offered.items():
        if key not in parameters:
            inherits = is_same_class and takes_others
        else:  # A new class keeps its own default, unless the weights depend on the key.
            inherits = is_same_class or key in _KEYS_OF_THE_WEIGHTS or parameters[key].is_built_in
        if inherits:
            node.setdefault(key, value)
    return node


def _merged(
    section: str, node: Node, defaults: Node, offered: Node, given: Collection[str]
) -> Node:
    """Take the offered value for each key that is at its default, and that the user did not set."""
    merged = dict(node)
    for key in offered.keys() & node.keys() & defaults.keys():
        if f"{section}.{key}" not in given and node[key] == defaults[key]:
            merged[key] = offered[key]
    return merged


def _earlier_data(earlier: Node, replay: Path, given: Collection[str]) -> tuple[Any, Node]:
    """Return the earlier run's data and collected steps, and the `train` keys that still apply."""
    if earlier.get("mode") == "online":
        return str(replay), {}
    data = earlier.get("data")
    keys = [] if "train.holdout" in given else ["holdout", "holdout_by"]
    if data and replay.exists():
        data = [*(data if isinstance(data, list) else [data]), str(replay)]
    else:
        keys.append("data_weights")
    return data, {key: earlier["train"].get(key) for key in keys}


def _require_harmless(inherited: Mapping[Place, Any], run: Path) -> None:
    for place, value in inherited.items():
        key = "data" if place[0] == "data" else key_at(place[:2])
        if isinstance(value, Reference):
            rule = NEVER_READ if READS_A_VARIABLE in value else NEVER_IMPORTED
            raise _untrusted(run, f"{key} from {value}", key, rule)
        if _names_foreign_class(place, value):
            raise _untrusted(run, value, key, NEVER_IMPORTED)


def _untrusted(run: Path, what: object, key: str, rule: str) -> InputError:
    return InputError(
        f"{run} was trained with {what}, and {rule}. If you trust it, pass "
        f"{argument('trust', True)}, or pass it as {key}."
    )


def first_release_schema(
    sources: Sequence[Any], schema: dict[str, Any], fingerprints: list[str]
) -> dict[str, Any] | None:
    """Find a schema under which logs give the steps that a run of release 0.1.0 was trained on.

    That release took each row as a step, took a point for the decimal mark, and recognised fewer
    columns. Returns None if the sources are not logs, or if no such keys give those steps.
    """
    time = schema.get("time") or {}
    by_row = {"every": "row", **(time if isinstance(time, dict) else {"column": time})}
    for keys in _subsets([("time", by_row), ("decimal", schema.get("decimal", "."))]):
        stated = schema | dict(keys)
        if not (logs := _open_logs(sources, stated)):
            continue
        guessed = dict.fromkeys(
            tuple(as_list(columns))
            for log in logs
            for role, columns in (log.inferred_schema() or {}).items()
            if role in ("step", "next_observation", "episode") and role not in schema
        )
        for groups in _subsets(list(guessed)):
            ignored = [*as_list(schema.get("ignore") or []), *itertools.chain(*groups)]
            candidate = stated | {"ignore": ignored} if groups else stated
            reread = _open_logs(sources, candidate) if groups else logs
            if list(map(_fingerprint, reread)) == fingerprints:
                return candidate
    return None


def _subsets(members: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield every subset, the smallest first."""
    for size in range(len(members) + 1):
        yield from itertools.combinations(members, size)


def _open_logs(sources: Sequence[Any], schema: dict[str, Any]) -> list[Dataset]:
    """Open the sources, or return none if one is refused or none is a log."""
    try:
        datasets = [open_source(source, schema or None) for source in sources]
    except InputError:
        return []
    return datasets if any(one.inferred_schema() for one in datasets) else []


def _fingerprint(dataset: Dataset) -> str:
    fingerprint = Fingerprint()
    summarize(dataset, thorough=False, on_chunk=lambda chunk: fingerprint.update(chunk.steps))
    return str(fingerprint)
