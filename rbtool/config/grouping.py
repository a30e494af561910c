"""Telling which configs are the same, and what sets the others apart."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def group_by_config(configs: Sequence[Mapping[str, Any]]) -> list[tuple[dict[str, Any], list[int]]]:
    """The positions of equal configs, with what sets each group apart."""
    flat = [dict(_flat(one)) for one in configs]
    groups: dict[str, list[int]] = {}
    for position, config in enumerate(flat):
        groups.setdefault(json.dumps(config, sort_keys=True, default=str), []).append(position)
    keys = dict.fromkeys(key for config in flat for key in config)
    varied = [key for key in keys if any(one.get(key) != flat[0].get(key) for one in flat)]
    # Another class brings other options, which would only be noise.
    classes = tuple(key.removesuffix("_target_") for key in varied if key.endswith("._target_"))

    def label(own: Mapping[str, Any]) -> dict[str, Any]:
        def matters(key: str) -> bool:
            kinds = [f"{prefix}_target_" for prefix in classes if key.startswith(prefix)]
            peers = [one for one in flat if all(one.get(k) == own.get(k) for k in kinds)]
            return key in kinds or any(one.get(key) != own.get(key) for one in peers)

        return {key: own.get(key) for key in varied if matters(key)}

    return [(label(flat[members[0]]), members) for members in groups.values()]


def _flat(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
