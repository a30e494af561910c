"""Composing a config with Hydra: from what the user asked for to a checked `JobConfig`.

`resolve` returns the config. `run_once` and `run_each` pass configs to a job inside Hydra's own
runner, where its launchers, sweepers and callbacks work. All three take the same steps:

1. Start from the built-in files, or from the saved config of the run to resume.
2. Let Hydra apply the overrides, and give a class of the user's its own defaults back.
3. Resolve the interpolations, noting which values came from environment variables.
4. Inherit the settings of the run in `init_from`, and check the keys and their types.

The entry points come first, then those steps, and last the wording of Hydra's errors.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import hydra
import yaml
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rbtool.config.earlier_runs import inherit_settings, inherited_agent, resume_overrides
from rbtool.config.groups import (
    CLASS_GROUPS,
    CONF,
    TRAIN_ONLY_ENVS,
    built_in_file,
    built_in_options,
    group_options,
    option_of,
    option_targets,
)
from rbtool.config.overrides import for_hydra, key_of, spelled, values_given
from rbtool.config.resolved import ResolvedConfig, concealed, describe_unset
from rbtool.config.schemas import JobConfig
from rbtool.config.targets import base_option, locate, parameters_of
from rbtool.data.given import Given
from rbtool.errors import InputError, nearest, one_line
from rbtool.wording import argument, as_typed

Folder: TypeAlias = str | os.PathLike[str] | None
Config = TypeVar("Config", bound=JobConfig)
Result = TypeVar("Result")

# rbtool writes its own output. These are overrides so that they hold for any `--config-name`.
_NO_HYDRA_OUTPUT = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra.job.chdir=false",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)
_COLLECTOR_COUNTS = {"total_frames", "total_episodes", "frames_per_batch", "init_random_frames"}


@dataclass(frozen=True)
class ConfigRequest(Generic[Config]):
    """What a user says about a job's config, on the command line or in Python."""

    kind: type[Config]
    """`CollectConfig` or `TrainConfig`."""
    overrides: Sequence[str] = ()
    config_dir: Folder = None
    config_name: str | None = None
    resume: Folder = None
    trust: bool = False
    objects: Mapping[str, Given] = field(default_factory=dict)
    """The objects that the overrides name, by their keys."""

    def target(self, group: str, name: str) -> str:
        """Return a group's `_target_`, with the object that it names if that was given."""
        given = self.objects.get(f"{group}._target_")
        return given if given is not None and given == name else name


def resolve(request: ConfigRequest[Config]) -> Config:
    """Return the checked config that a request asks for, or raise `InputError`."""
    request = _starting_point(request)
    with _hydra_app(request):
        config, settings = _compose(request)
        resolved = _resolve_composed(request, config, settings)
    return check_config(request, resolved)


def run_once(request: ConfigRequest[Config], job: Callable[[Config], Result]) -> Result:
    """Run a job on the config that a request asks for, and return its result."""
    request = _starting_point(request)
    results: list[Result] = []
    errors: list[Exception] = []

    def task(config: DictConfig) -> None:
        try:
            resolved = _resolve_composed(request, config, HydraConfig.get())
            results.append(job(check_config(request, resolved)))
        except Exception as error:
            errors.append(error)  # Hydra would print a line of its own before raising it.

    with _hydra_app(request) as app:
        try:
            app.run(request.config_name, task, _runner_overrides(request))
        except AssertionError:  # This is how Hydra refuses a file's `hydra.mode: MULTIRUN`.
            raise InputError("The config asks for a sweep. Pass -m.") from None
    if errors:
        raise errors[0]
    return results[0]


