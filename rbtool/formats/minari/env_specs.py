"""Gymnasium's environment specs, as recipes. Nothing that a spec names is imported."""

import json
from typing import Any

import gymnasium

from rbtool.data.metadata import EnvRecipe

_LIMIT = "max_episode_steps"
_NO_LIMIT = -1
_WRAPPERS = "gymnasium.wrappers"


def read_env_spec(spec: Any) -> EnvRecipe:
    """The recipe holds only what differs from the registered environment's defaults."""
    known = gymnasium.registry.get(spec["id"])
    defaults = json.loads(json.dumps(known.kwargs, default=repr)) if known else {}
    kwargs = {
        name: value
        for name, value in dict(spec.get("kwargs") or {}).items()
        if name != "render_mode" or value == "rgb_array"
        if name not in defaults or value != defaults[name]
    }
    if _LIMIT in spec and spec[_LIMIT] != (known.max_episode_steps if known else None):
        kwargs[_LIMIT] = _NO_LIMIT if spec[_LIMIT] is None else int(spec[_LIMIT])
    wrappers = [
        dict(wrapper["kwargs"] or {}) | {"_target_": _target(str(wrapper["entry_point"]))}
        for wrapper in spec.get("additional_wrappers") or ()
    ]
    return EnvRecipe(str(spec["id"]), kwargs, wrappers)


def write_env_spec(recipe: EnvRecipe) -> tuple[str | None, list[str]]:
    """The spec's JSON, if there can be one, and a sentence on each thing that it lacks."""
    if recipe.vector:
        return None, [f"Minari cannot name a vector environment, so {recipe} was left out."]
    name = recipe.id.rpartition(":")[2]
    known = gymnasium.registry.get(name)
    entry_point = known.entry_point if known and isinstance(known.entry_point, str) else None
    kwargs = (known.kwargs if known else {}) | recipe.kwargs
    limit = kwargs.pop(_LIMIT, known.max_episode_steps if known else None)
    spec = {
        "id": name,
        "entry_point": entry_point,
        _LIMIT: None if limit == _NO_LIMIT else limit,
        "kwargs": kwargs,
        "additional_wrappers": [_wrapper_spec(wrapper) for wrapper in recipe.wrappers],
    }
    try:
        gymnasium.envs.registration.parse_env_id(name)
        text = json.dumps(spec)
    except (TypeError, gymnasium.error.Error):
        return None, [f"The environment {recipe.id} has no spec in plain JSON, and was left out."]
    if entry_point is None:
        return text, [
            f"Gymnasium knows no entry point for {name}, so Minari records its id and arguments "
            "but cannot recover the environment."
        ]
    return text, []


def _target(entry_point: str) -> str:
    """Gymnasium's own wrappers go by their public names."""
    module, _, name = entry_point.partition(":")
    is_own = module == _WRAPPERS or module.startswith(f"{_WRAPPERS}.")
    return f"{_WRAPPERS}.{name}" if is_own else entry_point


def _wrapper_spec(wrapper: dict[str, Any]) -> dict[str, Any]:
    target = str(wrapper.get("_target_"))
    module, _, name = target.rpartition(":" if ":" in target else ".")
    kwargs = {key: value for key, value in wrapper.items() if key != "_target_"}
    return {"name": name, "entry_point": f"{module}:{name}", "kwargs": kwargs}
