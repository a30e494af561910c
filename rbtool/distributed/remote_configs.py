"""`remote_configs`: Ray's actor options for a collector's workers or a buffer's shards."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rbtool.errors import InputError, one_line, require_number

RemoteConfigs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
"""The options that reserve something, with Ray's name for that resource."""


def configs_for_each(given: RemoteConfigs, count: int, actors: str) -> list[dict[str, Any]]:
    """One checked dict for each of `count` actors, which messages call `actors`."""
    each = given if isinstance(given, list | tuple) else [{} if given is None else given] * count
    if len(each) != count:
        raise InputError(
            f"remote_configs lists {len(each)} for {count} {actors}. Give one dict for all, or "
            "one for each."
        )
    return [_checked(config) for config in each]


def total_demand(configs: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """What these actors reserve together, under Ray's names."""
    demand: dict[str, float] = {}
    for config in configs:
        own = {resource: config.get(option) for option, resource in AMOUNTS.items()}
        for name, amount in {**own, **config.get("resources", {})}.items():
            if amount:
                demand[name] = round(demand.get(name, 0) + amount, 4)
    return demand


def require_resources(
    configs: Sequence[Mapping[str, Any]], present: Mapping[str, float], actors: str
) -> None:
    """Ray would wait for them. This is for a local instance, since a cluster may yet grow."""
    for name, amount in total_demand(configs).items():
        if amount > present.get(name, 0):
            raise InputError(
                f"remote_configs asks for {amount:g} {name} over all {actors}, and this machine "
                f"has {present.get(name, 0):g}. Ask for less, use fewer {actors}, or give an "
                "address."
            )


def refused_by_ray(error: Exception) -> InputError:
    return InputError(f"remote_configs is refused by Ray: {one_line(error)}")


def _checked(config: Any) -> dict[str, Any]:
    """Without the options that are None, which a config uses to leave one out."""
    if not isinstance(config, Mapping):
        raise InputError(f"remote_configs is a dict, such as {{'num_cpus': 2}}, not {config!r}.")
    checked = {name: value for name, value in config.items() if value is not None}
    for name in ("resources", "runtime_env"):
        if not isinstance(checked.get(name, {}), Mapping):
            raise InputError(f"remote_configs needs a dict for {name}, not {checked[name]!r}.")
    amounts = {name: checked[name] for name in AMOUNTS if name in checked}
    for name, amount in (amounts | dict(checked.get("resources", {}))).items():
        require_number(f"{name} in remote_configs", amount, low=0)
    return checked
