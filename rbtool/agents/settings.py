"""Checking the options of the built-in agents, whose names mean the same in all of them."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

from rbtool.agents.policy import require_hidden_sizes
from rbtool.agents.task import Task
from rbtool.errors import InputError, require_count, require_number, require_positive

RewardScale: TypeAlias = float | Literal["auto", "return_range"]
"""With "auto", training measures the rewards. "return_range" puts the data's best and worst
returns 1,000 apart."""


def _require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")


def _require_rate(name: str, value: object) -> None:
    require_positive(name, value)
    require_number(name, value, 0, 1)


def _require_scale(name: str, value: object) -> None:
    if value != "auto":
        require_positive(name, value)


def _require_gradient(name: str, value: object) -> None:
    if value not in ("sampled", "exact"):
        raise InputError(f"{name} must be sampled or exact, not {value!r}.")


_CHECKS: dict[Callable[[str, Any], None], str] = {
    lambda _, sizes: require_hidden_sizes(sizes): "hidden_sizes",
    require_positive: "actor_lr critic_lr alpha_lr temperature q_weight max_weight huber_delta",
    _require_scale: "reward_scale",
    require_number: "reward_shift lagrange_threshold",
    partial(require_number, low=0): "conservative_weight advantage_weight target_noise "
    "noise_clip actor_penalty critic_penalty",
    partial(require_number, low=0, high=1): "gamma",
    _require_rate: "polyak_rate expectile",
    require_count: "action_samples actor_every actor_decay_steps",
    partial(require_count, minimum=0): "bc_warmup_steps",
    _require_flag: "max_q_backup entropy_backup layer_norm orthogonal_init",
    _require_gradient: "penalty_gradient",
}
_CHECK_OF = {name: check for check, names in _CHECKS.items() for name in names.split()}
_MAY_BE_OFF = ("lagrange_threshold", "actor_decay_steps")


def checked_settings(task: Task, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options among a constructor's `locals()`, as plain JSON values."""
    settings = {name: value for name, value in options.items() if name in _CHECK_OF}
    if settings.get("reward_scale") == "return_range":
        if not task.return_range:
            raise InputError(
                "reward_scale=return_range needs data whose finished episodes differ in return. "
                "Give a number."
            )
        settings["reward_scale"] = 1000 / task.return_range
    for name, value in settings.items():
        if value is not None or name not in _MAY_BE_OFF:
            _CHECK_OF[name](name, value)
    return {name: _plain(value) for name, value in settings.items()}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return [_plain(member) for member in value]
