"""`save_policy`: a policy from the user's own training loop, as a file that the commands take."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium import spaces
from torch import nn

from rbtool.config.environments import allow_imports, published_scores
from rbtool.config.preprocessing import preprocessing, require_no_running_statistics
from rbtool.data.files import make_folder, require_apart, require_free
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.spaces import unstacked
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.given_envs import as_env_id
from rbtool.envs.gymnasium_envs import Env
from rbtool.envs.recipes import make_env, versioned
from rbtool.errors import InputError, JobError
from rbtool.formats.memory import InMemory
from rbtool.logs.schema import load_schema
from rbtool.models import policy_file
from rbtool.models.module_policy import ModulePolicy
from rbtool.models.networks import CPU
from rbtool.models.policy import Policy
from rbtool.models.signature import Task
from rbtool.options import Flag, PathArgument, as_list, entry_point, wrong_value
from rbtool.sources import open_source
from rbtool.training.data import TrainingData
from rbtool.training.task import data_facts, find_task


@entry_point
def save_policy(
    policy: nn.Module,
    path: PathArgument,
    *,
    env: Any = None,
    data: Any = None,
    schema: Any = None,
    observation_space: spaces.Space[Any] | None = None,
    action_space: spaces.Space[Any] | None = None,
    overwrite: Flag = False,
) -> Path:
    """Write a file for `evaluate`, `export`, `collect` and `load_policy`, and return its path.

    A module needs `env`, `data` or both spaces, to say what it takes and gives.

    Args:
        policy: An `rbtool.Policy`, or a module as docs/new-methods.md describes. It is not changed.
        env: A Gymnasium id, which `evaluate` then runs unasked, or an environment or its factory.
        data: What it was trained on, as `train` takes it. That gives it the names of its columns,
            and the ranges that are `familiar`.
        schema: How to read that data, and any `max_change`.
    """
    if not isinstance(policy, nn.Module):
        raise wrong_value("policy", policy, "a torch.nn.Module or an rbtool.Policy")
    file = Path(path).expanduser()
    require_free(file, overwrite)
    given = _given_spaces(policy, observation_space, action_space)
    if env is None and data is None and given is None:
        raise InputError(
            "A module does not say what it takes and gives. Pass env, or data, or "
            "observation_space and action_space."
        )
    if schema is not None and data is None:
        raise InputError("schema says how to read data. Pass data too, or leave schema out.")
    facts: dict[str, Any] = dict(policy.metadata) if isinstance(policy, Policy) else {}
    with ExitStack() as stack:
        made = None
        if env is not None:
            recipe = allow_imports(EnvRecipe(as_env_id(env)))
            made = stack.enter_context(make_env(recipe))
            require_no_running_statistics(made)
            recipe = versioned(recipe, made)
            facts |= {"env": recipe.to_json(), "reference_scores": published_scores(recipe)}
        steps = None if data is None else _read(data, schema, file, made or given)
        task = _task(given, made, steps, schema)
    if steps is not None:
        facts |= data_facts(steps, None, task.observation_space)
        facts["preprocessing"] = preprocessing(steps.datasets, None)
    if not isinstance(policy, Policy):
        policy = ModulePolicy.around(policy, task)
    elif steps is not None:
        _require_same_reading(policy, task)
    policy_file.require_savable(policy)
    make_folder(file.parent)
    try:
        policy_file.save_policy(policy, file, facts)
    except OSError as error:
        raise JobError(f"Cannot write {file}: {error.strerror}. Use another folder.") from error
    return file


def _given_spaces(policy: nn.Module, observations: Any, actions: Any) -> Metadata | None:
    """Return the spaces that the caller passed, or else those of an `rbtool.Policy`."""
    if isinstance(policy, Policy):
        if observations is not None or actions is not None:
            raise InputError("An rbtool.Policy has its own spaces. Leave the two out.")
        seen = policy.observation_space
        return Metadata(unstacked(seen) if policy.frame_stack else seen, policy.action_space)
    if observations is None and actions is None:
        return None
    for name, space in {"observation_space": observations, "action_space": actions}.items():
        if not isinstance(space, spaces.Space):
            raise wrong_value(name, space, "a Gymnasium space")
    return Metadata(observations, actions)


def _read(data: Any, schema: Any, file: Path, known: Any) -> TrainingData:
    """Read the data, in the action space of whatever is `known` to have one."""
    datasets = [open_source(source, schema) for source in as_list(data)]
    if not datasets:
        raise InputError("data is empty. Give a dataset, or leave it out.")
    require_apart(file, [one.path for one in datasets if not isinstance(one, InMemory)])
    for dataset in () if known is None else datasets:
        dataset.use_action_space(known.action_space)
    return TrainingData.read(datasets, needs_rewards=False, purpose="a policy")


class _Problem(gymnasium.Env[Any, Any]):
    """Stands for an environment of which only the spaces are known."""

    def __init__(self, known: Any) -> None:
        self.observation_space, self.action_space = known.observation_space, known.action_space


def _task(given: Metadata | None, env: Env | None, data: TrainingData | None, schema: Any) -> Task:
    """Return the task, once the spaces, the environment and the data are seen to agree."""
    if given is not None:
        if env is not None and (mismatch := describe_mismatch(given, env)):
            raise InputError(f"The policy does not fit env: {mismatch}. Pass one that it fits.")
        env = _Problem(given)
    return find_task(
        data,
        env,
        None,
        device=CPU,
        precision="float32",
        seed=0,
        needs_rewards=False,
        schema=None if schema is None else load_schema(schema),
    )


def _require_same_reading(policy: Policy, task: Task) -> None:
    """Refuse an `rbtool.Policy` that lacks what the data and its schema call for."""
    codes = task.categories and list(task.categories) * (policy.frame_stack or 1)
    if policy.categories != codes:
        raise InputError("The policy and the data have other categories. Leave data out.")
    if task.max_change and policy.max_change != list(task.max_change):
        raise InputError(
            "The policy would not keep to the schema's max_change. Make it with that max_change."
        )
