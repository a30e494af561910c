"""CQL's defaults for each kind of action space."""

from collections.abc import Mapping
from typing import Any

from rbtool.errors import InputError

# A narrow Huber loss would take a rare crash or terminal for an outlier, and ignore it.
DISCRETE_ONLY: dict[str, Any] = {"huber_delta": 100.0}
DISCRETE: dict[str, Any] = {
    "hidden_sizes": (128, 128),
    "critic_lr": 1e-3,
    "conservative_weight": 2.0,
    **DISCRETE_ONLY,
}
CONTINUOUS_ONLY: dict[str, Any] = {
    "actor_lr": 3e-4,
    "alpha_lr": 3e-3,
    "action_samples": 10,
    "max_q_backup": False,
    "entropy_backup": False,
    "bc_warmup_steps": 0,
    "orthogonal_init": False,
    "penalty_gradient": "sampled",
}
CONTINUOUS: dict[str, Any] = {
    "hidden_sizes": (256, 256),
    "critic_lr": 3e-4,
    "conservative_weight": 1.0,
    **CONTINUOUS_ONLY,
}
# Fresh data corrects wrong values, so the penalty can be lighter.
ONLINE_CONTINUOUS: dict[str, Any] = {"conservative_weight": 0.1, "critic_lr": 1e-3}


def with_defaults(
    given: Mapping[str, Any], *, discrete: bool, custom_penalty: bool, online: bool
) -> dict[str, Any]:
    """The options that apply, with a default in place of each None."""
    defaults = DISCRETE if discrete else CONTINUOUS
    if online and not discrete:
        defaults = defaults | ONLINE_CONTINUOUS
    foreign = CONTINUOUS_ONLY if discrete else DISCRETE_ONLY
    for name in foreign:
        if given[name] is not None:
            theirs, ours = ("continuous", "discrete") if discrete else ("discrete", "continuous")
            raise InputError(
                f"{name} applies only to {theirs} actions, and these are {ours}. Leave it out."
            )
    given = {name: value for name, value in given.items() if name not in foreign}
    if custom_penalty and not discrete:
        if given["penalty_gradient"] == "sampled":
            raise InputError(
                "penalty_gradient=sampled is right only for CQL's own penalty, which this agent "
                "overrides. Set it to exact or leave it out."
            )
        defaults = {**defaults, "penalty_gradient": "exact"}
    if given["lagrange_threshold"] is not None and given["conservative_weight"] == 0:
        raise InputError(
            "lagrange_threshold has no effect with conservative_weight=0. Leave one out."
        )
    return {name: defaults.get(name) if value is None else value for name, value in given.items()}