def run_each(
    request: ConfigRequest[Any], job: Callable[[ResolvedConfig | InputError], float], folder: Path
) -> None:
    """Run a job for each config of a sweep, through Hydra's sweeper and launcher.

    Args:
        job: Gets a config that is still to pass `check_config`, or the error that kept it from
            being resolved. It returns a score for the sweeper, and may run in another process.
        folder: Where Hydra and its launcher may write, inside the sweep's own folder.
    """
    request = _starting_point(request)

    def task(config: DictConfig) -> float:
        resolved: ResolvedConfig | InputError
        try:
            resolved = _resolve_composed(request, config, HydraConfig.get())
            resolved = _in_logger_group(resolved, folder.parent.name)
        except InputError as error:
            # Any word of the config may be the name of a variable that the error quotes.
            resolved = InputError(concealed(str(error), re.findall(r"[\w.-]+", str(config))))
        return job(resolved)

    overrides = _runner_overrides(request, f"hydra.sweep.dir={spelled(folder)}")
    with _hydra_app(request) as app:
        app.multirun(request.config_name, task, [*overrides, "hydra.mode=MULTIRUN"])


def _in_logger_group(resolved: ResolvedConfig, sweep: str) -> ResolvedConfig:
    """Have W&B show a sweep's runs together, unless the user has named their group."""
    match resolved.values.get("logger"):
        case {"_target_": target, "group": None} if option_of("logger", target) == "wandb":
            return resolved.with_keys({"logger.group": sweep})
    return resolved


def print_config(request: ConfigRequest[Any], part: str) -> None:
    """Print a config with its interpolations unresolved: the `job`'s, `hydra`'s own, or `all`."""
    request = _starting_point(request)
    with _hydra_app(request) as app:
        if part != "job":
            app.show_cfg(request.config_name, _runner_overrides(request), part, package=None)
            return
        config, settings = _compose(request)
        _settle_choices(request, config, settings)
        print(OmegaConf.to_yaml(config), end="")


def check_config(request: ConfigRequest[Config], resolved: ResolvedConfig) -> Config:
    """Inherit the settings of the run in `init_from`, if any, and check the keys' types."""
    resolved = inherit_settings(resolved, request.trust)
    return request.kind.of(resolved, resuming=request.resume is not None, trust=request.trust)


def _starting_point(request: ConfigRequest[Config]) -> ConfigRequest[Config]:
    """Fill in the file that composing starts from, and the overrides that others imply."""
    command, overrides = request.kind.command, list(request.overrides)
    if request.resume is not None:
        if request.config_dir or request.config_name:
            raise InputError(
                f"A resumed run uses its own config. Remove {argument('config_dir')} and "
                f"{argument('config_name')}."
            )
        run = Path(request.resume).expanduser()
        overrides = resume_overrides(run, overrides, request.trust, request.objects)
        return replace(request, overrides=overrides, config_dir=run, config_name="config")
    if command == "train" and not request.config_name:
        agent = inherited_agent(overrides) or _agent_of_subclass(request)
        overrides = [f"agent={agent}", *overrides] if agent else overrides
    return replace(request, overrides=overrides, config_name=request.config_name or command)


def _agent_of_subclass(request: ConfigRequest[Any]) -> str | None:
    """Return the option of the base of a user's agent, so that a preset gives it that recipe."""
    keys = set(map(key_of, request.overrides))
    if "agent" in keys or "preset" not in keys:
        return None
    names = values_given(request.overrides, "agent._target_")
    bases = {base_option("agent", request.target("agent", name)) for name in names}
    return bases.pop() if len(bases) == 1 else None


@contextmanager
def _hydra_app(request: ConfigRequest[Any]) -> Iterator[Any]:
    """Set Hydra up on rbtool's files and the user's. A caller's own Hydra app is put back after."""
    command, folder = request.kind.command, _own_folder(request)
    if folder and not folder.is_dir():
        raise InputError(f"There is no folder of configs at {request.config_dir}. Check its name.")
    singletons = Singleton._instances
    kinds = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
    callers = {kind: singletons.pop(kind) for kind in kinds if kind in singletons}
    try:
        with _explained(command):
            hydra.initialize_config_module("rbtool.conf", command, version_base="1.3")
            app: Any = GlobalHydra.instance().hydra
            if folder:  # Hydra's own --config-dir also goes after the built-in configs.
                paths = app.config_loader.get_search_path()
                paths.append("command-line", f"file://{folder}", SearchPathQuery(provider="main"))
                app.config_loader.repository.initialize_sources(paths)
            yield app
    finally:
        for kind in kinds:
            singletons.pop(kind, None)
        singletons.update(callers)  # type: ignore[arg-type]


