"""CQL's defaults for each kind of action space, and the checks on its options."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from rbtool.agents.policy import require_hidden_sizes
from rbtool.errors import InputError, require_count, require_number, require_positive

DISCRETE_DEFAULTS: dict[str, Any] = {
    "hidden_sizes": (128, 128),
    "critic_lr": 1e-3,
    "conservative_weight": 2.0,
}
CONTINUOUS_ONLY_DEFAULTS: dict[str, Any] = {
    "actor_lr": 3e-4,
    "alpha_lr": 3e-3,
    "action_samples": 10,
    "max_q_backup": False,
    "entropy_backup": False,
    "bc_warmup_steps": 0,
    "penalty_gradient": "sampled",
}
CONTINUOUS_DEFAULTS: dict[str, Any] = {
    "hidden_sizes": (256, 256),
    "critic_lr": 3e-4,
    "conservative_weight": 1.0,
    **CONTINUOUS_ONLY_DEFAULTS,
}


def resolve_settings(
    given: Mapping[str, Any], *, discrete: bool, custom_penalty: bool
) -> dict[str, Any]:
    """The checked options as plain JSON values, with a default in place of each None."""
    defaults = DISCRETE_DEFAULTS if discrete else CONTINUOUS_DEFAULTS
    if discrete:
        _refuse_continuous_options(given)
    elif custom_penalty:
        if given["penalty_gradient"] == "sampled":
            raise InputError(
                "penalty_gradient=sampled is right only for CQL's own penalty, which this agent "
                "overrides. Set it to exact or leave it out."
            )
        defaults = {**defaults, "penalty_gradient": "exact"}
    settings = {
        name: defaults.get(name) if value is None else value for name, value in given.items()
    }
    _check_shared(settings)
    if not discrete:
        _check_continuous(settings)
    return {name: _plain(value) for name, value in settings.items()}


def _refuse_continuous_options(given: Mapping[str, Any]) -> None:
    for name in CONTINUOUS_ONLY_DEFAULTS:
        if given[name] is not None:
            raise InputError(
                f"{name} applies only to continuous actions, and these are discrete. Leave it out."
            )


def _check_shared(settings: Mapping[str, Any]) -> None:
    require_hidden_sizes(settings["hidden_sizes"])
    for name in ("critic_lr", "polyak_rate", "temperature", "reward_scale"):
        require_positive(name, settings[name])
    require_number("gamma", settings["gamma"], 0, 1)
    require_number("polyak_rate", settings["polyak_rate"], 0, 1)
    require_number("conservative_weight", settings["conservative_weight"], 0)
    require_number("reward_shift", settings["reward_shift"])
    if settings["lagrange_threshold"] is not None:
        require_number("lagrange_threshold", settings["lagrange_threshold"])
        if settings["conservative_weight"] == 0:
            raise InputError(
                "lagrange_threshold has no effect with conservative_weight=0. Leave one out."
            )


def _check_continuous(settings: Mapping[str, Any]) -> None:
    require_positive("actor_lr", settings["actor_lr"])
    require_positive("alpha_lr", settings["alpha_lr"])
    require_count("action_samples", settings["action_samples"])
    require_count("bc_warmup_steps", settings["bc_warmup_steps"], 0)
    for name in ("max_q_backup", "entropy_backup"):
        if not isinstance(settings[name], bool):
            raise InputError(f"{name} must be true or false, not {settings[name]!r}.")
    if settings["penalty_gradient"] not in ("sampled", "exact"):
        raise InputError(
            f"penalty_gradient must be sampled or exact, not {settings['penalty_gradient']!r}."
        )


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return [_plain(member) for member in value]