def _own_folder(request: ConfigRequest[Any]) -> Path | None:
    return Path(request.config_dir).expanduser().absolute() if request.config_dir else None


def _runner_overrides(request: ConfigRequest[Any], *defaults: str) -> list[str]:
    """Return the user's overrides, after rbtool's settings for Hydra where the user gave none."""
    given = set(map(key_of, request.overrides))
    settings = [one for one in (*_NO_HYDRA_OUTPUT, *defaults) if key_of(one) not in given]
    return [*settings, *for_hydra(request.overrides, bool(request.config_dir))]


def _compose(request: ConfigRequest[Any]) -> tuple[DictConfig, Any]:
    """Return the job's config as Hydra composes it, and Hydra's own settings."""
    overrides = list(for_hydra(request.overrides, bool(request.config_dir)))
    config = hydra.compose(request.config_name, overrides, return_hydra_config=True)
    settings = config.hydra
    with open_dict(config):
        del config["hydra"]
    return config, settings


def _resolve_composed(
    request: ConfigRequest[Any], config: DictConfig, settings: Any
) -> ResolvedConfig:
    with _explained(request.kind.command):
        _settle_choices(request, config, settings)
        return ResolvedConfig.of(config, job_overrides(settings)).with_objects(request.objects)


def job_overrides(settings: Any) -> list[str]:
    """Return one job's overrides from Hydra's settings, with no interpolation resolved."""
    return list(map(str, OmegaConf.to_container(settings.overrides.task, resolve=False) or ()))


def _settle_choices(request: ConfigRequest[Any], config: DictConfig, settings: Any) -> None:
    """Refuse a choice that Hydra has ignored, and give each class only the keys meant for it."""
    if folder := _own_folder(request):
        _refuse_shadowed_files(folder, settings)
    _refuse_idle_preset(settings)
    for group in CLASS_GROUPS:
        node = config.get(group)
        if isinstance(node, DictConfig) and isinstance(node.get("_target_"), str):
            _drop_keys_of_other_class(group, node, request.target(group, node._target_), settings)


def _refuse_shadowed_files(folder: Path, settings: Any) -> None:
    """Refuse a user's file with a built-in file's name, which Hydra would silently pass over."""
    options = [f"{group}/{option}" for group, option in settings.runtime.choices.items()]
    for name in [*options, settings.job.config_name]:
        file = f"{name}".removesuffix(".yaml") + ".yaml"
        own, built_in = folder / file, CONF / file
        if own.is_file() and built_in.is_file() and own.read_bytes() != built_in.read_bytes():
            raise InputError(
                f"{own} has the name of a built-in config, which would be used in its place. "
                "Give it a name of its own."
            )


def _refuse_idle_preset(settings: Any) -> None:
    preset, agent = (settings.runtime.choices.get(group) for group in ("preset", "agent"))
    recipes = sorted(file.stem for file in (CONF / f"shared/recipes/{preset}").glob("*.yaml"))
    if recipes and agent not in recipes and not built_in_file(f"preset/{preset}"):
        raise InputError(
            f"preset={preset} sets nothing for agent={agent}. Remove it, or use "
            f"agent={' or '.join(recipes)}."
        )


def _drop_keys_of_other_class(group: str, node: DictConfig, target: str, settings: Any) -> None:
    """Remove the chosen option's defaults from a node whose `_target_` names another class.

    `agent._target_=mine.Agent` alone would otherwise hand that class all the keys of `agent=cql`.
    """
    chosen, named = settings.runtime.choices.get(group), option_of(group, target)
    if named is not None and (chosen == named or chosen not in option_targets(group)):
        return
    dropped = set(map(str, node)) - _keys_set_by_user(group, target, settings) - {"_target_"}
    defaults: dict[str, Any] = {}
    if named is not None:  # It is another built-in class, whose own option has its defaults.
        options = built_in_options(group)
        dropped &= set(options[chosen])
        defaults = {k: one for k, one in options[named].items() if k not in node or k in dropped}
    else:
        parameters, _ = parameters_of(locate(target, group))
        # The job reads a collector's counts of frames and episodes too, so these stay.
        for key in dropped & _COLLECTOR_COUNTS & set(parameters) if group == "collector" else ():
            dropped.remove(key)
            if not parameters[key].is_built_in and isinstance(parameters[key].default, int):
                defaults[key] = parameters[key].default
    with open_dict(node):
        for key in dropped & set(node.keys()):
            del node[key]
        node.update(defaults)


def _keys_set_by_user(group: str, target: str, settings: Any) -> set[str]:
    """Return the group's keys that overrides, the user's files or a preset's recipe have set.

    The composed config cannot tell, since a user may set a key to its built-in default.
    """
    overrides = job_overrides(settings)
    paths = (key_of(one).split(".") for one in overrides)
    keys = {path[1] for path in paths if path[0] == group and len(path) > 1}
    keys.update(*(one for one in values_given(overrides, group) if isinstance(one, dict)))
    loader: Any = GlobalHydra.instance().config_loader()
    files = loader.compute_defaults_list(settings.job.config_name, overrides, RunMode.RUN).defaults
    for file in files:
        if file.package.partition(".")[0] == "hydra":
            continue
        loaded = loader.repository.load_config(file.config_path)
        is_built_in = loaded.provider == "main"
        if is_built_in and not file.config_path.startswith("shared/recipes/"):
            continue
        content: Any = OmegaConf.to_container(loaded.config)
        for name in reversed(file.package.split(".") if file.package else []):
            content = {name: content}
        own = content.get(group) if isinstance(content, dict) else None
        if own and isinstance(own, dict) and (not is_built_in or _is_recipe_for(target, settings)):
            keys.update(own)
    return keys


def _is_recipe_for(target: str, settings: Any) -> bool:
    """Return whether the preset's recipe, which `agent=NAME` selects, is meant for this class."""
    preset, chosen = (settings.runtime.choices.get(group) for group in ("preset", "agent"))
    base = base_option("agent", target)
    if base is not None and base != chosen:
        raise InputError(
            f"preset={preset} would give {target} the recipe of agent={chosen}. Pass agent={base}."
        )
    if base is not None or "agent" in map(key_of, job_overrides(settings)):
        return True
    if not built_in_file(f"preset/{preset}"):
        raise InputError(
            f"preset={preset} sets nothing for {target}. Remove it, or name the agent whose recipe "
            "you want, with agent=NAME."
        )
    return False


@contextmanager
def _explained(command: str) -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and YAML into an `InputError` that names the fix."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(_explain(error, command)) from error


def _explain(error: Exception, command: str) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException):
        return _explain_missing_file(error, command)
    if isinstance(error, OverrideParseException):
        if "=~" in error.override or "[~" in error.override:
            return f"Hydra cannot read the ~ in {error.override!r}. Write $HOME in its place."
        return (
            f"Hydra cannot read the override {error.override!r}. Quote the value, as in "
            f"\"key='a b'\", or {_other_way_to_give_text()}."
        )
    if unknown := re.match(r"Could not override '(.+?)'", text):
        return _explain_unknown(unknown[1], getattr(error.__cause__, "parent_node", None), command)
    if ambiguous := re.match(r"Ambiguous value for argument '(.+?)'\n", text):
        if re.search(r"=\d{1,3}(,0\d\d)+$", ambiguous[1]):
            return f"Commas separate a sweep's values. Write {ambiguous[1].replace(',', '')}."
        sweep = as_typed("Add -m to sweep over them", "Make a call for each")
        return (
            f"'{ambiguous[1]}' has several values. {sweep}, or write a list as "
            f"[a,b], or {_other_way_to_give_text()}."
        )
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required. Pass {error.full_key}=..."
    if isinstance(error, OmegaConfBaseException):
        if unset := re.search(r"Environment variable '(.+?)' not found", text):
            return describe_unset(str(error.full_key), unset[1])
        return f"Bad value for '{error.full_key}': {text.splitlines()[0]}. Set it."
    cause = f" ({str(error.__cause__).splitlines()[0]})" if str(error.__cause__ or "") else ""
    return f"Bad config: {one_line(error)}{cause}"


def _explain_missing_file(error: MissingConfigException, command: str) -> str:
    file = str(error.missing_cfg_file)
    if not error.options:
        return f"There is no config '{file}'. Check its name and {argument('config_dir')}."
    group, _, option = file.partition("/") if file.startswith("policy/") else file.rpartition("/")
    if group == "env" and re.search(r"-v\d+$", option):
        advice = f"For a Gymnasium id, write env.id={option}."
    elif group == "policy" and "/" in option:
        advice = f"For a trained one, write policy=checkpoint policy.path={option}."
    elif (group, option.lower()) == ("device", "gpu"):  # The nearest spelling would be cpu.
        advice = "Did you mean 'cuda'?"
    else:
        unusable = TRAIN_ONLY_ENVS if command == "collect" else ()
        advice = nearest(option, set(error.options) - set(unusable))
    return f"There is no {group}={option}. {advice}"


def _explain_unknown(key: str, parent: DictConfig | None, command: str) -> str:
    """Explain an override of something unknown. Hydra took it for a group if it has no `parent`."""
    groups = group_options(command)
    if (command, key) == ("train", "resume"):
        return f"resume is not a config key. Write {argument('resume', 'RUN')}."
    if parent is None and key in groups:
        return f"This config has no choice of {key} to replace. Write +{key}=OPTION instead."
    if parent is None:
        return f"{command} has no config group '{key}'. {nearest(key, groups)}"
    keys = _dotted_keys(OmegaConf.to_container(parent._get_root()))
    known = [one for one in keys if not one.startswith("hydra")]
    return f"{key} is not a known key. {_advise_on_key(key, known, command)}"


def _advise_on_key(key: str, known: Sequence[str], command: str) -> str:
    other_command = "train" if command == "collect" else "collect"
    if key in _dotted_keys(built_in_file(other_command)):
        return f"It belongs to {other_command}, not to {command}."
    group, _, argument = key.partition(".")
    if group == "agent" and any(one.startswith("agent.candidates.") for one in known):
        _, _, name, *option = [*key.split("."), "", ""]
        if f"agent.candidates.{name}.agent" in known and option[0]:
            return f"To set an option that the candidate does not list, pass +{key}=..."
        if any(argument in keys for keys in built_in_options(group).values()):
            return f"With agent=auto, set it for a candidate: +agent.candidates.NAME.{argument}=..."
    if owners := [name for name, keys in built_in_options(group).items() if argument in keys]:
        return f"It belongs to {group}={' or '.join(owners)}. Another class may take +{key}=..."
    last_name = key.rpartition(".")[2]
    rates = [one for one in known if re.fullmatch(r"agent\.(\w+_)?lr", one)]
    if rates and last_name in ("lr", "learning_rate"):
        return f"This agent's learning rates are {', '.join(rates)}."
    if elsewhere := [one for one in known if one.endswith(f".{last_name}")]:
        return f"Did you mean '{elsewhere[0]}'?"
    listing = as_typed("--cfg job", "docs/configuration.md")
    return nearest(key, known, f"See {listing} for the keys; a class of your own takes +{key}=...")


def _dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield f"{prefix}{name}"
            yield from _dotted_keys(value, f"{prefix}{name}.")


def _other_way_to_give_text() -> str:
    return as_typed("give a path with --out or --data", "pass it in a dict")
